//! The grammar of addresses.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use super::{Address, Host, OfiRoute, Route, TcpRoute};
use crate::{Error, ErrorKind};

/// An address travels in the greeting and in descriptors.
const MAX_TEXT: usize = 1024;
/// What fits a Unix socket's address, with room for a prefix.
const MAX_NAME: usize = 96;

/// Margo takes these without `ofi+`.
const BARE_PROVIDERS: [&str; 9] =
    ["verbs", "verbs;ofi_rxm", "tcp;ofi_rxm", "sockets", "cxi", "efa", "opx", "psm2", "gni"];

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = trimmed(text);
        let qualified = text
            .split_once("://")
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("uid"))
            .and_then(|(_, rest)| rest.split_once('#'));
        let (host, rest) = qualified
            .filter(|(host, _)| name(host).is_ok())
            .map_or((None, text), |(host, rest)| (Some(host.into()), rest));
        let routes = match text.len() {
            0 => Err("it is empty; try `sm://NAME` or `tcp://HOST:PORT`".into()),
            1..=MAX_TEXT => rest.split('#').map(route).collect(),
            _ => Err(format!("it is longer than {MAX_TEXT} bytes")),
        };
        routes.map(|routes| Self { host, routes }).map_err(|why| {
            Error::new(ErrorKind::InvalidAddress, format_args!("invalid address {text:?}: {why}"))
        })
    }
}

impl Address {
    /// Like `parse`, for an address that a peer of a later version may have given: the transports
    /// in it that are unknown here are left out, if any other remains.
    pub fn of_peer(text: &str) -> Result<Self, Error> {
        let is_known = |part: &&str| {
            let scheme = part.split("://").next().unwrap_or_default();
            scheme.eq_ignore_ascii_case("uid") || route(scheme).is_ok()
        };
        text.parse().or_else(|error: Error| {
            trimmed(text)
                .split('#')
                .filter(is_known)
                .collect::<Vec<_>>()
                .join("#")
                .parse()
                .map_err(|_| error)
        })
    }
}

fn trimmed(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

fn route(text: &str) -> Result<Route, String> {
    let (typed, rest) = text.split_once("://").unwrap_or((text, ""));
    let unslashed = rest.trim_end_matches('/');
    match typed.to_ascii_lowercase().as_str() {
        // An abstract name keeps its slash, since peers of version 0.1 do.
        "sm" | "na+sm" => name(if rest.starts_with('/') { unslashed } else { rest }).map(Route::Sm),
        "sim" => name(unslashed).map(Route::Sim),
        "tcp" => tcp(unslashed).map(Route::Tcp),
        scheme => match scheme
            .strip_prefix("ofi+")
            .or(Some(scheme).filter(|bare| BARE_PROVIDERS.contains(bare)))
        {
            Some(provider) => ofi(provider, rest).map(Route::Ofi),
            None => Err(format!(
                "{typed:?} is not a transport; use `sm://NAME`, `tcp://HOST:PORT` or `ofi+PROVIDER://…`"
            )),
        },
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._;".contains(c))
}

/// Whether it can name an interface or a domain.
fn is_device(text: &str) -> bool {
    is_name(text) && text.parse::<IpAddr>().is_err()
}

fn tcp(text: &str) -> Result<TcpRoute, String> {
    let (before, text) = text.split_once('/').map_or((None, text), |(it, rest)| (Some(it), rest));
    if before.is_some_and(|interface| !is_device(interface)) {
        return Err("what comes before the `/` has to be an interface, such as `ib0`".into());
    }
    let (host, zone, port) = host_and_port(text)?;
    Ok(match (before, host) {
        (Some(name), Host::Unnamed) => TcpRoute { interface: None, host: self::host(name)?, port },
        (_, host) => TcpRoute { interface: zone.or(before).map(Into::into), host, port },
    })
}

fn ofi(provider: &str, text: &str) -> Result<OfiRoute, String> {
    let provider = match provider {
        "sm" => "shm",
        "verbs" => "verbs;ofi_rxm",
        "tcp_rxm" => "tcp;ofi_rxm",
        "udp" => "udp;ofi_rxd",
        _ if is_name(provider) => provider,
        _ => return Err(format!("{provider:?} is not the name of a provider")),
    };
    // `mlx5_0/` is an adapter. Providers in software have none, and take interfaces as hosts.
    let is_software =
        matches!(provider.split(';').next(), Some("tcp" | "udp" | "sockets" | "net" | "shm"));
    let (domain, text) = match text.trim_end_matches('/') {
        name if name != text && is_device(name) && !is_software => (Some(name), ""),
        text => text.split_once('/').map_or((None, text), |(domain, rest)| (Some(domain), rest)),
    };
    if domain.is_some_and(|domain| !is_device(domain)) {
        return Err("what comes before the `/` has to be a domain, such as `mlx5_0`".into());
    }
    let (host, None, port) = host_and_port(text)? else {
        return Err("only `tcp://` can use a link-local address".into());
    };
    Ok(OfiRoute { provider: provider.into(), domain: domain.map(Into::into), host, port })
}

fn name(text: &str) -> Result<Option<String>, String> {
    if text.len() > MAX_NAME {
        Err(format!("a name has at most {MAX_NAME} bytes"))
    } else if text.chars().any(|c| c.is_control() || c.is_whitespace()) {
        Err("a name cannot hold white space or control characters".into())
    } else {
        Ok((!text.is_empty()).then(|| text.into()))
    }
}

/// Between the two is the zone of an IPv6 address.
fn host_and_port(text: &str) -> Result<(Host, Option<&str>, Option<u16>), String> {
    if let Some(bracketed) = text.strip_prefix('[') {
        let (ip, rest) = bracketed.split_once(']').ok_or("the `[` has no `]`")?;
        let (ip, zone) = ip.split_once('%').map_or((ip, None), |(ip, zone)| (ip, Some(zone)));
        if zone.is_some_and(|zone| !is_device(zone)) {
            return Err("what follows the `%` has to be an interface, such as `ib0`".into());
        }
        let ip: Ipv6Addr = ip.parse().map_err(|_| format!("{ip:?} is not an IPv6 address"))?;
        let port = match rest {
            "" => None,
            _ => Some(port(rest.strip_prefix(':').ok_or("only `:PORT` may follow the `]`")?)?),
        };
        return Ok((Host::Ip(ip.into()), zone, port));
    }
    match text.split_once(':') {
        None => Ok((host(text)?, None, None)),
        Some((_, rest)) if rest.contains(':') => {
            Err("an IPv6 address needs brackets, as in `tcp://[::1]:7000`".into())
        }
        Some((name, number)) => Ok((host(name)?, None, Some(port(number)?))),
    }
}

fn host(text: &str) -> Result<Host, String> {
    if text.is_empty() {
        Ok(Host::Unnamed)
    } else if text.chars().all(|c| c.is_ascii_digit() || c == '.') {
        // The resolver would read `10.1` as 10.0.0.1.
        text.parse::<IpAddr>().map(Host::Ip).map_err(|_| format!("{text:?} is not an IP address"))
    } else if text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) {
        Ok(Host::Name(text.into()))
    } else {
        Err(format!("{text:?} is not a host name"))
    }
}

fn port(text: &str) -> Result<u16, String> {
    text.parse().map_err(|_| format!("the port {text:?} is not a number from 0 to 65535"))
}
