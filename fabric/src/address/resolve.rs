//! From names to numbers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use super::tcp::is_link_local;
use super::{Address, Host, OfiRoute, Route, TcpRoute};
use crate::{Error, ErrorKind, sys};

impl Address {
    /// Checks that the address names one peer, and replaces each host name by its IP addresses.
    /// A route that is incomplete or does not resolve is left out, if another remains.
    ///
    /// Blocks in the system's resolver if there is a host name.
    pub fn resolve(&self) -> Result<Self, Error> {
        let routes = any_of(self.routes.iter().map(Route::resolve))?;
        Ok(Self { host: self.host.clone(), routes })
    }

    /// Like [`Address::resolve`], but while any route fails, those of an `earlier` answer stay.
    #[doc(hidden)]
    pub fn resolve_after(&self, earlier: &Self) -> Result<Self, Error> {
        let mut is_whole = true;
        let results = self.routes.iter().map(Route::resolve).inspect(|it| is_whole &= it.is_ok());
        let mut routes = any_of(results)?;
        for route in earlier.routes.iter().filter(|_| !is_whole) {
            routes.extend((!routes.contains(route)).then(|| route.clone()));
        }
        Ok(Self { host: self.host.clone(), routes })
    }

    /// Whether it has a name that may stand for other IP addresses later.
    #[doc(hidden)]
    pub fn has_host_name(&self) -> bool {
        self.routes.iter().any(|route| match route {
            Route::Tcp(tcp) => matches!(tcp.host, Host::Name(_)),
            Route::Ofi(ofi) => matches!(ofi.host, Host::Name(_)) && ofi.has_ip_addresses(),
            _ => false,
        })
    }
}

/// The routes of the results that have some, or else the first error.
pub(super) fn any_of(
    results: impl Iterator<Item = Result<Vec<Route>, Error>>,
) -> Result<Vec<Route>, Error> {
    let (mut routes, mut failure) = (Vec::new(), None);
    for result in results {
        match result {
            Ok(more) => routes.extend(more),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    failure.filter(|_| routes.is_empty()).map_or(Ok(routes), Err)
}

impl Route {
    fn resolve(&self) -> Result<Vec<Self>, Error> {
        self.check_complete()?;
        Ok(match self {
            Self::Tcp(TcpRoute { host: host @ Host::Name(_), port, .. }) => {
                let route =
                    |socket: SocketAddr| Self::Tcp(TcpRoute { port: *port, ..socket.into() });
                host.addresses()?.into_iter().map(route).collect()
            }
            Self::Ofi(ofi @ OfiRoute { host: Host::Name(_), .. }) if ofi.has_ip_addresses() => {
                let route = |ip| Self::Ofi(OfiRoute { host: Host::Ip(ip), ..ofi.clone() });
                // An endpoint has one family, and takes that of the first address.
                let ips = ofi.host.unscoped_ips()?;
                ips.iter()
                    .filter(|ip| ip.is_ipv4() == ips[0].is_ipv4())
                    .copied()
                    .map(route)
                    .collect()
            }
            _ => vec![self.clone()],
        })
    }

    pub(super) fn check_complete(&self) -> Result<(), Error> {
        let missing = match self {
            Self::Sm(None) | Self::Sim(None) => "name",
            Self::Tcp(TcpRoute { host: Host::Unnamed, .. }) => "host",
            Self::Tcp(TcpRoute { port: None | Some(0), .. }) => "port",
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
    /// At least one, best first, with the port 0. A name is an interface's, or else a host's.
    pub(super) fn addresses(&self) -> Result<Vec<SocketAddr>, Error> {
        let name = match self {
            Self::Unnamed => return Ok(vec![(Ipv4Addr::UNSPECIFIED, 0).into()]),
            Self::Ip(ip) => return Ok(vec![(*ip, 0).into()]),
            Self::Name(name) => name.as_str(),
        };
        let failed =
            |cause| Error::os(ErrorKind::InvalidAddress, format!("cannot resolve `{name}`"), cause);
        let mut all = addresses_of_interface(name);
        if all.is_empty() {
            all = best_first((name, 0).to_socket_addrs().map_err(failed)?);
        }
        if all.is_empty() { Err(failed(std::io::ErrorKind::NotFound.into())) } else { Ok(all) }
    }

    /// Whether it is an address or the name of an interface, which need no resolver.
    pub fn is_local(&self) -> bool {
        !matches!(self, Self::Name(name) if addresses_of_interface(name).is_empty())
    }

    /// The IP addresses for libfabric, whose names for endpoints cannot hold a zone.
    pub fn unscoped_ips(&self) -> Result<Vec<IpAddr>, Error> {
        let ips = self.addresses()?.into_iter().map(|socket| socket.ip());
        let ips: Vec<_> = ips.filter(|ip| !is_link_local(*ip)).collect();
        let why =
            format_args!("`{self}` has only a link-local address, which only `tcp://` can use");
        if ips.is_empty() { Err(Error::new(ErrorKind::InvalidAddress, why)) } else { Ok(ips) }
    }
}

pub(super) fn addresses_of_interface(name: &str) -> Vec<SocketAddr> {
    best_first(sys::interfaces().into_iter().filter(|it| it.name == name).map(|it| it.address))
}

/// IPv4 comes first, and link-local addresses last.
fn best_first(addresses: impl Iterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let mut all: Vec<_> = addresses.collect();
    all.sort_by_key(|socket| (socket.is_ipv6(), is_link_local(socket.ip())));
    all.dedup();
    all
}

/// What to tell peers about a listener on the `wildcard` address. Its port is 0.
pub(crate) fn outward_address(wildcard: IpAddr) -> SocketAddr {
    let own = sys::interfaces().into_iter().map(|it| it.address);
    // A listener on `[::]` takes IPv4 connections too.
    let usable = own.filter(|own| !own.ip().is_loopback() && (own.is_ipv4() || wildcard.is_ipv6()));
    let best = usable.min_by_key(|own| (is_link_local(own.ip()), own.is_ipv4()));
    best.unwrap_or(match wildcard {
        IpAddr::V4(_) => (Ipv4Addr::LOCALHOST, 0).into(),
        IpAddr::V6(_) => (Ipv6Addr::LOCALHOST, 0).into(),
    })
}
