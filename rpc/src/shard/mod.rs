//! One endpoint, its protocol and its tasks, driven by one thread at a time.
//!
//! Everything that changes is in [`State`], behind the shard's one lock. No code of the user's runs
//! under that lock: what might is [deferred](deferred::Deferred), or left to the driver as
//! [work](io::Work).

mod admission;
mod batch;
mod channel_end;
mod channels;
mod client_events;
mod context;
mod deferred;
mod dispatch;
mod driver;
mod early;
mod election;
mod incoming;
mod io;
mod large;
mod mailbox;
mod meter;
mod observers;
mod operation;
mod operations;
mod outgoing;
mod relay;
mod reply;
mod request;
mod review;
mod routes;
mod shapes;
mod signal;
mod spin;
mod state;
mod target;
mod tasks;
mod times;
mod wait;
mod wait_timer;
mod wake_queue;

/// What `signal` is built on, in one place so that loom can stand in for it.
mod sync {
    pub use std::sync::atomic::AtomicU8;

    pub use caloris_fabric::Bell;
    pub use crossbeam::sync::{Parker, Unparker};
    pub use parking_lot::Mutex;
}

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use caloris_fabric::{Bell, Endpoint, Events, LinkId, PeerId, Time, Wait};
use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::admission::{charge, try_charge};
pub(crate) use self::batch::Batch;
use self::batch::BatchKey;
pub(crate) use self::channel_end::ChannelEnd;
pub(crate) use self::dispatch::catching;
pub(crate) use self::election::Role;
use self::mailbox::Mailbox;
pub(crate) use self::meter::{Counts, Meter};
pub use self::observers::CallEnd;
pub(crate) use self::observers::{Attachment, Observers};
pub(crate) use self::operation::{Copying, Lease, Operation, TransferOptions};
pub(crate) use self::operations::{Extras, Outcome};
pub(crate) use self::outgoing::CallRequest;
pub(crate) use self::relay::Relay;
pub(crate) use self::reply::PendingReply;
pub(crate) use self::request::RequestState;
pub(crate) use self::routes::{Body, Handler, Route};
pub(crate) use self::state::{Activity, State};
pub(crate) use self::target::Target;
use self::tasks::Tasks;
pub(crate) use self::times::{BOUNDS_US, Summary};
pub(crate) use self::wait::{block_on, call_and_wait, progress, serve};
pub(crate) use self::wait_timer::WaitTimer;
use self::wake_queue::WakeQueue;
use crate::node::{Node, thread_number};

/// Aligned so that two shards share no cache line, and no pair that is fetched together.
#[repr(align(128))]
pub(crate) struct Shard {
    pub node: Arc<Node>,
    pub index: usize,
    pub bell: Bell,
    batch_key: BatchKey,
    pub tasks: Tasks,
    /// Whether its calls get a span, a meter or a hook.
    watches_calls: AtomicBool,
    /// All of the engine's, this one included.
    siblings: OnceLock<Box<[Weak<Shard>]>>,
    mailbox: Mailbox,
    wake_queue: WakeQueue,
    congested_links: Arc<AtomicUsize>,
    state: Mutex<State>,
}

/// A shard's lock. Releasing it sends what was queued, and runs what was deferred.
pub(crate) struct Locked<'a> {
    shard: &'a Shard,
    state: MutexGuard<'a, State>,
}

impl Shard {
    /// One for each endpoint.
    pub fn new_set(node: Node, endpoints: Vec<Endpoint>) -> Box<[Arc<Self>]> {
        let node = Arc::new(node);
        let new = |(index, endpoint): (usize, Endpoint)| {
            Arc::new_cyclic(|own| {
                let bell = endpoint.bell().clone();
                let state = State::new(&node, index, own.clone(), endpoint);
                Self {
                    node: Arc::clone(&node),
                    index,
                    batch_key: BatchKey::new(&node, index),
                    tasks: Tasks::new(bell.clone()),
                    bell,
                    watches_calls: node.settings.watches_calls().into(),
                    siblings: OnceLock::new(),
                    mailbox: Mailbox::default(),
                    wake_queue: WakeQueue::default(),
                    congested_links: state.incoming.congested_links(),
                    state: Mutex::new(state),
                }
            })
        };
        let shards: Box<[_]> = endpoints.into_iter().enumerate().map(new).collect();
        for shard in &shards {
            shard.siblings.get_or_init(|| shards.iter().map(Arc::downgrade).collect());
        }
        shards
    }

    /// The shard of that index. It can be missing only after the engine has closed.
    fn sibling(&self, index: usize) -> Option<Arc<Self>> {
        self.siblings.get()?.get(index)?.upgrade()
    }

    /// The engine's shards, this one included.
    pub fn all(&self) -> impl Iterator<Item = Arc<Self>> {
        (0..self.node.shard_count).filter_map(|index| self.sibling(index))
    }

    pub fn at(self: &Arc<Self>, index: usize) -> Cow<'_, Arc<Self>> {
        let other = if index == self.index { None } else { self.sibling(index) };
        other.map_or(Cow::Borrowed(self), Cow::Owned)
    }

    /// The index of the shard that this thread drives, or else of the one that it keeps to.
    #[inline]
    pub fn index_for_this_thread(&self) -> usize {
        match self.node.shard_count {
            1 => 0,
            count => Batch::current_sibling(self).unwrap_or_else(|| {
                // A simulation must not depend on what other threads have done.
                if self.node.settings.network.is_some() { 0 } else { thread_number() % count }
            }),
        }
    }

    #[inline]
    pub fn for_this_thread(self: &Arc<Self>) -> Cow<'_, Arc<Self>> {
        self.at(self.index_for_this_thread())
    }

    /// This shard's index, unless only another has a link to `peer`.
    pub fn index_for_peer(&self, peer: PeerId) -> usize {
        let is_here = || {
            let now = self.node.now();
            self.node.check_process().is_err()
                || self.lock().io.endpoint.link_to(peer, now).is_some()
        };
        match self.node.shard_count == 1 || is_here() {
            true => self.index,
            false => self.node.directory.find(peer).unwrap_or(self.index),
        }
    }

    #[inline]
    pub fn watches_calls(&self) -> bool {
        self.watches_calls.load(Relaxed)
    }

    /// Returns those that it had, to be dropped outside any lock.
    pub fn set_observers(&self, observers: Observers) -> Option<Arc<Observers>> {
        let is_needed = self.node.settings.watches_calls() || !observers.on_call_end.is_empty();
        self.watches_calls.store(is_needed, Relaxed);
        self.lock().incoming.set_observers((!observers.is_empty()).then(|| Arc::new(observers)))
    }

    pub fn unsent_bytes(&self, link: LinkId) -> usize {
        if self.node.domain.has_forked() { 0 } else { self.lock().io.endpoint.backlog(link) }
    }

    /// Whether any peer has to read some replies before more of its requests run.
    fn has_congestion(&self) -> bool {
        self.congested_links.load(Relaxed) > 0
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        let state = self.state.try_lock().unwrap_or_else(|| self.wait_for_lock());
        Locked { shard: self, state }
    }

    /// In a forked child, the thread that holds the lock does not exist. Only methods that cannot
    /// return an error get this far there.
    #[cold]
    fn wait_for_lock(&self) -> MutexGuard<'_, State> {
        assert!(!self.node.domain.has_forked(), "an engine cannot be used after `fork`");
        self.state.lock()
    }

    /// For a forked child: closes its copies of the descriptors, and runs no user code.
    pub fn disown(self: &Arc<Self>) {
        std::mem::forget(Arc::clone(self));
        if let (Some(mut state), Err(why)) =
            (self.state.try_lock(), self.node.domain.check_process())
        {
            state.io.endpoint.shutdown(&why, &mut Events::new());
        }
    }
}

impl Locked<'_> {
    /// Flushes, and says how long the caller may sleep on the shard's bell.
    pub fn prepare_wait(&mut self, now: Time) -> Wait {
        let shard = self.shard;
        shard.mailbox.close(self);
        let wait = (**self).prepare_wait(now);
        if shard.tasks.prepare_wait() { wait } else { Wait::Busy }
    }

    pub fn finish_wait(&mut self) {
        self.shard.tasks.finish_wait();
        self.io.finish_wait();
    }

    /// Counts a server, or with any other role a runtime, in or out.
    pub fn count_drivers(&mut self, role: Role, change: isize) {
        let state = &mut **self;
        state.election.count_drivers(role, change, state.io.deferred.wakers());
        // A thread that is asleep with the token has to get up.
        state.io.wake_sleepers();
    }

    /// Releases the lock while `work` runs.
    fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.settle();
        MutexGuard::unlocked(&mut self.state, work)
    }

    /// Does what is due before the lock is released.
    #[inline(always)]
    fn settle(&mut self) {
        if self.io.endpoint.needs_flush() || !self.io.deferred.is_empty() {
            self.flush_and_run_deferred();
        }
    }

    #[inline(never)]
    fn flush_and_run_deferred(&mut self) {
        if self.io.endpoint.needs_flush() && !Batch::defers(self.shard) {
            self.io.endpoint.flush();
        }
        if !self.io.deferred.is_empty() {
            let (mut deferred, shard) = (std::mem::take(&mut self.io.deferred), self.shard);
            MutexGuard::unlocked(&mut self.state, || deferred.run(shard));
        }
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    #[inline]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        self.settle();
    }
}
