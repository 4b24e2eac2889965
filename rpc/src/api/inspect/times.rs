//! How long calls take, as statistics tell it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::shard::{BOUNDS_US, Summary};

/// Times in microseconds, to about 1%.
///
/// Every request is timed, but only one in 64 once there have been 1,000 and while over 1,000 come in a
/// second. The percentiles are those of each shard's last 256 that were timed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Percentiles {
    /// The median.
    pub p50_us: f64,
    /// The 99th percentile.
    pub p99_us: f64,
    /// The longest that was ever timed.
    pub max_us: f64,
}

/// All times since the engine started. Each call that was timed also counts for those before it that
/// were not.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Histogram {
    /// Rising bounds in microseconds, each with how many took at most so long.
    pub buckets: Vec<(f64, u64)>,
    /// How many there are in all.
    pub count: u64,
    /// Their sum in microseconds.
    pub sum_us: f64,
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

impl Percentiles {
    pub(super) fn of(times: &Summary) -> Self {
        let [p50_us, p99_us] = [0.5, 0.99].map(|part| microseconds(times.quantile(part)));
        Self { p50_us, p99_us, max_us: microseconds(times.totals.longest) }
    }
}

impl Histogram {
    pub(super) fn of(times: &Summary) -> Self {
        let counts = &times.totals.buckets;
        let up_to = |(index, bound): (usize, u64)| (bound as f64, counts[..=index].iter().sum());
        Self {
            buckets: BOUNDS_US.into_iter().enumerate().map(up_to).collect(),
            count: counts.iter().sum(),
            sum_us: microseconds(times.totals.sum),
        }
    }
}
