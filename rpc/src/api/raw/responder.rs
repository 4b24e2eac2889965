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

/// Why a handler has no reply. Any [`Error`] converts to [`Failure::handler`] with `?`.
#[derive(Debug)]
pub struct Failure {
    error: Error,
    /// Whether it turns into a time-out once the deadline has passed.
    is_handlers_own: bool,
}

impl Failure {
    /// The caller gets the text, as [`ErrorKind::Handler`].
    ///
    /// Past the deadline it is [`ErrorKind::TimedOut`], so that the caller sees the same whether this
    /// or its own timer comes first.
    #[cold]
    pub fn handler(why: impl fmt::Display) -> Self {
        let error = Error::handler(format_args!("the handler failed: {why}")).ran(true);
        Self { error, is_handlers_own: true }
    }

    /// The caller gets this error, and learns that nothing was done, so that it is safe to repeat
    /// the call. A kind that is about this side alone, such as `Io`, arrives as `Other`.
    #[cold]
    pub fn before_running(error: Error) -> Self {
        Self { error: error.ran(false), is_handlers_own: false }
    }

    /// Likewise, but the caller learns that the handler may have done its work.
    #[cold]
    pub fn after_running(error: Error) -> Self {
        Self { error: error.ran(true), is_handlers_own: false }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::handler(error)
    }
}

/// What the caller is to get.
#[inline(always)]
pub(super) fn checked(
    reply: Result<Payload, Failure>,
    shard: &Shard,
    deadline: Time,
) -> Result<Payload> {
    let limit = shard.node.settings.limits.max_value;
    match reply {
        Ok(payload) if payload.len() <= limit => Ok(payload),
        Ok(payload) => Err(too_large(payload.len(), limit).ran(true)),
        Err(Failure { error, is_handlers_own: true }) if deadline <= shard.node.now() => {
            Err(Error::new(ErrorKind::TimedOut, error).ran(true))
        }
        Err(Failure { error, .. }) => Err(error),
    }
}

impl Responder {
    /// Sends the reply or the failure. If the caller has gone, that is dropped.
    ///
    /// Blocks only to register a reply over 64 KiB, with `pin` or on an RDMA card.
    pub fn send(self, reply: Result<Payload, Failure>) {
        let reply = checked(reply, &self.0.shard, self.0.request().envelope.deadline);
        self.0.send(reply);
    }

    /// The longest reply that it can send: the engine's `max_value_bytes`.
    pub fn max_bytes(&self) -> usize {
        self.0.shard.node.settings.limits.max_value
    }
}

impl fmt::Debug for Responder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Responder").finish_non_exhaustive()
    }
}
