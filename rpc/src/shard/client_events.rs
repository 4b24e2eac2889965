//! Where the events of the protocol's client go.

use caloris_fabric::LinkId;

use super::io::Io;
use super::large;
use super::operations::{Extras, Kind, Operations};
use crate::node::Node;
use crate::protocol::{CallPlace, ClientOutput, OpId, Output, Owned};
use crate::wire::{Message, Received, ReplyFlags, ShapeNumber};
use crate::{RemoteBulk, Result};

/// What is acted on at the end of the poll that brought it.
pub(super) enum News {
    LargeReply(OpId, LinkId, Result<RemoteBulk>),
    Pong(LinkId),
}

/// Takes the client's events to the operations that wait for them.
pub(super) struct ClientEvents<'a> {
    pub io: &'a mut Io,
    pub operations: &'a mut Operations,
    pub news: &'a mut Vec<News>,
    pub node: &'a Node,
}

impl Output for ClientEvents<'_> {
    #[inline(always)]
    fn send(&mut self, link: LinkId, message: Message<'_>) {
        self.io.send(link, message);
    }

    fn discard(&mut self, thing: Owned) {
        self.io.discard(thing);
    }
}

impl ClientOutput for ClientEvents<'_> {
    #[inline]
    fn moved(&mut self, op: OpId, place: CallPlace) {
        self.operations.set_kind(op, Kind::Call(place));
    }

    #[inline(always)]
    fn ended(&mut self, op: OpId, reply: Result<Received>) {
        self.operations.end(op, reply, None, &mut self.io.deferred);
    }

    fn replied(&mut self, op: OpId, reply: Received, link: LinkId, flags: ReplyFlags) {
        let held = match self.operations.kind(op) {
            Some(Kind::Call(place)) if flags.lends => Some((op, place)),
            _ => None,
        };
        // A number that names no shape gets an empty one, which fails to decode.
        let shape = (flags.shape != ShapeNumber::default())
            .then(|| self.io.shapes.numbered(link, flags.shape).unwrap_or_default());
        let extras = Some(Box::new(Extras { held, shape, ..Extras::default() }));
        self.operations.end(op, Ok(reply), extras, &mut self.io.deferred);
    }

    fn large_reply(&mut self, op: OpId, link: LinkId, descriptor: &[u8]) {
        let limit = self.node.settings.limits.max_value;
        self.news.push(News::LargeReply(op, link, large::parse(descriptor, limit)));
    }

    fn pong(&mut self, link: LinkId) {
        self.news.push(News::Pong(link));
    }
}
