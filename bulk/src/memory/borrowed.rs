//! Borrowed slices, dressed as owned memory for the length of a scope.

use std::ptr::NonNull;

use smallvec::SmallVec;

use super::{Memory, MemoryMut, Piece, sealed};

pub(crate) struct Borrowed(SmallVec<[NonNull<[u8]>; 1]>);

// SAFETY: it stands for references to plain bytes.
unsafe impl Send for Borrowed {}

impl Borrowed {
    /// # Safety
    /// The slices must stay borrowed for as long as it is used: exclusively, and as a type for which
    /// any bytes are valid, if that is as [`MemoryMut`].
    pub unsafe fn new(slices: impl IntoIterator<Item = NonNull<[u8]>>) -> Self {
        Self(slices.into_iter().collect())
    }
}

impl Memory for Borrowed {}
impl sealed::Read for Borrowed {
    const IS_BORROWED: bool = true;

    fn pieces(&self, visit: &mut impl FnMut(Piece<'_>)) {
        self.0
            .iter()
            .for_each(|bytes| visit(Piece { is_borrowed: true, ..Piece::anonymous(*bytes) }));
    }
}

impl MemoryMut for Borrowed {}
impl sealed::Write for Borrowed {
    fn pieces_mut(&mut self, visit: &mut impl FnMut(Piece<'_>)) {
        sealed::Read::pieces(self, visit);
    }
}
