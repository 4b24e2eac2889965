//! An operation that a task ends, for a call that takes more than one request.

use std::sync::Arc;

use caloris_fabric::Time;
use futures_channel::oneshot;

use super::operations::Handle;
use super::{Operation, Outcome, Shard};
use crate::Result;
use crate::protocol::OpId;

/// The task's side of it.
pub(crate) struct Relay {
    shard: Arc<Shard>,
    op: OpId,
    /// Ready once nobody waits for the operation any more.
    pub abandoned: oneshot::Receiver<()>,
}

impl Relay {
    /// `holder` leads to `shard`. At `deadline` it fails by itself, in case nobody runs the task.
    pub fn begin<H: AsRef<Shard>>(
        (holder, shard): (H, &Arc<Shard>),
        deadline: Time,
        is_detached: bool,
    ) -> (Operation<H>, Result<Self>) {
        let (awaited, abandoned) = oneshot::channel();
        let handle = if is_detached { Handle::Detaches } else { Handle::Cancels };
        let started = shard.node.check_process().and_then(|()| {
            let state = &mut *shard.lock();
            state.outgoing.start_relay(awaited, handle, deadline, &mut state.io)
        });
        let operation = Operation::new(holder, started.clone().map(Some));
        (operation, started.map(|op| Self { shard: Arc::clone(shard), op, abandoned }))
    }

    /// Ends the operation, unless it has ended.
    pub fn finish(self, outcome: Outcome) {
        let mut locked = self.shard.lock();
        let state = &mut *locked;
        let unwanted = state.outgoing.end_relay(self.op, outcome, &mut state.io);
        drop((locked, unwanted));
    }
}
