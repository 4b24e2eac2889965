//! An error that carries the memory it is about.

use std::fmt;
use std::future::poll_fn;

use caloris_fabric::Error;

use super::Lent;
use crate::Memory;

/// A failure, together with the memory that the failed operation had taken.
///
/// Dropping it drops the memory, as soon as no device holds it.
pub struct MemoryError<M: Memory, E = Error>(Box<(E, Lent<M>)>);

impl<M: Memory, E> MemoryError<M, E> {
    /// Pairs an error with memory.
    #[cold]
    pub fn new(error: E, memory: M) -> Self {
        Self::with_lent(error, Lent::unexposed(memory))
    }

    /// The exposure is revoked at once.
    #[cold]
    pub(crate) fn with_lent(error: E, lent: Lent<M>) -> Self {
        lent.exposure().map(|exposure| exposure.revoke());
        Self(Box::new((error, lent)))
    }

    /// What went wrong.
    pub fn error(&self) -> &E {
        &self.0.0
    }

    /// What went wrong, without the memory.
    pub fn into_error(self) -> E {
        self.0.0
    }

    /// The memory. Never blocks.
    ///
    /// Fails, and can be tried again, while a network card may still write to the memory. That
    /// never happens on `sm` and `tcp`.
    pub fn into_memory(self) -> Result<M, Self> {
        let (error, lent) = *self.0;
        lent.take_back().map(|(memory, _)| memory).map_err(|lent| Self::with_lent(error, lent))
    }

    /// The memory, as soon as no device holds it. The endpoint has to be driven meanwhile.
    pub async fn released(self) -> M {
        let (_, mut lent) = *self.0;
        loop {
            match lent.take_back() {
                Ok((memory, _)) => return memory,
                Err(held) => lent = held,
            }
            let held = &mut lent;
            poll_fn(move |cx| held.poll_released(cx)).await;
        }
    }

    /// The same memory with another error.
    pub fn map<F>(self, change: impl FnOnce(E) -> F) -> MemoryError<M, F> {
        let (error, lent) = *self.0;
        MemoryError::with_lent(change(error), lent)
    }
}

impl<M: Memory> From<MemoryError<M>> for Error {
    fn from(error: MemoryError<M>) -> Self {
        error.into_error()
    }
}

impl<M: Memory, E: fmt::Debug> fmt::Debug for MemoryError<M, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<M: Memory, E: fmt::Display> fmt::Display for MemoryError<M, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<M: Memory, E: std::error::Error> std::error::Error for MemoryError<M, E> {}
