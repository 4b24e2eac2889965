//! Where an endpoint listens.

mod local;
mod parse;
mod resolve;
mod tcp;

use std::fmt;
use std::net::IpAddr;

pub use local::Subnet;
pub(crate) use resolve::outward_address;
pub(crate) use tcp::TcpRoute;

/// The address of an endpoint: `sm://NAME`, `tcp://HOST:PORT`, `ofi+PROVIDER://…` or `sim://NAME`.
///
/// To listen, parts may be left out: `sm` picks a free name, and `tcp` a free port on every
/// interface. Several are joined by `#`. Printing an address and parsing it again gives the same address.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    /// The host on which its `sm` routes are good, if it has others too.
    host: Option<String>,
    /// The ways to the endpoint, in the order to try them. Never empty.
    pub(crate) routes: Vec<Route>,
}

/// One way to an endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Route {
    /// An abstract name, or a path if it starts with `/`.
    Sm(Option<String>),
    Tcp(TcpRoute),
    Sim(Option<String>),
    Ofi(OfiRoute),
}

/// `ofi+PROVIDER://[DOMAIN/]HOST[:PORT]`. Where a provider has no IP addresses, the host is a name
/// of its own kind.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct OfiRoute {
    pub provider: String,
    pub domain: Option<String>,
    pub host: Host,
    pub port: Option<u16>,
}

impl OfiRoute {
    /// The provider at the bottom of the stack.
    pub fn core(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    pub fn has_ip_addresses(&self) -> bool {
        self.port.is_some()
            || matches!(self.host, Host::Ip(_))
            || matches!(self.core(), "tcp" | "udp" | "verbs" | "sockets" | "net")
    }
}

impl fmt::Display for OfiRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let domain = self.domain.as_ref().map(|domain| format!("{domain}/")).unwrap_or_default();
        let port = self.port.map(|port| format!(":{port}")).unwrap_or_default();
        match format!("{domain}{}{port}", self.host) {
            place if place.is_empty() => write!(f, "ofi+{}", self.provider),
            place => write!(f, "ofi+{}://{place}", self.provider),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Host {
    Unnamed,
    Ip(IpAddr),
    /// A host name or an interface name.
    Name(String),
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sm(None) => f.write_str("sm"),
            Self::Sm(Some(name)) => write!(f, "sm://{name}"),
            Self::Sim(None) => f.write_str("sim"),
            Self::Sim(Some(name)) => write!(f, "sim://{name}"),
            Self::Ofi(route) => route.fmt(f),
            Self::Tcp(route) => route.fmt(f),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unnamed => Ok(()),
            Self::Ip(IpAddr::V4(ip)) => write!(f, "{ip}"),
            Self::Ip(IpAddr::V6(ip)) => write!(f, "[{ip}]"),
            Self::Name(name) => f.write_str(name),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.host.iter().try_for_each(|host| write!(f, "uid://{host}#"))?;
        for (index, route) in self.routes.iter().enumerate() {
            write!(f, "{}{route}", if index == 0 { "" } else { "#" })?;
        }
        Ok(())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
