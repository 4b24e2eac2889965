//! What each transport does to the process, and which of them work on this host.

use super::{Kind, ofi};
use crate::{Endpoint, Error, ErrorKind, Settings};

/// What a user should know about a transport.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct TransportInfo {
    /// The scheme of its addresses, such as `sm` or `ofi+verbs;ofi_rxm`.
    pub name: String,
    /// How many threads it started by itself. Only a libfabric provider does that.
    pub threads: usize,
    /// Whether an idle endpoint sleeps. If not, it polls every few milliseconds.
    pub can_sleep: bool,
    /// Its limits, what it refused, and what it changes in the process, with the remedies.
    pub notes: Vec<String>,
}

impl TransportInfo {
    pub(crate) fn built_in(kind: Kind) -> Self {
        let notes = match kind {
            Kind::Sm => {
                vec!["one host; a descriptor and a mapping for each peer".into()]
            }
            Kind::Tcp => vec!["a descriptor for each peer".into()],
            _ => Vec::new(),
        };
        Self { name: format!("{kind:?}").to_lowercase(), threads: 0, can_sleep: true, notes }
    }
}

/// Opens each transport and provider on this host in turn, and tells how that went. Blocks.
pub fn survey(settings: &Settings) -> Vec<(String, Result<TransportInfo, Error>)> {
    let open = |name: &str| {
        Ok(Endpoint::listen(&name.parse()?, settings.clone())?.transports()[0].clone())
    };
    let mut all = vec![("sm".to_owned(), open("sm")), ("tcp".to_owned(), open("tcp://127.0.0.1"))];
    match ofi::providers(&settings.libfabric) {
        Ok(providers) => all.extend(providers.into_iter().map(|(provider, refused)| {
            let name = format!("ofi+{provider}");
            let is_software =
                ["tcp", "udp", "sockets", "net"].iter().any(|core| provider.starts_with(core));
            let local = if is_software { format!("{name}://127.0.0.1") } else { name.clone() };
            let refusal =
                |what| Err(Error::new(ErrorKind::Unsupported, format_args!("it refuses {what}")));
            let result = refused.map_or_else(|| open(&local), refusal);
            (name, result)
        })),
        Err(missing) => all.push(("ofi".into(), Err(missing))),
    }
    all
}
