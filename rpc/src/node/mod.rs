//! What an engine's shards share: its identity, memory, budgets, names, pools and hooks.
//!
//! A small call only reads from here.

mod directory;
mod hooks;
mod lifecycle;
mod orphans;
mod pool;
mod registry;
#[cfg(feature = "tokio")]
mod runtime;
mod serving;
mod settings;
mod shares;
mod spawner;
mod thread;

use std::any::Any;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use caloris_bulk::{Budgets, Bulk};
use caloris_fabric::{Domain, Endpoint, Time};
use parking_lot::Mutex;

use self::directory::Directory;
pub(crate) use self::hooks::{HookKey, Hooks};
use self::lifecycle::Lifecycle;
pub(crate) use self::pool::{
    MAX_THREADS, Pools, begin_waiting_for_call, end_waiting_for_call, is_worker_wanted,
};
pub use self::pool::{ThreadPool, ThreadPoolConfig, ThreadPoolStatistics};
pub(crate) use self::pool::{is_simulated_job, pause_simulated_job};
pub(crate) use self::registry::Registry;
pub(crate) use self::serving::{Served, Serving};
pub(crate) use self::settings::Settings;
pub use self::settings::WaitStrategy;
use self::shares::Shares;
pub use self::spawner::ThreadBody;
pub(crate) use self::spawner::{Spawner, cpus_exist};
pub(crate) use self::thread::{Driving, check_may_block, is_worker, thread_number};
use crate::{Error, Result};

pub(crate) struct Node {
    pub settings: Settings,
    pub address: Option<String>,
    pub shard_count: usize,
    pub domain: Domain,
    pub bulk: Bulk,
    pub shares: Shares,
    /// Held while the shards' routes change, so that all of them change alike.
    pub registry: Mutex<Registry>,
    pub directory: Directory,
    pub pools: Pools,
    pub hooks: Hooks,
    pub lifecycle: Lifecycle,
    /// How many threads have come to serve. They leave only when the engine closes.
    pub servers: AtomicUsize,
    pub has_progress_threads: AtomicBool,
    /// Whether every shard has been told that the handlers are registered.
    pub is_ready: AtomicBool,
    traces: AtomicU64,
    #[cfg(feature = "tokio")]
    pub runtime: runtime::RuntimeThread,
    /// What the layer above keeps for the engine.
    pub extension: Box<dyn Any + Send + Sync>,
}

impl Node {
    /// `endpoints` are those of its shards.
    pub fn new(
        endpoints: &[Endpoint],
        settings: Settings,
        budgets: Budgets,
        extension: Box<dyn Any + Send + Sync>,
    ) -> Self {
        Self {
            address: endpoints[0].address().map(ToString::to_string),
            shard_count: endpoints.len(),
            domain: endpoints[0].domain().clone(),
            bulk: Bulk::new(&endpoints[0], budgets),
            shares: Shares::new(&settings, endpoints[0].bell()),
            registry: Mutex::default(),
            directory: Directory::default(),
            pools: Pools::default(),
            hooks: Hooks::default(),
            lifecycle: Lifecycle::default(),
            servers: AtomicUsize::new(0),
            has_progress_threads: AtomicBool::new(false),
            #[cfg(feature = "tokio")]
            runtime: Default::default(),
            is_ready: AtomicBool::new(false),
            traces: AtomicU64::new(0),
            extension,
            settings,
        }
    }

    #[inline]
    pub fn now(&self) -> Time {
        self.settings.network.as_ref().map_or_else(Time::recent, |network| network.now())
    }

    /// 32 hexadecimal digits that no other trace has.
    pub fn new_trace_id(&self) -> String {
        format!("{}{:016x}", self.domain.id(), self.traces.fetch_add(1, Relaxed))
    }

    pub fn has_progress_threads(&self) -> bool {
        self.has_progress_threads.load(Relaxed)
    }

    /// Fails in a forked child, where a lock may be held by a thread that the child lacks.
    #[inline]
    pub fn check_process(&self) -> Result<()> {
        if self.domain.has_forked() { self.explain_fork() } else { Ok(()) }
    }

    #[cold]
    fn explain_fork(&self) -> Result<()> {
        self.domain.check_process().map_err(|error| Error::from(error).during("using an engine"))
    }
}
