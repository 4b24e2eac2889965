//! Between caloris's addresses and a provider's own names for endpoints.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::libfabric::{Attributes, Wanted};
use super::shm;
use crate::address::{Host, OfiRoute, outward_address};
use crate::{Error, ErrorKind};

/// Whether an endpoint is opened to be found at its address, or to reach the peer there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Listen,
    Dial,
}

/// `adapter` is the domain to use if the route does not name this side's own.
pub(super) fn wanted(
    route: &OfiRoute,
    purpose: Purpose,
    adapter: Option<&str>,
) -> Result<Wanted, Error> {
    let mut wanted = wanted_by_route(route, purpose)?;
    if let Some(adapter) = adapter.filter(|_| wanted.domain.is_none()) {
        wanted.domain = Some(adapter.into());
        // An address that this side has only guessed may belong to another adapter.
        let is_named = route.host != Host::Unnamed || route.port.is_some_and(|port| port != 0);
        wanted.source.take_if(|_| purpose == Purpose::Dial || !is_named);
    }
    Ok(wanted)
}

fn wanted_by_route(route: &OfiRoute, purpose: Purpose) -> Result<Wanted, Error> {
    let mut wanted = Wanted { provider: route.provider.clone(), ..Wanted::default() };
    let is_listening = purpose == Purpose::Listen;
    wanted.domain = route.domain.clone().filter(|_| is_listening);
    let port = route.port.filter(|_| is_listening).unwrap_or(0);
    let ip = match (&route.host, route.core()) {
        (_, "shm") => None,
        (Host::Name(name), _) if !route.has_ip_addresses() => {
            wanted.domain = (is_listening && !name.starts_with("0x")).then(|| name.clone());
            None
        }
        // An adapter is chosen by its address, so the wildcard would name none.
        (Host::Unnamed, core) if !route.has_ip_addresses() || core == "verbs" && port == 0 => None,
        (host, _) => match host.unscoped_ips().map(|ips| ips[0]) {
            // Providers take the wildcard to mean loopback, or whichever interface they like.
            Ok(ip) if ip.is_unspecified() => Some(match outward_address(ip) {
                SocketAddr::V6(own) if own.scope_id() != 0 => Ipv6Addr::LOCALHOST.into(),
                own => own.ip(),
            }),
            Ok(ip) if is_listening => Some(ip),
            Ok(ip) => facing(ip),
            // What is neither an interface nor a host may be a domain.
            Err(_) if is_listening && wanted.domain.is_none() && port == 0 && !host.is_local() => {
                wanted.domain = Some(host.to_string());
                None
            }
            Err(error) => return Err(error),
        },
    };
    wanted.process_id = (route.core() == "cxi" && port != 0).then_some(port);
    wanted.source = ip.map(|ip| SocketAddr::new(ip, port));
    Ok(wanted)
}

/// This host's address on the way to `peer`. Connecting a UDP socket sends nothing.
fn facing(peer: IpAddr) -> Option<IpAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((peer, 9)).and_then(|()| socket.local_addr()).ok().map(|own| own.ip())
}

fn to_sockaddr(address: SocketAddr) -> Vec<u8> {
    let (family, body) = match address.ip() {
        IpAddr::V4(ip) => (libc::AF_INET, [&ip.octets()[..], &[0; 8]].concat()),
        IpAddr::V6(ip) => (libc::AF_INET6, [&[0; 4], &ip.octets()[..], &[0; 4]].concat()),
    };
    [&(family as u16).to_ne_bytes()[..], &address.port().to_be_bytes(), &body].concat()
}

pub(super) fn from_sockaddr(name: &[u8]) -> Option<SocketAddr> {
    let (&[low, high, port @ ..], rest) = name.split_first_chunk::<4>()?;
    let ip: IpAddr = match i32::from(u16::from_ne_bytes([low, high])) {
        libc::AF_INET => (*rest.first_chunk::<4>()?).into(),
        libc::AF_INET6 => (*rest.get(4..)?.first_chunk::<16>()?).into(),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(port)))
}

/// The address of the endpoint that has this name.
pub(super) fn route_of(name: &[u8], attrs: &Attributes) -> OfiRoute {
    let (host, port) = match (
        from_sockaddr(name).filter(|_| attrs.has_ip_addresses),
        name.strip_prefix(shm::PREFIX.as_bytes()),
    ) {
        (Some(socket), _) => (Host::Ip(socket.ip()), Some(socket.port())),
        (None, Some(text)) => (
            Host::Name(
                text.split(|byte| *byte == 0).next().unwrap_or(text).escape_ascii().to_string(),
            ),
            None,
        ),
        (None, None) => (
            Host::Name(name.iter().fold("0x".into(), |hex, byte| format!("{hex}{byte:02x}"))),
            None,
        ),
    };
    OfiRoute { provider: attrs.provider.clone(), domain: None, host, port }
}

pub(super) fn name_of(route: &OfiRoute, attrs: &Attributes) -> Result<Vec<u8>, Error> {
    let invalid = |why: String| {
        Error::new(ErrorKind::InvalidAddress, format_args!("cannot reach `{route}`: {why}"))
    };
    if route.provider != attrs.provider && route.provider != attrs.core() {
        return Err(invalid(format!("this side uses the provider `{}`", attrs.provider)));
    }
    let from_hex = |hex: &str| {
        (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok())
            .collect()
    };
    let name = match (&route.host, route.port) {
        (Host::Ip(ip), Some(port)) if attrs.has_ip_addresses => {
            Some(to_sockaddr(SocketAddr::new(*ip, port)))
        }
        (Host::Name(name), None) if attrs.quirks.is_shm => {
            Some(format!("{}{name}\0", shm::PREFIX).into_bytes())
        }
        (Host::Name(name), None) => name.strip_prefix("0x").and_then(from_hex),
        _ => None,
    };
    name.ok_or_else(|| invalid("use the address that the peer reports".into()))
}

/// Whether a peer's name can be given to the provider, which trusts what it gets.
pub(super) fn is_plausible(name: &[u8], own: &[u8], attrs: &Attributes) -> bool {
    match attrs.core() {
        "shm" => {
            name.starts_with(shm::PREFIX.as_bytes())
                && name.len() < 128
                && shm::note_contact(own, name)
        }
        _ => name.len() == own.len() && (!attrs.has_ip_addresses || name[..2] == own[..2]),
    }
}
