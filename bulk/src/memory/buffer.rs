//! Writable memory with an identity.

use std::fmt;
use std::ops::{Bound, Deref, DerefMut, Range, RangeBounds};
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Memory, MemoryMut, Number, Piece, Recycle, Region, SharedBuffer, sealed};

/// Bytes with one owner, whose registration is cached for as long as they live.
///
/// It comes from the library, from a pool, or from memory of your own, which it adopts without a
/// copy. It derefs to `[u8]`.
pub struct Buffer {
    /// No other buffer covers these bytes.
    bytes: NonNull<[u8]>,
    ownership: Ownership,
}

// SAFETY: a buffer owns its bytes as a `Box<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

/// Whole buffers are the common case, and need no allocation for a count.
enum Ownership {
    Whole(OwnedRegion),
    Part(Arc<OwnedRegion>),
}

/// A region that goes to its recycler, if it has one, when it is dropped. The region is absent only
/// while it is being moved.
#[derive(Default)]
pub(super) struct OwnedRegion {
    region: Option<Box<Region>>,
    recycler: Option<Arc<dyn Recycle>>,
}

impl OwnedRegion {
    pub fn without_recycler(region: Box<Region>) -> Self {
        Self { region: Some(region), recycler: None }
    }

    pub fn region(&self) -> Option<&Region> {
        self.region.as_deref()
    }
}

impl Drop for OwnedRegion {
    fn drop(&mut self) {
        if let (Some(recycler), Some(region)) = (self.recycler.take(), self.region.take()) {
            recycler.recycle(region);
        }
    }
}

#[inline]
pub(crate) fn part_of(bytes: NonNull<[u8]>, range: Range<usize>) -> NonNull<[u8]> {
    let len = bytes.len();
    assert!(range.start <= range.end && range.end <= len, "{range:?} is not within {len} bytes");
    // SAFETY: the start was just checked to lie within the allocation.
    NonNull::slice_from_raw_parts(unsafe { bytes.cast::<u8>().add(range.start) }, range.len())
}

pub(super) fn slice_of(bytes: NonNull<[u8]>, range: impl RangeBounds<usize>) -> NonNull<[u8]> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => bytes.len(),
    };
    part_of(bytes, start..end)
}

impl Buffer {
    /// The region's bytes must be writable.
    #[inline]
    pub(crate) fn new(region: Box<Region>, len: usize, recycler: Option<Arc<dyn Recycle>>) -> Self {
        Self {
            bytes: part_of(region.bytes, 0..len),
            ownership: Ownership::Whole(OwnedRegion { region: Some(region), recycler }),
        }
    }

    /// Takes over memory of your own, such as a mapped file or an arena, without a copy.
    pub fn adopt<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        Self::whole(Region::adopt(owner, |owner| owner.as_mut().into()))
    }

    /// Takes over a vector of numbers without a copy.
    pub fn adopt_numbers<N: Number>(numbers: Vec<N>) -> Self {
        let mut region =
            Region::adopt(numbers, |numbers| bytemuck::cast_slice_mut::<N, u8>(numbers).into());
        region.may_be_file = false;
        Self::whole(region)
    }

    fn whole(region: Box<Region>) -> Self {
        let len = region.bytes.len();
        Self::new(region, len, None)
    }

    /// The bytes as numbers, if their alignment and length allow it.
    pub fn as_numbers<N: Number>(&self) -> Option<&[N]> {
        bytemuck::try_cast_slice(self).ok()
    }

    /// The bytes as numbers, if their alignment and length allow it.
    pub fn as_numbers_mut<N: Number>(&mut self) -> Option<&mut [N]> {
        bytemuck::try_cast_slice_mut(self).ok()
    }

    /// Gives back the whole of what was adopted, and ends its registration.
    ///
    /// Fails if that was not a `T`, or if another part of it is still in use.
    pub fn into_inner<T: 'static>(mut self) -> Result<T, Self> {
        let owned = match &mut self.ownership {
            Ownership::Whole(owned) => Some(owned),
            Ownership::Part(owned) => Arc::get_mut(owned),
        };
        match owned.and_then(|owned| owned.region.take_if(|region| region.was_adopted_from::<T>()))
        {
            Some(region) => Ok(region.into_owner().expect("the type was checked")),
            None => Err(self),
        }
    }

    /// Keeps the first `len` bytes, or all if there are fewer.
    pub fn truncate(&mut self, len: usize) {
        self.bytes = part_of(self.bytes, 0..len.min(self.len()));
    }

    /// Keeps the bytes before `at` and returns the rest, so that several transfers can fill one
    /// allocation at once. The parts share one registration.
    ///
    /// # Panics
    /// If `at` is past the end.
    #[must_use = "use `truncate` to drop the rest"]
    pub fn split_off(&mut self, at: usize) -> Self {
        let rest = Self {
            bytes: part_of(self.bytes, at..self.len()),
            ownership: Ownership::Part(self.share()),
        };
        self.truncate(at);
        rest
    }

    /// Undoes [`Buffer::split_off`]. Fails if `next` is not the part that follows this one.
    pub fn join(&mut self, next: Self) -> Result<(), Self> {
        match (&self.ownership, &next.ownership) {
            (Ownership::Part(one), Ownership::Part(other))
                if Arc::ptr_eq(one, other) && self.as_ptr_range().end == next.as_ptr() =>
            {
                self.bytes =
                    NonNull::slice_from_raw_parts(self.bytes.cast(), self.len() + next.len());
                Ok(())
            }
            _ => Err(next),
        }
    }

    /// Makes it read-only, so that it can be cloned and exposed many times at once.
    pub fn freeze(mut self) -> SharedBuffer {
        SharedBuffer::new(self.bytes, self.share())
    }

    fn share(&mut self) -> Arc<OwnedRegion> {
        let shared = match &mut self.ownership {
            Ownership::Whole(owned) => Arc::new(std::mem::take(owned)),
            Ownership::Part(owned) => return Arc::clone(owned),
        };
        self.ownership = Ownership::Part(Arc::clone(&shared));
        shared
    }
}

impl Memory for Buffer {}
impl sealed::Read for Buffer {
    #[inline]
    fn pieces(&self, visit: &mut impl FnMut(Piece<'_>)) {
        let region = match &self.ownership {
            Ownership::Whole(owned) => owned.region(),
            Ownership::Part(owned) => owned.region(),
        };
        visit(Piece::of(region, self.bytes));
    }
}

impl MemoryMut for Buffer {}
impl sealed::Write for Buffer {
    #[inline]
    fn pieces_mut(&mut self, visit: &mut impl FnMut(Piece<'_>)) {
        sealed::Read::pieces(self, visit);
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `ownership` keeps the bytes alive, and no other buffer covers them.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and a buffer is only made of writable bytes.
        unsafe { self.bytes.as_mut() }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self::adopt(bytes)
    }
}

impl From<Box<[u8]>> for Buffer {
    fn from(bytes: Box<[u8]>) -> Self {
        Self::adopt(bytes)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).finish_non_exhaustive()
    }
}
