//! How long something takes, in under a KiB: the latest samples, and a histogram of all.

use std::time::Duration;

const RECENT: usize = 256;

/// The upper ends of the histogram's buckets, in microseconds. One more takes the rest.
pub(crate) const BOUNDS_US: [u64; 17] = {
    let (mut bounds, mut index) = ([0; 17], 0);
    while index < bounds.len() {
        bounds[index] = 10u64.pow(index as u32 / 2) * if index % 2 == 0 { 1 } else { 3 };
        index += 1;
    }
    bounds
};

pub(super) struct Times {
    /// Nanoseconds, as the upper half of an `f32`. The oldest is overwritten.
    recent: [u16; RECENT],
    samples: usize,
    totals: Totals,
}

/// A sample counts once for each event that it stands for.
#[derive(Clone, Default)]
pub(crate) struct Totals {
    pub buckets: [u64; BOUNDS_US.len() + 1],
    pub sum: Duration,
    pub longest: Duration,
}

/// The times of several shards together.
#[derive(Default)]
pub(crate) struct Summary {
    /// Each with how many events its shard has seen, for each of its samples here.
    recent: Vec<(u16, f64)>,
    pub totals: Totals,
}

impl Default for Times {
    fn default() -> Self {
        Self { recent: [0; RECENT], samples: 0, totals: Totals::default() }
    }
}

impl Times {
    pub fn record(&mut self, time: Duration, weight: u32) {
        let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        self.recent[self.samples % RECENT] = ((nanos as f32).to_bits().div_ceil(1 << 16)) as u16;
        self.samples += 1;
        let Totals { buckets, sum, longest } = &mut self.totals;
        buckets[BOUNDS_US.partition_point(|bound| bound * 1000 < nanos)] += u64::from(weight);
        (*sum, *longest) = (sum.saturating_add(time.saturating_mul(weight)), time.max(*longest));
    }
}

impl Summary {
    pub(super) fn add(&mut self, times: &Times) {
        let (recent, more) = (&times.recent[..times.samples.min(RECENT)], &times.totals);
        let weight = more.buckets.iter().sum::<u64>() as f64 / recent.len() as f64;
        self.recent.extend(recent.iter().map(|sample| (*sample, weight)));
        self.recent.sort_unstable_by_key(|(sample, _)| *sample);
        let Totals { buckets, sum, longest } = &mut self.totals;
        buckets.iter_mut().zip(more.buckets).for_each(|(count, more)| *count += more);
        (*sum, *longest) = (sum.saturating_add(more.sum), more.longest.max(*longest));
    }

    /// Of the latest samples.
    pub fn quantile(&self, part: f64) -> Duration {
        let mut left = part * self.recent.iter().map(|(_, weight)| weight).sum::<f64>();
        let found = self.recent.iter().find(|(_, weight)| {
            left -= weight;
            left <= 0.0
        });
        let nanos = found.map_or(0.0, |(sample, _)| f32::from_bits(u32::from(*sample) << 16));
        Duration::from_nanos(nanos as u64).min(self.totals.longest)
    }
}
