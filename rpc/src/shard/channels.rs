//! This side's ends of the channels on one shard, and the messages that move them on.
//!
//! A channel belongs to a call. It opens when the handler first sends, waits or returns, and ends with
//! the call's answer. Each direction has credit of its own, so a slow reader holds up no other channel
//! and no call.

use std::sync::Arc;

use caloris_fabric::LinkId;
use futures_util::task::AtomicWaker;
use slab::Slab;

use super::io::Io;
use crate::Result;
use crate::protocol::{OpId, Output, Serial, Violation};
use crate::wire::{
    CHANNEL_WINDOW, CallId, ChannelMessage, FIRST_CHANNEL_WINDOW, MAX_INLINE, Message, PeerShape,
    ShapeNumber, Side,
};

/// While more than this waits on a link, no channel adds to it, whatever its credit.
const MAX_BACKLOG: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Channels {
    ends: Slab<End>,
    /// The ends whose calls are under way.
    by_call: foldhash::HashMap<CallKey, usize>,
    /// The ends that wait for their link to drain.
    blocked: Vec<(LinkId, usize)>,
}

/// Whose end it is. A caller has no id for its call until that is sent.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum CallKey {
    Caller(Serial),
    Handler(LinkId, CallId),
}

/// Whom an end wakes. They register outside the lock.
#[derive(Default)]
pub(super) struct Wakers {
    pub reader: AtomicWaker,
    pub writer: AtomicWaker,
    /// The task that looks after the call.
    pub owner: AtomicWaker,
}

pub(super) struct End {
    key: CallKey,
    /// The call, at a caller's end. A handler's has none.
    pub op: Option<OpId>,
    wakers: Arc<Wakers>,
    /// Where its messages go. A caller learns that when the channel opens.
    pub route: Option<(LinkId, CallId)>,
    /// A handler's end sends nothing while it has this: the number that its `Opened` is to carry.
    pub unannounced: Option<ShapeNumber>,
    /// The shape in which the peer writes, if that differs from this side's.
    pub shape: Option<Arc<PeerShape>>,
    inbox: Vec<u8>,
    /// The bytes that the peer may still send, and that this side may.
    granted: usize,
    credit: usize,
    /// The caller sends no more, and whether it has sent all that it meant to.
    pub peer_end: Option<bool>,
    pub is_peer_reading: bool,
    pub has_reader: bool,
    pub has_writer: bool,
    /// Its writer has gone with values unsent.
    pub is_cut_short: bool,
    /// How the call has ended.
    pub outcome: Option<Result<()>>,
}

fn wake(waker: &AtomicWaker, io: &mut Io) {
    io.deferred.wakers().extend(waker.take());
}

impl Channels {
    /// Returns the end's index.
    pub fn add(&mut self, key: CallKey, op: Option<OpId>, wakers: Arc<Wakers>) -> usize {
        let (route, granted, credit) = match key {
            CallKey::Caller(_) => (None, CHANNEL_WINDOW, FIRST_CHANNEL_WINDOW),
            CallKey::Handler(link, id) => (Some((link, id)), FIRST_CHANNEL_WINDOW, CHANNEL_WINDOW),
        };
        let index = self.ends.insert(End {
            key,
            op,
            wakers,
            route,
            unannounced: None,
            shape: None,
            inbox: Vec::new(),
            granted,
            credit,
            peer_end: None,
            is_peer_reading: true,
            has_reader: true,
            has_writer: true,
            is_cut_short: false,
            outcome: None,
        });
        self.by_call.insert(key, index);
        index
    }

    pub fn get(&mut self, index: usize) -> &mut End {
        &mut self.ends[index]
    }

    /// Ends the channel, unless it has ended. What has arrived can still be read.
    pub fn finish(&mut self, index: usize, outcome: Result<()>, io: &mut Io) {
        let end = &mut self.ends[index];
        if end.outcome.is_none() {
            end.outcome = Some(outcome);
            self.by_call.remove(&end.key);
            self.blocked.retain(|(_, blocked)| *blocked != index);
            let Wakers { reader, writer, owner } = &*end.wakers;
            [reader, writer, owner].into_iter().for_each(|waker| wake(waker, io));
        }
    }

    /// For an end that has been finished.
    pub fn remove(&mut self, index: usize) -> End {
        self.ends.remove(index)
    }

    /// Sends as many of `bytes` as it may, and returns how many that were.
    pub fn write(&mut self, index: usize, bytes: &[u8], io: &mut Io) -> usize {
        let end = &mut self.ends[index];
        let Some((link, _)) = end.route else { return 0 };
        end.announce(io);
        if io.endpoint.backlog(link) > MAX_BACKLOG {
            if !self.blocked.contains(&(link, index)) {
                self.blocked.push((link, index));
            }
            io.endpoint.watch_drain(link);
            return 0;
        }
        let len = bytes.len().min(end.credit);
        end.credit -= len;
        bytes[..len].chunks(MAX_INLINE).for_each(|it| end.send(ChannelMessage::Data(it), io));
        len
    }

    pub fn on_drained(&mut self, link: LinkId, io: &mut Io) {
        for (_, index) in self.blocked.extract_if(.., |(own, _)| *own == link) {
            wake(&self.ends[index].wakers.writer, io);
        }
    }

    /// A message for a channel that has ended is dropped, since the two may have crossed.
    pub fn on_message(
        &mut self,
        key: CallKey,
        route: (LinkId, CallId),
        message: ChannelMessage<'_>,
        io: &mut Io,
    ) -> Result<(), Violation> {
        let Some(end) = self.by_call.get(&key).map(|index| &mut self.ends[*index]) else {
            return Ok(());
        };
        let Wakers { reader, writer, owner } = &*end.wakers;
        let woken = match (end.route, message) {
            (None, ChannelMessage::Opened(number)) => {
                end.route = Some(route);
                // An unknown number gives an empty shape, with which each value fails to decode.
                end.shape = (number != ShapeNumber::default())
                    .then(|| io.shapes.numbered(route.0, number).unwrap_or_default());
                owner
            }
            (None, _) | (_, ChannelMessage::Opened(_)) => return Err(Violation),
            (_, ChannelMessage::Data(bytes)) => {
                end.granted = end.granted.checked_sub(bytes.len()).ok_or(Violation)?;
                end.inbox.extend_from_slice(bytes);
                reader
            }
            (_, ChannelMessage::Credit(blocks)) => {
                let more = usize::from(blocks) * ChannelMessage::BLOCK;
                end.credit = CHANNEL_WINDOW.min(end.credit + more);
                writer
            }
            (_, ChannelMessage::End { is_complete }) if end.op.is_none() => {
                end.peer_end.get_or_insert(is_complete);
                reader
            }
            (_, ChannelMessage::End { .. }) => return Err(Violation),
            (_, ChannelMessage::Stop) => {
                end.is_peer_reading = false;
                writer
            }
        };
        wake(woken, io);
        Ok(())
    }
}

impl End {
    /// Only while its call is under way: afterwards the call's id may be another's.
    pub fn send(&self, message: ChannelMessage<'_>, io: &mut Io) {
        let from = if self.op.is_some() { Side::Caller } else { Side::Handler };
        let route = self.route.filter(|_| self.unannounced.is_none());
        route.inspect(|(link, call)| io.send(*link, Message::Channel(*call, from, message)));
    }

    /// Tells a handler's caller that the channel is open, and what has happened to it so far.
    pub fn announce(&mut self, io: &mut Io) {
        if let Some(shape) = self.unannounced.take().filter(|_| self.outcome.is_none()) {
            self.send(ChannelMessage::Opened(shape), io);
            if !self.has_reader {
                self.send(ChannelMessage::Stop, io);
            }
        }
    }

    /// Moves what has arrived to the end of `into`, and returns whether there was anything.
    pub fn read(&mut self, into: &mut Vec<u8>) -> bool {
        let has_read = !self.inbox.is_empty();
        match into.is_empty() {
            true => std::mem::swap(into, &mut self.inbox),
            false => into.append(&mut self.inbox),
        }
        has_read
    }

    /// Tops the peer's credit up to `window`, once it has used half. The inbox has to be empty, or
    /// it could grow beyond the window.
    pub fn grant(&mut self, window: usize, io: &mut Io) {
        if self.granted <= window / 2 {
            let blocks = (window - self.granted) / ChannelMessage::BLOCK;
            self.granted += blocks * ChannelMessage::BLOCK;
            self.send(ChannelMessage::Credit(blocks as u16), io);
        }
    }

    pub fn wake_owner(&self, io: &mut Io) {
        wake(&self.wakers.owner, io);
    }
}
