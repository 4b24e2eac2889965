//! The calls that wait on one link, and what they take of `max_queued_bytes`.

use super::call::{Admission, QueuedCall};
use super::queue::CallQueue;
use crate::protocol::{QueueBudget, Serial};
use crate::wire::Nesting;

/// Each level of nesting has its own queue, so that no call waits behind a shallower one.
#[derive(Default)]
pub(super) struct WaitingCalls {
    /// Up to the deepest level that has been used.
    levels: Vec<CallQueue<QueuedCall>>,
    /// Their weight together.
    bytes: usize,
}

impl WaitingCalls {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether a new call would overtake one of its own level.
    #[inline]
    pub fn has_any_at(&self, nesting: Nesting) -> bool {
        !self.is_empty() && self.levels.get(nesting.level()).is_some_and(|it| !it.is_empty())
    }

    /// Follow success with [`WaitingCalls::insert`].
    pub fn try_reserve(&mut self, weight: usize, how: Admission, budget: &QueueBudget) -> bool {
        let is_admitted = how == Admission::Wait || budget.admits(self.bytes, weight);
        if is_admitted {
            budget.take(&mut self.bytes, weight);
        }
        is_admitted
    }

    #[inline(always)]
    pub fn insert(&mut self, queued: QueuedCall) {
        let level = queued.call.header.nesting.level();
        if level >= self.levels.len() {
            self.levels.resize_with(level + 1, CallQueue::default);
        }
        self.levels[level].insert(queued.call.op.serial, queued);
    }

    /// Offers each level's calls to `takes`, oldest first, until it leaves one.
    #[inline]
    pub fn remove_while(
        &mut self,
        budget: &QueueBudget,
        mut takes: impl FnMut(&mut QueuedCall) -> bool,
    ) {
        let mut freed = 0;
        for queue in &mut self.levels {
            queue.remove_while(|queued| {
                let (weight, is_taken) = (queued.weight(), takes(queued));
                freed += if is_taken { weight } else { 0 };
                is_taken
            });
        }
        budget.give_back(&mut self.bytes, freed);
    }

    pub fn remove(&mut self, serial: Serial, budget: &QueueBudget) -> Option<QueuedCall> {
        let queued = self.levels.iter_mut().find_map(|queue| queue.remove(serial))?;
        budget.give_back(&mut self.bytes, queued.weight());
        Some(queued)
    }

    pub fn take_all(&mut self, budget: &QueueBudget) -> Vec<QueuedCall> {
        let all = self.bytes;
        budget.give_back(&mut self.bytes, all);
        self.levels.drain(..).flat_map(CallQueue::into_calls).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &QueuedCall> {
        self.levels.iter().flat_map(CallQueue::iter)
    }
}
