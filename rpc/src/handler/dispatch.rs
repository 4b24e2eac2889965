//! From an admitted request to its handler. Nothing here runs under the engine's lock.

use std::sync::Arc;

use caloris_fabric::{Event, Events, Time};

use super::responder::{Duty, respond};
use super::{Body, catching};
use crate::bulk::fetch;
use crate::codec::Input;
use crate::engine::Shared;
use crate::protocol::{Arguments, Arrival, Message, Work};
use crate::threads::Lane;
use crate::{Error, ErrorKind, RemoteBulk};

/// Does one piece of the work that a poll left to the driver.
#[inline]
pub(crate) fn perform(shared: &Arc<Shared>, work: Work, events: &Events, now: Time) {
    match work {
        Work::Serve(arrival) => {
            let in_event = if let Arguments::InEvent(index) = arrival.arguments {
                payload(events, index)
            } else {
                &[]
            };
            serve(shared, arrival, in_event, now, Place::Driver);
        }
        Work::ReportGone(peer) => shared.report_gone(peer),
        Work::FetchReply(call, remote) => {
            let engine = Arc::clone(shared);
            shared.tasks.spawn_and_poll(async move {
                let reply = fetch(&engine, &remote, None).await;
                engine.lock().end_fetch(call, remote.len() as usize, reply);
            });
        }
    }
}

#[inline]
fn payload(events: &Events, index: usize) -> &[u8] {
    match events.get(index) {
        Some(Event::Message(_, bytes)) => &bytes[Message::REQUEST_HEADER..],
        _ => unreachable!("the request came from this event"),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Driver,
    Pool,
}

/// Takes a request one stage further. It is checked afresh after each queue that it has been in.
#[inline]
fn serve(shared: &Arc<Shared>, mut arrival: Arrival, in_event: &[u8], now: Time, place: Place) {
    let is_withdrawn = matches!(arrival.arguments, Arguments::Withdrawn);
    if is_withdrawn || arrival.ticket.as_ref().is_some_and(|ticket| ticket.is_cancelled()) {
        return refuse(shared, &arrival, Error::cancelled());
    }
    if arrival.envelope.deadline <= now {
        return refuse(
            shared,
            &arrival,
            Error::new(ErrorKind::TimedOut, "timed out in the peer's queue"),
        );
    }
    if shared.has_congestion() {
        let Some(free) = shared.lock().hold_if_congested(arrival, in_event) else { return };
        arrival = free;
    }
    let bytes = match &arrival.arguments {
        Arguments::Remote(remote) => {
            return fetch_arguments(shared, RemoteBulk::clone(remote), arrival);
        }
        _ if arrival.handler.pool.is_some() && place == Place::Driver => {
            return enqueue(shared, arrival, in_event);
        }
        Arguments::Copied(bytes) => Input::Borrowed(bytes),
        Arguments::Fetched(bytes) => Input::Shared(bytes),
        Arguments::InEvent(_) | Arguments::Withdrawn => Input::Borrowed(in_event),
    };
    tracing::trace!(rpc = arrival.handler.name.text, provider = %arrival.handler.name.id.provider, "serving");
    let started = arrival.handler.meter.wants_timing().then_some(now);
    match &*arrival.handler.body {
        Body::Inline(handler) => {
            let reply = catching(|| handler(bytes, shared.depth())).flatten();
            respond(
                shared,
                arrival.envelope,
                arrival.ticket.as_deref(),
                &arrival.handler.meter,
                started,
                reply,
            );
        }
        Body::Deferred(handler) => {
            let duty = Duty::new(
                shared,
                arrival.ticket.take().expect("only inline requests go without a ticket"),
                started,
            );
            // The duty answers as it unwinds.
            let _ = catching(|| handler(bytes, duty));
        }
    }
}

#[cold]
fn refuse(shared: &Arc<Shared>, arrival: &Arrival, why: Error) {
    if arrival.envelope.is_one_way {
        tracing::warn!(rpc = arrival.handler.name.text, %why, "a one-way call is not run");
    }
    respond(
        shared,
        arrival.envelope,
        arrival.ticket.as_deref(),
        &arrival.handler.meter,
        None,
        Err(why),
    );
}

/// A request that waits outside the protocol's care. If it is dropped, its caller is told.
struct Waiting {
    shared: Arc<Shared>,
    arrival: Option<Arrival>,
}

impl Waiting {
    fn new(shared: &Arc<Shared>, arrival: Arrival) -> Self {
        Self { shared: Arc::clone(shared), arrival: Some(arrival) }
    }

    fn resume(mut self, place: Place) {
        if let Some(arrival) = self.arrival.take() {
            serve(&self.shared, arrival, &[], self.shared.now(), place);
        }
    }

    fn refuse(&mut self, why: Error) {
        if let Some(arrival) = self.arrival.take() {
            refuse(&self.shared, &arrival, why);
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

fn enqueue(shared: &Arc<Shared>, mut arrival: Arrival, in_event: &[u8]) {
    if let Arguments::InEvent(_) = arrival.arguments {
        arrival.arguments = Arguments::Copied(in_event.to_vec());
    }
    let (handler, lane) = (Arc::clone(&arrival.handler), Lane::Peer(arrival.envelope.link));
    let pool = handler.pool.as_ref().expect("the caller checked");
    let mut waiting = Waiting::new(shared, arrival);
    pool.submit(lane, move |admitted| match admitted {
        Ok(()) => waiting.resume(Place::Pool),
        Err(why) => waiting.refuse(why),
    });
}

fn fetch_arguments(shared: &Arc<Shared>, remote: RemoteBulk, arrival: Arrival) {
    let (envelope, ticket) = (arrival.envelope, arrival.ticket.clone());
    let mut waiting = Waiting::new(shared, arrival);
    shared.tasks.spawn_and_poll(async move {
        match fetch(&waiting.shared, &remote, ticket.as_deref()).await {
            Ok(buffer) => {
                waiting.shared.lock().report_fetched(envelope);
                if let Some(arrival) = &mut waiting.arrival {
                    arrival.arguments = Arguments::Fetched(Box::new(buffer));
                }
                waiting.resume(Place::Driver);
            }
            Err(why) => waiting.refuse(why.during("fetching the arguments")),
        }
    });
}
