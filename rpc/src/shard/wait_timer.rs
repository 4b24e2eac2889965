//! Ending a wait for a buffer or a budget at its deadline, and letting a time-out say what it was for.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use caloris_fabric::Time;

use super::{Operation, RequestState, Shard};
use crate::Error;
use crate::node::Served;
use crate::wire::Resource;

/// When a wait has taken half of a request's time, its caller is told. So a short one costs no message.
pub(crate) struct WaitTimer {
    /// Even without a deadline, it tells when the engine closes.
    timer: Operation,
    deadline: Time,
    resource: Resource,
    /// The request that waits.
    request: Option<Arc<dyn Served>>,
    notice: Notice,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Notice {
    Needless,
    /// The timer is set for it.
    Due,
    Sent,
}

impl WaitTimer {
    /// It is cancelled with `parent`, which has to be the same in each poll.
    pub fn new(
        shard: &Arc<Shard>,
        deadline: Time,
        parent: Option<&RequestState>,
        request: Option<Arc<dyn Served>>,
        resource: Resource,
    ) -> Self {
        let now = shard.node.now();
        let half_time =
            request.as_ref().and_then(|it| it.deadline().left(now)).map(|left| now + left / 2);
        let (first, notice) = match half_time {
            Some(time) if time < deadline => (time, Notice::Due),
            _ => (deadline, Notice::Needless),
        };
        let timer = Operation::timer(&shard.for_this_thread(), first, parent);
        Self { timer, deadline, resource, request, notice }
    }

    /// Ready when the wait has failed.
    pub fn poll(&mut self, parent: Option<&RequestState>, cx: &mut Context<'_>) -> Poll<Error> {
        loop {
            if let Err(why) = ready!(self.timer.poll_done(cx)) {
                return Poll::Ready(why);
            }
            let (Notice::Due, Some(request)) = (self.notice, &self.request) else {
                return Poll::Ready(Error::timed_out_waiting(self.resource));
            };
            request.tell_waiting(Some(self.resource));
            self.notice = Notice::Sent;
            self.timer = Operation::timer(&self.timer.holder, self.deadline, parent);
        }
    }

    /// The wait has succeeded.
    pub fn finish(self) {
        if let (Notice::Sent, Some(request)) = (self.notice, &self.request) {
            request.tell_waiting(None);
        }
    }
}
