//! The handle through which a future waits for one of the protocol's operations.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::Shared;
use crate::codec::Encoded;
use crate::protocol::OpId;
use crate::{Error, Result};

/// Dropping it gives the operation up. `H` is what leads to the engine.
pub(crate) struct Operation<H: AsRef<Shared> = Arc<Shared>> {
    pub holder: H,
    state: State,
}

enum State {
    Running {
        id: OpId,
        has_waker: bool,
    },
    /// It ended without the protocol's help.
    Ended(Result<()>),
    /// Its answer is out, and the peer keeps something until this is dropped.
    Lease(OpId),
    Collected,
}

impl<H: AsRef<Shared>> Operation<H> {
    /// `None` is an operation that has succeeded already.
    #[inline(always)]
    pub fn new(holder: H, begun: Result<Option<OpId>>) -> Self {
        let state = match begun {
            Ok(Some(id)) => State::Running { id, has_waker: false },
            other => State::Ended(other.map(drop)),
        };
        Self { holder, state }
    }

    /// The error, if it could not even begin.
    #[inline]
    pub fn refusal(&self) -> Option<Error> {
        let State::Ended(Err(error)) = &self.state else { return None };
        Some(error.clone())
    }

    #[inline(always)]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Encoded>> {
        let State::Running { id, has_waker } = &mut self.state else {
            return match std::mem::replace(&mut self.state, State::Collected) {
                State::Ended(result) => Poll::Ready(result.map(|()| Encoded::default())),
                _ => panic!("a future was polled after it had ended"),
            };
        };
        let (id, shared) = (*id, self.holder.as_ref());
        shared.check_process()?;
        // Wakers are the user's code, so they are cloned and dropped outside the lock.
        let mut waker = (!std::mem::replace(has_waker, true)).then(|| cx.waker().clone());
        loop {
            let mut core = shared.lock();
            if core.has_ended(id) {
                self.state = if core.is_lease(id) { State::Lease(id) } else { State::Collected };
                return Poll::Ready(core.collect(id));
            }
            if let Some(waker) = waker {
                let _replaced = core.set_waker(id, waker);
                drop(core);
                return Poll::Pending;
            }
            if core.will_wake(id, cx.waker()) {
                return Poll::Pending;
            }
            drop(core);
            waker = Some(cx.waker().clone());
        }
    }

    pub fn has_ended(&self) -> bool {
        !matches!(self.state, State::Running { id, .. } if !self.holder.as_ref().lock().has_ended(id))
    }

    /// For operations whose answer is empty.
    pub fn poll_done(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(cx).map_ok(drop)
    }

    /// Moves the duty to release the peer's memory out of this handle, if it has one.
    #[inline]
    pub fn take_lease(&mut self, shared: fn(&H) -> &Arc<Shared>) -> Option<Operation> {
        let State::Lease(_) = self.state else { return None };
        Some(Operation {
            holder: Arc::clone(shared(&self.holder)),
            state: std::mem::replace(&mut self.state, State::Collected),
        })
    }
}

impl<H: AsRef<Shared>> Drop for Operation<H> {
    #[inline]
    fn drop(&mut self) {
        if let State::Running { id, .. } | State::Lease(id) = self.state {
            let_go(self.holder.as_ref(), id);
        }
    }
}

fn let_go(shared: &Shared, id: OpId) {
    if !shared.domain.has_forked() {
        let _waker = shared.lock().let_go(id);
    }
}
