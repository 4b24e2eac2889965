//! Whether to spin, yield or sleep when there is nothing to do.

use std::time::Duration;

use caloris_fabric::Time;

use crate::Waiting;

/// Longer than a round trip, and than waking a peer that sleeps.
const SPIN_FOR_REQUEST: Duration = Duration::from_micros(100);
/// Beyond this, being woken adds only a few percent.
const SPIN_FOR_ANSWER: Duration = Duration::from_millis(1);
const YIELD_EVERY: Duration = Duration::from_micros(50);
/// A yield that takes this long has let another thread run.
const YIELD_TAKEN: Duration = Duration::from_nanos(2500);
/// So many spins in a row may fail before that counts.
const GRACE: u32 = 2;
/// After spins that fail, it tries again within 2^this sleeps.
const MAX_BACKOFF: u32 = 8;
/// A yield to a thread that keeps the CPU costs a whole time slice, so that is risked rarely.
const SLEEPS_AFTER_LOST_SLICE: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    Spin,
    /// Follow it with [`Patience::yielded`].
    Yield,
    Sleep,
}

/// Spins while that pays. It yields when the peer needs this very CPU, and sleeps when work is rare.
#[derive(Debug, Default)]
pub(super) struct Patience {
    waiting: Waiting,
    spinning_until: Option<Time>,
    next_yield: Time,
    /// The last yield let another thread run.
    is_crowded: bool,
    /// And that thread kept the CPU for long.
    has_lost_slice: bool,
    failures: u32,
    sleeps_owed: u32,
    /// Nothing has happened since the last sleep.
    is_idle: bool,
}

impl Patience {
    pub fn new(waiting: Waiting) -> Self {
        Self { waiting, ..Self::default() }
    }

    #[inline]
    pub fn found_work(&mut self) {
        if self.spinning_until.is_some() {
            self.failures = 0;
        }
        self.interrupt();
    }

    /// Forgets a spin that ended for another reason.
    #[inline]
    pub fn interrupt(&mut self) {
        (self.spinning_until, self.is_idle) = (None, false);
    }

    /// Call after each poll that found nothing.
    #[inline]
    pub fn pause(&mut self, now: Time, expects_answer: bool) -> Pause {
        match (self.waiting, self.spinning_until) {
            (Waiting::Spin, _) => return Pause::Spin,
            (_, Some(until)) if now < until => return self.spin_or_yield(now),
            (_, Some(_)) => {
                self.failures = (self.failures + 1).min(GRACE + MAX_BACKOFF);
                self.sleeps_owed = (1 << self.failures.saturating_sub(GRACE)) - 1;
            }
            (Waiting::Adaptive, None) if !self.is_idle && self.sleeps_owed == 0 => {
                self.spinning_until =
                    Some(now + if expects_answer { SPIN_FOR_ANSWER } else { SPIN_FOR_REQUEST });
                self.next_yield = now + YIELD_EVERY;
                return self.spin_or_yield(now);
            }
            _ => self.sleeps_owed = self.sleeps_owed.saturating_sub(1),
        }
        (self.spinning_until, self.is_idle) = (None, true);
        Pause::Sleep
    }

    #[inline]
    fn spin_or_yield(&self, now: Time) -> Pause {
        if self.is_crowded || now >= self.next_yield { Pause::Yield } else { Pause::Spin }
    }

    pub fn yielded(&mut self, before: Time, now: Time) {
        self.is_crowded = now - before > YIELD_TAKEN;
        self.next_yield = now + YIELD_EVERY;
        if now - before > SPIN_FOR_ANSWER {
            // Once may be a peer's long copy, or an interruption of the whole machine.
            self.sleeps_owed = if self.has_lost_slice { SLEEPS_AFTER_LOST_SLICE } else { 0 };
            self.spinning_until = None;
        }
        self.has_lost_slice = now - before > SPIN_FOR_ANSWER;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits many times for work that comes after `gap`, where a yield takes `away`.
    /// Returns how often each kind of pause came first.
    fn first_pauses(patience: &mut Patience, gap: Duration, away: Duration) -> [usize; 3] {
        let (mut counts, mut now) = ([0; 3], Time::ZERO);
        for _ in 0..10_000 {
            let (due, mut first) = (now + gap, None);
            while now < due {
                let (before, pause) = (now, patience.pause(now, false));
                first.get_or_insert(pause);
                now = match pause {
                    Pause::Spin => now + Duration::from_micros(1),
                    Pause::Yield => now + away,
                    Pause::Sleep => due,
                };
                if pause == Pause::Yield {
                    patience.yielded(before, now);
                }
            }
            patience.found_work();
            counts[first.unwrap() as usize] += 1;
        }
        counts
    }

    #[test]
    fn it_learns_which_pause_pays() {
        let (patience, us) = (&mut Patience::new(Waiting::Adaptive), Duration::from_micros);
        assert_eq!(first_pauses(patience, us(30), us(1)), [10_000, 0, 0]);
        assert!(
            first_pauses(patience, us(500), us(1))[Pause::Sleep as usize] > 9_900,
            "work is rare"
        );
        assert!(
            first_pauses(patience, us(30), us(1))[Pause::Spin as usize] > 9_700,
            "it is frequent again"
        );
        assert!(
            first_pauses(patience, us(60), us(10))[Pause::Yield as usize] > 9_900,
            "the peer shares the CPU"
        );
        assert!(
            first_pauses(patience, us(60), us(3000))[Pause::Sleep as usize] > 9_900,
            "a busy thread does"
        );
    }
}
