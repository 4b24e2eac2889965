//! A call of one of Margo's RPCs.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::{Request, Result, raw};

/// A call that has not been sent. End it with [`wait`](Self::wait) or `.await`.
#[must_use = "nothing is sent before `wait` or `.await`"]
pub struct Call<'a, R> {
    pub(super) raw: raw::Call<'a>,
    pub(super) decode: fn(raw::Reply) -> Result<R>,
}

/// A call in flight.
#[must_use = "dropping it cancels the call"]
pub struct PendingCall<R> {
    raw: raw::PendingCall,
    decode: fn(raw::Reply) -> Result<R>,
}

impl<'a, R> Call<'a, R> {
    /// As [`crate::Call::within`].
    pub fn within(self, request: &'a Request) -> Self {
        Self { raw: self.raw.within(request), ..self }
    }

    /// As [`crate::Call::timeout`].
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { raw: self.raw.timeout(timeout), ..self }
    }

    /// As [`crate::Call::wait`].
    pub fn wait(self) -> Result<R> {
        self.raw.wait_and(self.decode)
    }
}

impl<R> IntoFuture for Call<'_, R> {
    type Output = Result<R>;
    type IntoFuture = PendingCall<R>;

    fn into_future(self) -> PendingCall<R> {
        PendingCall { raw: self.raw.into_future(), decode: self.decode }
    }
}

impl<R> Future for PendingCall<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let Self { raw, decode } = self.get_mut();
        raw.poll_and(cx, *decode)
    }
}

impl<R> fmt::Debug for PendingCall<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}

impl<R> fmt::Debug for Call<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
