//! Fitting an address to this host.

use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::sync::LazyLock;

use super::resolve::any_of;
use super::{Address, Host, OfiRoute, Route, TcpRoute};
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
        sys::interfaces().into_iter().map(|it| it.address.ip()).find(holds).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidAddress,
                format_args!("no running interface is in the subnet {}/{}", self.base, self.bits),
            )
        })
    }

    /// This host's address in the subnet, for a listener on a wildcard, which works without one too.
    pub(crate) fn preferred_ip(self) -> Option<IpAddr> {
        self.local_ip().inspect_err(|error| tracing::warn!(%error, "`ip_subnet` is ignored")).ok()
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
        let Some(subnet) = subnet else { return Ok(address) };
        for route in &mut address.routes {
            match route {
                Route::Ofi(ofi) if !ofi.has_ip_addresses() => {}
                Route::Tcp(TcpRoute { host: host @ Host::Unnamed, .. })
                | Route::Ofi(OfiRoute { host: host @ Host::Unnamed, .. }) => {
                    *host = Host::Ip(subnet.local_ip()?);
                }
                // A provider listens on one interface only.
                Route::Ofi(OfiRoute { host: Host::Ip(ip), .. }) if ip.is_unspecified() => {
                    *ip = subnet.preferred_ip().unwrap_or(*ip);
                }
                _ => {}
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

    /// Whether `route` can lead there from this host. A socket's file is reached from every network
    /// namespace of its machine, and an abstract name only from its own.
    pub(crate) fn leads_from_here(&self, route: &Route) -> bool {
        let (Route::Sm(Some(name)), Some(host)) = (route, &self.host) else { return true };
        match name.starts_with('/') {
            true => host.split('-').next() == THIS_HOST.split('-').next(),
            false => *host == *THIS_HOST,
        }
    }

    /// The routes to try, last first. Fails if none is complete.
    pub(crate) fn routes_from_here(&self) -> Result<Vec<Route>, Error> {
        let variants = |route: &Route| {
            route.check_complete().map(|()| match route {
                Route::Tcp(tcp) => tcp.in_local_zones().into_iter().map(Route::Tcp).collect(),
                _ => vec![route.clone()],
            })
        };
        let mut routes =
            any_of(self.routes.iter().filter(|it| self.leads_from_here(it)).map(variants))?;
        // In another container the same path may be another file, so the network comes first.
        if self.host.as_ref().is_some_and(|host| *host != *THIS_HOST) {
            routes.sort_by_key(|route| matches!(route, Route::Sm(_)));
        }
        routes.reverse();
        Ok(routes)
    }
}
