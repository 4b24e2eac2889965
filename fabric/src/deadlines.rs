//! Deadlines for the entries of a slab.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::Time;

const EXACT_UP_TO: usize = 1024;

/// At most one deadline for each small index.
///
/// Most deadlines are cleared long before they come, and their index is used again for a later
/// one. So the heap holds only a reminder that is no later than an index's deadline, and setting
/// or clearing one usually leaves the heap alone.
#[derive(Debug, Default)]
pub struct Deadlines {
    entries: Vec<Entry>,
    reminders: BinaryHeap<Reverse<(Time, usize)>>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    due: Time,
    reminder: Time,
}

impl Deadlines {
    /// Replaces the deadline of `index`. [`Time::NEVER`] clears it.
    #[inline]
    pub fn set(&mut self, index: usize, due: Time) {
        match self.entries.get_mut(index) {
            Some(entry) if due >= entry.reminder => entry.due = due,
            _ => self.set_with_reminder(index, due),
        }
    }

    pub(crate) fn get(&self, index: usize) -> Time {
        self.entries.get(index).map_or(Time::NEVER, |entry| entry.due)
    }

    pub(crate) fn set_if_earlier(&mut self, index: usize, due: Time) {
        self.set(index, self.get(index).min(due));
    }

    /// Clears and returns an index whose deadline has come, earliest first.
    #[inline(always)]
    pub fn pop_expired(&mut self, now: Time) -> Option<usize> {
        let &Reverse((soonest, _)) = self.reminders.peek()?;
        if soonest > now { None } else { self.pop_reminded(now) }
    }

    #[cold]
    fn pop_reminded(&mut self, now: Time) -> Option<usize> {
        if self.first_reminder(now) > now {
            return None;
        }
        let Reverse((_, index)) = self.reminders.pop()?;
        self.entries[index] = Entry { due: Time::NEVER, reminder: Time::NEVER };
        Some(index)
    }

    /// The earliest deadline, exactly, so that a sleeper never wakes for one that was cleared.
    pub fn earliest(&mut self) -> Time {
        self.first_reminder(Time::NEVER)
    }

    /// When a sleeper has to wake. Among many deadlines that are all over a second away, it may be
    /// too early, which spares each sleep a heap operation for each deadline that has moved.
    pub fn wake_time(&mut self, now: Time) -> Time {
        let is_long = self.reminders.len() > EXACT_UP_TO;
        self.first_reminder(if is_long { now + Duration::from_secs(1) } else { Time::NEVER })
    }

    /// No later than the earliest deadline, and exactly that if it is no later than `exact_until`.
    fn first_reminder(&mut self, exact_until: Time) -> Time {
        while let Some(&Reverse((at, index))) = self.reminders.peek() {
            let entry = &mut self.entries[index];
            let is_close_enough = entry.due == at || at > exact_until && entry.due < Time::NEVER;
            if entry.reminder == at && is_close_enough {
                return at;
            }
            self.reminders.pop();
            if entry.reminder == at {
                entry.reminder = Time::NEVER;
                let due = entry.due;
                self.set(index, due);
            }
        }
        Time::NEVER
    }

    fn set_with_reminder(&mut self, index: usize, due: Time) {
        if index >= self.entries.len() {
            self.entries.resize(index + 1, Entry { due: Time::NEVER, reminder: Time::NEVER });
        }
        self.entries[index] = Entry { due, reminder: due };
        if due != Time::NEVER {
            self.reminders.push(Reverse((due, index)));
        }
        if self.reminders.len() > 2 * self.entries.len() + 16 {
            self.reminders.clear();
            let set = self.entries.iter().enumerate().filter(|(_, e)| e.reminder != Time::NEVER);
            self.reminders.extend(set.map(|(index, entry)| Reverse((entry.reminder, index))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sleeper_sorts_no_distant_deadlines_and_misses_none() {
        let (mut deadlines, at) = (Deadlines::default(), |s| Time::ZERO + Duration::from_secs(s));
        for due in [at(60), at(70)] {
            (0..2000).for_each(|index| deadlines.set(index, due));
        }
        assert_eq!([0, 60].map(|now| deadlines.wake_time(at(now))), [at(60), at(70)]);
        (0..2000).for_each(|index| deadlines.set(index, Time::NEVER));
        assert_eq!(deadlines.wake_time(at(0)), Time::NEVER);
    }

    #[test]
    fn deadlines_expire_as_a_plain_list_says() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut deadlines, mut model) = (Deadlines::default(), [Time::NEVER; 8]);
        let mut now = Time::ZERO;
        for _ in 0..100_000 {
            let (index, span) = (random.usize(..8), Duration::from_nanos(random.u64(..200)));
            model[index] = if random.bool() { now + span } else { Time::NEVER };
            deadlines.set(index, model[index]);
            now = now + Duration::from_nanos(random.u64(..3));
            while let Some(index) = deadlines.pop_expired(now) {
                assert!(model[index] <= now);
                model[index] = Time::NEVER;
            }
            assert!(model.iter().all(|due| *due > now));
            if random.u8(..50) == 0 {
                assert_eq!(deadlines.earliest(), model.into_iter().min().unwrap());
            }
            assert!(deadlines.reminders.len() <= 32);
        }
    }
}
