//! Everything that a user can wait for: calls, transfers and timers.
//!
//! An operation ends exactly once, through [`Core::complete`]. Its slot is freed when its handle
//! has gone and the peer is done with it too, so a late reply can never meet another call.

use std::task::Waker;

use caloris_bulk::Memory;
use caloris_fabric::{self as fabric, Time, TransferId};

use super::calls::CallState;
use super::{Core, Phase, Ticket};
use crate::codec::Encoded;
use crate::{Error, Result};

/// An operation's place in the order in which they began. It is never used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpId {
    pub(super) index: usize,
    pub(super) serial: Serial,
}

pub(super) struct Op {
    pub serial: Serial,
    pub began: Time,
    pub activity: Activity,
    pub outcome: Outcome,
    pub has_handle: bool,
    waker: Option<Waker>,
}

/// What the engine or a peer still does for an operation.
pub(super) enum Activity {
    Nothing,
    Timer,
    Transfer(TransferId),
    Call(CallState),
}

pub(super) enum Outcome {
    Pending,
    Succeeded(Encoded),
    Failed(Error),
    Collected,
}

impl Op {
    #[inline]
    pub fn is_pending(&self) -> bool {
        matches!(self.outcome, Outcome::Pending)
    }

    pub fn holds_up_shutdown(&self, mark: Serial) -> bool {
        match &self.activity {
            Activity::Call(call) if call.is_one_way => true,
            Activity::Call(_) | Activity::Transfer(_) => self.is_pending() && self.serial <= mark,
            Activity::Nothing | Activity::Timer => false,
        }
    }
}

impl Core {
    /// Whether an operation may begin.
    #[inline]
    pub(super) fn may_begin(
        &self,
        parent: Option<&Ticket>,
        deadline: Time,
        now: Time,
    ) -> Result<()> {
        if self.phase == Phase::Closed {
            Err(Error::shut_down())
        } else if parent.is_some_and(Ticket::is_cancelled) {
            Err(Error::cancelled())
        } else if deadline <= now {
            Err(Error::timed_out())
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        activity: Activity,
        deadline: Time,
        parent: Option<&Ticket>,
        now: Time,
    ) -> OpId {
        self.last_serial.0 += 1;
        let serial = self.last_serial;
        let index = self.ops.insert(Op {
            serial,
            began: now,
            activity,
            outcome: Outcome::Pending,
            has_handle: true,
            waker: None,
        });
        self.deadlines.set(index, deadline);
        self.wake_by(deadline);
        let id = OpId { index, serial };
        if let Some(parent) = parent {
            self.adopt(parent, id);
        }
        id
    }

    /// A timer succeeds at its deadline, and fails if its parent is cancelled first.
    pub fn begin_timer(
        &mut self,
        deadline: Time,
        parent: Option<&Ticket>,
        now: Time,
    ) -> Result<OpId> {
        self.may_begin(parent, Time::NEVER, now)?;
        Ok(self.begin(Activity::Timer, deadline, parent, now))
    }

    /// Returns `None` if the transfer is done already.
    pub fn begin_transfer<M: Memory>(
        &mut self,
        transfer: &caloris_bulk::Transfer<M>,
        deadline: Time,
        parent: Option<&Ticket>,
        now: Time,
    ) -> Result<Option<OpId>> {
        self.may_begin(parent, deadline, now)?;
        Ok(transfer.start(&mut self.endpoint, now)?.map(|transfer| {
            let id = self.begin(Activity::Transfer(transfer), deadline, parent, now);
            self.transfers.insert(transfer, id);
            id
        }))
    }

    pub(super) fn end_transfer(
        &mut self,
        transfer: TransferId,
        result: &Result<(), fabric::Error>,
    ) {
        if let Some(id) = self.transfers.remove(&transfer) {
            self.ops[id.index].activity = Activity::Nothing;
            self.complete(
                id.index,
                result.clone().map(|()| Encoded::default()).map_err(Error::from),
            );
        }
    }

    pub fn is_pending(&self, id: OpId) -> bool {
        self.ops.get(id.index).is_some_and(|op| op.serial == id.serial && op.is_pending())
    }

    /// Ends the operation, unless it has ended, and frees its slot if nobody needs it.
    #[inline(always)]
    pub(super) fn complete(&mut self, index: usize, result: Result<Encoded>) {
        let op = &mut self.ops[index];
        if op.is_pending() {
            op.outcome = result.map_or_else(Outcome::Failed, Outcome::Succeeded);
            if let Some(waker) = op.waker.take() {
                self.later.wakers.push(waker);
            }
            self.deadlines.set(index, Time::NEVER);
        }
        self.free_if_unneeded(index);
    }

    #[inline(always)]
    pub(super) fn free_if_unneeded(&mut self, index: usize) {
        let op = &self.ops[index];
        if !op.has_handle && matches!(op.activity, Activity::Nothing) {
            self.free(index);
        }
    }

    #[inline]
    fn free(&mut self, index: usize) {
        // A large reply's buffer may have to be unpinned.
        if let Outcome::Succeeded(reply) = self.ops.remove(index).outcome
            && reply.len() > super::MAX_INLINE
        {
            self.later.discard(reply);
        }
    }

    /// Ends a pending operation early, and stops the work that is done for it.
    pub(super) fn abort(&mut self, index: usize, mut why: Error) {
        let op = &mut self.ops[index];
        match op.activity {
            Activity::Call(_) => why = why.ran(self.withdraw_call(index)),
            Activity::Transfer(transfer) => {
                op.activity = Activity::Nothing;
                self.transfers.remove(&transfer);
                self.endpoint.cancel(transfer);
            }
            Activity::Timer | Activity::Nothing => op.activity = Activity::Nothing,
        }
        self.complete(index, Err(why));
    }

    pub(super) fn fail_all(&mut self, why: &Error) {
        let pending = self.ops.iter().filter(|(_, op)| op.is_pending());
        for index in pending.map(|(index, _)| index).collect::<Vec<_>>() {
            self.abort(index, why.clone());
        }
    }

    /// Ends the operations whose deadline has come, and returns whether there were any.
    #[inline(always)]
    pub fn expire(&mut self, now: Time) -> bool {
        let mut has_expired = false;
        while let Some(index) = self.deadlines.pop_expired(now) {
            has_expired = true;
            self.time_out(index);
        }
        has_expired
    }

    #[inline(never)]
    fn time_out(&mut self, index: usize) {
        if let Activity::Timer = self.ops[index].activity {
            self.ops[index].activity = Activity::Nothing;
            self.complete(index, Ok(Encoded::default()));
        } else {
            self.abort(index, Error::timed_out());
        }
    }

    /// Whether a call or a transfer is under way.
    pub fn expects_answer(&self) -> bool {
        self.sent_calls > 0 || !self.transfers.is_empty()
    }

    pub fn next_deadline(&mut self) -> Time {
        self.deadlines.earliest()
    }

    /// Whether the peer keeps memory exposed for this call until its handle is let go.
    #[inline]
    pub fn is_lease(&self, id: OpId) -> bool {
        matches!(&self.ops[id.index].activity, Activity::Call(call) if call.is_lease())
    }

    #[inline]
    pub fn has_ended(&self, id: OpId) -> bool {
        !self.ops[id.index].is_pending()
    }

    /// Takes the result of an operation that has ended. Unless it is a lease, that uses the handle up.
    #[inline(always)]
    pub fn collect(&mut self, id: OpId) -> Result<Encoded> {
        self.ops[id.index].has_handle = self.is_lease(id);
        let outcome = std::mem::replace(&mut self.ops[id.index].outcome, Outcome::Collected);
        self.free_if_unneeded(id.index);
        match outcome {
            Outcome::Succeeded(reply) => {
                self.spares.take_from_thread();
                Ok(reply)
            }
            Outcome::Failed(error) => Err(error),
            _ => unreachable!("a handle collects once, at the end"),
        }
    }

    /// Whether the pending operation will wake `waker` already.
    #[inline]
    pub fn will_wake(&self, id: OpId, waker: &Waker) -> bool {
        self.ops[id.index].waker.as_ref().is_some_and(|known| known.will_wake(waker))
    }

    /// Returns the waker that it replaces, to be dropped outside the lock.
    #[inline]
    pub fn set_waker(&mut self, id: OpId, waker: Waker) -> Option<Waker> {
        self.ops[id.index].waker.replace(waker)
    }

    /// The handle has gone. Returns its waker, to be dropped outside the lock.
    pub fn let_go(&mut self, id: OpId) -> Option<Waker> {
        let op = &mut self.ops[id.index];
        let waker = op.waker.take();
        op.has_handle = false;
        match &op.activity {
            Activity::Call(call) if call.outlives_handle => {}
            _ if op.is_pending() => self.abort(id.index, Error::cancelled()),
            _ => {
                self.release_reply(id.index);
                self.free_if_unneeded(id.index);
            }
        }
        waker
    }
}
