//! Whether to spin, yield or sleep when there is nothing to do.

use std::time::Duration;

use caloris_fabric::Time;

use crate::node::WaitStrategy;

/// Longer than a round trip, and than waking a peer that sleeps.
const SPIN_FOR_REQUEST: Duration = Duration::from_micros(100);
/// Beyond this, being woken adds only a few percent.
const SPIN_FOR_ANSWER: Duration = Duration::from_millis(1);
/// A spin yields this often, to find out whether another thread needs the CPU. While none does, and
/// the spins succeed, the interval doubles up to the longest.
const YIELD_EVERY: Duration = Duration::from_micros(50);
const LONGEST_WITHOUT_YIELD: Duration = Duration::from_micros(400);
/// A yield that takes this long has let another thread run. On a fast machine a shorter one may have
/// too, and only the kernel can tell.
const YIELD_TAKEN: Duration = Duration::from_nanos(2500);
const NEEDLESS_SLEEP: Duration = Duration::from_micros(20);
/// So many spins in a row may fail before that counts.
const GRACE: u32 = 2;
/// After spins that fail, it tries again within 2^this sleeps.
const MAX_BACKOFF: u32 = 8;
/// A yield to a thread that keeps the CPU costs a whole time slice, so that is risked rarely.
const CALM_AFTER_LOST_SLICE: Duration = Duration::from_millis(100);
/// Each piece of work saves up about what a sleep costs, and a full reserve is spent on longer spins.
/// Where waking is slow, as on a busy hypervisor, two peers would otherwise keep each other asleep.
const SAVED_PER_WORK: Duration = Duration::from_micros(20);
const FULL_RESERVE: Duration = Duration::from_millis(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pause {
    Spin,
    /// Follow it with [`SpinPolicy::yielded`].
    Yield,
    Sleep,
}

/// Spins while that pays. It yields when the peer needs this very CPU, and sleeps when work is rare.
#[derive(Debug, Default)]
pub(super) struct SpinPolicy {
    strategy: WaitStrategy,
    spin: Option<Spin>,
    next_yield: Time,
    yield_every: Duration,
    /// The last yield let another thread run.
    is_crowded: bool,
    /// And that thread kept the CPU for long.
    has_lost_slice: bool,
    /// The kernel's count, when it was last asked. A stale one costs one needless yield.
    preemptions: u64,
    calm_until: Time,
    failures: u32,
    sleeps_owed: u32,
    /// Nothing has happened since the last sleep.
    is_idle: bool,
    reserve: Duration,
    /// From when the reserve is full until it is empty.
    is_spending: bool,
}

#[derive(Clone, Copy, Debug)]
struct Spin {
    /// From then on it is paid from the reserve.
    free_until: Time,
    last_look: Time,
}

impl SpinPolicy {
    pub fn new(strategy: WaitStrategy) -> Self {
        Self { strategy, yield_every: YIELD_EVERY, ..Self::default() }
    }

    #[inline]
    pub fn found_work(&mut self) {
        if self.spin.is_some_and(|spin| spin.last_look < spin.free_until) {
            (self.failures, self.sleeps_owed) = (0, 0);
        }
        if self.reserve < FULL_RESERVE {
            self.save();
        }
        self.interrupt();
    }

    #[cold]
    fn save(&mut self) {
        self.reserve += SAVED_PER_WORK;
        self.is_spending |= self.reserve >= FULL_RESERVE;
    }

    /// Forgets a spin that ended for another reason.
    #[inline]
    pub fn interrupt(&mut self) {
        (self.spin, self.is_idle) = (None, false);
    }

    /// Call after each poll that found nothing. `has_workers` means that a pool may need this CPU.
    pub fn pause(&mut self, now: Time, expects_answer: bool, has_workers: bool) -> Pause {
        let spin = match (self.strategy, self.spin) {
            (WaitStrategy::Spin, _) => return Pause::Spin,
            (_, Some(spin)) => spin,
            (WaitStrategy::Adaptive, None) if !self.is_idle && now >= self.calm_until => {
                let span = if expects_answer { SPIN_FOR_ANSWER } else { SPIN_FOR_REQUEST };
                self.next_yield = if has_workers { now } else { now + self.yield_every };
                let is_owed = self.sleeps_owed > 0 && !self.is_spending;
                if is_owed {
                    self.sleeps_owed -= 1;
                    return self.sleep();
                }
                Spin { free_until: now + span, last_look: now }
            }
            _ => return self.sleep(),
        };
        self.spin = Some(Spin { last_look: now, ..spin });
        if now >= spin.free_until && !self.spend(now - spin.last_look.max(spin.free_until)) {
            self.failures = (self.failures + 1).min(GRACE + MAX_BACKOFF);
            self.sleeps_owed = (1 << self.failures.saturating_sub(GRACE)) - 1;
            return self.sleep();
        }
        if self.is_crowded || now >= self.next_yield { Pause::Yield } else { Pause::Spin }
    }

    /// Returns whether any is left. A long gap was not spent spinning, but descheduled.
    fn spend(&mut self, span: Duration) -> bool {
        if self.is_spending {
            self.reserve = self.reserve.saturating_sub(span.min(YIELD_EVERY));
            self.is_spending = !self.reserve.is_zero();
        }
        self.is_spending
    }

    fn sleep(&mut self) -> Pause {
        (self.spin, self.is_idle, self.yield_every) = (None, true, YIELD_EVERY);
        Pause::Sleep
    }

    /// A sleep that ends at once was a mistake, as when a provider is moving bytes without a word.
    pub fn slept(&mut self, span: Duration) {
        if span < NEEDLESS_SLEEP {
            (self.failures, self.sleeps_owed, self.is_idle) = (0, 0, false);
        }
    }

    /// `preemptions` asks the kernel how often this thread has left its CPU to another.
    pub fn yielded(&mut self, before: Time, now: Time, preemptions: impl FnOnce() -> u64) {
        self.is_crowded = now - before > YIELD_TAKEN || {
            let count = preemptions();
            count != std::mem::replace(&mut self.preemptions, count)
        };
        let longer = (2 * self.yield_every).min(LONGEST_WITHOUT_YIELD);
        self.yield_every = if self.is_crowded { YIELD_EVERY } else { longer };
        self.next_yield = now + self.yield_every;
        // Once may be a peer's long copy, or an interruption of the whole machine.
        let had_lost_slice =
            std::mem::replace(&mut self.has_lost_slice, now - before > SPIN_FOR_ANSWER);
        if self.has_lost_slice && had_lost_slice {
            (self.spin, self.calm_until) = (None, now + CALM_AFTER_LOST_SLICE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Waits many times for work that comes after `gap`, where a yield takes `away`.
    /// Returns how often each kind of pause came first.
    fn first_pauses(policy: &mut SpinPolicy, gap: Duration, away: Duration) -> [usize; 3] {
        let (mut counts, mut now) = ([0; 3], Time::ZERO);
        for _ in 0..10_000 {
            let (due, mut first) = (now + gap, None);
            while now < due {
                let (before, pause) = (now, policy.pause(now, false, false));
                first.get_or_insert(pause);
                now = match pause {
                    Pause::Spin => now + Duration::from_micros(1),
                    Pause::Yield => now + away,
                    Pause::Sleep => due,
                };
                if pause == Pause::Yield {
                    policy.yielded(before, now, || 0);
                }
            }
            policy.found_work();
            counts[first.unwrap() as usize] += 1;
        }
        counts
    }

    #[test]
    fn after_dense_work_it_spins_through_one_long_gap_but_not_for_ever() {
        let policy = &mut SpinPolicy::new(WaitStrategy::Adaptive);
        (0..1000).for_each(|_| policy.found_work());
        let at = |micros| Time::ZERO + Duration::from_micros(micros);
        let first_sleep =
            (0..).find(|micros| policy.pause(at(*micros), false, false) == Pause::Sleep);
        assert_eq!(first_sleep.map(at), Some(Time::ZERO + SPIN_FOR_REQUEST + FULL_RESERVE));
    }

    #[test]
    fn alone_on_its_cpu_it_stops_yielding_between_calls() {
        let (policy, mut now) = (&mut SpinPolicy::new(WaitStrategy::Adaptive), Time::ZERO);
        let mut yields = 0;
        for micros in 0..1_000_000 {
            now = now + Duration::from_micros(1);
            if micros % 60 == 0 {
                policy.found_work();
            } else if policy.pause(now, false, false) != Pause::Spin {
                policy.yielded(now, now, || 0);
                yields += 1;
            }
        }
        assert_eq!(yields, 1);
    }

    #[test]
    fn it_yields_to_a_peer_on_its_cpu_however_quickly_that_answers() {
        let (policy, mut now) = (&mut SpinPolicy::new(WaitStrategy::Adaptive), Time::ZERO);
        for switches in 1..=1000 {
            // The peer runs only during a yield, which takes a microsecond.
            while policy.pause(now, true, false) != Pause::Yield {
                now = now + Duration::from_micros(1);
            }
            let before = now;
            now = now + Duration::from_micros(1);
            policy.yielded(before, now, || switches);
            policy.found_work();
        }
        assert_eq!(now - Time::ZERO, YIELD_EVERY + Duration::from_micros(1000));
    }

    #[test]
    fn it_learns_which_pause_pays() {
        let (policy, us) = (&mut SpinPolicy::new(WaitStrategy::Adaptive), Duration::from_micros);
        assert_eq!(first_pauses(policy, us(30), us(1)), [10_000, 0, 0]);
        assert!(
            first_pauses(policy, us(500), us(1))[Pause::Sleep as usize] > 9_300,
            "work is rare"
        );
        assert!(
            first_pauses(policy, us(30), us(1))[Pause::Spin as usize] > 9_700,
            "it is frequent again"
        );
        assert!(
            first_pauses(policy, us(60), us(10))[Pause::Yield as usize] > 9_900,
            "the peer shares the CPU"
        );
        assert!(
            first_pauses(policy, us(60), us(3000))[Pause::Sleep as usize] > 9_900,
            "a busy thread does"
        );
    }
}
