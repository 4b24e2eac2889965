//! What memory asks of a device that peers read it through. A back end implements it.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, io};

use super::{Arena, DeviceKey};

/// Hardware or a library that has to know memory before it can move it. Any thread may call it.
pub(crate) trait Device: Send + Sync {
    /// Shorter memory travels in messages, and is not registered.
    fn min_len(&self) -> usize;

    /// Whether registering faults the pages in and pins them.
    fn pins_pages(&self) -> bool;

    /// Whether it copies the bytes of a peer's read before those of that peer's next.
    fn orders_reads(&self) -> bool;

    /// Registers `bytes`, which may lie in `arena`, as far as that is safe and useful. Peers never
    /// get the right to write. Blocks, and fails only at the system's limit on locked memory.
    ///
    /// Without a region the bytes travel in messages.
    fn register(
        self: Arc<Self>,
        bytes: NonNull<[u8]>,
        arena: Option<&Arc<Arena>>,
    ) -> io::Result<Option<Region>>;

    /// Called once for each region, as it is dropped. The memory may be freed straight afterwards.
    /// If it `is_promised`, peers may go on using its key for a while without looking first.
    fn deregister(&self, id: RegionId, is_promised: bool);

    /// Whether it can afford to keep a further key open for that while.
    fn can_promise(&self) -> bool;

    /// How often it has registered memory, its own buffers included.
    fn registrations(&self) -> u64;
}

/// A device's own number for a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RegionId(pub u64);

/// Memory that is registered with a device, until this is dropped.
pub(crate) struct Region {
    pub device: Arc<dyn Device>,
    pub id: RegionId,
    /// The address of its first byte.
    pub start: usize,
    /// How peers name its first byte, if they may read it.
    pub remote: Option<DeviceKey>,
    /// The word that the device wants with each operation that writes to it, if it may.
    pub local: Option<usize>,
    pub is_promised: AtomicBool,
}

impl Region {
    /// Whether its key may go into a [`Hint`](super::Hint).
    pub fn try_promise(&self) -> bool {
        if !self.is_promised.load(Relaxed) && self.device.can_promise() {
            self.is_promised.store(true, Relaxed);
        }
        self.is_promised.load(Relaxed)
    }

    /// How peers name the byte at `address`, which lies in the region.
    pub fn key_at(&self, address: usize) -> Option<DeviceKey> {
        self.remote.map(|first| first.advanced((address - self.start) as u64))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.device.deregister(self.id, *self.is_promised.get_mut());
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("id", &self.id).finish_non_exhaustive()
    }
}
