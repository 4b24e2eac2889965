//! The half of an exposure's slot that peers can read.
//!
//! It works as a sequence lock. The owner withdraws the generation before the memory or the slot
//! changes; a reader checks it, copies, and checks again. The two fences keep the copy between
//! the checks, and the change after the withdrawal.
//!
//! A public slot is *published* while its first word is a generation, and *withdrawn* while that is
//! zero. The other words change only while it is withdrawn. It is published only while its private
//! half is live; `private_slot` has the states of that.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Access;
use crate::error::Fault;
use crate::sys::{AtomicU64, Mapping, fence};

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

/// How a peer's device names registered bytes in a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeviceKey {
    pub key: u64,
    pub address: u64,
}

impl DeviceKey {
    /// Both numbers may come from a peer, so it wraps; the device checks the range.
    pub fn advanced(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), ..self }
    }
}

/// Where one span of an exposure lies in its owner.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub address: u64,
    pub len: u64,
    /// The number of the arena that holds it, and its offset there.
    pub arena: Option<(usize, u64)>,
    /// How a device can read it.
    pub device: Option<DeviceKey>,
    /// The slot that describes the next span.
    pub next: Option<SlotIndex>,
}

/// A slot's eight public words.
#[derive(Clone, Copy)]
pub(crate) struct PublicSlot<'a>(&'a [AtomicU64; 8]);

const GENERATION: usize = 0;
const READABLE_LEN: usize = 1;
const SEGMENT: usize = 2;
/// An arena's number shares a word with the offset, and this flag with the next slot.
const OFFSET_BITS: u32 = 52;
const HAS_KEY: u64 = 1 << 63;
/// A later version sets one of these for memory that only its owner can read, such as a GPU's.
const RESERVED: u64 = !HAS_KEY & !(u32::MAX as u64);

impl<'a> PublicSlot<'a> {
    pub const BYTES: usize = 64;

    #[inline]
    pub fn at(page: &'a Mapping, position: usize) -> Option<Self> {
        let offset = position * Self::BYTES;
        page.contains(offset, Self::BYTES).then(|| Self(page.words(offset)))
    }

    pub fn describe(self, segment: Segment) {
        let arena =
            segment.arena.map_or(0, |(arena, offset)| (arena as u64 + 1) << OFFSET_BITS | offset);
        let next = segment.next.map_or(0, |slot| u64::from(slot.0) + 1);
        let (has_key, device) = segment
            .device
            .map_or((0, DeviceKey { key: 0, address: 0 }), |device| (HAS_KEY, device));
        let values =
            [segment.address, segment.len, arena, next | has_key, device.key, device.address];
        self.0[SEGMENT..].iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
    }

    pub fn publish(self, generation: u64, access: Access, len: u64) {
        let readable = if access == Access::Landing { 0 } else { len };
        self.0[READABLE_LEN].store(readable, Relaxed);
        self.0[GENERATION].store(generation, Release);
    }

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

    #[inline]
    pub fn copy(self) -> SlotCopy {
        SlotCopy(std::array::from_fn(|word| self.0[word].load(Relaxed)))
    }
}

/// What a slot said, which is arbitrary unless the exposure was live and its owner honest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SlotCopy([u64; 8]);

impl SlotCopy {
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let (words, _) = bytes.as_chunks();
        Self(std::array::from_fn(|word| words.get(word).copied().map_or(0, u64::from_le_bytes)))
    }

    /// That of an exposure with one segment, which only a device can read, and only with a key.
    pub fn for_device(generation: u64, len: u64, at: Option<DeviceKey>) -> Self {
        let (flags, key, address) = at.map_or((0, 0, 0), |at| (HAS_KEY, at.key, at.address));
        Self([generation, len, 0, len, 0, flags, key, address])
    }

    /// Whether that exposure allows such a read.
    #[inline]
    pub fn check(self, generation: u64, offset: u64, len: u64) -> Result<(), Fault> {
        if generation == 0 || self.0[GENERATION] != generation {
            Err(Fault::Revoked)
        } else if offset.checked_add(len).is_none_or(|end| end > self.0[READABLE_LEN]) {
            Err(Fault::OutOfRange)
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn segment(self) -> Segment {
        let [_, _, address, len, arena, next, key, device_address] = self.0;
        let (address, arena, next) =
            if next & RESERVED == 0 { (address, arena, next) } else { (0, 0, next & !HAS_KEY) };
        let offset = arena & ((1 << OFFSET_BITS) - 1);
        Segment {
            address,
            len,
            arena: (arena >> OFFSET_BITS).checked_sub(1).map(|number| (number as usize, offset)),
            device: (next & HAS_KEY != 0).then_some(DeviceKey { key, address: device_address }),
            next: (next as u32).checked_sub(1).map(SlotIndex),
        }
    }
}
