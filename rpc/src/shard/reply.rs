//! Answering a request, exactly once.

use std::sync::Arc;

use super::meter::Timing;
use super::{Meter, RequestState, Shard, large};
use crate::protocol::{ALWAYS_SENT, Envelope, Owned, Response};
use crate::wire::{Options, Payload};
use crate::{Error, Result};

/// The obligation to answer a request, from any thread. Dropping it fails the call.
pub(crate) struct PendingReply {
    pub shard: Arc<Shard>,
    /// Absent once it is answered.
    request: Option<Arc<RequestState>>,
    timing: Option<Timing>,
}

/// A request whose answer is at hand.
#[derive(Clone, Copy)]
pub(super) struct Answering<'a> {
    pub shard: &'a Shard,
    pub envelope: &'a Envelope,
    pub meter: &'a Meter,
    pub request: Option<&'a RequestState>,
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
        let (envelope, meter) = (&request.envelope, &*request.meter);
        let answering = Answering { shard, envelope, meter, request: Some(&request) };
        answering.note_end(self.timing, &reply);
        let lent = request.finish();
        match answering.short(&reply) {
            Some(value) if lent.is_empty() => {
                if !shard.mailbox.is_open() || request.context.is_some() {
                    answering.send_short(value);
                } else if !shard.mailbox.post(request, value) {
                    shard.mailbox.deliver(&mut shard.lock());
                }
                // It has never held anything, and saying so spares the code to drop it.
                std::mem::forget(lent);
            }
            _ => answering.send_any(reply, lent),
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

impl Answering<'_> {
    /// For a request that lends nothing.
    #[inline(always)]
    pub fn send(self, timing: Option<Timing>, reply: Result<Payload>) {
        self.note_end(timing, &reply);
        match self.short(&reply) {
            Some(value) => self.send_short(value),
            None => Self { ..self }.send_any(reply, Vec::new()),
        }
    }

    #[inline(always)]
    fn note_end(self, timing: Option<Timing>, reply: &Result<Payload>) {
        if let Some(timing) = timing {
            self.meter.end_timing(self.envelope.arrived, timing, self.shard.node.now());
            self.request.inspect(|request| request.report_end(self.shard, reply.as_ref().err()));
        }
    }

    /// What to send, if the reply can take the short way.
    #[inline(always)]
    fn short(self, reply: &Result<Payload>) -> Option<&[u8]> {
        match reply {
            Ok(value) if value.len() <= ALWAYS_SENT && !self.envelope.is_one_way => {
                Some(value.tail())
            }
            Ok(_) if self.envelope.is_one_way => Some(&[]),
            _ => None,
        }
    }

    #[inline(always)]
    fn send_short(self, value: &[u8]) {
        self.locked(
            Some(value.len()),
            #[inline(always)]
            |state| state.incoming.server.reply(self.envelope, value, &mut state.io),
        );
    }

    #[inline(never)]
    fn send_any(self, reply: Result<Payload>, lent: Vec<Owned>) {
        let mut reply =
            reply.map(|it| if self.envelope.is_one_way { Payload::default() } else { it });
        let large = reply.as_mut().map_err(|error| error.clone()).and_then(|value| {
            large::expose_if_large(&self.shard.node, value, Options::NONE)
                .map_err(|it| it.ran(true))
        });
        let error;
        let value = reply.unwrap_or_default();
        let (size, response) = match large {
            Ok(None) => (Some(value.len()), Response::Value(value.tail())),
            Ok(Some(large)) => (Some(large.size), Response::Large(value.tail(), large)),
            Err(why) => {
                error = why;
                tracing::debug!(rpc = &*self.meter.rpc, %error, "a request failed");
                (None, Response::Failure(&error))
            }
        };
        self.locked(size, |state| {
            state.incoming.respond(self.envelope, response, lent, &mut state.io)
        });
    }

    /// `size` is that of the reply, unless it is a failure.
    #[inline(always)]
    fn locked(self, size: Option<usize>, send: impl FnOnce(&mut super::State)) {
        let state = &mut *self.shard.lock();
        self.meter.count(self.envelope.size, size);
        if let Some(request) = self.request {
            state.incoming.close_request(request);
        }
        state.io.sends_at_once =
            state.last_request == Some((self.envelope.link, self.envelope.call));
        send(state);
        state.io.sends_at_once = false;
    }
}
