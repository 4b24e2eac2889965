//! What the user may choose about an engine.

mod json;
mod key;
mod margo;
mod size;
mod thread_pool;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use caloris_bulk::Budgets;
use caloris_fabric::{Settings, Subnet};
use serde::{Deserialize, Serialize};

pub use self::margo::MargoConversion;
use crate::node::{self, Spawner, cpus_exist};
use crate::sim::Network;
use crate::wire::{Features, Limits};
use crate::{Error, Result, ThreadBody, ThreadPoolConfig, WaitStrategy};

const MAX_SHARDS: usize = 1024;

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::invalid_config(why)
}

/// Declares each setting once: its field, its default and its setter.
macro_rules! settings {
    ($($(#[doc = $doc:literal])* $name:ident: $kind:ty = $default:expr $(, with $format:literal)? $(, from $given:ty => $convert:expr)?;)*) => {
        /// An engine's settings. Start from `default()` and chain the setters, or load them as JSON.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Config {
            $($(#[serde(with = $format)])? pub(crate) $name: $kind,)*
            #[serde(deserialize_with = "thread_pool::deserialize_all")]
            pub(crate) thread_pools: BTreeMap<String, ThreadPoolConfig>,
            #[serde(skip)]
            pub(crate) spawner: Spawner,
            #[serde(skip)]
            pub(crate) network: Option<Network>,
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($name: $default,)* thread_pools: BTreeMap::new(), spawner: Spawner::default(), network: None }
            }
        }

        impl Config {$(
            setter!($(#[doc = $doc])* $name: $($given => $convert,)? $kind);
        )*}
    };
}

macro_rules! setter {
    ($(#[doc = $doc:literal])* $name:ident: $kind:ty) => {
        setter!($(#[doc = $doc])* $name: $kind => std::convert::identity, $kind);
    };
    ($(#[doc = $doc:literal])* $name:ident: $given:ty => $convert:expr, $kind:ty) => {
        $(#[doc = $doc])*
        #[must_use]
        pub fn $name(mut self, $name: $given) -> Self {
            self.$name = $convert($name);
            self
        }
    };
}

settings! {
    /// The time that a call has unless it says otherwise; `None` is no limit. 60 s.
    call_timeout: Option<Duration> = Some(Duration::from_secs(60)), with "humantime_serde",
        from impl Into<Option<Duration>> => Into::into;
    /// How long a transfer may go without progress. 10 s.
    stall_timeout: Duration = Settings::default().stall_timeout, with "humantime_serde";
    /// How long a new connection may take to open. 30 s.
    greeting_timeout: Duration = Settings::default().greeting_timeout, with "humantime_serde";
    /// How long a peer may answer no probe before it counts as lost. 30 s.
    silence_timeout: Duration = Settings::default().silence_timeout, with "humantime_serde";
    /// How long shutdown waits for work that is under way. 10 s.
    shutdown_timeout: Duration = Duration::from_secs(10), with "humantime_serde";
    /// How the driving thread waits. Adaptive.
    wait_strategy: WaitStrategy = WaitStrategy::Adaptive;
    /// How many threads can drive the engine at once, each with its own part of the connections. It
    /// starts none: they come from `progress_thread`, or are those that call `serve`. 1.
    shards: usize = 1;
    /// Whether a thread is started for each shard that drives it. Off.
    progress_thread: bool = false;
    /// The CPUs that the progress threads are kept on. Any.
    progress_cpus: Vec<usize> = Vec::new(), from impl IntoIterator<Item = usize> => Vec::from_iter;
    /// Whether a listening engine also listens on `sm`, which local peers then use. Off.
    auto_sm: bool = false;
    /// Where an address names no host, the subnet whose interface to use, as `10.1.0.0/16`. None.
    ip_subnet: Option<String> = None, from &str => |subnet: &str| Some(subnet.into());
    /// A file with the secret that peers have to prove. Without one, it is the environment variable
    /// `CALORIS_KEY` if that is set. None.
    key_file: Option<PathBuf> = None, from impl Into<PathBuf> => |path| Some(Into::into(path));
    /// Whether `sm` connects to and accepts processes of other users. Off.
    allow_other_users: bool = false;
    /// Whether peers can read only what they hold descriptors of, at the price of direct reads and
    /// of `allow_info`. Off.
    secrecy: bool = false;
    /// Whether peers may shut the engine down. Off.
    allow_shutdown: bool = false;
    /// Whether peers may read its statistics and what it has in flight. On.
    allow_info: bool = true;
    /// Whether requests are counted and timed. On.
    statistics: bool = true;
    /// Whether the engine's own calls are counted and timed too. That makes them slower. Off.
    call_statistics: bool = false;
    /// Whether each call and request gets a `tracing` span, with an id that nested calls pass on. Off.
    spans: bool = false;
    /// The largest encoded arguments or reply. 256 MiB.
    max_value_bytes: usize = 256 << 20, with "size";
    /// How deeply a value may nest. 128.
    max_depth: u32 = 128;
    /// How many connections may be open before further peers are turned away. 2^20.
    max_peers: usize = Settings::default().max_peers;
    /// The unanswered requests that each peer may have here, in bytes. 2 MiB, or about 4,000 calls.
    window_bytes: usize = 2 << 20, with "size";
    /// The calls that may wait here for room in their peers' windows before `start` fails. 64 MiB.
    max_queued_bytes: usize = 64 << 20, with "size";
    /// The budget for large arguments that are being served and replies not yet fetched. 1 GiB.
    max_buffered_bytes: usize = 1 << 30, with "size";
    /// Whether registering memory faults its pages in and locks them, as an RDMA card does. Off.
    pin: bool = false;
    /// The libfabric to load for `ofi+` addresses. `libfabric.so.1`, wherever the system finds it.
    libfabric: PathBuf = Settings::default().libfabric, from impl Into<PathBuf> => Into::into;
    /// The libfabric domain to use where the address names none. By default one near the process's CPUs.
    adapter: Option<String> = None, from &str => |name: &str| Some(name.into());
    /// On Slingshot, the service and the network to join, as `SERVICE:VNI` or `SERVICE:0:INDEX`, where a
    /// zero is looked up in Slurm's variables. By default the job's.
    auth_key: Option<String> = None, from &str => |key: &str| Some(key.into());
    /// The bytes that cached registrations may cover. 1 GiB.
    cache_bytes: usize = Budgets::default().cache_bytes, with "size";
    /// How many registrations may be cached; 0 turns the cache off. 4096.
    cache_entries: usize = Budgets::default().cache_entries;
    /// The bytes of freed library buffers that are kept for reuse. 128 MiB.
    recycled_bytes: usize = Budgets::default().recycled_bytes, with "size";
}

impl Config {
    /// Puts the engine on a simulated network, with its virtual clock and `sim://` addresses.
    #[must_use]
    pub fn network(mut self, network: &Network) -> Self {
        self.network = Some(network.clone());
        self
    }

    /// Adds a pool that is made with the engine. It takes the place of what
    /// [`Engine::thread_pool`](crate::Engine::thread_pool) says for that name.
    #[must_use]
    pub fn thread_pool(mut self, name: &str, pool: impl Into<ThreadPoolConfig>) -> Self {
        self.thread_pools.insert(name.into(), pool.into());
        self
    }

    /// Has `spawn` start every thread, in place of `std::thread`. It gets a name and the thread's
    /// body, which it may run now or later, but on a thread of the operating system's.
    #[must_use]
    pub fn spawner(
        mut self,
        spawn: impl Fn(&str, ThreadBody) -> std::io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.spawner = Spawner(Arc::new(spawn));
        self
    }

    fn subnet(&self) -> Option<Subnet> {
        self.ip_subnet.as_ref()?.parse().ok()
    }

    /// Whether an engine can start with it on this host.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_values().and_then(|()| self.check_cpus())
    }

    /// A file may be meant for another host, so CPUs that this one lacks get only a warning.
    fn check_file(&self) -> Result<()> {
        self.check_values()?;
        if let Err(why) = self.check_cpus() {
            tracing::warn!("no engine can start here with these settings: {why}");
        }
        Ok(())
    }

    fn check_cpus(&self) -> Result<()> {
        self.thread_pools.iter().try_for_each(|(name, pool)| pool.check_cpus(name))?;
        match cpus_exist(&self.progress_cpus) {
            true => Ok(()),
            false => Err(invalid("`progress_cpus` must be CPUs that this host has")),
        }
    }

    fn check_values(&self) -> Result<()> {
        self.thread_pools.iter().try_for_each(|(name, pool)| pool.check_threads(name))?;
        let rules = [
            (
                "ip_subnet",
                self.ip_subnet.is_some() == self.subnet().is_some(),
                "a subnet such as 10.1.0.0/16".into(),
            ),
            ("libfabric", self.libfabric.to_str().is_some(), "a path in UTF-8".into()),
            (
                "key_file",
                self.key_file.as_ref().is_none_or(|path| path.to_str().is_some()),
                "a path in UTF-8".into(),
            ),
            (
                "window_bytes",
                self.window_bytes >= Limits::MIN_WINDOW,
                format!("at least {}", Limits::MIN_WINDOW),
            ),
            (
                "max_buffered_bytes",
                self.max_buffered_bytes >= self.max_value_bytes,
                "at least `max_value_bytes`".into(),
            ),
            ("shards", (1..=MAX_SHARDS).contains(&self.shards), format!("from 1 to {MAX_SHARDS}")),
            ("max_depth", self.max_depth >= 4, "at least 4".into()),
            ("stall_timeout", !self.stall_timeout.is_zero(), "more than zero".into()),
            ("greeting_timeout", !self.greeting_timeout.is_zero(), "more than zero".into()),
            ("silence_timeout", !self.silence_timeout.is_zero(), "more than zero".into()),
        ];
        match rules.into_iter().find(|(_, holds, _)| !holds) {
            Some((key, _, rule)) => Err(invalid(format_args!("`{key}` must be {rule}"))),
            None => Ok(()),
        }
    }

    fn limits(&self) -> Limits {
        Limits { window: self.window_bytes, max_value: self.max_value_bytes }
    }

    pub(crate) fn for_fabric(&self) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.key = self.key()?;
        settings.allow_other_users = self.allow_other_users;
        settings.secrecy = self.secrecy;
        settings.greeting_timeout = self.greeting_timeout;
        settings.stall_timeout = self.stall_timeout;
        settings.silence_timeout = self.silence_timeout;
        settings.max_peers = self.max_peers;
        settings.pin = self.pin;
        settings.libfabric = self.libfabric.clone();
        settings.adapter = self.adapter.clone();
        settings.auth_key = self.auth_key.clone();
        settings.subnet = self.subnet();
        settings.hello = self.limits().encode();
        settings.features = Features::ALL.0;
        settings.network = self.network.clone();
        Ok(settings)
    }

    pub(crate) fn for_node(&self) -> node::Settings {
        node::Settings {
            limits: self.limits(),
            max_queued_bytes: self.max_queued_bytes,
            max_buffered_bytes: self.max_buffered_bytes,
            max_depth: self.max_depth,
            call_timeout: self.call_timeout,
            stall_timeout: self.stall_timeout,
            silence_timeout: self.silence_timeout,
            wait_strategy: self.wait_strategy,
            statistics: self.statistics,
            call_statistics: self.call_statistics,
            spans: self.spans,
            network: self.network.clone(),
        }
    }

    pub(crate) fn for_bulk(&self) -> Budgets {
        let mut budgets = Budgets::default();
        budgets.cache_bytes = self.cache_bytes;
        budgets.cache_entries = self.cache_entries;
        budgets.recycled_bytes = self.recycled_bytes;
        budgets
    }
}
