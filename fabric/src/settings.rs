//! What the user may choose about an endpoint.

use std::path::PathBuf;
use std::time::Duration;

use crate::network::Network;
use crate::{SharedKey, Subnet};

/// The settings of an [`Endpoint`](crate::Endpoint). Start from `default()` and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// How long a new link may take to connect and greet. 30 s.
    pub greeting_timeout: Duration,
    /// How long the transfers on a link may go without progress. 10 s.
    pub stall_timeout: Duration,
    /// How long a peer may answer no probe before the link counts as lost. 30 s.
    pub silence_timeout: Duration,
    /// How many links may be open before further peers are turned away. 2^20.
    pub max_peers: usize,
    /// The secret that both sides of each link have to prove. None.
    pub key: Option<SharedKey>,
    /// Whether `sm` links may lead to processes of other users. Off.
    pub allow_other_users: bool,
    /// Whether peers are kept from reading memory by themselves, and keys cannot be guessed. Off.
    pub secrecy: bool,
    /// Whether registering memory faults its pages in and locks them. Off.
    pub pin: bool,
    /// Bytes that each peer receives with the greeting, at most 1 KiB. None.
    pub hello: Vec<u8>,
    /// Bits that the layer above announces in the greeting, unless there are none. None.
    #[doc(hidden)]
    pub features: u64,
    /// Where an address names no host, the interface is the one in this subnet. None.
    pub subnet: Option<Subnet>,
    /// The libfabric to load for `ofi+` addresses. `libfabric.so.1`, wherever the system finds it.
    pub libfabric: PathBuf,
    /// The libfabric domain to use where the address names none. None: one near the process's CPUs.
    pub adapter: Option<String>,
    /// On Slingshot, the service and the network to join, as `SERVICE:VNI[:INDEX]`. None: the job's.
    pub auth_key: Option<String>,
    /// The network that `sim://` addresses belong to. None.
    pub network: Option<Network>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            greeting_timeout: Duration::from_secs(30),
            stall_timeout: Duration::from_secs(10),
            silence_timeout: Duration::from_secs(30),
            max_peers: 1 << 20,
            key: None,
            allow_other_users: false,
            secrecy: false,
            pin: false,
            hello: Vec::new(),
            features: 0,
            subnet: None,
            libfabric: "libfabric.so.1".into(),
            adapter: None,
            auth_key: None,
            network: None,
        }
    }
}
