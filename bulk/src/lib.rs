//! The middle layer of caloris: buffers, the registration cache, pools and transfers.
//!
//! The owner of some memory exposes it through its [`Bulk`] and hands out the [`RemoteBulk`]
//! descriptor. Whoever holds that can pull from the memory or push to it, until the owner takes it
//! back. Memory moves into an exposure or a transfer and comes back out of it, so safe code cannot
//! touch it meanwhile.
//!
//! This layer does not drive anything: its user polls a [`caloris_fabric::Endpoint`]. Unless its page
//! says otherwise, a function can be called on any thread, runs on that thread, and does not block.

mod cache;
mod descriptor;
mod exposure;
mod memory;
mod pool;
mod ranges;
mod registering;
mod selected;
#[allow(missing_docs, reason = "only the layer above can name it")]
mod share;
mod transfer;

use std::sync::Arc;

use caloris_fabric::{Domain, Endpoint};
pub use caloris_fabric::{Error, ErrorKind};

pub use self::cache::CacheStatistics;
pub use self::descriptor::RemoteBulk;
pub use self::exposure::{Exposed, ExposedMut, MemoryError};
pub use self::memory::{Buffer, Bytes, Memory, MemoryMut, Number, RawMemory, SharedBuffer};
pub use self::pool::{BufferPool, BufferPoolStatistics, GetBuffer};
pub use self::ranges::Ranges;
pub use self::registering::Registering;
pub use self::selected::Selected;
pub use self::transfer::{Extent, Transfer};

use self::cache::Cache;
use self::descriptor::Blob;
use self::exposure::CopiedBytes;
use self::memory::Allocator;

/// For the layer above, whose version is tied to this one. It is not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::descriptor::{decode_with_lease, without_address};
    pub use crate::memory::bytes::{LONGEST_COPIED, shared, sharing};
    pub use crate::memory::numbers::{NumberSlice, NumberVecBuilder};
    pub use crate::pool::{ExposedMemory, WeakBufferPool};
    pub use crate::share::{
        Account, Charge, Claim, Holding, Loan, LoanId, Monitor, Outstanding, Review, Semaphore,
        Share, Stuck, Ticket,
    };
}

/// Allocates, registers and exposes memory for one endpoint. Any thread may use it.
#[derive(Clone, Debug)]
pub struct Bulk(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    domain: Domain,
    /// Where the endpoint listens, as it goes into descriptors.
    address: Blob,
    cache: Arc<Cache>,
    allocator: Allocator,
    copied_bytes: CopiedBytes,
}

/// How much a [`Bulk`] keeps for later. Start from `default()` and change fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Budgets {
    /// The bytes that cached registrations may cover. 1 GiB.
    pub cache_bytes: usize,
    /// How many registrations may be cached; 0 turns the cache off. 4096.
    pub cache_entries: usize,
    /// The bytes of freed library buffers that are kept for reuse. 128 MiB.
    pub recycled_bytes: usize,
}

impl Default for Budgets {
    fn default() -> Self {
        Self { cache_bytes: 1 << 30, cache_entries: 4096, recycled_bytes: 128 << 20 }
    }
}

impl Bulk {
    /// The bulk layer of `endpoint`.
    pub fn new(endpoint: &Endpoint, budgets: Budgets) -> Self {
        let domain = endpoint.domain().clone();
        let address = endpoint.address().map(ToString::to_string).unwrap_or_default();
        Self(Arc::new(Inner {
            address: address.as_bytes().into(),
            cache: Arc::new(Cache::new(&domain, budgets)),
            allocator: Allocator::new(budgets.recycled_bytes),
            copied_bytes: CopiedBytes::default(),
            domain,
        }))
    }

    /// A zeroed, page-aligned library buffer: the kind that peers on `sm` read fastest.
    ///
    /// Blocks only to zero a recycled one. Fails if the process is out of address space or descriptors.
    pub fn buffer(&self, len: usize) -> Result<Buffer, Error> {
        self.0.domain.check_process()?;
        self.0.allocator.buffer(len, memory::Pages::Ordinary, |old| old.fill(0))
    }

    /// Like [`Bulk::buffer`], for a pull that fills it. It may hold what an earlier buffer held.
    #[doc(hidden)]
    pub fn uncleared_buffer(&self, len: usize) -> Result<Buffer, Error> {
        self.0.domain.check_process()?;
        self.0.allocator.buffer(len, memory::Pages::Ordinary, |_| {})
    }

    /// Like [`Bulk::buffer`], on transparent huge pages if the host grants them.
    pub fn huge_buffer(&self, len: usize) -> Result<Buffer, Error> {
        self.0.domain.check_process()?;
        self.0.allocator.buffer(len, memory::Pages::Huge, |old| old.fill(0))
    }

    /// The counters of the registration cache.
    pub fn cache_statistics(&self) -> CacheStatistics {
        self.0.cache.statistics()
    }

    /// Drops every cached registration that is not in use. Blocks while it unpins.
    #[doc(hidden)]
    pub fn evict_idle(&self) {
        while self.0.cache.evict_one() {}
    }
}
