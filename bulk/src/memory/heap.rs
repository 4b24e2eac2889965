//! Cutting a few large arenas into page-aligned extents.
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
    plots: Mutex<Vec<Arc<Plot>>>,
}

#[derive(Debug)]
struct Plot {
    arena: Arc<Arena>,
    pages: Pages,
    free: Mutex<FreeList>,
}

/// Whole pages of an arena, zero at first. Dropping it gives them back to the system.
pub(super) struct Extent {
    plot: Arc<Plot>,
    range: Range<usize>,
}

impl Heap {
    pub fn arena_of(&self, bytes: NonNull<[u8]>) -> Option<Arc<Arena>> {
        let holds = |arena: NonNull<[u8]>| {
            bytes.addr().get().wrapping_sub(arena.addr().get()) < arena.len()
        };
        self.plots.lock().iter().map(|plot| &plot.arena).find(|arena| holds(arena.bytes())).cloned()
    }

    /// `len` is a positive multiple of the page size.
    pub fn allocate(&self, len: usize, pages: Pages) -> Result<Extent, Error> {
        let cut = |plot: &Arc<Plot>| {
            let range = plot.free.lock().take(len)?;
            Some(Extent { plot: Arc::clone(plot), range })
        };
        let mut plots = self.plots.lock();
        if let Some(extent) = plots.iter().filter(|plot| plot.pages == pages).find_map(cut) {
            return Ok(extent);
        }
        // Rounding up lets ever larger buffers share arenas.
        let roomy = (ARENA_BYTES.start << plots.len().min(16))
            .min(ARENA_BYTES.end)
            .max(len.next_power_of_two());
        let plot = Arc::new(Plot::new(roomy, pages).or_else(|_| Plot::new(len, pages))?);
        plots.push(Arc::clone(&plot));
        Ok(cut(&plot).expect("the new arena is large enough"))
    }
}

impl Plot {
    fn new(len: usize, pages: Pages) -> Result<Self, Error> {
        let arena = match pages {
            Pages::Ordinary => Arena::shared(len)?,
            Pages::Huge => Arena::huge(len + pages.size())?,
        };
        let address = arena.bytes().addr().get();
        let start = address.next_multiple_of(pages.size()) - address;
        let mut free = FreeList::default();
        free.add(start..start + len);
        Ok(Self { arena: Arc::new(arena), pages, free: Mutex::new(free) })
    }
}

impl Extent {
    pub fn bytes(&self) -> NonNull<[u8]> {
        super::buffer::part_of(self.plot.arena.bytes(), self.range.clone())
    }

    pub fn arena(&self) -> &Arc<Arena> {
        &self.plot.arena
    }

    pub fn pages(&self) -> Pages {
        self.plot.pages
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        // SAFETY: the range is whole pages that only this extent had.
        unsafe { self.plot.arena.discard(self.range.clone()) };
        self.plot.free.lock().add(self.range.clone());
    }
}
