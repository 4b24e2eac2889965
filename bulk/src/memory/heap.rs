//! Cutting a few large arenas into page-aligned blocks.
//!
//! A memfd for each buffer would run out of descriptors and mappings, and a peer would pay for a
//! fresh mapping with each transfer.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use caloris_fabric::__private::page_size;
use caloris_fabric::{Arena, Error};
use parking_lot::Mutex;

use super::free_list::FreeList;

/// Arenas double from the first size to the last, so that they stay few.
const ARENA_BYTES: Range<usize> = 32 << 20..1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pages {
    Ordinary,
    Huge,
}

impl Pages {
    pub fn size(self) -> usize {
        match self {
            Self::Ordinary => page_size(),
            // A huge page is what one page of page-table entries maps.
            Self::Huge => page_size() * (page_size() / 8),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Heap {
    arenas: Mutex<Vec<Arc<HeapArena>>>,
}

/// An arena, and which of its pages are free.
#[derive(Debug)]
struct HeapArena {
    memory: Arc<Arena>,
    pages: Pages,
    free: Mutex<FreeList>,
}

/// Whole pages of an arena, zero at first. Dropping it gives them back to the system.
pub(super) struct Block {
    arena: Arc<HeapArena>,
    range: Range<usize>,
}

impl Heap {
    pub fn arena_of(&self, bytes: NonNull<[u8]>) -> Option<Arc<Arena>> {
        let holds = |arena: NonNull<[u8]>| {
            bytes.addr().get().wrapping_sub(arena.addr().get()) < arena.len()
        };
        self.arenas
            .lock()
            .iter()
            .map(|arena| &arena.memory)
            .find(|arena| holds(arena.bytes()))
            .cloned()
    }

    /// `len` is a positive multiple of the page size.
    pub fn allocate(&self, len: usize, pages: Pages) -> Result<Block, Error> {
        let cut = |arena: &Arc<HeapArena>| {
            let range = arena.free.lock().take(len)?;
            Some(Block { arena: Arc::clone(arena), range })
        };
        let mut arenas = self.arenas.lock();
        if let Some(block) = arenas.iter().filter(|arena| arena.pages == pages).find_map(cut) {
            return Ok(block);
        }
        // Rounding up lets ever larger buffers share arenas.
        let preferred = (ARENA_BYTES.start << arenas.len().min(16))
            .min(ARENA_BYTES.end)
            .max(len.next_power_of_two());
        let arena =
            Arc::new(HeapArena::new(preferred, pages).or_else(|_| HeapArena::new(len, pages))?);
        arenas.push(Arc::clone(&arena));
        Ok(cut(&arena).expect("the new arena is large enough"))
    }
}

impl HeapArena {
    fn new(len: usize, pages: Pages) -> Result<Self, Error> {
        let arena = match pages {
            Pages::Ordinary => Arena::shared(len)?,
            Pages::Huge => Arena::huge(len + pages.size())?,
        };
        let address = arena.bytes().addr().get();
        let start = address.next_multiple_of(pages.size()) - address;
        let mut free = FreeList::default();
        free.add(start..start + len);
        Ok(Self { memory: Arc::new(arena), pages, free: Mutex::new(free) })
    }
}

impl Block {
    pub fn bytes(&self) -> NonNull<[u8]> {
        super::buffer::part_of(self.arena.memory.bytes(), self.range.clone())
    }

    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena.memory
    }

    pub fn pages(&self) -> Pages {
        self.arena.pages
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the range is whole pages that only this block had.
        unsafe { self.arena.memory.discard(self.range.clone()) };
        self.arena.free.lock().add(self.range.clone());
    }
}
