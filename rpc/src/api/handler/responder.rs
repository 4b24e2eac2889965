//! The obligation to answer a request with a typed value, exactly once.

use std::fmt;
use std::marker::PhantomData;

use crate::raw::{self, Payload};
use crate::shard::catching;
use crate::{EncodesAs, Error, Result, Value};

/// Answers one request, from any thread. If it is dropped instead, the caller gets an error.
#[must_use = "dropping it fails the call"]
pub struct Responder<R> {
    raw: raw::Responder,
    reply: PhantomData<fn(R)>,
}

impl<R: Value> Responder<R> {
    pub(super) fn new(raw: raw::Responder) -> Self {
        Self { raw, reply: PhantomData }
    }

    /// Sends the reply. If the caller has gone, the reply is dropped.
    ///
    /// Blocks only to register a reply over 64 KiB, with `pin` or on an RDMA card.
    pub fn reply(self, reply: &(impl EncodesAs<R> + ?Sized)) {
        let payload = catching(|| Payload::encode(reply, self.raw.max_value_bytes())).flatten();
        self.raw.send(payload.map_err(Error::after_running));
    }

    /// Fails the call. The caller gets the text, as [`Handler`](crate::ErrorKind::Handler). For another
    /// kind, use [`send`](Self::send).
    ///
    /// Past the deadline it is [`TimedOut`](crate::ErrorKind::TimedOut), so that the caller sees the
    /// same whether this or its own timer comes first.
    pub fn fail(self, error: impl fmt::Display) {
        self.raw.send(Err(Error::handler(error)));
    }

    /// Answers as a handler that returns `outcome` would, so the kind of an [`Error::refused`] or an
    /// [`Error::failed`] reaches the caller.
    pub fn send(self, outcome: Result<R>) {
        match outcome {
            Ok(reply) => self.reply(&reply),
            Err(error) => self.raw.send(Err(error)),
        }
    }
}

impl<R> fmt::Debug for Responder<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
