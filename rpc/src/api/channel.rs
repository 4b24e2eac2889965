//! Channels of typed values.

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{Sink, Stream};
use serde::{Deserialize, Serialize};

use super::raw::{self, Payload};
use crate::{Call, EncodesAs, Error, Result, Value};

/// Stands in place of an RPC's reply, and says that its call is a channel: the caller sends `Up` values,
/// and the handler `Down` ones. Use `()` for a direction that carries nothing.
///
/// ```
/// # let engine = caloris::Engine::listen("sm")?;
/// # let peer = engine.peer(engine.address().unwrap())?;
/// const COUNT: caloris::Rpc<u32, caloris::Channel<(), u32>> = caloris::Rpc::new("count");
///
/// engine.handle_channel(COUNT, async |_request, end, mut numbers, _| {
///     for number in 0..end {
///         numbers.send(&number).await?;
///     }
///     Ok(())
/// })?;
/// let (_, mut numbers) = peer.call(COUNT, &2).open().wait()?;
/// assert_eq!([numbers.wait_recv()?, numbers.wait_recv()?], [Some(0), Some(1)]);
/// assert_eq!(numbers.wait_recv()?, None);
/// # engine.shutdown().wait()?;
/// # Ok::<(), caloris::Error>(())
/// ```
#[derive(Debug, Serialize, Deserialize)]
pub struct Channel<Up, Down>(Up, Down);

/// A channel that is being opened. Wait for it or await it, to get the caller's two halves.
#[must_use = "dropping it cancels the call"]
pub struct Opening<Up, Down>(raw::Opening, PhantomData<fn(Up) -> Down>);

/// Sends a channel's values, in order. It is also a [`Sink`].
///
/// A caller ends its values with [`finish`](Self::finish). If it only drops this, the handler's receiver
/// fails, so that an upload which broke off cannot pass for a whole one.
pub struct Sender<T>(raw::Sender, PhantomData<fn(T)>);

/// Takes a channel's values, in order. It is also a [`Stream`], which ends after its first error.
///
/// A caller's ends when the handler has returned and dropped both its halves. If the handler fails, or
/// the deadline passes, that error comes after the values that have arrived.
pub struct Receiver<T> {
    raw: raw::Receiver,
    has_failed: bool,
    values: PhantomData<fn() -> T>,
}

impl<Up: Value, Down: Value> Call<'_, Channel<Up, Down>> {
    /// Sends the call, which opens the channel. It is open once its handler has sent, waited or returned.
    /// If the handler fails before that, so does the opening, and a [`Retry`](crate::Retry) applies.
    ///
    /// The call's deadline is that of the whole channel, so give a watch `.timeout(None)`. Dropping both
    /// halves cancels the call.
    pub fn open(self) -> Opening<Up, Down> {
        Opening(self.raw.open(), PhantomData)
    }
}

pub(super) fn typed<S, R>((sender, raw): (raw::Sender, raw::Receiver)) -> (Sender<S>, Receiver<R>) {
    (Sender(sender, PhantomData), Receiver { raw, has_failed: false, values: PhantomData })
}

impl<Up, Down> Opening<Up, Down> {
    /// Blocks until the channel is open, driving the engine unless another thread does.
    pub fn wait(self) -> Result<(Sender<Up>, Receiver<Down>)> {
        self.0.wait().map(typed)
    }
}

impl<Up, Down> Future for Opening<Up, Down> {
    type Output = Result<(Sender<Up>, Receiver<Down>)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map_ok(typed)
    }
}

impl<T: Value> Sender<T> {
    /// Sends a value at once, unless the receiver is too far behind. Then it waits for that one.
    ///
    /// Fails once the other side has dropped its receiver, or the call has ended. If the future is
    /// dropped while it waits, the value goes out before the next.
    pub fn send<V: EncodesAs<T> + ?Sized>(
        &mut self,
        value: &V,
    ) -> impl Future<Output = Result<()>> + Send + use<'_, T, V> {
        let mut failure = self.enqueue(value).err();
        poll_fn(move |cx| failure.take().map_or_else(|| self.0.poll_flush(cx), |it| Err(it).into()))
    }

    /// Like [`send`](Self::send), but it blocks, driving the engine unless another thread does.
    pub fn wait_send(&mut self, value: &(impl EncodesAs<T> + ?Sized)) -> Result<()> {
        crate::node::check_may_block()?;
        self.enqueue(value).and_then(|()| self.0.wait_flush())
    }

    #[inline]
    fn enqueue(&mut self, value: &(impl EncodesAs<T> + ?Sized)) -> Result<()> {
        self.0.enqueue(Payload::encode(value, self.0.max_value_bytes())?)
    }

    /// Tells the handler that it has had all the values. A handler's own sender need only be dropped,
    /// which fails the call if a value is still unsent.
    pub fn finish(mut self) {
        self.0.finish();
    }

    /// Whether sending would fail, since nobody receives any more.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

impl<T: Value> Sink<T> for Sender<T> {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_flush(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, value: T) -> Result<()> {
        self.enqueue(&value)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.0.poll_flush(cx).map_ok(|()| self.0.finish())
    }
}

#[inline]
fn decode<T: Value>(item: Option<raw::Item<'_>>) -> Result<Option<T>> {
    item.map(|item| item.decode().map_err(|why| why.ran(true))).transpose()
}

impl<T: Value> Receiver<T> {
    /// The next value, or `None` at the end. Dropping the future loses nothing.
    ///
    /// A value that cannot be decoded is an error, after which the next one can still be had.
    pub async fn recv(&mut self) -> Result<Option<T>> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<T>>> {
        self.raw.poll_recv(cx).map(|item| decode(item?)).map(|value| self.released(value))
    }

    #[inline]
    fn released(&mut self, value: Result<Option<T>>) -> Result<Option<T>> {
        self.raw.release_if_long();
        value
    }

    /// Like [`recv`](Self::recv), but it blocks, driving the engine unless another thread does.
    pub fn wait_recv(&mut self) -> Result<Option<T>> {
        let value = decode(self.raw.wait_recv()?);
        self.released(value)
    }

    /// Like [`wait_recv`](Self::wait_recv), but it fails as `TimedOut` if nothing comes in that time.
    /// The channel stays open.
    pub fn wait_recv_timeout(&mut self, timeout: Duration) -> Result<Option<T>> {
        let value = decode(self.raw.wait_recv_timeout(timeout)?);
        self.released(value)
    }
}

impl<T: Value> Stream for Receiver<T> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        let value = ready!(Receiver::poll_recv(&mut self, cx));
        self.has_failed = value.is_err();
        Poll::Ready(value.transpose())
    }
}

impl<Up, Down> fmt::Debug for Opening<Up, Down> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T> fmt::Debug for Sender<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
