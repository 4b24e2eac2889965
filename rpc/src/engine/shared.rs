//! What all handles to an engine share, and its lock.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use caloris_bulk::Bulk;
use caloris_fabric::{Bell, Domain, Endpoint, Events, Time};
use parking_lot::{Mutex, MutexGuard};

use super::driver::Kit;
use super::hooks::Hooks;
use super::seat::Seat;
use super::shutdown::Ending;
use super::tasks::Tasks;
use super::turn::Batch;
use crate::codec::{Depth, Fingerprints, Types};
use crate::protocol::Core;
use crate::stream::Streams;
use crate::{Config, Error, Result, ThreadPool};

pub(crate) struct Shared {
    pub config: Config,
    pub address: Option<String>,
    pub bulk: Bulk,
    pub domain: Domain,
    pub streams: Streams,
    pub tasks: Tasks,
    pub pools: Mutex<Vec<ThreadPool>>,
    pub(super) bell: Bell,
    pub(super) ending: Ending,
    pub(super) hooks: Hooks,
    pub(super) is_ready: AtomicBool,
    pub(super) has_progress_thread: AtomicBool,
    #[cfg(feature = "tokio")]
    pub(super) tokio_thread: super::tokio::RuntimeThread,
    congested: Arc<AtomicUsize>,
    state: Mutex<State>,
}

pub(super) struct State {
    pub core: Core,
    pub seat: Seat<Box<Kit>>,
}

/// The engine's lock. Releasing it sends what was queued, and runs what had to wait for that.
pub(crate) struct Locked<'a> {
    shared: &'a Shared,
    /// Absent only while it is dropped.
    state: Option<MutexGuard<'a, State>>,
}

impl Shared {
    pub(super) fn new(endpoint: Endpoint, config: Config) -> Self {
        let (bell, address) =
            (endpoint.bell().clone(), endpoint.address().map(ToString::to_string));
        let bulk = Bulk::new(&endpoint, config.for_bulk());
        let domain = endpoint.domain().clone();
        let core = Core::new(endpoint, &config);
        Self {
            address,
            bulk,
            domain,
            streams: Streams::default(),
            tasks: Tasks::new(bell.clone()),
            pools: Mutex::default(),
            bell,
            ending: Ending::default(),
            hooks: Hooks::default(),
            is_ready: AtomicBool::new(false),
            has_progress_thread: AtomicBool::new(false),
            #[cfg(feature = "tokio")]
            tokio_thread: Default::default(),
            congested: Arc::clone(&core.congested),
            state: Mutex::new(State { core, seat: Seat::new(Kit::new(config.wait_strategy)) }),
            config,
        }
    }

    #[inline]
    pub fn now(&self) -> Time {
        self.config.network.as_ref().map_or_else(Time::recent, |network| network.now())
    }

    #[inline]
    pub fn depth(&self) -> Depth {
        Depth(self.config.max_depth)
    }

    #[inline]
    pub fn has_progress_thread(&self) -> bool {
        self.has_progress_thread.load(Relaxed)
    }

    /// Whether any peer has to read some replies before more of its requests run.
    #[inline]
    pub fn has_congestion(&self) -> bool {
        self.congested.load(Relaxed) > 0
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        let state = self.state.try_lock().unwrap_or_else(|| self.wait_for_lock());
        Locked { shared: self, state: Some(state) }
    }

    /// In a forked child, the thread that holds the lock does not exist. Only methods that cannot
    /// return an error get this far there.
    #[cold]
    fn wait_for_lock(&self) -> MutexGuard<'_, State> {
        assert!(!self.domain.has_forked(), "an engine cannot be used after `fork`");
        self.state.lock()
    }

    /// Fails in a forked child, where the lock may be held by a thread that the child lacks.
    #[inline(always)]
    pub fn check_process(&self) -> Result<()> {
        self.domain.check_process().map_err(|error| Error::from(error).during("using an engine"))
    }

    /// For a forked child: closes its copies of the descriptors, and runs no user code.
    pub(super) fn disown(self: &Arc<Self>) {
        std::mem::forget(Arc::clone(self));
        if let (Some(mut state), Err(why)) = (self.state.try_lock(), self.domain.check_process()) {
            state.core.endpoint.shutdown(&why, &mut Events::new());
        }
    }

    /// The lock, and the fingerprints of `types`, which are traced outside it on first use.
    #[inline(always)]
    pub fn lock_with_fingerprints(&self, types: Option<Types>) -> (Locked<'_>, Fingerprints) {
        let core = self.lock();
        let Some(types) = types else { return (core, Fingerprints::default()) };
        if let Some(&known) = core.fingerprints.get(&types.id) {
            return (core, known);
        }
        drop(core);
        self.trace(types)
    }

    #[cold]
    fn trace(&self, types: Types) -> (Locked<'_>, Fingerprints) {
        let traced = (types.trace)();
        let mut core = self.lock();
        core.fingerprints.insert(types.id, traced);
        (core, traced)
    }
}

impl Locked<'_> {
    #[inline]
    pub(super) fn state(&mut self) -> &mut State {
        self.state.as_mut().expect("it is held until dropped")
    }
}

impl Deref for Locked<'_> {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        &self.state.as_ref().expect("it is held until dropped").core
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Core {
        &mut self.state().core
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.endpoint.needs_flush() && !Batch::defers(self.shared) {
            self.endpoint.flush();
        }
        if !self.later.is_empty() {
            self.unlock_and_run_later();
        }
    }
}

impl Locked<'_> {
    #[cold]
    fn unlock_and_run_later(&mut self) {
        let mut later = std::mem::take(&mut self.later);
        self.state = None;
        later.run();
    }
}
