//! Whether to spin or to sleep when there is nothing to do.

use std::time::Duration;

use caloris_fabric::Time;

use crate::Waiting;

/// Longer than a round trip or a 1 MiB copy on one host, and than waking a sleeping peer.
const SPIN: Duration = Duration::from_micros(100);
/// Spinning is tried again after at most 2^this sleeps.
const MAX_BACKOFF: u32 = 8;
/// So many spins in a row may fail before that counts.
const GRACE: u32 = 2;

/// Spins while that pays. It does not when work is rare, or when the peer needs this very CPU.
#[derive(Debug)]
pub(super) struct Patience {
    waiting: Waiting,
    spinning_until: Option<Time>,
    failures: u32,
    sleeps_owed: u32,
    /// Nothing has happened since the last sleep.
    is_idle: bool,
}

impl Patience {
    pub fn new(waiting: Waiting) -> Self {
        Self { waiting, spinning_until: None, failures: 0, sleeps_owed: 0, is_idle: false }
    }

    #[inline]
    pub fn found_work(&mut self, now: Time) {
        self.is_idle = false;
        // Work that turns up after the time is over came while this thread was off the CPU.
        match self.spinning_until.take() {
            Some(until) if now <= until => self.failures = 0,
            Some(_) => self.fail(),
            None => {}
        }
    }

    /// Forgets a spin that ended for another reason.
    #[inline]
    pub fn interrupt(&mut self) {
        (self.spinning_until, self.is_idle) = (None, false);
    }

    /// Call after each poll that found nothing.
    #[inline]
    pub fn should_spin(&mut self, now: Time) -> bool {
        match (self.waiting, self.spinning_until) {
            (Waiting::Spin, _) => return true,
            (_, Some(until)) if now < until => return true,
            (_, Some(_)) => self.fail(),
            (Waiting::Adaptive, None) if !self.is_idle && self.sleeps_owed == 0 => {
                self.spinning_until = Some(now + SPIN);
                return true;
            }
            _ => self.sleeps_owed = self.sleeps_owed.saturating_sub(1),
        }
        (self.spinning_until, self.is_idle) = (None, true);
        false
    }

    fn fail(&mut self) {
        self.failures = (self.failures + 1).min(GRACE + MAX_BACKOFF);
        self.sleeps_owed = (1 << self.failures.saturating_sub(GRACE)) - 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits for work that comes after `gap`, and returns whether it spun at all.
    fn wait(patience: &mut Patience, now: &mut Time, gap: Duration) -> bool {
        let spun = patience.should_spin(*now);
        *now = *now + gap;
        if spun && gap >= SPIN {
            assert!(!patience.should_spin(*now));
        }
        patience.found_work(*now);
        spun
    }

    #[test]
    fn it_stops_spinning_while_that_fails_and_starts_again_when_it_pays() {
        let (mut patience, mut now) = (Patience::new(Waiting::Adaptive), Time::ZERO);
        let mut spins = |gap| (0..10_000).filter(|_| wait(&mut patience, &mut now, gap)).count();
        assert_eq!(spins(SPIN / 10), 10_000);
        assert!(spins(SPIN * 2) < 60);
        assert!(spins(SPIN / 10) > 9_700);
    }
}
