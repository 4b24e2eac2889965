//! From an admitted request to its handler. Nothing here runs under the shard's lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use caloris_bulk::__private::Claim;
use caloris_fabric::__private::catch_panic;
use caloris_fabric::{Events, Time};

use super::io::{LargeReply, Work};
use super::meter::Timing;
use super::reply::Answering;
use super::request::{Arguments, Arrival};
use super::review::review_shares;
use super::{Body, PendingReply, Shard, admission};
use crate::node::Serving;
use crate::protocol::Output;
use crate::wire::{Input, Kept, Message, Nesting, Payload, Received};
use crate::{Error, ErrorKind, Result};

/// Where a request is being served.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Driver,
    Pool,
}

/// Turns a panic of the user's code into an error for the caller.
#[inline(always)]
pub(crate) fn catching<T>(run: impl FnOnce() -> T) -> Result<T> {
    catch_panic("the handler", run).map_err(|report| Error::panicked(report).after_running())
}

/// Does one piece of the work that a poll left to the driver.
#[inline(never)]
pub(super) fn perform(shard: &Arc<Shard>, work: &mut Work, events: &Events, now: Time) {
    let _ = catch_panic("serving a request", || dispatch(shard, work, events, now));
}

#[inline(always)]
fn dispatch(shard: &Arc<Shard>, work: &mut Work, events: &Events, now: Time) {
    match work {
        Work::Serve(arrival) => {
            // A request that has a context never has its arguments there.
            let Arguments::InEvent(index) = arrival.arguments else {
                return serve_in_full(shard, arrival, now, Place::Driver);
            };
            let (_, message) = events.message(index).expect("the request came from there");
            serve(shard, arrival, &message[Message::REQUEST_HEADER..], now, Place::Driver, false);
        }
        Work::LinkClosed(peer) => {
            if shard.node.directory.confirm_removal(*peer) {
                shard.node.hooks.report_gone(*peer);
            }
        }
        Work::FetchReply(reply) => fetch_reply(shard, reply),
        Work::ReviewShares => review_shares(shard, now),
    }
}

/// Like [`serve`], for a request that has its arguments with it, and may have a context.
#[inline(never)]
fn serve_in_full(shard: &Arc<Shard>, arrival: &mut Arrival, now: Time, place: Place) {
    let request = arrival.state.as_ref().filter(|it| it.context.is_some()).cloned();
    let context = request.as_ref().and_then(|it| it.context.as_deref());
    if let Some((request, context)) = request.as_ref().zip(context) {
        if let Err(why) = context.intercept(shard, request) {
            return refuse(shard, arrival, why);
        }
        if context.is_crowded.swap(false, Relaxed) {
            return hold(shard, arrival);
        }
    }
    let _entered = context.and_then(|it| it.span()).map(|span| span.enter());
    serve(shard, arrival, &[], now, place, context.is_some_and(|it| it.is_observed()));
}

/// Takes a request one stage further. It is checked afresh after each queue that it has been in.
#[inline(always)]
fn serve(
    shard: &Arc<Shard>,
    arrival: &mut Arrival,
    in_event: &[u8],
    now: Time,
    place: Place,
    is_observed: bool,
) {
    let is_withdrawn = matches!(arrival.arguments, Arguments::Withdrawn);
    if is_withdrawn || arrival.state.as_ref().is_some_and(|state| state.is_cancelled()) {
        return refuse(shard, arrival, Error::cancelled());
    }
    if arrival.envelope.deadline <= now {
        let why = Error::new(ErrorKind::TimedOut, "timed out in the peer's queue");
        return refuse(shard, arrival, why);
    }
    if shard.has_congestion() && park_if_congested(shard, arrival, in_event) {
        return;
    }
    let (handler, meter) = (&arrival.route.handler, &arrival.route.meter);
    let input = match &arrival.arguments {
        Arguments::Remote(_) => return fetch_arguments(shard, arrival),
        _ if handler.pool.is_some() && place == Place::Driver => {
            return enqueue(shard, arrival, in_event);
        }
        Arguments::Kept(kept) => Input::Kept(kept),
        Arguments::InEvent(_) | Arguments::Withdrawn => Input::Borrowed(in_event),
    };
    tracing::trace!(rpc = &*handler.name.text, provider = %handler.name.id.provider, "serving");
    // Only the end of a request that is timed is looked at closely.
    let timing = (is_observed || meter.wants_timing()).then(|| meter.begin_timing(now));
    match &*handler.body {
        Body::Inline(body) => {
            let reply = catching(|| body(shard, input)).flatten();
            respond(shard, arrival, timing, reply);
        }
        Body::Deferred(body) => {
            let request = arrival.state.take().expect("only inline requests go without a state");
            let _serving = Serving::begin(Arc::clone(&request) as _);
            let reply = PendingReply::new(shard, request, timing);
            // The reply is sent as it unwinds.
            let _ = catching(|| body(input, reply));
        }
    }
}

#[inline(always)]
fn respond(
    shard: &Shard,
    Arrival { route, envelope, state, .. }: &Arrival,
    timing: Option<Timing>,
    reply: Result<Payload>,
) {
    Answering { shard, envelope, meter: &route.meter, request: state.as_deref() }
        .send(timing, reply);
}

#[cold]
fn refuse(shard: &Shard, arrival: &Arrival, why: Error) {
    if arrival.envelope.is_one_way {
        tracing::warn!(rpc = &*arrival.route.meter.rpc, %why, "a one-way call is not run");
    }
    arrival.state.iter().for_each(|request| request.report_end(shard, Some(&why)));
    respond(shard, arrival, None, Err(why));
}

/// Returns whether it has taken the request.
#[cold]
fn park_if_congested(shard: &Shard, arrival: &mut Arrival, in_event: &[u8]) -> bool {
    let state = &mut *shard.lock();
    state.incoming.park_if_congested(arrival, in_event, &mut state.io)
}

/// A request that waits outside the shard's care. If it is dropped, its caller is told.
struct Waiting {
    shard: Arc<Shard>,
    arrival: Option<Arrival>,
}

impl Waiting {
    fn new(shard: &Arc<Shard>, arrival: Arrival) -> Self {
        Self { shard: Arc::clone(shard), arrival: Some(arrival) }
    }

    fn resume(mut self, place: Place) {
        if let Some(mut arrival) = self.arrival.take() {
            serve_in_full(&self.shard, &mut arrival, self.shard.node.now(), place);
        }
    }

    fn refuse(&mut self, why: Error) {
        if let Some(arrival) = self.arrival.take() {
            refuse(&self.shard, &arrival, why);
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if self.arrival.is_some() {
            self.refuse(Error::new(ErrorKind::ShutDown, "the handler's pool has shut down"));
        }
    }
}

#[inline(never)]
fn enqueue(shard: &Arc<Shard>, arrival: &mut Arrival, in_event: &[u8]) {
    arrival.arguments.detach(in_event);
    let claim = Claim::new(arrival.state.as_ref().map(|state| &state.caller.account), 1);
    let mut waiting = Waiting::new(shard, arrival.take());
    let pool = arrival.route.handler.pool.as_ref().expect("the caller checked");
    pool.submit(claim, move |admitted| match admitted {
        Ok(()) => waiting.resume(Place::Pool),
        Err(why) => waiting.refuse(why),
    });
}

#[cold]
fn fetch_arguments(shard: &Arc<Shard>, arrival: &mut Arrival) {
    let (Arguments::Remote(remote), Some(request)) = (&arrival.arguments, &arrival.state) else {
        unreachable!("a large request has a state");
    };
    let (request, remote) = (Arc::clone(request), remote.clone());
    let mut waiting = Waiting::new(shard, arrival.take());
    shard.tasks.spawn_and_poll(Box::pin(async move {
        match admission::fetch_arguments(&waiting.shard, &request, &remote).await {
            Ok(bytes) => {
                let envelope = request.envelope;
                request.is_held.store(false, Relaxed);
                waiting.shard.lock().io.send(envelope.link, Message::Fetched(envelope.call));
                if let Some(arrival) = &mut waiting.arrival {
                    let (value, shape) = (Received::Pulled(bytes), request.argument_shape());
                    arrival.arguments = Arguments::Kept(Box::new(Kept { value, shape }));
                }
                waiting.resume(Place::Driver);
            }
            Err(why) => waiting.refuse(why),
        }
    }));
}

/// Has a request wait while too many for its RPC have outlived their callers.
#[cold]
fn hold(shard: &Arc<Shard>, arrival: &mut Arrival) {
    let request = arrival.state.clone().expect("only inline requests go without a state");
    let mut waiting = Waiting::new(shard, arrival.take());
    shard.tasks.spawn_and_poll(Box::pin(async move {
        let shard = &waiting.shard;
        let budget = match request.envelope.nesting {
            Nesting::NONE => &shard.node.shares.orphans.budget,
            // What fills that budget may be waiting for this request.
            nesting => shard.node.shares.arguments(nesting),
        };
        match admission::charge_to(shard, &request, budget).await {
            Ok(()) => waiting.resume(Place::Driver),
            Err(why) => waiting.refuse(why),
        }
    }));
}

#[cold]
fn fetch_reply(shard: &Arc<Shard>, reply: &mut Option<Box<LargeReply>>) {
    let (owned, reply) = (Arc::clone(shard), reply.take().expect("work is done once"));
    shard
        .tasks
        .spawn_and_poll(Box::pin(async move { admission::fetch_reply(&owned, *reply).await }));
}
