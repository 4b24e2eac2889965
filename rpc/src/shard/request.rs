//! A peer's request, on its way to its handler and while that works on it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use caloris_bulk::__private::Account;
use caloris_fabric::{PeerId, PeerInfo, Time};
use parking_lot::Mutex;

use super::context::Context;
use super::deferred::Deferred;
use super::{Meter, Route, Shard};
use crate::node::Served;
use crate::protocol::{Envelope, OpId, Owned};
use crate::wire::{Features, Kept, PeerShape, Provider, Resource};
use crate::{Error, RemoteBulk};

/// A request that has been admitted, and whose handler has not started.
pub(super) struct Arrival {
    pub route: Arc<Route>,
    pub envelope: Envelope,
    /// A request for an inline handler gets by without one, and so without allocating.
    pub state: Option<Arc<RequestState>>,
    pub arguments: Arguments,
}

pub(super) enum Arguments {
    /// In the message at this index of the step's events.
    InEvent(usize),
    Kept(Box<Kept>),
    /// Still in the caller's memory.
    Remote(Box<RemoteBulk>),
    /// The caller gave up before the request had a state to say so.
    Withdrawn,
}

/// The peer of one link.
pub(crate) struct Caller {
    pub peer: Arc<PeerInfo>,
    pub account: Arc<Account>,
    pub(super) shard: Weak<Shard>,
}

/// A request that outlasts the step in which it arrived. It must get exactly one response.
pub(crate) struct RequestState {
    pub envelope: Envelope,
    pub caller: Arc<Caller>,
    pub(super) meter: Arc<Meter>,
    pub context: Option<Arc<Context>>,
    /// The engine that serves it.
    engine: PeerId,
    /// What it takes of a budget until it is answered.
    charge: Mutex<Option<Owned>>,
    is_charged: AtomicBool,
    /// It waits for room, so it is dropped if its caller goes, even if it is one-way.
    pub(super) is_held: AtomicBool,
    is_cancelled: AtomicBool,
    /// `None` once it is answered, or its caller has gone. No other lock is taken under this one.
    attached: Mutex<Option<Attached>>,
}

#[derive(Default)]
struct Attached {
    /// What was begun through the request, and is cancelled with it.
    children: Vec<Child>,
    /// What its reply is to lend.
    lent: Vec<Owned>,
}

#[derive(Clone, Copy)]
pub(super) struct Child {
    pub shard: usize,
    pub op: OpId,
}

impl Arrival {
    /// Moves it out of a step's list of work, in which an empty shell stays.
    pub fn take(&mut self) -> Self {
        let arguments = std::mem::replace(&mut self.arguments, Arguments::Withdrawn);
        Self { route: Arc::clone(&self.route), state: self.state.take(), arguments, ..*self }
    }
}

impl Arguments {
    /// Makes them independent of the step's events, where they are `in_event`.
    pub fn detach(&mut self, in_event: &[u8]) {
        if let Self::InEvent(_) = self {
            *self = Self::Kept(Box::new(Kept::copy(in_event)));
        }
    }
}

impl RequestState {
    #[inline]
    pub(super) fn new(
        route: &Route,
        envelope: Envelope,
        caller: &Arc<Caller>,
        engine: PeerId,
        context: Option<Arc<Context>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            envelope,
            caller: Arc::clone(caller),
            meter: Arc::clone(&route.meter),
            context,
            engine,
            charge: Mutex::new(None),
            is_charged: AtomicBool::new(false),
            is_held: AtomicBool::new(false),
            is_cancelled: AtomicBool::new(false),
            attached: Mutex::new(Some(Attached::default())),
        })
    }

    /// Nothing outlasts the request that it is done for.
    #[inline]
    pub fn deadline_within(parent: Option<&Self>, timeout: Option<Duration>, now: Time) -> Time {
        let inherited = parent.map_or(Time::NEVER, |parent| parent.envelope.deadline);
        timeout.map_or(Time::NEVER, |timeout| now + timeout).min(inherited)
    }

    pub(super) fn argument_shape(&self) -> Option<Arc<PeerShape>> {
        self.context.as_ref()?.argument_shape.as_ref().map(|(_, shape)| Arc::clone(shape))
    }

    pub fn name(&self) -> (&str, Provider) {
        (&self.meter.rpc, self.meter.id.provider)
    }

    /// Tells the hooks that it has ended.
    pub(super) fn report_end(&self, shard: &Shard, error: Option<&Error>) {
        self.context.iter().for_each(|context| context.report_end(shard, self, error));
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    /// Replaces what it takes of a budget. Only while it is open.
    pub(super) fn set_charge(&self, charge: Owned) {
        let _old = self.charge.lock().replace(charge);
        self.is_charged.store(true, Relaxed);
    }

    pub(super) fn is_charged(&self) -> bool {
        self.is_charged.load(Relaxed)
    }

    /// Gives that back. It wakes only the engine's own tasks, so a shard's lock may be held.
    #[inline]
    pub(super) fn drop_charge(&self) {
        if self.is_charged.load(Relaxed) {
            let _old = self.charge.lock().take();
        }
    }

    /// Keeps `thing` until the caller lets go of the reply. If it is too late, that is dropped.
    pub fn lend(&self, thing: Owned) {
        let mut attached = self.attached.lock();
        let Some(Attached { lent, .. }) = &mut *attached else { return drop((attached, thing)) };
        lent.push(thing);
    }

    /// Has `child`, an operation of `engine`, cancelled with the request. Returns false if the
    /// request is cancelled already. `is_pending` knows the operations of the child's shard.
    pub(super) fn adopt(
        &self,
        engine: PeerId,
        child: Child,
        is_pending: impl Fn(OpId) -> bool,
    ) -> bool {
        if let Some(Attached { children, .. }) = &mut *self.attached.lock()
            && engine == self.engine
        {
            if children.len() == children.capacity() {
                children.retain(|old| old.shard != child.shard || is_pending(old.op));
                children.reserve(children.len());
            }
            children.push(child);
        }
        !self.is_cancelled()
    }

    pub(super) fn cancel(&self, deferred: &mut Deferred) {
        self.is_cancelled.store(true, Relaxed);
        if let Some(Attached { children, .. }) = &mut *self.attached.lock() {
            children.drain(..).for_each(|child| deferred.cancel(child));
        }
    }

    /// Returns what it was to lend. Nothing can be attached afterwards.
    #[inline]
    pub(super) fn finish(&self) -> Vec<Owned> {
        self.attached.lock().take().map_or_else(Vec::new, |attached| attached.lent)
    }
}

impl Served for RequestState {
    fn account(&self) -> &Arc<Account> {
        &self.caller.account
    }

    fn deadline(&self) -> Time {
        self.envelope.deadline
    }

    #[inline]
    fn span(&self) -> Option<&tracing::Span> {
        self.context.as_ref()?.span()
    }

    fn tell_waiting(&self, resource: Option<Resource>) {
        let can_hear = Features(self.caller.peer.features).has(Features::WAIT_NOTICES);
        if let Some(shard) = self.caller.shard.upgrade().filter(|_| can_hear) {
            let state = &mut *shard.lock();
            state.incoming.tell_waiting(self, resource, &mut state.io);
        }
    }
}
