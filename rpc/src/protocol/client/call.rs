//! A call before it is sent, and what the client tells of its calls.

use caloris_fabric::{LinkId, Time};

use crate::protocol::{LargeValue, OpId, Output};
use crate::wire::{CallId, Received, ReplyFlags, RequestHeader, SmallBytes, Text};
use crate::{Error, Result};

/// Roughly what a queued call costs besides its arguments.
const QUEUE_OVERHEAD: usize = 200;

/// The events of a [`Client`](super::Client).
pub(crate) trait ClientOutput: Output {
    /// A queued call is now at `place`.
    fn moved(&mut self, op: OpId, place: CallPlace);
    fn ended(&mut self, op: OpId, reply: Result<Received>);
    /// Likewise, with a reply that may be in another shape or lend memory. If it lends, the call is
    /// held until [`release`](super::Client::release).
    fn replied(&mut self, op: OpId, reply: Received, link: LinkId, flags: ReplyFlags);
    /// The reply has to be pulled. Follow that with [`on_reply_pulled`](super::Client::on_reply_pulled).
    fn large_reply(&mut self, op: OpId, link: LinkId, descriptor: &[u8]);
    /// The peer has answered a [`ping`](super::Client::ping).
    fn pong(&mut self, link: LinkId);
}

pub(crate) struct NewCall {
    pub op: OpId,
    pub rpc: Text,
    /// Its `call` and `time_left` are filled in when it is sent.
    pub header: RequestHeader,
    pub began: Time,
    pub deadline: Time,
    /// Arguments that its payload only describes. They stay until the server has pulled them.
    pub large: Option<Box<LargeValue>>,
}

/// What to do when the peer's window is full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    /// Queue it. A caller that waits for each call bounds the queue by itself.
    Wait,
    /// Queue it if there is room in the engine's queue.
    IfRoom,
}

/// Where to find a call. A queued one has no id yet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallPlace {
    pub link: LinkId,
    pub(super) id: Option<CallId>,
}

/// A call as seen from outside.
pub(crate) struct CallState<'a> {
    pub op: OpId,
    pub rpc: &'a str,
    pub link: LinkId,
    pub began: Time,
    pub is_one_way: bool,
    pub is_queued: bool,
    pub is_awaited: bool,
}

pub(crate) struct QueuedCall {
    pub(super) call: NewCall,
    pub(super) payload: SmallBytes,
}

impl NewCall {
    /// The length of its arguments.
    #[inline]
    pub(super) fn size(&self, payload: &[u8]) -> usize {
        self.large.as_ref().map_or(payload.len(), |large| large.size)
    }

    /// What it takes of `max_queued_bytes` while it waits.
    pub(super) fn weight(&self, payload: &[u8]) -> usize {
        self.size(payload) + QUEUE_OVERHEAD
    }

    pub(super) fn drop_exposure(&mut self, out: &mut impl Output) {
        self.large.take().into_iter().for_each(|large| out.discard(large));
    }

    #[cold]
    pub(super) fn fail(&mut self, why: Error, out: &mut impl ClientOutput) {
        self.drop_exposure(out);
        out.ended(self.op, Err(why));
    }
}

impl QueuedCall {
    pub(super) fn weight(&self) -> usize {
        self.call.weight(&self.payload)
    }

    pub(super) fn state(&self, link: LinkId) -> CallState<'_> {
        let NewCall { op, ref rpc, header, began, .. } = self.call;
        let is_one_way = header.is_one_way;
        CallState { op, rpc, link, began, is_one_way, is_queued: true, is_awaited: true }
    }
}
