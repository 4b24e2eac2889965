//! A transfer as its user asks for it, and the count of what transfers have moved.

use std::ops::Range;

use crate::{PeerId, Place};

/// Ranges of bytes, none of them empty.
pub type RangeIter = Box<dyn Iterator<Item = Range<u64>> + Send + Sync>;

/// Which way the bytes go, seen from the side that starts the transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Direction {
    /// From the peer's memory to this side's.
    Pull,
    /// From this side's memory to the peer's.
    Push,
}

/// A copy between an exposure here and one in a peer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// Which way the bytes go.
    pub direction: Direction,
    /// Where they start on this side.
    pub local: Place,
    /// Where they start in the peer.
    pub remote: Place,
    /// The endpoint that exposed `remote`. If the link leads elsewhere, the transfer fails.
    pub owner: PeerId,
    /// How many bytes there are.
    pub len: u64,
    /// Whether it outlasts `stall_timeout`, because its user keeps a time limit of its own.
    #[doc(hidden)]
    pub is_patient: bool,
}

impl Transfer {
    /// A copy of `len` bytes between `local` and the place `remote` in the endpoint `owner`.
    #[inline]
    pub fn new(direction: Direction, local: Place, remote: Place, owner: PeerId, len: u64) -> Self {
        Self { direction, local, remote, owner, len, is_patient: false }
    }
}

/// The bytes that transfers have moved here, by the way that they took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct Traffic {
    /// Read straight from peers' memory.
    pub read_bytes: u64,
    /// Received through connections: always on `tcp`, and elsewhere for small pieces or where a
    /// direct read is not possible.
    pub received_bytes: u64,
    /// Sent through connections, likewise.
    pub sent_bytes: u64,
}
