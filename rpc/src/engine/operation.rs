//! The handle through which a future waits for one of the protocol's operations.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::Shared;
use super::shared::Locked;
use crate::protocol::{Answer, OpId};
use crate::{Error, Result};

/// Dropping it gives the operation up.
pub(crate) struct Operation {
    pub shared: Arc<Shared>,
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

impl Operation {
    /// `None` is an operation that has succeeded already.
    #[inline]
    pub fn new(shared: &Arc<Shared>, begun: Result<Option<OpId>>) -> Self {
        let state = match begun {
            Ok(Some(id)) => State::Running { id, has_waker: false },
            other => State::Ended(other.map(drop)),
        };
        Self { shared: Arc::clone(shared), state }
    }

    /// The error, if it could not even begin.
    #[inline]
    pub fn refusal(&self) -> Option<Error> {
        let State::Ended(Err(error)) = &self.state else { return None };
        Some(error.clone())
    }

    /// When it is ready, `finish` gets the answer while the lock is still held.
    #[inline]
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        finish: impl FnOnce(&mut Locked<'_>, &mut Answer),
    ) -> Poll<Result<Answer>> {
        let State::Running { id, has_waker } = &mut self.state else {
            return match std::mem::replace(&mut self.state, State::Collected) {
                State::Ended(result) => Poll::Ready(result.map(|()| Answer::default())),
                _ => panic!("a future was polled after it had ended"),
            };
        };
        let id = *id;
        self.shared.check_process()?;
        // Wakers are the user's code, so they are cloned and dropped outside the lock.
        let mut waker = (!std::mem::replace(has_waker, true)).then(|| cx.waker().clone());
        loop {
            let mut core = self.shared.lock();
            if let Some(mut result) = core.collect(id) {
                let is_lease = result.as_mut().is_ok_and(|answer| {
                    finish(&mut core, answer);
                    answer.is_lease
                });
                self.state = if is_lease { State::Lease(id) } else { State::Collected };
                return Poll::Ready(result);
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
        !matches!(self.state, State::Running { id, .. } if self.shared.lock().is_pending(id))
    }

    /// For operations whose answer is empty.
    pub fn poll_done(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll(cx, |_, _| {}).map_ok(drop)
    }

    /// Moves the duty to release the peer's memory out of this handle.
    pub fn take_lease(&mut self) -> Self {
        Self {
            shared: Arc::clone(&self.shared),
            state: std::mem::replace(&mut self.state, State::Collected),
        }
    }
}

impl Drop for Operation {
    #[inline]
    fn drop(&mut self) {
        if let State::Running { id, .. } | State::Lease(id) = self.state
            && !self.shared.domain.has_forked()
        {
            let _waker = self.shared.lock().let_go(id);
        }
    }
}
