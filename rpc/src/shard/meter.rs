//! Counting and timing the requests of one RPC.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hdrhistogram::Histogram;
use parking_lot::Mutex;

use crate::wire::{Name, RpcId, Text};

/// Reading the clock is a good part of a fast call, so after the first requests only some are timed.
const ALL_TIMED: u64 = 1000;
const THEN_ONE_IN: u64 = 64;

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
    times: Mutex<Times>,
}

/// In a queue and in the handler, in nanoseconds. They are made on first use.
type Times = Option<[Histogram<u64>; 2]>;

/// The sum of several meters.
#[derive(Default)]
pub(crate) struct Counts {
    pub count: u64,
    pub errors: u64,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub times: Times,
}

impl Meter {
    pub fn new(name: &Name, is_on: bool) -> Self {
        let (count, errors, bytes_in, bytes_out, times) = Default::default();
        Self {
            rpc: name.text.clone(),
            id: name.id,
            is_on,
            count,
            errors,
            bytes_in,
            bytes_out,
            times,
        }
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
        let count = self.count.load(Relaxed);
        self.is_on && (count < ALL_TIMED || count.is_multiple_of(THEN_ONE_IN))
    }

    #[cold]
    pub fn time(&self, queued: Duration, ran: Duration) {
        // Fixed bounds, so that recording never allocates: up to an hour, to one part in sixteen.
        let fresh = || {
            [(); 2].map(|()| {
                Histogram::new_with_max(3_600_000_000_000, 1).expect("the bounds are valid")
            })
        };
        let mut times = self.times.lock();
        for (histogram, time) in times.get_or_insert_with(fresh).iter_mut().zip([queued, ran]) {
            histogram.saturating_record(time.as_nanos() as u64);
        }
    }
}

impl Counts {
    pub fn add(&mut self, meter: &Meter) {
        self.count += meter.count.load(Relaxed);
        self.errors += meter.errors.load(Relaxed);
        self.bytes_in += meter.bytes_in.load(Relaxed);
        self.bytes_out += meter.bytes_out.load(Relaxed);
        match (&mut self.times, &*meter.times.lock()) {
            (Some(sums), Some(more)) => {
                sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more)
            }
            (sums @ None, more) => sums.clone_from(more),
            (Some(_), None) => {}
        }
    }
}
