//! What an engine's shares and accounts ask of whoever drives it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use caloris_fabric::{Bell, PeerId, Time};
use parking_lot::Mutex;

/// Says when the shares are next reviewed, and whom to ping. Nothing is due while all goes well.
#[derive(Debug)]
pub struct Monitor {
    /// The time between two ticks: a tenth of `stall_timeout`.
    pub(super) tick: Duration,
    due: AtomicU64,
    next_tick: Mutex<Time>,
    /// A peer has answered or gone since the last review.
    has_news: AtomicBool,
    to_ping: Mutex<Vec<PeerId>>,
    /// How many more bytes may be written off.
    allowance: AtomicUsize,
    bell: Bell,
}

/// One look at all of an engine's shares.
#[derive(Clone, Copy, Debug)]
pub struct Review {
    pub(super) now: Time,
    /// Only at a tick are the holders looked at. In between, a review lets in whoever has become free to go.
    pub is_tick: bool,
    pub(super) has_news: bool,
}

impl Monitor {
    /// `bell` wakes a driver. At most `allowance` bytes are written off at any time.
    pub fn new(stall_timeout: Duration, allowance: usize, bell: Bell) -> Self {
        Self {
            tick: (stall_timeout / 10).max(Duration::from_millis(1)),
            due: Time::NEVER.as_nanos().into(),
            next_tick: Mutex::default(),
            has_news: false.into(),
            to_ping: Mutex::default(),
            allowance: allowance.into(),
            bell,
        }
    }

    #[inline]
    pub fn due(&self) -> Time {
        Time::ZERO.plus_nanos(self.due.load(SeqCst))
    }

    /// Starts the ticks, unless they run.
    #[inline]
    pub fn watch(&self) {
        if self.due() == Time::NEVER {
            self.ask_for_review();
        }
    }

    #[cold]
    pub(super) fn ask_for_review(&self) {
        if self.due.swap(0, SeqCst) != 0 {
            self.bell.ring();
        }
    }

    pub(super) fn announce(&self) {
        self.has_news.store(true, SeqCst);
        self.ask_for_review();
    }

    pub(super) fn ping(&self, peer: PeerId) {
        self.to_ping.lock().push(peer);
        self.ask_for_review();
    }

    /// Runs `look` if a review is due. That returns whether it needs another tick.
    pub fn review(&self, now: Time, look: impl FnOnce(Review) -> bool) {
        let claim = |due| (due <= now.as_nanos()).then_some(Time::NEVER.as_nanos());
        let Ok(due) = self.due.fetch_update(SeqCst, SeqCst, claim) else { return };
        let mut next = self.next_tick.lock();
        let is_tick = now >= *next;
        let next_tick = if is_tick { now + self.tick } else { *next };
        *next = next_tick;
        drop(next);
        let review = Review { now, is_tick, has_news: self.has_news.swap(false, SeqCst) };
        // What was asked for is followed by a tick, so that steady use rings the bell only once.
        if look(review) || due == 0 {
            self.due.fetch_min(next_tick.as_nanos(), SeqCst);
        }
    }

    /// The peers to ping. Each answer goes to [`Account::on_answer`](super::Account::on_answer).
    pub fn take_pings(&self) -> Vec<PeerId> {
        std::mem::take(&mut self.to_ping.lock())
    }

    pub(super) fn allows(&self, bytes: usize) -> bool {
        bytes <= self.allowance.load(Relaxed)
    }

    pub(super) fn try_write_off(&self, bytes: usize) -> bool {
        self.allowance.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes)).is_ok()
    }

    pub(super) fn recover(&self, bytes: usize) {
        self.allowance.fetch_add(bytes, Relaxed);
    }
}
