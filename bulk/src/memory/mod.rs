//! The kinds of memory that can be exposed or transferred.

mod allocator;
mod borrowed;
mod buffer;
pub mod bytes;
mod free_list;
mod heap;
pub mod numbers;
mod raw;
mod region;
mod shared;

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use caloris_fabric::__private::are_backed;
use smallvec::SmallVec;

pub(crate) use self::allocator::Allocator;
pub(crate) use self::borrowed::Borrowed;
pub use self::buffer::Buffer;
pub(crate) use self::buffer::part_of;
pub use self::bytes::Bytes;
pub(crate) use self::heap::Pages;
pub use self::raw::RawMemory;
pub(crate) use self::region::{Recycle, Region, RegionCache, RegionId};
pub(crate) use self::sealed::Piece;
pub use self::shared::SharedBuffer;

/// Owned memory that can be exposed for reading, or pushed from.
///
/// [`Buffer`], [`SharedBuffer`] and [`RawMemory`] have an identity, so they are registered once. The
/// others are copied through library buffers where that is cheaper than registering them. A `Vec` of any of them is one range made of several segments.
pub trait Memory: sealed::Read + Send + Unpin + 'static {}

/// Owned memory that can also be exposed for writing, or pulled into.
pub trait MemoryMut: Memory + sealed::Write {}

/// The primitive number types. Their bytes travel as they lie in memory.
pub trait Number: sealed::Plain {}

/// A piece's bytes stay where they are when its memory is moved, and safe code can change or free
/// them only through `&mut` or by value.
pub(crate) mod sealed {
    use super::*;

    #[derive(Clone, Copy, Debug)]
    pub struct Piece<'a> {
        pub(crate) bytes: NonNull<[u8]>,
        pub(crate) region: Option<&'a Region>,
        /// Its type does not rule out that it is a mapped file.
        pub(crate) may_be_file: bool,
        pub(crate) is_borrowed: bool,
    }

    pub trait Read {
        /// It has to come back at once, so no device may hold it.
        const IS_BORROWED: bool = false;

        fn pieces(&self, visit: &mut impl FnMut(Piece<'_>));

        /// Visits the pieces of one element of a list, or returns false past its end. Any other
        /// memory is its own only element.
        fn element_pieces(&self, index: usize, visit: &mut impl FnMut(Piece<'_>)) -> bool {
            (index == 0).then(|| self.pieces(visit)).is_some()
        }
    }

    pub trait Write {
        /// The same pieces, with pointers that allow writing.
        fn pieces_mut(&mut self, visit: &mut impl FnMut(Piece<'_>));
    }

    pub trait Plain: bytemuck::Pod + Send + Unpin {}
}

impl<'a> Piece<'a> {
    pub(crate) fn anonymous(bytes: impl Into<NonNull<[u8]>>) -> Self {
        Self { bytes: bytes.into(), region: None, may_be_file: true, is_borrowed: false }
    }

    fn on_heap(bytes: impl Into<NonNull<[u8]>>) -> Self {
        Self { may_be_file: false, ..Self::anonymous(bytes) }
    }

    #[inline]
    fn of(region: Option<&'a Region>, bytes: NonNull<[u8]>) -> Self {
        let may_be_file = region.is_none_or(|region| region.may_be_file);
        Self { bytes, region, may_be_file, is_borrowed: false }
    }

    /// Whether its owner may change it while it is exposed.
    pub(crate) fn is_raw(self) -> bool {
        self.region.is_some_and(|region| region.raw_registrations.is_some())
    }
}

macro_rules! numbers {
    ($($number:ty)*) => {$(
        impl sealed::Plain for $number {}
        impl Number for $number {}
        impl Memory for Vec<$number> {}
        impl MemoryMut for Vec<$number> {}

        impl sealed::Read for Vec<$number> {
            fn pieces(&self, visit: &mut impl FnMut(Piece<'_>)) {
                visit(Piece::on_heap(bytemuck::cast_slice::<_, u8>(self)));
            }
        }

        impl sealed::Write for Vec<$number> {
            fn pieces_mut(&mut self, visit: &mut impl FnMut(Piece<'_>)) {
                visit(Piece::on_heap(bytemuck::cast_slice_mut::<_, u8>(self)));
            }
        }
    )*};
}
numbers!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

impl Memory for Arc<[u8]> {}
impl sealed::Read for Arc<[u8]> {
    fn pieces(&self, visit: &mut impl FnMut(Piece<'_>)) {
        visit(Piece::on_heap(&**self));
    }
}

impl<M: Memory> Memory for Vec<M> {}
impl<M: Memory> sealed::Read for Vec<M> {
    fn pieces(&self, visit: &mut impl FnMut(Piece<'_>)) {
        self.iter().for_each(|segment| segment.pieces(visit));
    }

    fn element_pieces(&self, index: usize, visit: &mut impl FnMut(Piece<'_>)) -> bool {
        self.get(index).map(|segment| segment.pieces(visit)).is_some()
    }
}

impl<M: MemoryMut> MemoryMut for Vec<M> {}
impl<M: MemoryMut> sealed::Write for Vec<M> {
    fn pieces_mut(&mut self, visit: &mut impl FnMut(Piece<'_>)) {
        self.iter_mut().for_each(|segment| segment.pieces_mut(visit));
    }
}

pub(crate) fn len_of(memory: &impl Memory) -> u64 {
    let mut len = 0;
    memory.pieces(&mut |piece| len += piece.bytes.len() as u64);
    len
}

pub(crate) fn is_raw(memory: &impl Memory) -> bool {
    let mut is_raw = false;
    memory.pieces(&mut |piece| is_raw |= piece.is_raw());
    is_raw
}

/// Whether it can be touched without SIGBUS.
pub(crate) fn is_backed(memory: &impl Memory) -> bool {
    let mut files = SmallVec::<[_; 1]>::new();
    memory.pieces(&mut |piece| files.extend(piece.may_be_file.then_some(piece.bytes)));
    are_backed(files)
}

/// Copies it to the start of `into`, which it must fit.
pub(crate) fn gather(memory: &impl Memory, mut into: &mut [u8]) {
    memory.pieces(&mut |piece| {
        let part = into.split_off_mut(..piece.bytes.len()).expect("it fits");
        // SAFETY: the pieces are the bytes of `memory`, which is borrowed.
        part.copy_from_slice(unsafe { piece.bytes.as_ref() });
    });
}

/// Copies `bytes` to `offset` in it, where they must fit.
pub(crate) fn scatter(memory: &mut impl MemoryMut, offset: u64, mut bytes: &[u8]) {
    write_range(memory, offset..offset + bytes.len() as u64, |part| {
        part.copy_from_slice(bytes.split_off(..part.len()).expect("the parts add up"));
    });
}

pub(crate) fn copy_of(memory: &impl Memory) -> Arc<[u8]> {
    let mut copy = Arc::new_uninit_slice(len_of(memory) as usize);
    let mut rest = Arc::get_mut(&mut copy).expect("it is new");
    memory.pieces(&mut |piece| {
        let part = rest.split_off_mut(..piece.bytes.len()).expect("the lengths add up");
        // SAFETY: the pieces are the bytes of `memory`, which is borrowed.
        part.write_copy_of_slice(unsafe { piece.bytes.as_ref() });
    });
    assert!(rest.is_empty());
    // SAFETY: the parts that were written make up all of it.
    unsafe { copy.assume_init() }
}

/// Calls `write` on each contiguous part of `range`, in order.
pub(crate) fn write_range(
    memory: &mut impl MemoryMut,
    range: Range<u64>,
    mut write: impl FnMut(&mut [u8]),
) {
    let mut start = 0;
    memory.pieces_mut(&mut |piece| {
        let len = piece.bytes.len() as u64;
        let within = |at: u64| at.saturating_sub(start).min(len) as usize;
        // SAFETY: the pieces are the bytes of `memory`, which is borrowed exclusively.
        write(unsafe { part_of(piece.bytes, within(range.start)..within(range.end)).as_mut() });
        start += len;
    });
}
