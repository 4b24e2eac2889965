//! Answering a request, exactly once.

use std::sync::Arc;

use super::mailbox::LONGEST_MAIL;
use super::meter::Timing;
use super::{Meter, RequestState, Shard, large};
use crate::protocol::{Envelope, LargeValue, Owned, Response};
use crate::wire::{Options, Payload};
use crate::{Error, Result};

/// The obligation to answer a request, from any thread. Dropping it fails the call.
pub(crate) struct PendingReply {
    pub shard: Arc<Shard>,
    /// Absent once it is answered.
    request: Option<Arc<RequestState>>,
    timing: Option<Timing>,
}

/// A handler's result, ready to be sent under the lock.
pub(super) struct Answer {
    value: Result<Payload>,
    large: Option<Box<LargeValue>>,
}

impl PendingReply {
    pub(super) fn new(
        shard: &Arc<Shard>,
        request: Arc<RequestState>,
        timing: Option<Timing>,
    ) -> Self {
        Self { shard: Arc::clone(shard), request: Some(request), timing }
    }

    #[inline]
    pub fn request(&self) -> &Arc<RequestState> {
        self.request.as_ref().expect("it is answered only by value")
    }

    #[inline]
    pub fn send(mut self, reply: Result<Payload>) {
        self.answer(reply);
    }

    fn answer(&mut self, reply: Result<Payload>) {
        let shard = &*self.shard;
        let Some(request) = self.request.take().filter(|_| !shard.node.domain.has_forked()) else {
            return;
        };
        let answer = Answer::new(shard, &request.envelope, &request.meter, reply);
        if let Some(timing) = self.timing {
            answer.note_end(shard, &request.envelope, &request.meter, Some(&request), timing);
        }
        let lent = request.finish();
        match &answer.value {
            Ok(value)
                if shard.mailbox.is_open()
                    && value.len() <= LONGEST_MAIL
                    && answer.large.is_none()
                    && request.context.is_none()
                    && lent.is_empty() =>
            {
                if !shard.mailbox.post(request, value.tail()) {
                    shard.mailbox.deliver(&mut shard.lock());
                }
            }
            _ => {
                let (envelope, meter) = (&request.envelope, &request.meter);
                answer.send(shard, envelope, meter, Some(&request), lent);
            }
        }
    }
}

impl Drop for PendingReply {
    #[inline]
    fn drop(&mut self) {
        if self.request.is_some() {
            let what = if std::thread::panicking() { "panicked" } else { "dropped its responder" };
            self.answer(Err(Error::handler(format_args!("the handler {what}")).ran(true)));
        }
    }
}

impl Answer {
    /// Does what must not happen under the lock.
    #[inline(always)]
    pub fn new(shard: &Shard, envelope: &Envelope, meter: &Meter, reply: Result<Payload>) -> Self {
        let error = match reply {
            Ok(_) if envelope.is_one_way => {
                return Self { value: Ok(Payload::default()), large: None };
            }
            Ok(mut value) => match large::expose_if_large(&shard.node, &mut value, Options::NONE) {
                Ok(large) => return Self { value: Ok(value), large },
                Err(error) => error.ran(true),
            },
            Err(error) => error,
        };
        tracing::debug!(rpc = &*meter.rpc, %error, "a request failed");
        Self { value: Err(error), large: None }
    }

    /// For a request that is timed.
    #[inline(always)]
    pub fn note_end(
        &self,
        shard: &Shard,
        envelope: &Envelope,
        meter: &Meter,
        request: Option<&RequestState>,
        timing: Timing,
    ) {
        meter.end_timing(envelope.arrived, timing, shard.node.now());
        request.inspect(|request| request.report_end(shard, self.value.as_ref().err()));
    }

    #[inline(always)]
    pub fn send(
        self,
        shard: &Shard,
        envelope: &Envelope,
        meter: &Meter,
        request: Option<&RequestState>,
        lent: Vec<Owned>,
    ) {
        let (size, response) = match (&self.value, self.large) {
            (Ok(value), None) => (Some(value.len()), Response::Value(value.tail())),
            (Ok(value), Some(large)) => (Some(large.size), Response::Large(value.tail(), large)),
            (Err(error), _) => (None, Response::Failure(error)),
        };
        let state = &mut *shard.lock();
        meter.count(envelope.size, size);
        state.io.sends_at_once = state.last_request == Some((envelope.link, envelope.call));
        state.incoming.respond(envelope, request, response, lent, &mut state.io);
        state.io.sends_at_once = false;
    }
}
