//! The handle through which a future or a thread waits for one of a shard's operations.

use std::sync::Arc;
use std::task::{Context, Poll};

use caloris_bulk::{Memory, Transfer};
use caloris_fabric::Time;

use super::{Batch, CallRequest, Extras, Locked, Outcome, RequestState, Shard, large, wait};
use crate::node::{Serving, is_worker};
use crate::protocol::{CallPlace, OpId};
use crate::wire::Payload;
use crate::{Error, Result};

/// A longer pull is left to the driver, which lets messages pass between its steps.
const LONGEST_DIRECT_PULL: u64 = 64 << 10;
/// So much may be copied directly between two polls. Each pull counts as at least a page, so that a
/// task that pulls in a loop does not keep the driver for ever.
const DIRECT_PER_POLL: u64 = 256 << 10;

/// Dropping it gives the operation up. `H` is what leads to its shard.
pub(crate) struct Operation<H: AsRef<Shard> = Arc<Shard>> {
    pub holder: H,
    phase: Phase,
}

enum Phase {
    Running {
        op: OpId,
        has_waker: bool,
    },
    /// It ended as it began, without a slot.
    Ended(Result<()>),
    Taken,
}

/// While it lives, the peer keeps what a call's reply lends.
pub(crate) struct Lease {
    shard: Arc<Shard>,
    op: OpId,
    place: CallPlace,
}

pub(crate) struct TransferOptions<'a> {
    pub deadline: Time,
    pub parent: Option<&'a RequestState>,
    pub copying: Copying,
}

/// When the thread that starts a pull does the copying, if the peer's memory allows it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copying {
    Never,
    /// It is about to wait anyway, but may be the driver.
    IfShortOrWorker,
    Always,
}

/// Starts a call, and returns the shard still locked.
#[inline(always)]
pub(super) fn start_call<'a>(
    shard: &'a Shard,
    call: CallRequest<'_>,
    sends_at_once: bool,
) -> Result<(Locked<'a>, OpId, Time)> {
    shard.node.check_process()?;
    let mut large = large::expose_if_large(&shard.node, call.arguments, call.options)?;
    let (now, mut locked) = (shard.node.now(), shard.lock());
    let state = &mut *locked;
    state.io.sends_at_once = sends_at_once;
    let started = state.outgoing.start_call(&call, &mut large, now, &mut state.io);
    state.io.sends_at_once = false;
    state.io.wake_by(state.next_probe);
    // What was long has been taken out, so this drops nothing of the user's.
    *call.arguments = Payload::default();
    started.map(|op| (locked, op, now))
}

impl Operation {
    pub fn timer(shard: &Arc<Shard>, deadline: Time, parent: Option<&RequestState>) -> Self {
        let start = |()| {
            let state = &mut *shard.lock();
            state.outgoing.start_timer(deadline, parent, &mut state.io).map(Some)
        };
        Self::new(Arc::clone(shard), shard.node.check_process().and_then(start))
    }

    /// Starts it on `shard`, or on the one that has a link to the memory's owner.
    pub fn transfer<M: Memory>(
        shard: &Arc<Shard>,
        transfer: &mut Transfer<M>,
        options: TransferOptions<'_>,
    ) -> Self {
        let index = transfer.owner().map_or(shard.index, |owner| shard.index_for_peer(owner));
        let shard = shard.at(index).into_owned();
        let started = start_transfer(&shard, transfer, options);
        Self::new(shard, started)
    }
}

/// Returns `None` if the transfer is done already.
fn start_transfer<M: Memory>(
    shard: &Shard,
    transfer: &mut Transfer<M>,
    TransferOptions { deadline, parent, copying }: TransferOptions<'_>,
) -> Result<Option<OpId>> {
    shard.node.check_process()?;
    let (mut now, mut locked) = (shard.node.now(), shard.lock());
    locked.outgoing.check(parent, deadline, now)?;
    let is_short = |len| len <= LONGEST_DIRECT_PULL && locked.copied_directly < DIRECT_PER_POLL;
    if let Some((owner, len)) = transfer.source()
        && copying != Copying::Never
        && (is_short(len) || copying == Copying::Always || is_worker())
        && let Some(reader) = locked.io.endpoint.reader(owner, now)
    {
        locked.copied_directly += len.max(4 << 10);
        drop(locked);
        let is_wanted = |now| now < deadline && !parent.is_some_and(RequestState::is_cancelled);
        while is_wanted(now) && transfer.read_step(&reader)? {
            if transfer.is_done() {
                return Ok(None);
            }
            now = shard.node.now();
        }
        locked = shard.lock();
    }
    let state = &mut *locked;
    let of_request = parent.map(|it| Arc::clone(&it.caller.account)).or_else(Serving::account);
    of_request.iter().for_each(|account| transfer.came_from(account.peer.id));
    let account = |link| of_request.or_else(|| state.incoming.account(link).cloned());
    state.outgoing.start_transfer(transfer, deadline, parent, now, account, &mut state.io)
}

impl<H: AsRef<Shard>> Operation<H> {
    /// `None` is an operation that has succeeded already.
    #[inline(always)]
    pub fn new(holder: H, started: Result<Option<OpId>>) -> Self {
        let phase = match started {
            Ok(Some(op)) => Phase::Running { op, has_waker: false },
            other => Phase::Ended(other.map(drop)),
        };
        Self { holder, phase }
    }

    #[inline(always)]
    pub fn call(holder: H, call: CallRequest<'_>) -> Self {
        let shard = holder.as_ref();
        let started = start_call(shard, call, !Batch::is_open(shard)).map(|(_, op, _)| Some(op));
        Self::new(holder, started)
    }

    /// Gives it up, and makes it one that could not begin.
    pub fn refused(mut self, why: Error) -> Self {
        if let Phase::Running { op, .. } =
            std::mem::replace(&mut self.phase, Phase::Ended(Err(why)))
        {
            give_up(self.holder.as_ref(), op);
        }
        self
    }

    /// Ends it as its deadline would.
    pub fn time_out(&self) {
        if let Phase::Running { op, .. } = self.phase {
            let state = &mut *self.holder.as_ref().lock();
            state.outgoing.time_out(op, &mut state.io);
        }
    }

    /// The error, if it could not even begin.
    pub fn refusal(&self) -> Option<Error> {
        let Phase::Ended(Err(error)) = &self.phase else { return None };
        Some(error.clone())
    }

    #[inline(always)]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Outcome> {
        let Phase::Running { op, has_waker } = &mut self.phase else {
            return Poll::Ready(self.take_early_end());
        };
        let (op, shard) = (*op, self.holder.as_ref());
        if let Err(forked) = shard.node.check_process() {
            return Poll::Ready(Outcome::of(Err(forked)));
        }
        // Wakers are the user's code, so they are cloned and dropped outside the lock.
        let mut waker = (!std::mem::replace(has_waker, true)).then(|| cx.waker().clone());
        loop {
            let mut locked = shard.lock();
            let operations = &mut locked.outgoing.operations;
            if operations.has_ended(op) {
                self.phase = Phase::Taken;
                return Poll::Ready(operations.take(op));
            }
            let known = operations.waker(op);
            if waker.is_some() {
                std::mem::swap(known, &mut waker);
                return Poll::Pending;
            }
            if known.as_ref().is_some_and(|known| known.will_wake(cx.waker())) {
                return Poll::Pending;
            }
            drop(locked);
            waker = Some(cx.waker().clone());
        }
    }

    /// For operations whose answer is empty.
    pub fn poll_done(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(cx).map(|outcome| outcome.value.map(drop))
    }

    /// Blocks until it ends, driving `shard`, which is its own, unless another thread does.
    /// If waiting is not allowed, that is an error, and the operation goes on.
    pub fn wait(&mut self, shard: fn(&H) -> &Arc<Shard>) -> Result<Outcome> {
        let Phase::Running { op, .. } = self.phase else { return Ok(self.take_early_end()) };
        let outcome = wait::for_operation(shard(&self.holder), op)?;
        self.phase = Phase::Taken;
        Ok(outcome)
    }

    fn take_early_end(&mut self) -> Outcome {
        match std::mem::replace(&mut self.phase, Phase::Taken) {
            Phase::Ended(result) => Outcome::of(result),
            _ => panic!("a future was polled after it had ended"),
        }
    }

    pub fn has_ended(&self) -> bool {
        let Phase::Running { op, .. } = self.phase else { return true };
        self.holder.as_ref().lock().outgoing.operations.has_ended(op)
    }
}

impl<H: AsRef<Shard>> Drop for Operation<H> {
    #[inline]
    fn drop(&mut self) {
        if let Phase::Running { op, .. } = self.phase {
            give_up(self.holder.as_ref(), op);
        }
    }
}

fn give_up(shard: &Shard, op: OpId) {
    if !shard.node.domain.has_forked() {
        let mut locked = shard.lock();
        let state = &mut *locked;
        let leftovers = state.outgoing.drop_handle(op, &mut state.io);
        drop((locked, leftovers));
    }
}

impl Lease {
    /// Takes that of a reply which `shard` gave, if it lends anything.
    pub fn take(extras: &mut Extras, shard: &Arc<Shard>) -> Option<Self> {
        let own =
            extras.held.take().map(|(op, place)| Self { shard: Arc::clone(shard), op, place });
        own.or(extras.lease.take())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.shard.node.domain.has_forked() {
            let state = &mut *self.shard.lock();
            state.outgoing.release(self.op, self.place, &mut state.io);
        }
    }
}
