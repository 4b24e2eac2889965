//! Everything that a user can wait for: calls, transfers and timers.
//!
//! An operation is *pending* until [`Operations::end`], which happens exactly once. It is then
//! *ended* until its handle takes the outcome. Without a handle, it is gone as soon as it ends.

use std::any::Any;
use std::sync::Arc;
use std::task::Waker;

use caloris_fabric::__private::Deadlines;
use caloris_fabric::{Time, TransferId};

use super::Lease;
use super::deferred::Deferred;
use crate::Result;
use crate::protocol::{CallPlace, OpId, Serial};
use crate::wire::{PeerShape, Received};

#[derive(Default)]
pub(super) struct Operations {
    /// They are changed in place, which costs less than moving them in and out.
    slots: Vec<Slot>,
    vacant: Vec<usize>,
    deadlines: Deadlines,
    last_serial: Serial,
}

#[derive(Default)]
struct Slot {
    serial: Serial,
    /// Set while it is pending.
    kind: Option<Kind>,
    handle: Handle,
    waker: Option<Waker>,
    /// Set while it is ended.
    outcome: Option<Outcome>,
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    /// It is only waiting for its deadline. A call is, too, until the client has placed it.
    Timer,
    Transfer(TransferId),
    Call(CallPlace),
    /// A task ends it.
    Relay,
}

/// What dropping its handle does to a pending operation.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Handle {
    Cancels,
    Detaches,
    /// That has happened.
    #[default]
    Dropped,
}

pub(crate) struct Outcome {
    /// Empty unless it is a call's reply.
    pub value: Result<Received>,
    pub extras: Option<Box<Extras>>,
}

/// What few replies come with.
#[derive(Default)]
pub(crate) struct Extras {
    /// The call, if the peer keeps something for it until it is released.
    pub(super) held: Option<(OpId, CallPlace)>,
    /// The same, of a call that a task has made and passes on.
    pub lease: Option<Lease>,
    /// The channel that has opened, which is then the reply.
    pub channel: Option<Box<dyn Any + Send>>,
    /// The shape that the reply is written in, unless that is this side's own.
    pub shape: Option<Arc<PeerShape>>,
}

impl Outcome {
    pub fn of(result: Result<()>) -> Self {
        Self { value: result.map(|()| Received::empty()), extras: None }
    }
}

impl Operations {
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub fn last_serial(&self) -> Serial {
        self.last_serial
    }

    #[inline(always)]
    pub fn begin(&mut self, kind: Kind, handle: Handle, deadline: Time) -> OpId {
        self.last_serial.0 += 1;
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[index];
        (slot.serial, slot.kind, slot.handle) = (self.last_serial, Some(kind), handle);
        self.deadlines.set(index, deadline);
        OpId { serial: self.last_serial, index }
    }

    #[cold]
    fn grow(&mut self) -> usize {
        self.slots.push(Slot::default());
        self.slots.len() - 1
    }

    /// Forgets a pending operation that nobody waits for.
    pub fn abandon(&mut self, op: OpId) {
        self.slots[op.index].kind = None;
        self.deadlines.set(op.index, Time::NEVER);
        self.vacant.push(op.index);
    }

    /// `None` unless it is pending.
    pub fn kind(&self, op: OpId) -> Option<Kind> {
        self.slots.get(op.index).filter(|slot| slot.serial == op.serial)?.kind
    }

    /// For a pending operation.
    #[inline]
    pub fn set_kind(&mut self, op: OpId, kind: Kind) {
        self.slots[op.index].kind = Some(kind);
    }

    /// Ends a pending operation.
    #[inline(always)]
    pub fn end(
        &mut self,
        op: OpId,
        value: Result<Received>,
        extras: Option<Box<Extras>>,
        out: &mut Deferred,
    ) {
        let slot = &mut self.slots[op.index];
        slot.kind.take().expect("an operation ends once");
        self.deadlines.set(op.index, Time::NEVER);
        if slot.handle == Handle::Dropped {
            value.err().into_iter().for_each(warn_of_lost_call);
            return self.vacant.push(op.index);
        }
        if let Some(waker) = slot.waker.take() {
            out.wakers().push(waker);
        }
        // There was none, and saying so spares the code to drop it.
        std::mem::forget(slot.outcome.replace(Outcome { value, extras }));
    }

    /// For an operation that has a handle.
    #[inline]
    pub fn has_ended(&self, op: OpId) -> bool {
        self.slots[op.index].kind.is_none()
    }

    /// Takes the outcome of an operation that has ended, which uses its handle up.
    #[inline(always)]
    pub fn take(&mut self, op: OpId) -> Outcome {
        self.vacant.push(op.index);
        self.slots[op.index].outcome.take().expect("the caller checked")
    }

    /// Whom a pending operation wakes. Clone and drop wakers outside the lock.
    pub fn waker(&mut self, op: OpId) -> &mut Option<Waker> {
        &mut self.slots[op.index].waker
    }

    /// The handle of a pending operation has gone. Returns what it was to do then.
    pub fn drop_handle(&mut self, op: OpId) -> Handle {
        std::mem::take(&mut self.slots[op.index].handle)
    }

    pub fn pending(&self) -> impl Iterator<Item = (OpId, Kind)> {
        let slots = self.slots.iter().enumerate();
        slots.filter_map(|(index, slot)| Some((OpId { serial: slot.serial, index }, slot.kind?)))
    }

    /// A pending operation whose deadline has come.
    #[inline(always)]
    pub fn pop_expired(&mut self, now: Time) -> Option<OpId> {
        let index = self.deadlines.pop_expired(now)?;
        Some(OpId { serial: self.slots[index].serial, index })
    }

    pub fn next_deadline(&mut self, now: Time) -> Time {
        self.deadlines.wake_time(now)
    }
}

/// Only a one-way call goes on without its handle. Of one that has left, the client tells.
#[cold]
fn warn_of_lost_call(why: crate::Error) {
    if !why.may_have_run() {
        tracing::warn!(%why, "a one-way call is lost");
    }
}
