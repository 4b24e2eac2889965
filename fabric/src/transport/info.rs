//! What each transport does to the process.

use super::Kind;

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
            Kind::Tcp => vec!["a file descriptor for each peer".into()],
            _ => Vec::new(),
        };
        Self { name: format!("{kind:?}").to_lowercase(), threads: 0, can_sleep: true, notes }
    }
}
