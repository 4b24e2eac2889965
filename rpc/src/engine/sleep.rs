//! Timers.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use caloris_fabric::Time;

use super::{Engine, Operation, Shared};
use crate::Result;
use crate::protocol::Ticket;

/// A timer. It fails if the engine closes first, or the request that it was made for is cancelled.
#[must_use = "dropping it stops the timer"]
pub struct Sleep(Operation);

impl Engine {
    /// A future that is ready after `span`, provided that some thread drives the engine.
    pub fn sleep(&self, span: Duration) -> Sleep {
        Sleep::until(&self.shared, self.shared.now() + span, None)
    }
}

impl Sleep {
    /// Blocks until the time has come, driving the engine unless another thread does.
    pub fn wait(mut self) -> Result<()> {
        Arc::clone(&self.0.holder).wait(Pin::new(&mut self))?
    }

    pub(crate) fn until(shared: &Arc<Shared>, deadline: Time, parent: Option<&Ticket>) -> Self {
        let now = shared.now();
        let begun =
            shared.check_process().and_then(|()| shared.lock().begin_timer(deadline, parent, now));
        Self(Operation::new(Arc::clone(shared), begun.map(Some)))
    }
}

impl Future for Sleep {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll_done(cx)
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sleep").finish_non_exhaustive()
    }
}
