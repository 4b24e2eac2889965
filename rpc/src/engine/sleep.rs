//! Timers.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use caloris_fabric::Time;

use super::{Engine, Operation, Shared};
use crate::protocol::Ticket;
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
        Sleep::until(&self.shared, self.shared.now() + span, None)
    }
}

impl Sleep {
    /// Blocks until the time has come, driving the engine unless another thread does.
    pub fn wait(mut self) -> Result<()> {
        Arc::clone(&self.operation.holder).wait(Pin::new(&mut self))?
    }

    pub(crate) fn until(shared: &Arc<Shared>, wanted: Time, parent: Option<&Ticket>) -> Self {
        let now = shared.now();
        let end = wanted.min(Ticket::deadline_within(parent, None, now));
        let begun =
            shared.check_process().and_then(|()| shared.lock().begin_timer(end, parent, now));
        Self {
            operation: Operation::new(Arc::clone(shared), begun.map(Some)),
            is_cut_short: end < wanted,
        }
    }
}

impl Future for Sleep {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.operation.poll_done(cx))?;
        Poll::Ready(if self.is_cut_short { Err(Error::timed_out()) } else { Ok(()) })
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sleep").finish_non_exhaustive()
    }
}
