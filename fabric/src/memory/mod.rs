//! Memory that peers may reach: where it lives, what registering it means, and who may touch it.
//!
//! Each exposure has a slot in its domain's table, with a public half that peers read and a private
//! half that the owner locks. Nothing here knows a back end: one that registers memory is a [`Device`].

mod arena;
mod damage;
mod device;
mod domain;
mod exposure;
mod hint;
mod locked;
mod pin;
mod private_slot;
mod registration;
mod slot;
mod staging;
mod table;

use std::ptr::NonNull;
use std::sync::Arc;

pub use arena::Arena;
pub(crate) use damage::Push;
pub(crate) use device::{Device, Region, RegionId};
pub use domain::Domain;
pub(crate) use domain::{DomainOptions, Share, ShareKind};
pub use exposure::{Exposure, Writes};
pub(crate) use hint::Hint;
pub(crate) use locked::{Hold, Intent, Locked};
pub use registration::Registration;
pub(crate) use slot::{DeviceKey, PublicSlot, Segment, SlotCopy, SlotIndex};
pub(crate) use staging::{StagingBuffer, StagingPool, StagingQuota};

/// The name of an exposure, as peers know it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key {
    pub(crate) slot: SlotIndex,
    /// Never zero for a live exposure, and never used twice.
    pub(crate) generation: u64,
}

impl Key {
    /// The key as it travels.
    pub fn to_bytes(self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..4].copy_from_slice(&self.slot.0.to_le_bytes());
        bytes[4..].copy_from_slice(&self.generation.to_le_bytes());
        bytes
    }

    /// Undoes [`Key::to_bytes`]. A made-up key is refused when it is used.
    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        let [a, b, c, d, generation @ ..] = bytes;
        let slot = SlotIndex(u32::from_le_bytes([a, b, c, d]));
        Self { slot, generation: u64::from_le_bytes(generation) }
    }
}

/// A position in an exposure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The exposure.
    pub key: Key,
    /// Bytes from its start.
    pub offset: u64,
}

impl Place {
    /// Offsets may come from a peer; one that saturates fails the next range check.
    pub(crate) fn advance(&mut self, bytes: u64) {
        self.offset = self.offset.saturating_add(bytes);
    }
}

/// What an exposure allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Peers may pull from it, and this endpoint may push from it.
    #[default]
    Read = 1,
    /// Peers may pull from it and push to it.
    ReadWrite = 2,
    /// Only this endpoint's own pulls may write to it.
    Landing = 3,
}

/// One contiguous piece of an exposure.
#[derive(Debug)]
pub struct Span {
    bytes: NonNull<[u8]>,
    arena: Option<Arc<Arena>>,
    /// Held so that the memory stays registered while it is exposed.
    registration: Option<Arc<Registration>>,
    /// It may map a file, which anyone can truncate.
    may_be_file: bool,
}

// SAFETY: a span is only an address; `Domain::expose` states what its use requires.
unsafe impl Send for Span {}

impl Span {
    /// Describes `bytes`. Naming the arena that holds them lets local peers copy them directly.
    pub fn new(
        bytes: NonNull<[u8]>,
        arena: Option<Arc<Arena>>,
        registration: Option<Arc<Registration>>,
    ) -> Self {
        Self { may_be_file: arena.is_none(), bytes, arena, registration }
    }

    /// Memory that cannot be a mapped file is spared a system call before each copy.
    #[doc(hidden)]
    pub fn may_be_file(mut self, may_be_file: bool) -> Self {
        self.may_be_file &= may_be_file;
        self
    }

    fn region(&self) -> Option<&Region> {
        self.registration.as_ref()?.region()
    }

    fn address(&self) -> usize {
        self.bytes.addr().get()
    }
}
