//! What the user may choose about an engine.

use std::path::PathBuf;
use std::time::Duration;

use caloris_bulk::Budgets;
use caloris_fabric::Settings;

use crate::protocol::Limits;
use crate::sim::Network;
use crate::{Error, ErrorKind, Result};

/// How a thread that drives an engine waits for work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Waiting {
    /// Spin briefly and then sleep, and stop spinning while that does not pay.
    #[default]
    Adaptive,
    /// Never sleep. It takes a whole core.
    Spin,
    /// Never spin.
    Sleep,
}

/// Declares each setting once: its field, its default and its setter.
macro_rules! settings {
    ($($(#[doc = $doc:literal])* $name:ident: $kind:ty = $default:expr;)*) => {
        /// An engine's settings. Start from `default()` and chain the setters.
        #[derive(Clone, Debug)]
        pub struct Config {
            $(pub(crate) $name: $kind,)*
            pub(crate) network: Option<Network>,
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($name: $default,)* network: None }
            }
        }

        impl Config {$(
            $(#[doc = $doc])*
            #[must_use]
            pub fn $name(mut self, $name: $kind) -> Self {
                self.$name = $name;
                self
            }
        )*}
    };
}

settings! {
    /// The time that a call has unless it says otherwise; `None` is no limit. 60 s.
    call_timeout: Option<Duration> = Some(Duration::from_secs(60));
    /// How long a transfer may go without progress. 10 s.
    stall_timeout: Duration = Settings::default().stall_timeout;
    /// How long a new connection may take to open. 30 s.
    greeting_timeout: Duration = Settings::default().greeting_timeout;
    /// How long a peer may answer no probe before it counts as lost. 30 s.
    silence_timeout: Duration = Settings::default().silence_timeout;
    /// How long shutdown waits for work that is under way. 10 s.
    shutdown_timeout: Duration = Duration::from_secs(10);
    /// How the driving thread waits. Adaptive.
    waiting: Waiting = Waiting::Adaptive;
    /// The largest encoded arguments or reply. 256 MiB.
    max_message_bytes: usize = 256 << 20;
    /// How deeply a value may nest. 128.
    max_depth: u32 = 128;
    /// How many connections may be open before further peers are turned away. 2^20.
    max_peers: usize = Settings::default().max_links;
    /// The unanswered requests that each peer may have here, in bytes. 2 MiB, or about 4,000 calls.
    window_bytes: usize = 2 << 20;
    /// The calls that may wait here for room in their peers' windows before `start` fails. 64 MiB.
    max_queued_bytes: usize = 64 << 20;
    /// The budget for large arguments that are being served and replies not yet fetched. 1 GiB.
    max_buffered_bytes: usize = 1 << 30;
    /// Whether registering memory faults its pages in and locks them, as an RDMA card does. Off.
    pin: bool = false;
    /// The libfabric to load for `ofi+` addresses. `libfabric.so.1`, wherever the system finds it.
    libfabric: PathBuf = Settings::default().libfabric;
    /// The bytes that cached registrations may cover. 1 GiB.
    cache_bytes: usize = Budgets::default().cache_bytes;
    /// How many registrations may be cached; 0 turns the cache off. 4096.
    cache_entries: usize = Budgets::default().cache_entries;
    /// The bytes of freed library buffers that are kept for reuse. 64 MiB.
    recycled_bytes: usize = Budgets::default().recycled_bytes;
}

impl Config {
    /// Puts the engine on a simulated network, with its virtual clock and `sim://` addresses.
    #[must_use]
    pub fn network(mut self, network: &Network) -> Self {
        self.network = Some(network.clone());
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        let rules = [
            (
                "window_bytes",
                self.window_bytes >= Limits::MIN_WINDOW,
                format!("at least {}", Limits::MIN_WINDOW),
            ),
            (
                "max_buffered_bytes",
                self.max_buffered_bytes >= self.max_message_bytes,
                "at least `max_message_bytes`".into(),
            ),
            ("max_depth", self.max_depth >= 4, "at least 4".into()),
            ("stall_timeout", !self.stall_timeout.is_zero(), "more than zero".into()),
            ("greeting_timeout", !self.greeting_timeout.is_zero(), "more than zero".into()),
            ("silence_timeout", !self.silence_timeout.is_zero(), "more than zero".into()),
        ];
        match rules.into_iter().find(|(_, holds, _)| !holds) {
            Some((key, _, rule)) => {
                Err(Error::new(ErrorKind::InvalidConfig, format!("`{key}` must be {rule}")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn limits(&self) -> Limits {
        Limits { window: self.window_bytes, max_message: self.max_message_bytes }
    }

    pub(crate) fn for_fabric(&self) -> Settings {
        let mut settings = Settings::default();
        settings.greeting_timeout = self.greeting_timeout;
        settings.stall_timeout = self.stall_timeout;
        settings.silence_timeout = self.silence_timeout;
        settings.max_links = self.max_peers;
        settings.pin = self.pin;
        settings.libfabric = self.libfabric.clone();
        settings.hello = self.limits().encode();
        settings.network = self.network.clone();
        settings
    }

    pub(crate) fn for_bulk(&self) -> Budgets {
        let mut budgets = Budgets::default();
        budgets.cache_bytes = self.cache_bytes;
        budgets.cache_entries = self.cache_entries;
        budgets.recycled_bytes = self.recycled_bytes;
        budgets
    }
}
