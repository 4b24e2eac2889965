//! A part of a shared mapping whose length the compiler knows.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::Mapping;

/// `LEN` bytes of a writable [`Mapping`], which it keeps alive. They are accessed as the mapping's
/// are, but most of the checks of bounds are made at compile time.
#[derive(Clone, Debug)]
pub(crate) struct Window<const LEN: usize> {
    start: NonNull<u8>,
    _mapping: Arc<Mapping>,
}

// SAFETY: it allows no more than the mapping does, which belongs to no thread.
unsafe impl<const LEN: usize> Send for Window<LEN> {}
// SAFETY: as above.
unsafe impl<const LEN: usize> Sync for Window<LEN> {}

impl<const LEN: usize> Window<LEN> {
    pub fn new(mapping: &Arc<Mapping>, offset: usize) -> Self {
        assert!(mapping.is_writable() && offset.is_multiple_of(8) && mapping.contains(offset, LEN));
        // SAFETY: the offset lies in the mapping.
        Self { start: unsafe { mapping.start().add(offset) }, _mapping: Arc::clone(mapping) }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.start == other.start
    }

    #[inline(always)]
    fn range(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset <= LEN && len <= LEN - offset);
        // SAFETY: the offset lies in the window.
        unsafe { self.start.add(offset) }
    }

    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: the word is aligned, and mapped while `self` lives; atomics allow change.
        unsafe { self.range(offset, 8).cast().as_ref() }
    }

    /// The bytes may be torn, as with [`Mapping::copy_out`].
    #[inline(always)]
    pub fn copy_out(&self, offset: usize, into: &mut [u8]) {
        let from = self.range(offset, into.len());
        // SAFETY: the source is mapped, every byte value is valid, and no reference to it is
        // formed. `into` is an exclusive borrow, so it is not the source.
        unsafe { from.as_ptr().copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) }
    }

    /// # Safety
    /// No other thread of this process may access that range through this mapping meanwhile.
    #[inline(always)]
    pub unsafe fn copy_in(&self, offset: usize, from: &[u8]) {
        let to = self.range(offset, from.len());
        // SAFETY: the destination is mapped and writable, and the caller has it to itself.
        unsafe { to.as_ptr().copy_from_nonoverlapping(from.as_ptr(), from.len()) }
    }
}
