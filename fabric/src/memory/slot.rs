//! The half of an exposure's slot that peers can read.
//!
//! It works as a sequence lock. The owner withdraws the generation before the memory or the slot
//! changes; a reader checks it, copies, and checks again. The two fences keep the copy between
//! the checks, and the change after the withdrawal.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::Access;
use crate::sys::Mapping;

/// A slot's number. Slots lie in pages that double in size, so the table grows without moving.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct SlotIndex(pub u32);

impl SlotIndex {
    pub const PAGES: usize = 16;
    const FIRST_PAGE: usize = 256;

    pub fn slots_in_page(page: usize) -> usize {
        Self::FIRST_PAGE << page
    }

    /// The slot's page, which may not exist, and its position there.
    #[inline]
    pub fn locate(self) -> (usize, usize) {
        let biased = self.0 as usize + Self::FIRST_PAGE;
        let page = (biased / Self::FIRST_PAGE).ilog2() as usize;
        (page, biased - Self::slots_in_page(page))
    }
}

/// Where one span of an exposure lies in its owner.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub address: u64,
    pub len: u64,
    /// The number of the arena that holds it, and its offset there.
    pub arena: Option<(usize, u64)>,
    /// The slot that describes the next span.
    pub next: Option<SlotIndex>,
}

/// A slot's eight public words.
#[derive(Clone, Copy)]
pub(crate) struct Notice<'a>(&'a [AtomicU64; 8]);

const GENERATION: usize = 0;
const READABLE_LEN: usize = 1;
const SEGMENT: usize = 2;

impl<'a> Notice<'a> {
    pub const BYTES: usize = 64;

    #[inline]
    pub fn at(page: &'a Mapping, position: usize) -> Option<Self> {
        let offset = position * Self::BYTES;
        page.contains(offset, Self::BYTES).then(|| Self(page.words(offset)))
    }

    #[inline]
    pub fn describe(self, segment: Segment) {
        let (arena, offset) = segment.arena.map_or((0, 0), |(arena, at)| (arena as u64 + 1, at));
        let next = segment.next.map_or(0, |slot| u64::from(slot.0) + 1);
        let values = [segment.address, segment.len, arena, offset, next];
        self.0[SEGMENT..].iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
    }

    #[inline]
    pub fn publish(self, generation: u64, access: Access, len: u64) {
        let readable = if access == Access::Landing { 0 } else { len };
        self.0[READABLE_LEN].store(readable, Relaxed);
        self.0[GENERATION].store(generation, Release);
    }

    #[inline]
    pub fn withdraw(self) {
        self.0[GENERATION].store(0, Relaxed);
        fence(Release);
    }

    /// Runs `read`, and returns its result only if the exposure was live all the while.
    #[inline]
    pub fn while_live<T>(self, generation: u64, read: impl FnOnce() -> T) -> Option<T> {
        if generation == 0 || self.0[GENERATION].load(Relaxed) != generation {
            return None;
        }
        fence(Acquire);
        let result = read();
        fence(Acquire);
        (self.0[GENERATION].load(Relaxed) == generation).then_some(result)
    }

    pub fn readable_len(self) -> u64 {
        self.0[READABLE_LEN].load(Relaxed)
    }

    /// What the slot says, which is arbitrary unless the exposure is live and its owner honest.
    #[inline]
    pub fn segment(self) -> Segment {
        let [address, len, arena, offset, next] =
            std::array::from_fn(|word| self.0[SEGMENT + word].load(Relaxed));
        Segment {
            address,
            len,
            arena: arena.checked_sub(1).map(|arena| (arena as usize, offset)),
            next: next.checked_sub(1).map(|slot| SlotIndex(slot as u32)),
        }
    }
}
