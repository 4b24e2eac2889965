//! Library buffers. Freed ones are kept, still registered, for the next allocation.

use std::collections::VecDeque;
use std::sync::Arc;

use caloris_fabric::{Arena, Error, ErrorKind};
use parking_lot::Mutex;

use super::heap::Heap;
use super::{Buffer, Pages, Piece, Recycle, Region};

/// Keeps the search for a fitting region short.
const MAX_RECYCLED: usize = 1024;
const MIN_LEN_TO_SEARCH: usize = 64 << 10;
/// More than any machine maps, and far from overflow.
const MAX_LEN: usize = 1 << 48;

#[derive(Debug)]
pub(crate) struct Allocator {
    heap: Heap,
    recycler: Arc<Recycler>,
}

#[derive(Debug)]
struct Recycler(Mutex<FreeRegions>);

#[derive(Debug)]
struct FreeRegions {
    /// The most recently freed is last.
    regions: VecDeque<Box<Region>>,
    bytes: usize,
    budget: usize,
}

/// Rounds up by at most an eighth, so that buffers of nearly the same length recycle each other.
fn size_class(len: usize, pages: Pages) -> usize {
    len.next_multiple_of((len.next_power_of_two() / 16).max(pages.size()))
}

impl Allocator {
    pub fn new(budget: usize) -> Self {
        let free = FreeRegions { regions: VecDeque::new(), bytes: 0, budget };
        Self { heap: Heap::default(), recycler: Arc::new(Recycler(Mutex::new(free))) }
    }

    /// `clear` gets the bytes of a buffer that is used again. Fresh ones are zero.
    pub fn buffer(&self, len: usize, pages: Pages, clear: fn(&mut [u8])) -> Result<Buffer, Error> {
        if len == 0 {
            return Ok(Buffer::from(Vec::new()));
        }
        let size = size_class(checked(len)?, pages);
        let recycler = Some(Arc::clone(&self.recycler) as Arc<dyn Recycle>);
        let Some(region) = self.recycler.take(size, pages) else {
            return Ok(Buffer::new(self.region(size, pages)?, len, recycler));
        };
        let mut buffer = Buffer::new(region, len, recycler);
        clear(&mut buffer);
        Ok(buffer)
    }

    /// The arena of a piece, also if a long library buffer has been wrapped in something else.
    pub fn arena_of(&self, piece: Piece<'_>) -> Option<Arc<Arena>> {
        let known = piece.region.and_then(Region::arena).cloned();
        known.or_else(|| {
            (piece.bytes.len() > MIN_LEN_TO_SEARCH).then(|| self.heap.arena_of(piece.bytes))?
        })
    }

    /// Fresh memory of at least `len` bytes.
    pub fn region(&self, len: usize, pages: Pages) -> Result<Box<Region>, Error> {
        self.heap
            .allocate(checked(len)?.max(1).next_multiple_of(pages.size()), pages)
            .map(Region::library)
    }
}

fn checked(len: usize) -> Result<usize, Error> {
    match len {
        ..=MAX_LEN => Ok(len),
        _ => Err(Error::new(
            ErrorKind::TooLarge,
            format_args!("a buffer of {len} bytes fits no address space"),
        )),
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        let mut free = self.recycler.0.lock();
        let _freed = std::mem::replace(
            &mut *free,
            FreeRegions { regions: VecDeque::new(), bytes: 0, budget: 0 },
        );
        drop(free);
    }
}

impl Recycler {
    fn take(&self, size: usize, pages: Pages) -> Option<Box<Region>> {
        let mut free = self.0.lock();
        let index = free
            .regions
            .iter()
            .rposition(|region| region.bytes.len() == size && region.is_on(pages))?;
        free.bytes -= size;
        free.regions.remove(index)
    }
}

impl Recycle for Recycler {
    fn recycle(&self, region: Box<Region>) {
        // Freeing unpins, so it happens after the lock is released.
        let mut freed = Vec::new();
        let mut free = self.0.lock();
        if region.bytes.len() > free.budget {
            return freed.push(region);
        }
        free.bytes += region.bytes.len();
        free.regions.push_back(region);
        while free.bytes > free.budget || free.regions.len() > MAX_RECYCLED {
            let oldest = free.regions.pop_front().expect("the list is over its budget");
            free.bytes -= oldest.bytes.len();
            freed.push(oldest);
        }
    }
}
