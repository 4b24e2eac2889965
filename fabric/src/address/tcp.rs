//! Between a `tcp` route and a socket's address.
//!
//! A link-local IPv6 address means nothing without its interface. In text that is a name, the
//! *zone*, and in a socket's address an index, the *scope*.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::Host;
use super::resolve::addresses_of_interface;
use crate::{Error, ErrorKind, sys};

/// `tcp://[INTERFACE/]HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TcpRoute {
    /// The interface to listen on, or the zone of a link-local host.
    pub interface: Option<String>,
    pub host: Host,
    pub port: Option<u16>,
}

pub(super) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn scope(socket: SocketAddr) -> Option<u32> {
    let SocketAddr::V6(socket) = socket else { return None };
    Some(socket.scope_id()).filter(|scope| *scope != 0)
}

/// The name and the scope of each interface that has a link-local address.
fn zones() -> impl Iterator<Item = (String, u32)> {
    sys::interfaces().into_iter().filter_map(|it| Some((it.name, scope(it.address)?)))
}

impl From<SocketAddr> for TcpRoute {
    fn from(socket: SocketAddr) -> Self {
        let interface = scope(socket).map(|scope| {
            zones().find(|zone| zone.1 == scope).map_or(scope.to_string(), |(name, _)| name)
        });
        Self { interface, host: Host::Ip(socket.ip().to_canonical()), port: Some(socket.port()) }
    }
}

impl TcpRoute {
    fn is_link_local(&self) -> bool {
        matches!(self.host, Host::Ip(ip) if is_link_local(ip))
    }

    /// The name and the scope of its zone, if this host has that. A zone may be a number too.
    fn zone(&self) -> Option<(String, u32)> {
        let zone = self.interface.as_ref().filter(|_| self.is_link_local())?;
        zones().find(|(name, scope)| name == zone || zone.parse() == Ok(*scope))
    }

    /// The route, or one for each interface if it does not name a zone of this host. A peer's
    /// address has the peer's name for the link.
    pub(super) fn in_local_zones(&self) -> Vec<Self> {
        let mut routes = Vec::new();
        if self.is_link_local() && self.zone().is_none() {
            routes.extend(zones().map(|(name, _)| Self { interface: Some(name), ..self.clone() }));
            routes.dedup();
        }
        if routes.is_empty() { vec![self.clone()] } else { routes }
    }

    /// The address to connect to. Does not block.
    pub fn remote_socket(&self) -> Result<SocketAddr, Error> {
        let (&Host::Ip(ip), Some(port)) = (&self.host, self.port) else {
            let message = format_args!("`{self}` has to be resolved before connecting");
            return Err(Error::new(ErrorKind::InvalidAddress, message));
        };
        let mut socket = SocketAddr::new(ip, port);
        if let (SocketAddr::V6(socket), true) = (&mut socket, self.is_link_local()) {
            let why = "cannot connect: no interface here has a link-local address";
            socket.set_scope_id(self.zone().ok_or(Error::new(ErrorKind::Unreachable, why))?.1);
        }
        Ok(socket)
    }

    /// The address to listen at. Blocks to resolve a host name.
    pub fn local_socket(&self) -> Result<SocketAddr, Error> {
        let wanted = self.host.addresses()?;
        let is_wanted = |own: &&SocketAddr| wanted.iter().any(|wanted| wanted.ip() == own.ip());
        let mut socket = match &self.interface {
            Some(interface) => {
                let own = addresses_of_interface(&self.zone().map_or(interface.clone(), |it| it.0));
                // A host's name usually stands for its address on another network.
                let is_exact = matches!(self.host, Host::Ip(ip) if !ip.is_unspecified());
                let found = own.iter().find(is_wanted).or(own.first().filter(|_| !is_exact));
                *found.ok_or_else(|| {
                    let lack = if own.is_empty() { "is not running" } else { "lacks that address" };
                    let message =
                        format_args!("cannot listen on {self}: the interface `{interface}` {lack}");
                    Error::new(ErrorKind::InvalidAddress, message)
                })?
            }
            None if self.is_link_local() => {
                let own: Vec<_> = sys::interfaces().into_iter().map(|it| it.address).collect();
                *own.iter().find(is_wanted).unwrap_or(&wanted[0])
            }
            None => wanted[0],
        };
        socket.set_port(self.port.unwrap_or(0));
        Ok(socket)
    }
}

impl fmt::Display for TcpRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.interface, &self.host) {
            (None, Host::Unnamed) if self.port.is_none() => f.write_str("tcp"),
            (None, host) => write!(f, "tcp://{host}"),
            (Some(zone), Host::Ip(ip)) if self.is_link_local() => write!(f, "tcp://[{ip}%{zone}]"),
            (Some(interface), host) => write!(f, "tcp://{interface}/{host}"),
        }?;
        self.port.iter().try_for_each(|port| write!(f, ":{port}"))
    }
}
