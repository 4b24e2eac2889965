//! Counting and timing the requests of one RPC.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hdrhistogram::Histogram;
use parking_lot::Mutex;

use super::{Percentiles, RpcStatistics};
use crate::handler::Handler;

/// Reading the clock is a good part of a fast call, so after the first requests only some are timed.
const ALL_TIMED: u64 = 1000;
const THEN_ONE_IN: u64 = 64;

#[derive(Debug, Default)]
pub(crate) struct Meter {
    pub rpc: &'static str,
    is_on: bool,
    count: AtomicU64,
    errors: AtomicU64,
    bytes_in: AtomicU64,
    bytes_out: AtomicU64,
    /// In a queue and in the handler, in nanoseconds. They are made on first use.
    times: Mutex<Option<[Histogram<u64>; 2]>>,
}

impl Meter {
    pub fn new(rpc: &'static str, is_on: bool) -> Self {
        Self { rpc, is_on, ..Self::default() }
    }

    /// Call it under the engine's lock, which spares the cost of atomic additions.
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

impl Handler {
    pub(super) fn statistics(&self) -> RpcStatistics {
        let (meter, times) = (&self.meter, self.meter.times.lock());
        let percentiles = |index: usize| {
            let at = |quantile| {
                times
                    .as_ref()
                    .map_or(0.0, |times| times[index].value_at_quantile(quantile) as f64 / 1e3)
            };
            Percentiles { p50_us: at(0.5), p99_us: at(0.99), max_us: at(1.0) }
        };
        RpcStatistics {
            name: self.name.text.into(),
            provider: self.name.id.provider,
            signature: self.signature.clone(),
            is_checked: self.fingerprints.arguments != 0 && self.fingerprints.reply != 0,
            thread_pool: self.pool.as_ref().map(|pool| pool.name().into()),
            count: meter.count.load(Relaxed),
            errors: meter.errors.load(Relaxed),
            bytes_in: meter.bytes_in.load(Relaxed),
            bytes_out: meter.bytes_out.load(Relaxed),
            queue_time: percentiles(0),
            run_time: percentiles(1),
        }
    }
}
