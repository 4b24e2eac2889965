//! Read-only memory with an identity.

use std::fmt;
use std::ops::{Deref, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;

use super::buffer::{OwnedRegion, slice_of};
use super::{Buffer, Bytes, Memory, Piece, Region, sealed};

/// Read-only bytes that are cheap to clone. Clones and slices share one cached registration.
#[derive(Clone)]
pub struct SharedBuffer {
    /// Nothing writes to these bytes while `owned` lives.
    bytes: NonNull<[u8]>,
    owned: Arc<OwnedRegion>,
}

// SAFETY: it shares its bytes as an `Arc<[u8]>` does.
unsafe impl Send for SharedBuffer {}
// SAFETY: as above.
unsafe impl Sync for SharedBuffer {}

impl SharedBuffer {
    pub(super) fn new(bytes: NonNull<[u8]>, owned: Arc<OwnedRegion>) -> Self {
        Self { bytes, owned }
    }

    /// Takes over read-only memory of your own, such as a mapped file, without a copy.
    pub fn adopt<T: AsRef<[u8]> + Send + 'static>(owner: T) -> Self {
        let region = Region::adopt(owner, |owner| owner.as_ref().into());
        Self::new(region.bytes, Arc::new(OwnedRegion::without_recycler(region)))
    }

    /// A part of it.
    ///
    /// # Panics
    /// If `range` is not within it.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self::new(slice_of(self.bytes, range), Arc::clone(&self.owned))
    }
}

impl Memory for SharedBuffer {}
impl sealed::Read for SharedBuffer {
    fn pieces(&self, visit: &mut impl FnMut(Piece<'_>)) {
        visit(Piece::of(self.owned.region(), self.bytes));
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `owned` keeps the bytes alive, and nothing writes to them.
        unsafe { self.bytes.as_ref() }
    }
}

impl AsRef<[u8]> for SharedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Buffer> for SharedBuffer {
    fn from(buffer: Buffer) -> Self {
        buffer.freeze()
    }
}

macro_rules! adopted {
    ($($owner:ty),*) => {$(
        impl From<$owner> for SharedBuffer {
            fn from(bytes: $owner) -> Self {
                Self::adopt(bytes)
            }
        }
    )*};
}
adopted!(Vec<u8>, Box<[u8]>, Arc<[u8]>, Bytes);

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffer").field("len", &self.len()).finish_non_exhaustive()
    }
}
