//! Memory behind a raw pointer, which its owner goes on using.

use std::fmt;
use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock};

use super::buffer::slice_of;
use super::{Memory, MemoryMut, Piece, Region, sealed};

/// A C program may have thousands of such segments for one call, and no device would read them.
const LONGEST_UNREGISTERED: usize = 4096;

/// The region of those, so that they allocate none. It has no bytes to register.
static UNREGISTERED: LazyLock<Box<Region>> =
    LazyLock::new(|| raw_region(NonNull::from(&[][..]), (), false));

fn raw_region(bytes: NonNull<[u8]>, owner: impl Send + 'static, is_file: bool) -> Box<Region> {
    let mut region = Region::adopt(owner, |_| bytes);
    (region.may_be_file, region.raw_registrations) = (is_file, Some(Default::default()));
    region
}

fn needs_drop_of<T>(_: &T) -> bool {
    std::mem::needs_drop::<T>()
}

/// Memory that is known only by its address, as a C program's is.
///
/// It is registered at its first use, if it is long enough for a device, and stays so until its last
/// clone goes. Clones can be exposed, and be in any number of transfers, at once. It is never copied ahead
/// of a transfer, so a peer gets what it holds then.
///
/// Only a network card can make it [`Busy`](crate::ErrorKind::Busy), and that ends without a peer's help.
/// What a provider in software reads for it lands in a library buffer first.
#[derive(Clone)]
pub struct RawMemory {
    bytes: NonNull<[u8]>,
    /// Absent if it stands for nothing but [`UNREGISTERED`].
    region: Option<Arc<Region>>,
}

// SAFETY: it is only an address; `RawMemory::new` states what its use requires.
unsafe impl Send for RawMemory {}
// SAFETY: as above.
unsafe impl Sync for RawMemory {}

impl RawMemory {
    /// `owner` is dropped once no clone is left and no device writes to the bytes, on any thread.
    ///
    /// # Safety
    /// Until then the bytes must stay allocated and initialised, within their file if they map one, and
    /// be writable if they are pulled into or exposed for writing.
    /// While a transfer of either side writes to some of them, nothing
    /// else in this process may touch those, and while one reads them, nothing may write to them.
    pub unsafe fn new(bytes: NonNull<[u8]>, owner: impl Send + 'static) -> Self {
        let is_needed = bytes.len() > LONGEST_UNREGISTERED || needs_drop_of(&owner);
        Self { bytes, region: is_needed.then(|| raw_region(bytes, owner, false).into()) }
    }

    /// Like [`new`](Self::new), for a mapped file that may be cut short. It is checked as
    /// one that a [`Buffer`](crate::Buffer) has adopted.
    ///
    /// # Safety
    /// As for `new`, but the bytes need not stay within their file.
    pub unsafe fn mapped(bytes: NonNull<[u8]>, owner: impl Send + 'static) -> Self {
        Self { bytes, region: Some(raw_region(bytes, owner, true).into()) }
    }

    /// A part of it, under the same registration.
    ///
    /// # Panics
    /// If `range` is not within it.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self { bytes: slice_of(self.bytes, range), region: self.region.clone() }
    }

    /// Where it lies.
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        self.bytes
    }
}

impl Memory for RawMemory {}
impl sealed::Read for RawMemory {
    fn pieces(&self, visit: &mut impl FnMut(Piece<'_>)) {
        visit(Piece::of(Some(self.region.as_deref().unwrap_or(&UNREGISTERED)), self.bytes));
    }
}

impl MemoryMut for RawMemory {}
impl sealed::Write for RawMemory {
    fn pieces_mut(&mut self, visit: &mut impl FnMut(Piece<'_>)) {
        sealed::Read::pieces(self, visit);
    }
}

impl fmt::Debug for RawMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RawMemory").field(&self.bytes).finish()
    }
}
