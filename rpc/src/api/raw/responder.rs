//! Answering a request with bytes, or with a failure.

use std::fmt;

use caloris_fabric::Time;

use super::Payload;
use super::call::too_large;
use crate::shard::{PendingReply, Shard};
use crate::{Error, ErrorKind, Result};

/// Answers one request, from any thread. If it is dropped instead, the caller gets an error.
#[must_use = "dropping it fails the call"]
pub struct Responder(pub(super) PendingReply);

/// What the caller is to get.
#[inline(always)]
pub(super) fn checked(reply: Result<Payload>, shard: &Shard, deadline: Time) -> Result<Payload> {
    let limit = shard.node.settings.limits.max_value;
    match reply {
        Ok(payload) if payload.len() <= limit => Ok(payload),
        Ok(payload) => Err(too_large(payload.len(), limit).ran(true)),
        Err(error) => Err(for_caller(error, shard, deadline)),
    }
}

/// Past the deadline a handler's error is a time-out, so that the caller sees the same whether this or
/// its own timer comes first.
#[cold]
fn for_caller(error: Error, shard: &Shard, deadline: Time) -> Error {
    let kind = if deadline <= shard.node.now() { ErrorKind::TimedOut } else { ErrorKind::Handler };
    match error.is_for_caller() {
        true => error,
        false => Error::failed(kind, format_args!("the handler failed: {error}")),
    }
}

impl Responder {
    /// Sends the reply or the failure. If the caller has gone, that is dropped.
    ///
    /// Blocks only to register a reply over 64 KiB, with `pin` or on an RDMA card.
    pub fn send(self, reply: Result<Payload>) {
        let reply = checked(reply, &self.0.shard, self.0.request().envelope.deadline);
        self.0.send(reply);
    }

    /// The longest reply that it can send: the engine's `max_value_bytes`.
    pub fn max_value_bytes(&self) -> usize {
        self.0.shard.node.settings.limits.max_value
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").finish_non_exhaustive()
    }
}
