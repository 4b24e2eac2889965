//! When an endpoint that is busy with its active links looks for other work.

use std::time::Duration;

use crate::Time;

/// How often it looks at deadlines, at resting rings and for connections that were dealt to it.
const CHECK_EVERY: Duration = Duration::from_micros(50);
/// The longest pause between two scans, and so the longest that a new peer waits to be accepted.
const MAX_PAUSE: Duration = Duration::from_millis(2);

/// Times the checks, which only read memory, and the scans of the descriptors, which are system calls.
///
/// Each scan is also a check. The pause between scans doubles while they find nothing, unless there
/// are links whose bytes only a scan can find.
#[derive(Default)]
pub(super) struct ScanTimer {
    next_check: Time,
    next_scan: Time,
    pause: Duration,
    /// Until then there is no pause at all.
    always_until: Time,
    /// Whether the next look for work is to be left out, and whether the last one was.
    is_postponed: bool,
    was_postponed: bool,
}

impl ScanTimer {
    #[inline]
    pub fn is_check_due(&self, now: Time) -> bool {
        now >= self.next_check
    }

    pub fn is_scan_due(&self, now: Time) -> bool {
        now >= self.next_scan
    }

    pub fn checked(&mut self, now: Time) {
        self.next_check = self.next_scan.min(now + CHECK_EVERY);
    }

    pub fn scanned(&mut self, now: Time, may_back_off: bool) {
        let longer = if may_back_off { 2 * self.pause } else { Duration::ZERO };
        self.pause = longer.clamp(CHECK_EVERY, MAX_PAUSE);
        self.next_scan = if now < self.always_until { now } else { now + self.pause };
    }

    /// Lets the next poll go straight to work that is known of. Two in a row never do.
    pub fn postpone(&mut self) {
        self.is_postponed = !self.was_postponed;
    }

    pub fn take_postponement(&mut self) -> bool {
        self.was_postponed = std::mem::take(&mut self.is_postponed);
        self.was_postponed
    }

    /// Has the next poll scan.
    pub fn expire(&mut self) {
        self.is_postponed = false;
        (self.next_check, self.next_scan) = (Time::ZERO, Time::ZERO);
    }

    pub fn scan_always(&mut self, until: Time) {
        self.always_until = until;
        self.expire();
    }
}
