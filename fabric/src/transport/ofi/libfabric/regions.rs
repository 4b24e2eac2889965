//! The regions that a provider has open, and when to close them.
//!
//! A region is *in use* until its `Region` is dropped, and then *retired*: still open, since a peer
//! may have its key. It is closed [`GRACE`] later, or sooner if the provider runs out of memory or too
//! much is retired, and always the oldest first. For the last cause alone, one whose key has gone out in a
//! hint is passed over. Closing the domain closes them all.
//!
//! A read that was sent in time may still wait in the socket of a shard that is not being polled.
//! So a region that is due is closed only when every shard has polled since.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::abi::fid_mr;
use crate::memory::RegionId;
use crate::{Arena, Bell, Time};

/// A read on a closed key breaks the connection for every other transfer too. So a key stays open
/// for this long after its last use, and readers trust what a slot said for less than that.
pub const GRACE: Duration = Duration::from_secs(10);
const MAX_RETIRED: usize = 1024;
const MAX_RETIRED_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct RegionTable {
    open: HashMap<RegionId, OpenRegion>,
    /// With the time at which each is due, in that order, and whether its key has gone out in a hint.
    retired: VecDeque<(Time, RegionId, bool)>,
    retired_bytes: usize,
    /// A provider in software may go on reading an arena after the key is closed.
    arenas: Vec<Arc<Arena>>,
    pollers: Slab<Poller>,
}

/// A shard that serves reads of the regions.
struct Poller {
    /// It has served the reads that had arrived by then.
    polled_at: Time,
    bell: Bell,
}

#[derive(Clone, Copy)]
pub struct PollerId(usize);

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
    pub fn retire(&mut self, id: RegionId, is_promised: bool, now: Time) {
        if let Some(region) = self.open.get(&id) {
            if self.retired.is_empty() {
                // They may be asleep with nothing due.
                self.pollers.iter().for_each(|(_, poller)| poller.bell.ring());
            }
            self.retired_bytes += region.len;
            self.retired.push_back((now + GRACE, id, is_promised));
        }
    }

    /// Whether too much is retired. The newest may stay, however large it is.
    pub fn is_over_limit(&self) -> bool {
        self.retired.len() > MAX_RETIRED
            || self.retired.len() > 1 && self.retired_bytes > MAX_RETIRED_BYTES
    }

    /// Whether so little is retired that further keys may go out in hints.
    pub fn has_room(&self) -> bool {
        self.retired.len() < MAX_RETIRED / 2 && self.retired_bytes < MAX_RETIRED_BYTES / 2
    }

    /// When the oldest retired region is due.
    pub fn first_due(&self) -> Time {
        self.retired.front().map_or(Time::NEVER, |(due, ..)| *due)
    }

    pub fn add_poller(&mut self, bell: &Bell) -> PollerId {
        PollerId(self.pollers.insert(Poller { polled_at: Time::ZERO, bell: bell.clone() }))
    }

    pub fn has_one_poller(&self) -> bool {
        self.pollers.len() == 1
    }

    pub fn remove_poller(&mut self, poller: PollerId) {
        self.pollers.remove(poller.0);
    }

    /// Wakes the other pollers, if the oldest region is due and waits for them.
    pub fn on_polled(&mut self, poller: PollerId, now: Time) {
        self.pollers[poller.0].polled_at = now;
        let due = self.first_due();
        let awaited = self.pollers.iter().filter(|(_, other)| due <= now && other.polled_at < due);
        awaited.for_each(|(_, other)| other.bell.ring());
    }

    pub fn may_close_oldest(&self) -> bool {
        let due = self.first_due();
        self.pollers.iter().all(|(_, poller)| due <= poller.polled_at)
    }

    /// When that poller can next close a region, or has to poll so that another can.
    pub fn next_due(&self, poller: PollerId) -> Time {
        let is_polled = |(due, ..): &(Time, _, _)| *due <= self.pollers[poller.0].polled_at;
        let next =
            if self.may_close_oldest() { 0 } else { self.retired.partition_point(is_polled) };
        self.retired.get(next).map_or(Time::NEVER, |(due, ..)| *due)
    }

    /// Takes out the oldest retired region, for the caller to close.
    pub fn pop_retired(&mut self) -> Option<OpenRegion> {
        self.remove_retired(0)
    }

    /// The oldest that may be closed before it is due.
    pub fn pop_early(&mut self) -> Option<OpenRegion> {
        self.remove_retired(self.retired.iter().position(|(.., is_promised)| !is_promised)?)
    }

    fn remove_retired(&mut self, position: usize) -> Option<OpenRegion> {
        let (_, id, _) = self.retired.remove(position)?;
        let region = self.open.remove(&id).expect("a retired region is open");
        self.retired_bytes -= region.len;
        Some(region)
    }

    pub fn iter(&self) -> impl Iterator<Item = &OpenRegion> {
        self.open.values()
    }
}

#[test]
fn a_retired_region_waits_for_every_shard_and_wakes_those_that_sleep() {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let has_rung = |bell: &Bell| {
        poll(&mut [PollFd::new(bell, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    };
    let (mut table, bells) = (RegionTable::default(), [(); 2].map(|()| Bell::new().unwrap()));
    let idle_bell = Bell::new().unwrap();
    let idle = table.add_poller(&idle_bell);
    table.insert(RegionId(1), OpenRegion { mr: std::ptr::null_mut(), len: 1 });
    table.retire(RegionId(1), false, Time::ZERO);
    assert!(has_rung(&idle_bell));
    table.remove_poller(idle);
    let [busy, asleep] = bells.each_ref().map(|bell| table.add_poller(bell));
    let due = Time::ZERO + GRACE;
    table.on_polled(busy, Time::ZERO + GRACE / 2);
    assert!(!table.may_close_oldest() && !has_rung(&bells[1]));
    table.on_polled(busy, due);
    assert!(!table.may_close_oldest() && !has_rung(&bells[0]) && has_rung(&bells[1]));
    assert_eq!((table.next_due(busy), table.next_due(asleep)), (Time::NEVER, due));
    table.on_polled(asleep, due);
    assert!(table.may_close_oldest() && table.next_due(busy) == due);
}
