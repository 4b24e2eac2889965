//! The regions that a provider has open, and when to close them.
//!
//! A region is *in use* until its `Region` is dropped, and then *retired*: still open, since a peer
//! may have its key. It is closed [`GRACE`] later, or sooner if too much is retired or the provider
//! runs out of memory, and always the oldest first. Closing the domain closes them all.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::abi::fid_mr;
use crate::memory::RegionId;
use crate::{Arena, Time};

/// A read on a closed key breaks the connection for every other transfer too. So a key stays open
/// for this long after its last use, and readers trust what a slot said for less than that.
pub const GRACE: Duration = Duration::from_secs(10);
const MAX_RETIRED: usize = 1024;
const MAX_RETIRED_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct RegionTable {
    open: HashMap<RegionId, OpenRegion>,
    /// With the time at which each is due, in that order.
    retired: VecDeque<(Time, RegionId)>,
    retired_bytes: usize,
    /// A provider in software may go on reading an arena after the key is closed.
    arenas: Vec<Arc<Arena>>,
}

pub struct OpenRegion {
    pub mr: *mut fid_mr,
    pub len: usize,
}

// SAFETY: the pointer is only passed to the provider, under the domain's lock.
unsafe impl Send for OpenRegion {}

impl RegionTable {
    pub fn insert(&mut self, id: RegionId, region: OpenRegion) {
        self.open.insert(id, region);
    }

    /// Keeps `arena` mapped for as long as the table lives.
    pub fn keep_alive(&mut self, arena: &Arc<Arena>) {
        if !self.arenas.iter().any(|known| Arc::ptr_eq(known, arena)) {
            self.arenas.push(Arc::clone(arena));
        }
    }

    /// Does nothing once the domain has closed.
    pub fn retire(&mut self, id: RegionId, now: Time) {
        if let Some(region) = self.open.get(&id) {
            self.retired_bytes += region.len;
            self.retired.push_back((now + GRACE, id));
        }
    }

    /// Whether too much is retired. The newest may stay, however large it is.
    pub fn is_over_limit(&self) -> bool {
        self.retired.len() > MAX_RETIRED
            || self.retired.len() > 1 && self.retired_bytes > MAX_RETIRED_BYTES
    }

    /// When the oldest retired region is due.
    pub fn first_due(&self) -> Time {
        self.retired.front().map_or(Time::NEVER, |(due, _)| *due)
    }

    /// Takes out the oldest retired region, for the caller to close.
    pub fn pop_retired(&mut self) -> Option<OpenRegion> {
        let (_, id) = self.retired.pop_front()?;
        let region = self.open.remove(&id).expect("a retired region is open");
        self.retired_bytes -= region.len;
        Some(region)
    }

    pub fn iter(&self) -> impl Iterator<Item = &OpenRegion> {
        self.open.values()
    }
}
