//! The half of an exposure's slot that only the owner sees.
//!
//! | state | `generation` | `holds` | its `Exposure` | may be touched by |
//! |---|---|---|---|---|
//! | free | 0 | 0 | none | nobody |
//! | live | not 0 | any | exists | a step that names the generation, and holds |
//! | revoked | 0 | 0 | exists | the owner: it has the memory back |
//! | draining | 0 | above 0 | exists | the holds that are left; revoking answers "busy" |
//! | orphaned | 0 | above 0 | dropped | the holds that are left |
//!
//! - Exposing takes a slot from free to live, or to revoked if the domain has closed.
//! - Revoking takes it from live to revoked or draining, and withdraws the public half.
//! - Dropping the `Exposure` revokes, and then takes revoked to free and draining to orphaned.
//! - The end of the last hold takes draining to revoked and orphaned to free. It also releases
//!   `keep_alive`.
//!
//! What always holds:
//! - Each transition, and each access by the processor, happens under the slot's lock. So whoever
//!   revokes knows that no step is under way, and that no later one passes its check.
//! - Only a live slot gives out holds, so a draining one waits for no more than it has.
//! - No generation is used twice, so an old key never matches the slot's next exposure.
//! - An exposure of several spans takes a further slot for each span after the first. Those only
//!   describe their span to peers: they have no generation, and are freed with the first.

use std::ops::Range;

use smallvec::SmallVec;

use super::damage::Damage;
use super::{Access, SlotIndex, Span};

#[derive(Default)]
pub(super) struct PrivateSlot {
    pub generation: u64,
    pub access: Access,
    pub len: u64,
    pub pieces: SmallVec<[Piece; 1]>,
    /// Borrowed memory has to come back at once, so no device may hold it.
    pub may_be_held: bool,
    pub damage: Damage,
    /// Covers every byte that has been written.
    pub written: Range<u64>,
    /// Device operations that may still write to the memory.
    pub holds: usize,
    /// What owns the memory of a draining or orphaned slot.
    pub keep_alive: Vec<Box<dyn Send>>,
    pub is_orphan: bool,
}

/// A span, and where it lies in its exposure.
pub(super) struct Piece {
    /// Its offset in the exposure.
    pub start: u64,
    pub span: Span,
    /// The slot that describes it to peers. The first piece has the exposure's own.
    pub slot: SlotIndex,
}
