//! Timers.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use caloris_fabric::Time;

use super::Engine;
use crate::shard::{Operation, RequestState, Shard};
use crate::{Error, Result};

/// A timer. It fails if the engine closes first, or the request that it was made for is cancelled or
/// reaches its deadline.
#[must_use = "dropping it stops the timer"]
pub struct Sleep {
    operation: Operation,
    /// It is set for its request's deadline, which comes before the time that was asked for.
    is_cut_short: bool,
}

impl Engine {
    /// A future that is ready after `span`, provided that some thread drives the engine.
    pub fn sleep(&self, span: Duration) -> Sleep {
        Sleep::until(&self.shard, self.node().now() + span, None)
    }
}

impl Sleep {
    /// Blocks until the time has come, driving the engine unless another thread does.
    pub fn wait(mut self) -> Result<()> {
        self.operation.wait(|shard| shard)?.value?;
        self.outcome()
    }

    /// It is set on the shard of this thread, of which `any` is a sibling.
    pub(crate) fn until(any: &Arc<Shard>, wanted: Time, parent: Option<&RequestState>) -> Self {
        let end = parent.map_or(wanted, |parent| parent.envelope.deadline.min(wanted));
        let operation = Operation::timer(&any.for_this_thread(), end, parent);
        Self { operation, is_cut_short: end < wanted }
    }

    fn outcome(&self) -> Result<()> {
        if self.is_cut_short { Err(Error::timed_out()) } else { Ok(()) }
    }
}

impl Future for Sleep {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.operation.poll_done(cx))?;
        Poll::Ready(self.outcome())
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sleep").finish_non_exhaustive()
    }
}
