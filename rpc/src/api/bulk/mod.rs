//! The bulk layer as an engine offers it: with deadlines, futures and this crate's errors.

mod borrowed;
mod expose;
mod pool;
mod registering;
mod transfer;

pub use self::expose::ExposedMut;
pub use self::pool::{BufferPool, GetBuffer};
pub use self::registering::Registering;
pub use self::transfer::{PendingTransfer, Transfer};
use crate::{Error, Memory};

/// An [`Error`] together with the memory that the failed operation had taken.
///
/// `into_memory` gives the memory back, and `?` turns it into a plain error.
pub type MemoryError<M> = caloris_bulk::MemoryError<M, Error>;

fn lift<M: Memory>(error: caloris_bulk::MemoryError<M>) -> MemoryError<M> {
    error.map(Error::from)
}

impl<M: Memory> From<crate::MemoryError<M>> for Error {
    fn from(error: crate::MemoryError<M>) -> Self {
        error.into_error()
    }
}

impl<M: Memory> From<caloris_bulk::MemoryError<M>> for Error {
    fn from(error: caloris_bulk::MemoryError<M>) -> Self {
        error.into_error().into()
    }
}
