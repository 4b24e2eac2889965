//! An error that carries the memory it is about.

use std::fmt;
use std::future::poll_fn;

use caloris_fabric::Error;

use super::MemoryGuard;
use crate::Memory;

/// A failure, together with the memory that the failed operation had taken.
///
/// Dropping it drops the memory, as soon as no device holds it.
pub struct MemoryError<M: Memory, E = Error>(Box<(E, MemoryGuard<M>)>);

impl<M: Memory, E> MemoryError<M, E> {
    /// Pairs an error with memory.
    #[cold]
    pub fn new(error: E, memory: M) -> Self {
        Self::with_guard(error, MemoryGuard::unexposed(memory))
    }

    /// The exposure is revoked at once.
    #[cold]
    pub(crate) fn with_guard(error: E, guard: MemoryGuard<M>) -> Self {
        guard.exposure().map(|exposure| exposure.revoke());
        Self(Box::new((error, guard)))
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
        let (error, guard) = *self.0;
        guard.take_back().map(|(memory, _)| memory).map_err(|guard| Self::with_guard(error, guard))
    }

    /// The memory, as soon as no device holds it. The endpoint has to be driven meanwhile.
    pub async fn released(self) -> M {
        let (_, mut guard) = *self.0;
        loop {
            match guard.take_back() {
                Ok((memory, _)) => return memory,
                Err(held) => guard = held,
            }
            let held = &mut guard;
            poll_fn(move |cx| held.poll_released(cx)).await;
        }
    }

    /// The same memory with another error.
    pub fn map<F>(self, change: impl FnOnce(E) -> F) -> MemoryError<M, F> {
        let (error, guard) = *self.0;
        MemoryError::with_guard(change(error), guard)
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
