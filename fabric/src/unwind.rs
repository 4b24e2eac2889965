//! Running the user's code so that its panic stops nothing else.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::Printable;

/// Runs `work`. If it panics, this logs and returns a line that says so of `what`.
#[inline]
pub fn catch_panic<T>(what: &str, work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| report(what, payload))
}

#[cold]
fn report(what: &str, payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref().map(String::as_str).or(payload.downcast_ref().copied());
    let line = format!("{what} panicked: {}", text.unwrap_or("with no message"));
    tracing::error!("{}", Printable(&line));
    // The payload is the user's value too.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    line
}

/// Owns a value of the user's, and catches a panic of its `Drop`.
///
/// Wrap each value by itself: two panics while one collection is dropped abort the process.
#[derive(Debug)]
pub struct CatchDrop<T>(ManuallyDrop<T>);

impl<T> CatchDrop<T> {
    /// Takes the value.
    pub fn new(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }

    /// Gives the value back.
    pub fn into_inner(self) -> T {
        // SAFETY: the wrapper is not dropped, so the value is taken only here.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl<T> Drop for CatchDrop<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the value is not used again, and is dropped in place, as a pinned one has to be.
        let _ = catch_panic("dropping a value", || unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}

impl<T> Deref for CatchDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for CatchDrop<T> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

impl<F: Future> Future for CatchDrop<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        // SAFETY: nothing moves the value out of a pinned wrapper, which is `Unpin` only if it is.
        unsafe { self.map_unchecked_mut(|this| &mut *this.0) }.poll(cx)
    }
}
