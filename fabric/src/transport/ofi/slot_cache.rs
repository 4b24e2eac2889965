//! What has lately been read of one peer's table of slots.

use std::collections::VecDeque;
use std::time::Duration;

use super::libfabric::GRACE;
use crate::memory::{DeviceKey, PublicSlot, SlotCopy, SlotIndex};
use crate::transport::{RemoteRead, Step};
use crate::{Key, Time};

pub(super) const MAX_HOPS: usize = 16;
const MAX_ENTRIES: usize = 128;
/// The key in an entry is then still open, even if its memory was freed straight after the look.
const LIFETIME: Duration = GRACE.checked_div(2).expect("two is not zero");

#[derive(Default)]
pub(super) struct SlotCache {
    /// Where each page of the table can be read.
    pages: Vec<Option<DeviceKey>>,
    /// The newest first.
    entries: VecDeque<Entry>,
}

struct Entry {
    /// The slot, and the generation of the exposure that it was read for.
    key: Key,
    slot: SlotCopy,
    expires: Time,
}

pub(super) enum Lookup {
    /// Where the next bytes lie, and how many there are.
    Hit(DeviceKey, u64),
    /// This slot has to be read first.
    Miss(Key),
    /// The bytes cannot be read, for this reason.
    End(Step),
}

impl SlotCache {
    pub fn set_page(&mut self, number: usize, at: DeviceKey) {
        if number < SlotIndex::PAGES {
            self.pages.resize(self.pages.len().max(number + 1), None);
            self.pages[number] = Some(at);
        }
    }

    /// Where a slot can be read, if the peer has told of its page.
    pub fn locate(&self, slot: SlotIndex) -> Option<DeviceKey> {
        let (page, position) = slot.locate();
        Some((*self.pages.get(page)?)?.advanced((position * PublicSlot::BYTES) as u64))
    }

    /// The slot was as `slot` says at some time after `posted_at`.
    pub fn insert(&mut self, key: Key, slot: SlotCopy, posted_at: Time) {
        self.entries.retain(|older| older.key != key);
        self.entries.truncate(MAX_ENTRIES - 1);
        self.entries.push_front(Entry { key, slot, expires: posted_at + LIFETIME });
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// Follows the exposure's chain of segments to where `read` stands.
    pub fn look_up(&self, read: &RemoteRead, now: Time) -> Lookup {
        let (mut key, mut skip) = (read.source.key, read.source.offset);
        for hop in 0..MAX_HOPS {
            let is_good = |entry: &&Entry| entry.key == key && now < entry.expires;
            let Some(entry) = self.entries.iter().find(is_good) else { return Lookup::Miss(key) };
            if hop == 0
                && let Err(fault) = entry.slot.check(key.generation, skip, read.left)
            {
                return Lookup::End(Step::Failed(fault));
            }
            let segment = entry.slot.segment();
            match (skip < segment.len, segment.device, segment.next) {
                (true, Some(at), _) => return Lookup::Hit(at.advanced(skip), segment.len - skip),
                (false, _, Some(next)) => (key.slot, skip) = (next, skip - segment.len),
                _ => break,
            }
        }
        Lookup::End(Step::Unavailable)
    }
}
