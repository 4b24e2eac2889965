//! The bytes that count against `max_buffered_bytes` and `max_queued_bytes`.
//!
//! All shards share one budget. A small call that finds room in its window never touches it.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam::utils::CachePadded;
use parking_lot::Mutex;

pub(crate) struct Budget {
    pub max_buffered: usize,
    pub max_queued: usize,
    buffered: CachePadded<Mutex<Buffered>>,
    /// Calls that wait for a link or for credit.
    queued: CachePadded<AtomicUsize>,
}

#[derive(Default)]
struct Buffered {
    /// Large arguments that are being pulled or served.
    arguments: usize,
    /// Large replies that their callers have yet to release.
    replies: usize,
    /// Messages that wait on congested links.
    backlogs: usize,
    /// Large replies that this side is pulling. They have a limit of their own, or an engine that
    /// calls itself could wait for itself.
    fetching: usize,
    waiting_for_arguments: Turns,
    waiting_to_fetch: Turns,
}

/// The shards that wait for bytes. Only the first may take any, and then it has to queue again.
#[derive(Default)]
struct Turns(VecDeque<usize>);

impl Turns {
    /// Returns whether `shard` may take what `fits`. If not, it waits.
    fn try_take(&mut self, shard: usize, fits: bool) -> bool {
        if fits && self.0.front().is_none_or(|first| *first == shard) {
            self.0.pop_front();
            return true;
        }
        if !self.0.contains(&shard) {
            self.0.push_back(shard);
        }
        false
    }
}

impl Buffered {
    /// One request always gets through, however many replies lie unfetched.
    fn has_room_for_arguments(&self, size: usize, limit: usize) -> bool {
        self.arguments == 0 || self.arguments + self.replies + size <= limit
    }
}

impl Budget {
    pub fn new(max_buffered: usize, max_queued: usize) -> Self {
        Self { max_buffered, max_queued, buffered: Default::default(), queued: Default::default() }
    }

    pub fn buffered_bytes(&self) -> usize {
        let used = self.buffered.lock();
        used.arguments + used.replies + used.backlogs + used.fetching
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued.load(Relaxed)
    }

    /// Ask after giving bytes back, and after a shard's turn. If so, every shard has to try again.
    pub fn has_waiters(&self) -> bool {
        let used = self.buffered.lock();
        !used.waiting_for_arguments.0.is_empty() || !used.waiting_to_fetch.0.is_empty()
    }

    /// If it fails, `shard` has a place in the queue, which it must come back for.
    pub fn try_take_for_arguments(&self, size: usize, shard: usize) -> bool {
        let mut used = self.buffered.lock();
        let fits = used.has_room_for_arguments(size, self.max_buffered);
        let is_granted = used.waiting_for_arguments.try_take(shard, fits);
        used.arguments += if is_granted { size } else { 0 };
        is_granted
    }

    /// For a request that cannot wait, and so takes no turn.
    pub fn try_take_for_nested_arguments(&self, size: usize) -> bool {
        let mut used = self.buffered.lock();
        let fits = used.has_room_for_arguments(size, self.max_buffered);
        used.arguments += if fits { size } else { 0 };
        fits
    }

    pub fn give_back_arguments(&self, size: usize) {
        self.buffered.lock().arguments -= size;
    }

    /// If it fails, `shard` has a place in the queue, which it must come back for or give up.
    pub fn try_take_for_fetch(&self, size: usize, shard: usize) -> bool {
        let mut used = self.buffered.lock();
        let fits = size <= self.max_buffered.saturating_sub(used.fetching);
        let is_granted = used.waiting_to_fetch.try_take(shard, fits);
        used.fetching += if is_granted { size } else { 0 };
        is_granted
    }

    pub fn stop_waiting_to_fetch(&self, shard: usize) {
        self.buffered.lock().waiting_to_fetch.0.retain(|waiting| *waiting != shard);
    }

    pub fn give_back_fetch(&self, size: usize) {
        self.buffered.lock().fetching -= size;
    }

    pub(super) fn is_overdrawn(&self) -> bool {
        let used = self.buffered.lock();
        used.arguments + used.replies > self.max_buffered
    }

    pub(super) fn admits_reply(&self, size: usize) -> bool {
        let used = self.buffered.lock();
        used.arguments + used.replies + used.backlogs + size <= self.max_buffered
    }

    pub(super) fn take_for_reply(&self, size: usize) {
        self.buffered.lock().replies += size;
    }

    pub(super) fn give_back_replies(&self, size: usize) {
        self.buffered.lock().replies -= size;
    }

    pub(super) fn replace_backlog(&self, old: usize, new: usize) {
        if old != new {
            let mut used = self.buffered.lock();
            used.backlogs = used.backlogs - old + new;
        }
    }

    /// One call always gets in, and so does any that is `forced`.
    pub(super) fn try_take_for_queue(&self, size: usize, forced: bool) -> bool {
        let admit = |used: usize| {
            (forced || used == 0 || used + size <= self.max_queued).then_some(used + size)
        };
        self.queued.fetch_update(Relaxed, Relaxed, admit).is_ok()
    }

    pub(super) fn give_back_queued(&self, size: usize) {
        self.queued.fetch_sub(size, Relaxed);
    }
}
