//! Where a read puts its bytes.

use std::ptr::NonNull;

use crate::memory::{Hold, Region, StagingBuffer};

pub enum Landing {
    InPlace(Hold),
    /// So many bytes of the buffer, from where the transfer copies them.
    Staged(StagingBuffer, usize),
}

impl Landing {
    pub fn len(&self) -> usize {
        match self {
            Self::InPlace(hold) => hold.len(),
            Self::Staged(_, len) => *len,
        }
    }

    pub(super) fn raw(&mut self) -> (NonNull<u8>, Option<&Region>) {
        match self {
            Self::InPlace(hold) => (hold.bytes().cast(), hold.region()),
            Self::Staged(buffer, len) => {
                assert!(*len <= StagingBuffer::LEN);
                (buffer.raw().cast(), Some(buffer.region()))
            }
        }
    }

    /// For bytes that nothing has vouched for. It takes the lock of the slot that they lie in.
    pub fn zero_in_place(&mut self) {
        if let Self::InPlace(hold) = self {
            hold.write(|unverified| unverified.fill(0));
        }
    }

    pub fn into_buffer(self) -> Option<StagingBuffer> {
        if let Self::Staged(buffer, _) = self { Some(buffer) } else { None }
    }
}
