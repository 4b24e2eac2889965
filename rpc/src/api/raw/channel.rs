//! Channels without types: each value is bytes.

use std::fmt;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use caloris_bulk::__private::Charge;
use futures_channel::oneshot;

use super::call::check_len;
use super::{Dynamic, Payload, PendingCall, Reply, Shape};
use crate::codec::{self, Depth};
use crate::shard::{self, ChannelEnd};
use crate::wire::{CHANNEL_WINDOW, FIRST_CHANNEL_WINDOW, PeerShape};
use crate::{Engine, Error, ErrorKind, Result, Sleep, Value};

/// Each value follows its length.
const PREFIX: usize = size_of::<u64>();

/// A channel that is being opened; see [`crate::Opening`].
#[derive(Debug)]
#[must_use = "dropping it cancels the call"]
pub struct Opening(pub(super) PendingCall);

/// The sending half of a channel's end; see [`crate::Sender`].
pub struct Sender {
    end: Arc<ChannelEnd>,
    /// Values that wait for credit, of which so many bytes have been sent.
    unsent: Vec<u8>,
    sent: usize,
    /// A caller's keeps its engine open.
    _engine: Option<Engine>,
}

/// The receiving half of a channel's end; see [`crate::Receiver`].
pub struct Receiver {
    end: Arc<ChannelEnd>,
    /// What has arrived, of which so many bytes have been handed out.
    buffer: Vec<u8>,
    taken: usize,
    shape: Option<Arc<PeerShape>>,
    window: Window,
    long_value: LongValue,
    _engine: Option<Engine>,
}

/// How far the peer may be ahead.
enum Window {
    /// A handler's, until its caller has sent enough to be worth more. With how much that is so far.
    Narrow(usize),
    Wide {
        _charge: Option<Charge>,
    },
}

/// The room in the budget for a value that is longer than the window.
enum LongValue {
    None,
    Waiting(oneshot::Receiver<Result<Charge>>),
    Charged { _charge: Charge },
}

/// One value that a [`Receiver`] lends. It derefs to `[u8]`.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    bytes: &'a [u8],
    /// The sender's shape of the whole channel, if that is another, and which part of it this is.
    written: Option<(&'a PeerShape, usize)>,
    depth: Depth,
}

pub(super) struct Ends(pub Sender, pub Receiver);

impl Ends {
    pub fn new(end: &Arc<ChannelEnd>) -> Self {
        let window =
            if end.request.is_some() { Window::Narrow(0) } else { Window::Wide { _charge: None } };
        let sender = Sender { end: Arc::clone(end), unsent: Vec::new(), sent: 0, _engine: None };
        let receiver = Receiver {
            end: Arc::clone(end),
            buffer: Vec::new(),
            taken: 0,
            shape: end.shape(),
            window,
            long_value: LongValue::None,
            _engine: None,
        };
        Self(sender, receiver)
    }
}

/// Blocks until `poll` is ready, driving the engine only if it has to wait.
fn block<T>(
    end: &ChannelEnd,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<Result<T>>,
) -> Result<T> {
    crate::node::check_may_block()?;
    match poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => shard::block_on(&end.shard, pin!(poll_fn(poll)))?,
    }
}

fn take_ends(reply: Reply, engine: Engine) -> Result<(Sender, Receiver)> {
    let ends = reply.into_channel().and_then(|ends| ends.downcast().ok());
    let Ends(mut sender, mut receiver) = *ends.expect("a channel's call ends only with one");
    (sender._engine, receiver._engine) = (Some(engine.clone()), Some(engine));
    Ok((sender, receiver))
}

impl Opening {
    /// Blocks until the channel is open, driving the engine unless another thread does.
    pub fn wait(self) -> Result<(Sender, Receiver)> {
        let engine = self.0.callee().engine().clone();
        self.0.wait_and(|reply| take_ends(reply, engine))
    }
}

impl Future for Opening {
    type Output = Result<(Sender, Receiver)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let engine = self.0.callee().engine().clone();
        self.0.poll_and(cx, |reply| take_ends(reply, engine))
    }
}

impl Sender {
    /// Adds a value to those that are to be sent. Follow it with a flush.
    #[inline]
    pub fn enqueue(&mut self, value: Payload) -> Result<()> {
        check_len(&value, self.max_value_bytes())?;
        self.unsent.extend_from_slice(&(value.len() as u64).to_le_bytes());
        value.copy_to(&mut self.unsent);
        Ok(())
    }

    /// Sends the values that were enqueued, as far as the receiver has room.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.unsent.is_empty() {
            return Poll::Ready(Ok(()));
        }
        let outcome = self.end.write(cx, &self.unsent[self.sent..]).map(|len| self.sent += len);
        if outcome.is_ok() && self.sent < self.unsent.len() {
            return Poll::Pending;
        }
        self.unsent.clear();
        self.unsent.shrink_to(CHANNEL_WINDOW);
        self.sent = 0;
        Poll::Ready(outcome)
    }

    /// Blocks until they are sent, driving the engine unless another thread does.
    pub fn wait_flush(&mut self) -> Result<()> {
        block(&Arc::clone(&self.end), |cx| self.poll_flush(cx))
    }

    /// As [`crate::Sender::finish`]. Nothing can be sent afterwards.
    pub fn finish(&mut self) {
        self.stop(self.unsent.is_empty());
    }

    fn stop(&self, is_complete: bool) {
        if !self.unsent.is_empty() {
            self.end.cut_short();
        }
        self.end.drop_writer(is_complete);
    }

    /// As [`crate::Sender::is_closed`].
    pub fn is_closed(&self) -> bool {
        self.end.is_closed_for_writing()
    }

    /// The longest value that it can send: the engine's `max_value_bytes`.
    #[inline]
    pub fn max_value_bytes(&self) -> usize {
        self.end.shard.node.settings.limits.max_value
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.stop(false);
    }
}

impl Receiver {
    /// The next value, or `None` at the end.
    #[inline]
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Item<'_>>>> {
        let has_value = self.has_value() || ready!(self.poll_fill(cx))?;
        Poll::Ready(Ok(has_value.then(|| self.take())))
    }

    /// Blocks for it, driving the engine unless another thread does.
    #[inline]
    pub fn wait_recv(&mut self) -> Result<Option<Item<'_>>> {
        let has_value = self.has_value() || block(&Arc::clone(&self.end), |cx| self.poll_fill(cx))?;
        Ok(has_value.then(|| self.take()))
    }

    /// As [`crate::Receiver::wait_recv_timeout`].
    pub fn wait_recv_timeout(&mut self, timeout: Duration) -> Result<Option<Item<'_>>> {
        let has_value = self.has_value() || {
            let end = Arc::clone(&self.end);
            let mut timer = Sleep::until(&end.shard, end.shard.node.now() + timeout, None);
            let late = || Error::new(ErrorKind::TimedOut, "no value has come in time").ran(true);
            block(&end, |cx| match self.poll_fill(cx) {
                Poll::Pending => pin!(&mut timer).poll(cx).map(|slept| slept.and(Err(late()))),
                filled => filled,
            })?
        };
        Ok(has_value.then(|| self.take()))
    }

    /// The length of the next value, if that has arrived.
    #[inline]
    fn next_len(&self) -> Option<u64> {
        self.buffer[self.taken..].first_chunk().map(|len| u64::from_le_bytes(*len))
    }

    #[inline]
    fn has_value(&self) -> bool {
        self.next_len().is_some_and(|len| len <= (self.buffer.len() - self.taken - PREFIX) as u64)
    }

    #[inline]
    fn take(&mut self) -> Item<'_> {
        let start = self.taken + PREFIX;
        self.taken = start + self.next_len().expect("the caller checked") as usize;
        let part = usize::from(self.end.request.is_none());
        Item {
            bytes: &self.buffer[start..self.taken],
            written: self.shape.as_deref().map(|shape| (shape, part)),
            depth: Depth(self.end.shard.node.settings.max_depth),
        }
    }

    /// Gives a long value's room back, which would otherwise be kept until the next is asked for.
    #[inline]
    pub(crate) fn release_if_long(&mut self) {
        if matches!(self.long_value, LongValue::Charged { .. }) {
            self.release();
        }
    }

    fn release(&mut self) {
        if self.taken > 0 {
            self.buffer.drain(..std::mem::take(&mut self.taken));
            self.buffer.shrink_to(2 * CHANNEL_WINDOW);
            self.long_value = LongValue::None;
        }
    }

    /// Reads until it has a whole value. Gives false at the end.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        self.release();
        while !self.has_value() {
            let window = ready!(self.poll_window(cx))?;
            let before = self.buffer.len();
            if !ready!(self.end.poll_read(cx, &mut self.buffer, window))? {
                let why = "the channel has ended within a value";
                let cut_short = || Err(Error::new(ErrorKind::Cancelled, why).ran(true));
                return Poll::Ready(if before == 0 { Ok(false) } else { cut_short() });
            }
            if let Window::Narrow(received) = &mut self.window {
                *received += self.buffer.len() - before;
            }
        }
        Poll::Ready(Ok(true))
    }

    /// Pays for what it is about to hold, and returns the window.
    fn poll_window(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize>> {
        if let Window::Narrow(FIRST_CHANNEL_WINDOW..) = self.window {
            // What it has taken and what has arrived since can each fill a window.
            let charge = self.end.try_charge(2 * CHANNEL_WINDOW);
            self.window = charge.map_or(Window::Narrow(0), |it| Window::Wide { _charge: Some(it) });
        }
        let window =
            if let Window::Narrow(_) = self.window { FIRST_CHANNEL_WINDOW } else { CHANNEL_WINDOW };
        let (len, limit) =
            (self.next_len().unwrap_or(0), self.end.shard.node.settings.limits.max_value);
        if len > limit as u64 {
            let why =
                format!("a value of {len} bytes is over the receiver's `max_value_bytes`, {limit}");
            return Poll::Ready(Err(Error::new(ErrorKind::TooLarge, why).ran(true)));
        }
        if len > window as u64 && matches!(self.long_value, LongValue::None) {
            self.long_value = LongValue::Waiting(self.end.charge(len as usize));
        }
        if let LongValue::Waiting(charge) = &mut self.long_value {
            let Poll::Ready(charge) = Pin::new(charge).poll(cx) else {
                return self.end.poll_failed(cx).map(Err);
            };
            self.long_value = LongValue::None;
            let charge = charge.unwrap_or_else(|_| Err(Error::shut_down().ran(true)))?;
            self.long_value = LongValue::Charged { _charge: charge };
        }
        Poll::Ready(Ok(window))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.end.drop_reader();
    }
}

impl Item<'_> {
    /// The value that a typed sender has sent. If the RPC is evolving, its type may have been another.
    #[inline]
    pub fn decode<T: Value>(self) -> Result<T> {
        match self.written {
            None => codec::decode(self.bytes, self.depth),
            Some(_) => codec::decode_shaped(self.bytes, self.shape(&Shape::Unit)?, self.depth),
        }
    }

    /// The value as a tree. It has `shape`, or the sender's if the RPC is evolving and that differs.
    pub fn decode_dynamic(self, shape: &Shape) -> Result<Dynamic> {
        codec::decode_dynamic(self.bytes, self.shape(shape)?, self.depth)
    }

    fn shape<'s>(&'s self, own: &'s Shape) -> Result<&'s Shape> {
        let Some((whole, part)) = self.written else { return Ok(own) };
        let (up, down) = codec::decode_peer_shape(whole)?.channel_parts().ok_or_else(|| {
            Error::new(ErrorKind::TypeMismatch, "the peer's shape is not that of a channel")
        })?;
        Ok([up, down][part])
    }
}

impl std::ops::Deref for Item<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.bytes
    }
}

impl fmt::Debug for Item<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Item").field("len", &self.len()).finish()
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").finish_non_exhaustive()
    }
}
