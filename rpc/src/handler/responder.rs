//! The obligation to answer a request, exactly once.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use caloris_fabric::Time;

use super::{Request, catching};
use crate::bulk::Parcel;
use crate::codec::{self, Encoded};
use crate::engine::Shared;
use crate::inspect::Meter;
use crate::protocol::{Envelope, Response, Ticket};
use crate::{EncodesAs, Engine, Error, ErrorKind, Result, Value};

/// Answers one request, from any thread. If it is dropped instead, the caller gets an error.
#[must_use = "dropping it fails the call"]
pub struct Responder<R> {
    duty: Duty,
    reply: PhantomData<fn(R)>,
}

/// A [`Responder`] without its type.
pub(super) struct Duty {
    shared: Arc<Shared>,
    /// Absent once discharged.
    ticket: Option<Arc<Ticket>>,
    /// When its handler started, if it is timed.
    started: Option<Time>,
}

impl<R: Value> Responder<R> {
    pub(super) fn new(duty: Duty) -> Self {
        Self { duty, reply: PhantomData }
    }

    /// Sends the reply. If the caller has gone, the reply is dropped.
    ///
    /// Blocks only to register a reply over 64 KiB, with `pin` or on an RDMA card.
    pub fn reply(self, reply: &(impl EncodesAs<R> + ?Sized)) {
        let limit = self.duty.shared.config.max_value_bytes;
        let encoded = catching(|| codec::encode(reply, limit)).flatten();
        self.duty.discharge(encoded.map_err(|error| error.ran(true)));
    }

    /// Fails the call. The caller gets the text, as [`ErrorKind::Handler`].
    ///
    /// Past the deadline it is [`ErrorKind::TimedOut`], so that the caller sees the same whether this
    /// or its own timer comes first.
    pub fn fail(self, error: impl fmt::Display) {
        let kind = if self.duty.has_expired() { ErrorKind::TimedOut } else { ErrorKind::Handler };
        self.duty.discharge(Err(
            Error::new(kind, format_args!("the handler failed: {error}")).ran(true)
        ));
    }

    pub(crate) fn refuse(self, why: Error) {
        self.duty.discharge(Err(why));
    }

    /// Answers with what a handler returned, or with its panic.
    pub(super) fn conclude(self, outcome: Result<Result<R>>) {
        match outcome {
            Ok(Ok(reply)) => self.reply(&reply),
            Ok(Err(error)) => self.fail(error),
            Err(panic) => self.duty.discharge(Err(panic)),
        }
    }
}

impl Duty {
    pub fn new(shared: &Arc<Shared>, ticket: Arc<Ticket>, started: Option<Time>) -> Self {
        Self { shared: Arc::clone(shared), ticket: Some(ticket), started }
    }

    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    fn has_expired(&self) -> bool {
        self.ticket.as_ref().is_some_and(|ticket| ticket.envelope.deadline <= self.shared.now())
    }

    pub fn request(&self) -> Request {
        Request::new(
            Engine::unowned(&self.shared),
            self.ticket.clone().expect("it is discharged only by value"),
        )
    }

    pub fn discharge(mut self, reply: Result<Encoded>) {
        self.answer(reply);
    }

    fn answer(&mut self, reply: Result<Encoded>) {
        if let Some(ticket) = self.ticket.take().filter(|_| !self.shared.domain.has_forked()) {
            respond(
                &self.shared,
                ticket.envelope,
                Some(&ticket),
                &ticket.meter,
                self.started,
                reply,
            );
        }
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        if self.ticket.is_some() {
            let what = if std::thread::panicking() { "panicked" } else { "dropped its responder" };
            self.answer(Err(Error::handler(format_args!("the handler {what}")).ran(true)));
        }
    }
}

#[inline]
pub(super) fn respond(
    shared: &Shared,
    envelope: Envelope,
    ticket: Option<&Ticket>,
    meter: &Meter,
    started: Option<Time>,
    reply: Result<Encoded>,
) {
    if let Some(started) = started {
        meter.time(started - envelope.arrived, shared.now() - started);
    }
    let answer = |size, response: Response<'_>| {
        let mut core = shared.lock();
        meter.count(envelope.size, size);
        core.respond(envelope, ticket, response);
    };
    let error = match reply {
        Ok(_) if envelope.is_one_way => return answer(Some(0), Response::Value(&[])),
        Ok(mut value) => match Parcel::if_large(shared, &mut value) {
            Ok(None) => return answer(Some(value.len()), Response::Value(value.tail())),
            Ok(Some(parcel)) => {
                let Parcel { descriptor, size, exposure } = *parcel;
                return answer(Some(size), Response::Large(descriptor.tail(), size, exposure));
            }
            Err(error) => error.ran(true),
        },
        Err(error) => error,
    };
    tracing::debug!(rpc = meter.rpc, %error, "a request failed");
    answer(None, Response::Failure(&error));
}

impl<R> fmt::Debug for Responder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").finish_non_exhaustive()
    }
}
