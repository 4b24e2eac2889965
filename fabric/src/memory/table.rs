//! The table of slots: which are free, and where each one's two halves lie.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::private_slot::PrivateSlot;
use super::{Arena, PublicSlot, SlotIndex};
use crate::{Error, ErrorKind};

pub(super) struct Table {
    pages: [OnceLock<Page>; SlotIndex::PAGES],
    free_list: Mutex<FreeList>,
}

struct Page {
    public: Arc<Arena>,
    private: Box<[Mutex<PrivateSlot>]>,
}

struct FreeList {
    returned: Vec<SlotIndex>,
    never_used: SlotIndex,
    generation: u64,
}

impl Table {
    pub fn new(seed: u64) -> Self {
        // With the top bit clear, counting up never wraps to zero.
        let free_list =
            FreeList { returned: Vec::new(), never_used: SlotIndex(0), generation: seed >> 1 };
        Self { pages: Default::default(), free_list: Mutex::new(free_list) }
    }

    /// Takes a free slot and a fresh generation. `on_growth` is given a new page before anyone uses it.
    pub fn allocate(
        &self,
        on_growth: impl FnOnce(usize, &Arc<Arena>),
    ) -> Result<(SlotIndex, u64), Error> {
        let mut free_list = self.free_list.lock();
        let slot = match free_list.returned.pop() {
            Some(slot) => slot,
            None => {
                let slot = free_list.never_used;
                if let (page, 0) = slot.locate() {
                    on_growth(page, self.grow(page)?);
                }
                free_list.never_used.0 += 1;
                slot
            }
        };
        free_list.generation += 1;
        Ok((slot, free_list.generation))
    }

    #[cold]
    fn grow(&self, page: usize) -> Result<&Arc<Arena>, Error> {
        let full = || Error::new(ErrorKind::Exhausted, "too many segments are exposed at once");
        let place = self.pages.get(page).ok_or_else(full)?;
        let slots = SlotIndex::slots_in_page(page);
        let public = Arc::new(Arena::shared(slots * PublicSlot::BYTES)?);
        let private = (0..slots).map(|_| Mutex::default()).collect();
        Ok(&place.get_or_init(|| Page { public, private }).public)
    }

    pub fn free(&self, slot: SlotIndex) {
        self.free_list.lock().returned.push(slot);
    }

    pub fn in_use(&self) -> usize {
        let free_list = self.free_list.lock();
        free_list.never_used.0 as usize - free_list.returned.len()
    }

    /// Both halves of a slot, whose number may have come from a peer.
    pub fn get(&self, slot: SlotIndex) -> Option<(PublicSlot<'_>, &Mutex<PrivateSlot>)> {
        let (page, position) = slot.locate();
        let page = self.pages.get(page)?.get()?;
        Some((PublicSlot::at(&page.public.mapping, position)?, &page.private[position]))
    }

    /// Both halves of a slot that [`Table::allocate`] gave out.
    pub fn allocated(&self, slot: SlotIndex) -> (PublicSlot<'_>, &Mutex<PrivateSlot>) {
        self.get(slot).expect("a slot that was taken lies in a page")
    }
}
