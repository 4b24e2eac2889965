//! Time as a value, so that protocol logic runs alike on the real clock and a virtual one.

use std::cell::Cell;
use std::ops::{Add, Sub};
use std::time::Duration;

/// A point on a monotonic clock. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// Earlier than every other time.
    pub const ZERO: Self = Self(0);
    /// A deadline that never comes.
    pub const NEVER: Self = Self(u64::MAX);

    /// Reads the system's monotonic clock.
    #[inline]
    pub fn now() -> Self {
        Self(crate::sys::monotonic_nanos())
    }

    /// Like [`Time::now`], but it may be up to two microseconds old, which makes it cheaper.
    #[inline]
    pub fn recent() -> Self {
        /// The counter runs at 2 GHz or more. It only tells whether to read the clock again.
        const FRESH_TICKS: u64 = 4096;
        thread_local!(static LAST: Cell<(u64, Time)> = const { Cell::new((0, Time::ZERO)) });
        let Some(ticks) = crate::sys::ticks() else { return Self::now() };
        if ticks.wrapping_sub(LAST.get().0) >= FRESH_TICKS {
            LAST.set((ticks, Self::now()));
        }
        LAST.get().1
    }

    /// The time left at `now`, or `None` for [`Time::NEVER`].
    #[inline]
    pub fn left(self, now: Self) -> Option<Duration> {
        (self != Self::NEVER).then(|| self - now)
    }

    /// The nanoseconds since [`Time::ZERO`].
    #[doc(hidden)]
    #[inline]
    pub fn as_nanos(self) -> u64 {
        self.0
    }

    /// So many nanoseconds later.
    #[doc(hidden)]
    #[inline]
    pub fn plus_nanos(self, nanos: u64) -> Self {
        Self(self.0.saturating_add(nanos))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        let whole_seconds = span.as_secs().saturating_mul(1_000_000_000);
        self.plus_nanos(whole_seconds.saturating_add(span.subsec_nanos().into()))
    }
}

impl Sub for Time {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// A layer's answer to "may this thread sleep?".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub enum Wait {
    /// There is work: do not sleep.
    Busy,
    /// Sleep until the file descriptor is readable, but no longer than this.
    Until(Time),
}

#[test]
fn sums_are_exact_until_they_saturate() {
    let start = Time::ZERO.plus_nanos(5);
    assert_eq!((start + Duration::new(2, 3)).as_nanos(), 2_000_000_008);
    assert_eq!((start + Duration::from_nanos(u64::MAX - 6)).as_nanos(), u64::MAX - 1);
    for span in [Duration::from_nanos(u64::MAX), Duration::new(18_446_744_073, 999_999_999)] {
        assert_eq!([start + span, start + Duration::MAX], [Time::NEVER; 2]);
    }
}
