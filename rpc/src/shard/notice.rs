//! Telling a caller what its request waits for, so that its time-out can say so.

use std::sync::Arc;
use std::task::Context;

use super::{Operation, Shard};
use crate::node::Served;
use crate::wire::Resource;

/// Held during a wait. Only one that takes half of the request's time costs a message.
pub(crate) struct WaitNotice {
    request: Arc<dyn Served>,
    resource: Resource,
    timer: Option<Operation>,
    is_sent: bool,
}

impl WaitNotice {
    pub fn new(shard: &Arc<Shard>, request: Arc<dyn Served>, resource: Resource) -> Self {
        let now = shard.node.now();
        let left = request.deadline().left(now);
        let timer =
            left.map(|left| Operation::timer(&shard.for_this_thread(), now + left / 2, None));
        Self { request, resource, timer, is_sent: false }
    }

    pub fn poll(&mut self, cx: &mut Context<'_>) {
        if self.timer.take_if(|timer| timer.poll_done(cx).is_ready()).is_some() {
            self.request.tell_waiting(Some(self.resource));
            self.is_sent = true;
        }
    }

    /// The wait has succeeded.
    pub fn withdraw(self) {
        if self.is_sent {
            self.request.tell_waiting(None);
        }
    }
}
