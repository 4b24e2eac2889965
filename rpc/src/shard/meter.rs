//! Counting and timing the calls of one RPC.
//!
//! Reading the clock is a good part of a fast call. So while calls come thick and fast, only some are
//! timed, and each of those stands for the ones since the last.

use std::num::NonZeroU32;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use caloris_fabric::Time;
use parking_lot::Mutex;

use super::times::{Summary, Times};
use crate::wire::{Name, RpcId, Text};

/// So many are timed at first, and later all that come further apart than `SPARSE` on average.
const ALL_TIMED: u64 = 1000;
const SPARSE: Duration = Duration::from_millis(1);
const OTHERWISE_ONE_IN: u64 = 64;

/// One shard's. Each request writes to it, so it has its own cache lines.
#[repr(align(128))]
pub(crate) struct Meter {
    pub rpc: Text,
    pub id: RpcId,
    is_on: bool,
    count: AtomicU64,
    errors: AtomicU64,
    bytes_in: AtomicU64,
    bytes_out: AtomicU64,
    /// The count from which a request is timed again.
    next_timed: AtomicU64,
    /// Made on first use.
    samples: Mutex<Option<Box<Samples>>>,
}

#[derive(Default)]
struct Samples {
    /// How many calls the timed ones stand for.
    covered: u64,
    /// That number and the time, when the rate was last looked at.
    mark: (u64, Time),
    is_thinned: bool,
    queue_time: Times,
    run_time: Times,
}

const _: () = assert!(size_of::<Meter>() + size_of::<Samples>() < 1800, "an RPC has under 2 KiB");

/// The start of a call that is timed, and how many it stands for.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub started: Time,
    pub weight: NonZeroU32,
}

/// The sum of several meters.
#[derive(Default)]
pub(crate) struct Counts {
    pub count: u64,
    pub errors: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub queue_time: Summary,
    pub run_time: Summary,
}

impl Meter {
    pub fn new(name: &Name, is_on: bool) -> Self {
        let (count, errors, bytes_in, bytes_out, samples) = Default::default();
        let (rpc, next_timed) = (name.text.clone(), if is_on { 0 } else { u64::MAX }.into());
        Self { rpc, id: name.id, is_on, count, errors, bytes_in, bytes_out, next_timed, samples }
    }

    /// Call it under the shard's lock, which spares the cost of atomic additions.
    #[inline]
    pub fn count(&self, bytes_in: usize, bytes_out: Option<usize>) {
        let add = |counter: &AtomicU64, more: usize| {
            counter.store(counter.load(Relaxed).wrapping_add(more as u64), Relaxed)
        };
        if self.is_on {
            add(&self.count, 1);
            add(&self.bytes_in, bytes_in);
            bytes_out.map_or_else(|| add(&self.errors, 1), |bytes| add(&self.bytes_out, bytes));
        }
    }

    #[inline]
    pub fn wants_timing(&self) -> bool {
        self.count.load(Relaxed) >= self.next_timed.load(Relaxed)
    }

    #[cold]
    pub fn begin_timing(&self, now: Time) -> Timing {
        if !self.is_on {
            return Timing { started: now, weight: NonZeroU32::MIN };
        }
        let mut samples = self.samples.lock();
        let Samples { covered, mark, is_thinned, .. } = &mut **samples.get_or_insert_default();
        let untimed = self.count.load(Relaxed).saturating_sub(*covered);
        let weight = NonZeroU32::MIN.saturating_add(untimed.try_into().unwrap_or(u32::MAX));
        *covered += u64::from(weight.get());
        if let since @ OTHERWISE_ONE_IN.. = *covered - mark.0 {
            *is_thinned = *covered >= ALL_TIMED && now - mark.1 < SPARSE * since as u32;
            *mark = (*covered, now);
        }
        let next = if *is_thinned { *covered + OTHERWISE_ONE_IN - 1 } else { 0 };
        self.next_timed.store(next, Relaxed);
        Timing { started: now, weight }
    }

    #[cold]
    pub fn end_timing(&self, arrived: Time, Timing { started, weight }: Timing, now: Time) {
        if let Some(samples) = &mut *self.samples.lock() {
            samples.queue_time.record(started - arrived, weight.get());
            samples.run_time.record(now - started, weight.get());
        }
    }
}

impl Counts {
    pub fn add(&mut self, meter: &Meter) {
        self.count += meter.count.load(Relaxed);
        self.errors += meter.errors.load(Relaxed);
        self.bytes_in += meter.bytes_in.load(Relaxed);
        self.bytes_out += meter.bytes_out.load(Relaxed);
        if let Some(samples) = &*meter.samples.lock() {
            self.queue_time.add(&samples.queue_time);
            self.run_time.add(&samples.run_time);
        }
    }
}
