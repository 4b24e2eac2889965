//! The bytes that count against `max_queued_bytes`, in one queue for each link.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Once it is full, a queue can still grow to an equal part of it. So one peer fills only its own, and
/// `n` queues together hold at most `1 + ln n` times the limit, and one entry each.
pub(crate) struct QueueBudget {
    limit: usize,
    used: AtomicUsize,
    /// How many queues are not empty.
    queues: AtomicUsize,
}

impl QueueBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: AtomicUsize::new(0), queues: AtomicUsize::new(0) }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Whether a queue that holds `own` bytes has room for `more`.
    pub fn admits(&self, own: usize, more: usize) -> bool {
        own == 0
            || self.used() + more <= self.limit
            || own + more <= self.limit / self.queues.load(Relaxed).max(1)
    }

    /// Adds to a queue's `own` bytes, whether or not there is room.
    pub fn take(&self, own: &mut usize, more: usize) {
        if *own == 0 {
            self.queues.fetch_add(1, Relaxed);
        }
        *own += more;
        self.used.fetch_add(more, Relaxed);
    }

    pub fn give_back(&self, own: &mut usize, less: usize) {
        if less > 0 {
            *own -= less;
            self.queues.fetch_sub(usize::from(*own == 0), Relaxed);
            self.used.fetch_sub(less, Relaxed);
        }
    }
}
