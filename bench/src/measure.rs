//! Timing.

use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;

/// A set of durations, kept to four digits.
pub struct Samples(Histogram<u64>);

impl Samples {
    pub fn new() -> Self {
        Self(Histogram::new(4).expect("four digits are allowed"))
    }

    /// Times `body` again and again for `span`, and at least once.
    pub fn of(span: Duration, mut body: impl FnMut() -> Result<()>) -> Result<Self> {
        Self::gather(span, || timed(&mut body).map(|(time, ())| time))
    }

    /// The same, for a body that times only a part of itself.
    pub fn gather(span: Duration, mut sample: impl FnMut() -> Result<Duration>) -> Result<Self> {
        let (mut samples, end) = (Self::new(), Instant::now() + span);
        loop {
            samples.add(sample()?);
            if Instant::now() >= end {
                return Ok(samples);
            }
        }
    }

    pub fn add(&mut self, sample: Duration) {
        self.0.record(sample.as_nanos() as u64).expect("the histogram grows as needed");
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.0.add(other.0).expect("the histogram grows as needed");
        self
    }

    pub fn p50_us(&self) -> f64 {
        self.0.value_at_quantile(0.5) as f64 / 1e3
    }

    pub fn p99_us(&self) -> f64 {
        self.0.value_at_quantile(0.99) as f64 / 1e3
    }

    /// The bandwidth of the median sample, if each moved `bytes`.
    pub fn gb_per_s(&self, bytes: usize) -> f64 {
        bytes as f64 / self.p50_us() / 1e3
    }
}

pub fn timed<T>(body: impl FnOnce() -> Result<T>) -> Result<(Duration, T)> {
    let start = Instant::now();
    body().map(|output| (start.elapsed(), output))
}
