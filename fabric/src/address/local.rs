//! Fitting an address to this host.

use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::sync::LazyLock;

use super::{Address, Host, OfiRoute, Route};
use crate::{Error, ErrorKind, sys};

/// The same in two processes exactly if they can meet on `sm`: one boot and one network namespace.
pub(crate) static THIS_HOST: LazyLock<String> = LazyLock::new(|| {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::metadata("/proc/self/ns/net").map_or(0, |file| file.ino());
    format!(
        "{}-{namespace:x}",
        boot.chars().filter(char::is_ascii_hexdigit).take(16).collect::<String>()
    )
});

/// IPv4 addresses with a common prefix: `10.1.0.0/16`, or `10.1`, where each number is 8 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subnet {
    base: Ipv4Addr,
    bits: u32,
}

impl FromStr for Subnet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (numbers, bits) =
                text.split_once('/').map_or((text, None), |(numbers, bits)| (numbers, Some(bits)));
            let numbers = numbers
                .split('.')
                .map(|number| number.parse().ok())
                .collect::<Option<Vec<u8>>>()?;
            let mut octets = [0; 4];
            octets.get_mut(..numbers.len())?.copy_from_slice(&numbers);
            let bits = bits
                .map_or(Some(8 * numbers.len() as u32), |bits| bits.parse().ok())
                .filter(|bits| *bits <= 32)?;
            Some(Self { base: octets.into(), bits })
        };
        parse().ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidAddress,
                format_args!("{text:?} is not a subnet such as 10.1.0.0/16"),
            )
        })
    }
}

impl Subnet {
    fn local_ip(self) -> Result<IpAddr, Error> {
        let holds = |ip: &IpAddr| matches!(ip, IpAddr::V4(ip) if (ip.to_bits() ^ self.base.to_bits()).leading_zeros() >= self.bits);
        sys::interfaces().into_iter().map(|(_, ip)| ip).find(holds).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidAddress,
                format_args!("no running interface is in the subnet {}/{}", self.base, self.bits),
            )
        })
    }
}

impl Address {
    /// The same address to listen at, with `sm` as well.
    #[must_use]
    pub fn with_sm(mut self) -> Self {
        if !self.routes.iter().any(|route| matches!(route, Route::Sm(_) | Route::Sim(_))) {
            self.routes.push(Route::Sm(None));
        }
        self
    }

    /// Where no host is named, takes this host's address in `subnet`.
    pub(crate) fn within(&self, subnet: Option<Subnet>) -> Result<Self, Error> {
        let mut address = self.clone();
        for route in &mut address.routes {
            let takes_ip = !matches!(route, Route::Ofi(ofi) if !ofi.has_ip_addresses());
            if let (
                Route::Tcp(host @ Host::Unnamed, _)
                | Route::Ofi(OfiRoute { host: host @ Host::Unnamed, .. }),
                Some(subnet),
                true,
            ) = (route, subnet, takes_ip)
            {
                *host = Host::Ip(subnet.local_ip()?);
            }
        }
        Ok(address)
    }

    /// The address of a listener on these routes. Local peers try `sm` first, and others never do.
    pub(crate) fn of_listener(mut routes: Vec<Route>) -> Self {
        routes.sort_by_key(|route| !matches!(route, Route::Sm(_)));
        Self {
            host: matches!(routes[..], [Route::Sm(_), _, ..]).then(|| THIS_HOST.clone()),
            routes,
        }
    }

    /// The routes that can lead there from this host, last first.
    pub(crate) fn routes_from_here(&self) -> Vec<Route> {
        let is_elsewhere = self.host.as_ref().is_some_and(|host| *host != *THIS_HOST);
        self.routes
            .iter()
            .rev()
            .filter(|route| !(is_elsewhere && matches!(route, Route::Sm(_))))
            .cloned()
            .collect()
    }
}
