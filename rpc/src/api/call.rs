//! A typed call, before it is sent and while it is in flight.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::raw;
use crate::{EncodesAs, Peer, Request, Result, Retry, Rpc, Value};

/// A call that has not been sent. End it with [`wait`](Self::wait), `.await` or [`start`](Self::start).
///
/// It ends exactly once, with its reply or an error, and its handler runs at most once, unless its
/// RPC is [idempotent](Rpc::idempotent) and it has a [`Retry`].
#[must_use = "nothing is sent before `wait`, `.await` or `start`"]
pub struct Call<'a, R> {
    pub(super) raw: raw::Call<'a>,
    reply: PhantomData<fn() -> R>,
}

/// A call in flight. Dropping it cancels the call, unless it is a one-way call that was started.
#[must_use = "dropping it cancels the call"]
pub struct PendingCall<R> {
    pub(super) raw: raw::PendingCall,
    reply: PhantomData<fn() -> R>,
}

impl<'a, R: Value> Call<'a, R> {
    #[inline(always)]
    pub(super) fn new<A: Value>(
        peer: &'a Peer,
        rpc: Rpc<A, R>,
        arguments: &(impl EncodesAs<A> + ?Sized),
    ) -> Self {
        let encode = || raw::Payload::encode(arguments, peer.engine().max_value_bytes());
        let (rpc, arguments) = match rpc.to_raw() {
            Ok(rpc) => (rpc, encode()),
            Err(why) => (rpc.untyped(), Err(why)),
        };
        Self::of(raw::Call::new(peer, rpc, arguments))
    }

    pub(super) fn of(raw: raw::Call<'a>) -> Self {
        Self { raw, reply: PhantomData }
    }

    /// Makes it on behalf of a request, as [`Request::call`] does. It is for generated clients and
    /// one-way calls.
    pub fn within(self, request: &'a Request) -> Self {
        Self::of(self.raw.within(request))
    }

    /// Sets the time that the call has, connecting and waiting for room included. `None` is no limit.
    ///
    /// A call made through a request never outlasts that request's deadline.
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self::of(self.raw.timeout(timeout))
    }

    /// Sends `value` along under `key`, in place of what its peer or its request has for that.
    ///
    /// The call fails if its metadata is over 4 KiB, and as [`Unsupported`](crate::ErrorKind::Unsupported)
    /// towards release 0.1.0.
    pub fn metadata(self, key: &str, value: &str) -> Self {
        Self::of(self.raw.metadata(key, value))
    }

    /// Repeats it as `policy` says, in place of what its peer has.
    pub fn retry(self, policy: Retry) -> Self {
        Self::of(self.raw.retry(policy))
    }

    /// Sends the call and blocks until it ends, driving the engine unless another thread does.
    ///
    /// If the peer has a host name and is not connected, it first blocks to resolve that afresh.
    /// In a handler that runs on a driving thread, it sends nothing and fails as
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock).
    #[inline]
    pub fn wait(self) -> Result<R> {
        self.raw.wait_and(|reply| reply.decode())
    }

    /// Sends the call, to be waited for or awaited later. Like `.await`, it blocks only to register
    /// arguments over 64 KiB, with `pin` or on an RDMA card.
    ///
    /// Fails as [`Overloaded`](crate::ErrorKind::Overloaded) if the peer has no room for it and the
    /// engine's queue is full.
    pub fn start(self) -> Result<PendingCall<R>> {
        self.raw.start().map(PendingCall::of)
    }
}

impl<R: Value> IntoFuture for Call<'_, R> {
    type Output = Result<R>;
    type IntoFuture = PendingCall<R>;

    #[inline(always)]
    fn into_future(self) -> PendingCall<R> {
        PendingCall::of(self.raw.into_future())
    }
}

impl<R: Value> PendingCall<R> {
    pub(super) fn of(raw: raw::PendingCall) -> Self {
        Self { raw, reply: PhantomData }
    }

    /// Blocks until the call ends, driving the engine unless another thread does.
    ///
    /// After a failure it also blocks to resolve the host name of a peer that is not connected.
    pub fn wait(self) -> Result<R> {
        self.raw.wait_and(|reply| reply.decode())
    }

    /// Whether waiting for it would return at once. It does not drive the engine.
    pub fn has_ended(&self) -> bool {
        self.raw.has_ended()
    }
}

impl<R: Value> Future for PendingCall<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        self.get_mut().raw.poll_and(cx, |reply| reply.decode())
    }
}

impl<R> fmt::Debug for Call<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}

impl<R> fmt::Debug for PendingCall<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
