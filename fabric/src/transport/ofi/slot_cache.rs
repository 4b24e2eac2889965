//! What has lately been read of one peer's table of slots.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::libfabric::GRACE;
use crate::memory::{DeviceKey, Hint, PublicSlot, SlotCopy, SlotIndex};
use crate::transport::Step;
use crate::{Key, Place, Time};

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
    /// The peer's clock of hints showed at most this number at this time.
    clock: Option<(u64, Time)>,
    next_clock_query: Time,
    /// What its last fresh hint said.
    pub is_ordered: bool,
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
        self.store(key, slot, posted_at + LIFETIME);
    }

    fn store(&mut self, key: Key, slot: SlotCopy, expires: Time) {
        self.entries.retain(|older| older.key.slot != key.slot);
        self.entries.truncate(MAX_ENTRIES - 1);
        self.entries.push_front(Entry { key, slot, expires });
    }

    /// Takes a hint for a look, if it is known to be fresh. Returns whether to ask for the peer's clock.
    pub fn on_hint(&mut self, key: Key, hint: Hint, now: Time) -> bool {
        let age = self.clock.map(|(shown, at)| {
            // The two clocks may drift apart.
            let since = ((now - at) + (now - at) / 1000).as_nanos() as u64;
            Duration::from_nanos(shown.wrapping_add(since).wrapping_sub(hint.made_at))
        });
        let Some(left) = age.and_then(|age| LIFETIME.checked_sub(age)) else {
            let is_due = now >= self.next_clock_query;
            self.next_clock_query = if is_due { now + LIFETIME / 5 } else { self.next_clock_query };
            return is_due;
        };
        self.is_ordered = hint.is_ordered;
        if !self.entries.iter().any(|known| known.key == key && now < known.expires) {
            self.store(key, SlotCopy::for_device(key.generation, hint.len, hint.at), now + left);
        }
        false
    }

    /// The peer has answered a query that was sent at `asked_at`.
    pub fn set_clock(&mut self, shown: u64, asked_at: Time) {
        self.clock = Some((shown, asked_at));
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// Follows the exposure's chain of segments to the start of `range`, which counts from `source`.
    pub fn look_up(&self, source: Place, range: Range<u64>, now: Time) -> Lookup {
        let (mut key, mut skip) = (source.key, source.offset.saturating_add(range.start));
        for hop in 0..MAX_HOPS {
            let is_good = |entry: &&Entry| entry.key == key && now < entry.expires;
            let Some(entry) = self.entries.iter().find(is_good) else { return Lookup::Miss(key) };
            if hop == 0
                && let Err(fault) = entry.slot.check(key.generation, skip, range.end - range.start)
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

#[test]
fn a_hint_counts_only_while_it_is_known_to_be_fresh() {
    let (mut cache, at) = (SlotCache::default(), Some(DeviceKey { key: 1, address: 2 }));
    let (time, second) = (|seconds| Time::ZERO + Duration::from_secs(seconds), 1_000_000_000);
    let mut is_taken = |clock: bool, made_at: u64, now: u64| {
        let key = Key { slot: SlotIndex(0), generation: now };
        clock.then(|| cache.set_clock(u64::MAX - second, time(100)));
        let made_at = (made_at - 101) * second;
        cache.on_hint(key, Hint { at, len: 9, made_at, is_ordered: false }, time(now));
        matches!(cache.look_up(Place { key, offset: 0 }, 0..9, time(now)), Lookup::Hit(..))
    };
    assert!(!is_taken(false, 101, 102), "the clock is not known");
    assert!(is_taken(true, 102, 106) && !is_taken(true, 102, 108));
    assert!(!is_taken(true, 120, 110), "it is made up");
    assert!(!is_taken(true, 90_000, 90_001), "the clock may have drifted");
}

#[test]
fn a_hint_without_a_key_spares_the_look() {
    let (mut cache, mut bytes) = (SlotCache::default(), Vec::new());
    let key = Key { slot: SlotIndex(0), generation: 1 };
    Hint { at: None, len: 9, made_at: 0, is_ordered: false }.encode(&mut bytes);
    cache.set_clock(0, Time::ZERO);
    cache.on_hint(key, Hint::decode(&bytes).unwrap(), Time::ZERO);
    let found = cache.look_up(Place { key, offset: 0 }, 0..9, Time::ZERO);
    assert!(matches!(found, Lookup::End(Step::Unavailable)));
}
