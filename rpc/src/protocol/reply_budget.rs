//! What waits to be sent to callers, as it counts against `max_buffered_bytes`.
//!
//! All shards share it. A small reply to a caller that reads never touches it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use caloris_bulk::__private::Semaphore;

pub(crate) struct ReplyBudget {
    pub limit: usize,
    /// Large arguments are its loans, and large replies its background.
    values: Arc<Semaphore>,
    /// Messages that wait on congested links.
    backlogs: AtomicUsize,
    /// How many links are congested, on all shards.
    pub(super) congested: AtomicUsize,
}

impl ReplyBudget {
    pub fn new(limit: usize, values: Arc<Semaphore>) -> Self {
        Self { limit, values, backlogs: AtomicUsize::new(0), congested: AtomicUsize::new(0) }
    }

    fn values(&self) -> usize {
        self.values.update(|share, ()| share.lent() + *share.background())
    }

    /// The bytes of the replies alone.
    pub fn used(&self) -> usize {
        self.values.update(|share, ()| *share.background()) + self.backlogs.load(Relaxed)
    }

    pub(super) fn is_overdrawn(&self) -> bool {
        self.values() > self.limit
    }

    /// For a link on which `unsent` bytes wait. When others have filled the budget, it still gets an
    /// equal part, out of as much again.
    pub(super) fn admits_reply(&self, unsent: usize, size: usize) -> bool {
        let total = self.values() + self.backlogs.load(Relaxed) + size;
        let part = self.limit / self.congested.load(Relaxed).max(1);
        total <= self.limit || unsent + size <= part && total <= self.limit.saturating_mul(2)
    }

    pub(super) fn take_for_reply(&self, size: usize) {
        self.values.update(|share, ()| *share.background() += size);
    }

    pub(super) fn give_back_replies(&self, size: usize) {
        self.values.update(|share, ()| *share.background() -= size);
    }

    pub(super) fn replace_backlog(&self, old: usize, new: usize) {
        if old != new {
            self.backlogs.fetch_add(new.wrapping_sub(old), Relaxed);
        }
    }
}
