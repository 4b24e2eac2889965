//! Getting room from a budget for a request, and with it for a large value.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use caloris_bulk::__private::{Charge, Claim, Semaphore};
use futures_util::future::{Either, select};

use super::io::LargeReply;
use super::{RequestState, Shard, WaitTimer, large};
use crate::wire::{Nesting, Resource};
use crate::{Bytes, Error, ErrorKind, RemoteBulk, Result};

/// Waits for `bytes` of a budget, until the request's deadline or cancellation.
pub(super) async fn take_room(
    shard: &Arc<Shard>,
    request: &Arc<RequestState>,
    budget: &Arc<Semaphore>,
    bytes: usize,
) -> Result<Charge> {
    let claim = Claim::new(Some(&request.caller.account), bytes);
    if let Some(charge) = budget.try_acquire(claim.clone()) {
        return Ok(charge);
    }
    if request.envelope.nesting == Nesting::LAST {
        // Waiting could deadlock: what fills the budget may be waiting for this request.
        return Err(Error::new(
            ErrorKind::Overloaded,
            "the peer's `max_buffered_bytes` is used up",
        ));
    }
    shard.node.shares.warn_of_wait(shard.node.now());
    let mut acquire = pin!(budget.acquire(claim));
    let (deadline, served) = (request.envelope.deadline, Some(Arc::clone(request) as _));
    let mut timer = WaitTimer::new(shard, deadline, Some(request), served, Resource::Budget);
    let charge = poll_fn(|cx| match acquire.as_mut().poll(cx) {
        Poll::Ready(charge) => Poll::Ready(Ok(charge)),
        Poll::Pending => timer.poll(Some(request), cx).map(Err),
    });
    charge.await.inspect(|_| timer.finish())
}

/// The first few short requests of each RPC are not charged. That makes the usual call cheaper, and lets
/// one in that would release those which fill the budget.
const FREE_REQUESTS: usize = 8;
const LONGEST_FREE: usize = 1024;

/// Charges a request to the budget for arguments, unless it has a charge. Returns false if it has to wait.
#[inline]
pub(crate) fn try_charge(shard: &Shard, request: &RequestState) -> bool {
    // The route holds the meter, and so does each of its requests.
    if request.envelope.size <= LONGEST_FREE
        && Arc::strong_count(&request.meter) <= 1 + FREE_REQUESTS
    {
        return true;
    }
    let acquire = || {
        let claim = Claim::new(Some(&request.caller.account), request.envelope.cost);
        shard.node.shares.arguments(Nesting::NONE).try_acquire(claim)
    };
    request.is_charged() || acquire().map(|charge| request.set_charge(Box::new(charge))).is_some()
}

/// Waits for what [`try_charge`] could not get.
pub(crate) async fn charge(shard: &Arc<Shard>, request: &Arc<RequestState>) -> Result<()> {
    charge_to(shard, request, shard.node.shares.arguments(request.envelope.nesting)).await
}

/// Holds a request until `budget` has room for its cost, and charges it that.
pub(super) async fn charge_to(
    shard: &Arc<Shard>,
    request: &Arc<RequestState>,
    budget: &Arc<Semaphore>,
) -> Result<()> {
    request.is_held.store(true, Relaxed);
    let charge = take_room(shard, request, budget, request.envelope.cost).await?;
    request.set_charge(Box::new(charge));
    request.is_held.store(false, Relaxed);
    Ok(())
}

/// Pulls a request's large arguments, which stay charged to its caller until it is answered.
///
/// If that stalls, the caller may only be computing. The room goes to others, and the request waits
/// again, which it does until the caller is heard from.
pub(super) async fn fetch_arguments(
    shard: &Arc<Shard>,
    request: &Arc<RequestState>,
    remote: &RemoteBulk,
) -> Result<Bytes> {
    let (shares, envelope) = (&shard.node.shares, &request.envelope);
    loop {
        let claim = Claim::new(Some(&request.caller.account), envelope.size);
        let charge = match shares.arguments(Nesting::NONE).try_acquire(claim) {
            Some(charge) => charge,
            None => {
                take_room(shard, request, shares.arguments(envelope.nesting), envelope.size).await?
            }
        };
        match large::fetch(shard, remote, Some(request), charge).await {
            Ok((bytes, charge)) => {
                request.set_charge(Box::new(charge));
                return Ok(bytes);
            }
            Err(why)
                if why.kind() == ErrorKind::TimedOut
                    && envelope.nesting != Nesting::LAST
                    && shard.node.now() < envelope.deadline => {}
            Err(why) => return Err(why.during("fetching the arguments")),
        }
    }
}

/// A server only claims these lengths, so they get no more than the engine's budget at once.
///
/// If the pull stalls, this side may only have been computing. The room goes to others, and the reply
/// waits again, until its call ends.
pub(super) async fn fetch_reply(shard: &Arc<Shard>, reply: LargeReply) {
    let LargeReply { op, link, remote, ended } = reply;
    let account = shard.lock().incoming.account(link).cloned();
    let claim = Claim { account, amount: remote.len() as usize, is_exempt: false };
    let acquire = pin!(shard.node.shares.fetches.acquire(claim));
    let Either::Right((charge, _)) = select(ended, acquire).await else { return };
    shard.lock().outgoing.on_fetch_admitted(op);
    let bytes = large::fetch(shard, &remote, None, charge).await.map(|(bytes, _)| bytes);
    let state = &mut *shard.lock();
    match bytes {
        Err(why) if why.kind() == ErrorKind::TimedOut => {
            state.outgoing.queue_fetch(op, link, remote, &mut state.io)
        }
        bytes => state.outgoing.end_with_pulled(op, bytes, &mut state.io),
    }
}
