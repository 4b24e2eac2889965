//! From names to numbers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs};

use super::{Address, Host, OfiRoute, Route};
use crate::{Error, ErrorKind, sys};

impl Address {
    /// Checks that the address names one peer, and replaces each host name by its IP addresses.
    ///
    /// Blocks in the system's resolver if there is a host name.
    pub fn resolve(&self) -> Result<Self, Error> {
        let mut routes = Vec::new();
        for route in &self.routes {
            route.check_complete()?;
            match route {
                Route::Tcp(Host::Name(name), port) => {
                    routes.extend(
                        ips_of(name)?.into_iter().map(|ip| Route::Tcp(Host::Ip(ip), *port)),
                    );
                }
                Route::Ofi(ofi @ OfiRoute { host: Host::Name(_), .. })
                    if ofi.has_ip_addresses() =>
                {
                    routes.push(Route::Ofi(OfiRoute {
                        host: Host::Ip(ofi.host.local_ip()?),
                        ..ofi.clone()
                    }));
                }
                _ => routes.push(route.clone()),
            }
        }
        Ok(Self { host: self.host.clone(), routes })
    }
}

impl Route {
    pub fn check_complete(&self) -> Result<(), Error> {
        let missing = match self {
            Self::Sm(None) | Self::Sim(None) => "name",
            Self::Tcp(Host::Unnamed, _) => "host",
            Self::Tcp(_, None | Some(0)) => "port",
            Self::Ofi(OfiRoute { host: Host::Unnamed, .. }) => "host",
            Self::Ofi(ofi @ OfiRoute { port: None | Some(0), .. }) if ofi.has_ip_addresses() => {
                "port"
            }
            _ => return Ok(()),
        };
        let message = format!("`{self}` has no {missing}; use the address that the peer reports");
        Err(Error::new(ErrorKind::InvalidAddress, message))
    }
}

impl Host {
    /// The IP address to listen on.
    pub fn local_ip(&self) -> Result<IpAddr, Error> {
        match self {
            Self::Unnamed => Ok(Ipv4Addr::UNSPECIFIED.into()),
            Self::Ip(ip) => Ok(*ip),
            Self::Name(name) => Ok(ips_of(name)?[0]),
        }
    }
}

/// The addresses of an interface or else a host: at least one, IPv4 first.
fn ips_of(name: &str) -> Result<Vec<IpAddr>, Error> {
    let failed =
        |cause| Error::os(ErrorKind::InvalidAddress, format!("cannot resolve `{name}`"), cause);
    let local = interfaces().filter(|(interface, _)| interface == name);
    let mut ips: Vec<_> = local.map(|(_, ip)| ip).collect();
    if ips.is_empty() {
        ips.extend((name, 0).to_socket_addrs().map_err(failed)?.map(|socket| socket.ip()));
    }
    ips.sort_by_key(IpAddr::is_ipv6);
    ips.dedup();
    if ips.is_empty() { Err(failed(std::io::ErrorKind::NotFound.into())) } else { Ok(ips) }
}

/// What to tell peers about a listener bound to `ip`, which may be a wildcard.
pub(crate) fn usable_ip(ip: IpAddr) -> IpAddr {
    if !ip.is_unspecified() {
        return ip;
    }
    let outward = |family_is_v4: bool| {
        interfaces().map(|(_, ip)| ip).find(|ip| !ip.is_loopback() && ip.is_ipv4() == family_is_v4)
    };
    // A listener on `[::]` takes IPv4 connections too.
    outward(ip.is_ipv4()).or_else(|| outward(true)).unwrap_or(match ip {
        IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
    })
}

/// A link-local IPv6 address means nothing without its interface, so it is left out.
fn interfaces() -> impl Iterator<Item = (String, IpAddr)> {
    let link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    sys::interfaces().into_iter().filter(move |(_, ip)| !link_local(ip))
}
