//! Driving one shard: holding its token, and the step that is repeated.

use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use caloris_fabric::__private::Lookout;
use caloris_fabric::{Events, Time};
use parking_lot::MutexGuard;

use super::deferred::Deferred;
use super::dispatch::perform;
use super::io::Work;
use super::request::Arrival;
use super::signal::Signal;
use super::spin::SpinPolicy;
use super::{Batch, Locked, Role, Shard};
use crate::node::WaitStrategy;

/// What a shard's driver works with. It is kept, so that a step allocates nothing.
pub(super) struct DriverState {
    events: Events,
    work: Vec<Work>,
    deferred: Deferred,
    pub lookout: Lookout,
    pub spin: SpinPolicy,
    /// When a thread that only waits here next looks after the other shards.
    pub next_round: Time,
}

/// Held by a thread that would drive a shard. If no other does, this one gets the [`DriverState`];
/// otherwise it can stand by. It has to [leave](Self::leave), which hands over.
pub(super) struct DriverGuard<'a> {
    pub shard: &'a Arc<Shard>,
    /// This thread's, once it has stood by.
    signal: Option<Rc<Signal>>,
    pub role: Role,
    pub state: Option<Box<DriverState>>,
    must_leave: bool,
}

impl DriverState {
    pub fn new(strategy: WaitStrategy) -> Box<Self> {
        let (events, work, deferred, lookout, next_round) = Default::default();
        let spin = SpinPolicy::new(strategy);
        Box::new(Self { events, work, deferred, lookout, spin, next_round })
    }

    /// Does what a poll has left to do without the lock.
    #[inline(always)]
    fn run(&mut self, shard: &Arc<Shard>, now: Time) {
        for (position, work) in self.work.iter_mut().enumerate() {
            // The handlers before this one may have taken a while.
            let now = if position == 0 { now } else { shard.node.now() };
            perform(shard, work, &self.events, now);
        }
        self.work.clear();
        if !self.deferred.is_empty() {
            self.deferred.run(shard);
        }
        if shard.tasks.has_runnable() {
            shard.tasks.run_runnable();
        }
    }
}

impl<'a> DriverGuard<'a> {
    pub fn new(shard: &'a Arc<Shard>, role: Role) -> Self {
        Self { shard, signal: None, role, state: None, must_leave: false }
    }

    /// Returns whether this thread drives now. It stops if a server has come.
    #[inline(always)]
    pub fn try_drive(&mut self, locked: &mut Locked<'_>) -> bool {
        if self.state.is_none() {
            self.state = locked.election.try_take(self.role);
            self.must_leave |= self.state.is_some();
        } else if !locked.election.may_drive(self.role) {
            self.make_way(locked);
        }
        self.state.is_some()
    }

    #[cold]
    fn make_way(&mut self, locked: &mut Locked<'_>) {
        self.leave(locked);
    }

    /// Has `waker`, which raises the thread's signal, woken when the thread could drive.
    pub fn stand_by(&mut self, locked: &mut Locked<'_>, signal: &Rc<Signal>, waker: Waker) {
        locked.election.stand_by(self.role, self.signal.insert(Rc::clone(signal)), waker);
        self.must_leave = true;
    }

    /// One turn of the shard, if this thread drives it. Returns whether anything happened.
    ///
    /// It may leave wakers in the lock's [`Deferred`], if they are better run without the token.
    #[inline(always)]
    pub fn step(&mut self, locked: &mut Locked<'_>, now: Time) -> bool {
        let (Some(state), shard) = (&mut self.state, self.shard) else { return false };
        let has_mail = shard.mailbox.is_open() && shard.mailbox.deliver(locked);
        let has_worked = locked.poll(now, &mut state.events, &mut state.work) | has_mail;
        // A thread that is woken may take this CPU, and had better find the token free.
        let wakes_now = |locked: &Locked<'_>| {
            !locked.io.deferred.is_empty()
                && (self.role == Role::Server || !locked.election.has_standby())
        };
        if state.work.is_empty() && !shard.tasks.has_runnable() && !wakes_now(locked) {
            return has_worked;
        }
        shard.mailbox.close(locked);
        if !locked.io.deferred.is_empty() {
            std::mem::swap(&mut locked.io.deferred, &mut state.deferred);
        }
        if locked.io.endpoint.needs_flush() {
            locked.io.endpoint.flush();
        }
        if let Some(Work::Serve(Arrival { envelope, .. })) = state.work.last() {
            locked.last_request = Some((envelope.link, envelope.call));
        }
        locked.is_working = !state.work.is_empty();
        let batch = Batch::begin(shard);
        MutexGuard::unlocked(&mut locked.state, || state.run(shard, now));
        locked.is_working = false;
        batch.end_locked();
        if locked.io.endpoint.needs_flush() {
            locked.io.endpoint.flush();
        }
        true
    }

    /// Frees the token, for a thread that will try again at once.
    #[inline(always)]
    pub fn pause(&mut self, locked: &mut Locked<'_>) {
        if let Some(state) = self.state.take() {
            self.shard.mailbox.close(locked);
            // An event loop that sleeps meanwhile has to prepare its wait afresh.
            locked.io.wake_sleepers();
            locked.election.put_back(state);
        }
    }

    /// Frees the token, and tells whoever may want it.
    #[inline(always)]
    pub fn leave(&mut self, locked: &mut Locked<'_>) {
        self.pause(locked);
        let state = &mut **locked;
        state.election.leave(self.signal.as_deref(), state.io.deferred.wakers());
        self.must_leave = false;
    }
}

impl Drop for DriverGuard<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.must_leave {
            self.make_way(&mut self.shard.lock());
        }
    }
}
