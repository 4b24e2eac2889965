//! A call of one of Margo's RPCs.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use crate::{Request, Result, raw};

/// A call that has not been sent. End it with [`wait`](Self::wait) or `.await`.
#[must_use = "nothing is sent before `wait` or `.await`"]
pub struct Call<'a, R> {
    pub(super) raw: raw::Call<'a>,
    pub(super) decode: fn(raw::Reply) -> Result<R>,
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

impl<R: 'static> IntoFuture for Call<'_, R> {
    type Output = Result<R>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<R>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        let (mut pending, decode) = (self.raw.into_future(), self.decode);
        Box::pin(poll_fn(move |cx| pending.poll_and(cx, decode)))
    }
}

impl<R> fmt::Debug for Call<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
