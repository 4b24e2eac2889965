//! How far an engine is through its life, and who waits for the end.
//!
//! It begins as *running*, and a shutdown makes it *draining*. From either of those
//! it goes on to *closing*, and once all is let go of, to *closed*. It never goes back.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Poll, Waker};

use caloris_fabric::__private::catch_panic;
use parking_lot::Mutex;
use slab::Slab;

const DRAINING: u8 = 1;
const CLOSING: u8 = 2;
const CLOSED: u8 = 3;

#[derive(Default)]
pub(crate) struct Lifecycle {
    phase: AtomicU8,
    /// Emptied when it has closed.
    waiters: Mutex<Slab<Waker>>,
}

impl Lifecycle {
    /// True for the one caller that has to drain the engine.
    pub fn begin_draining(&self) -> bool {
        self.phase.fetch_max(DRAINING, AcqRel) < DRAINING
    }

    /// True for the one caller that has to close the engine.
    pub fn begin_closing(&self) -> bool {
        self.phase.fetch_max(CLOSING, AcqRel) < CLOSING
    }

    pub fn finish_closing(&self) {
        self.phase.fetch_max(CLOSED, AcqRel);
        let waiters = std::mem::take(&mut *self.waiters.lock());
        waiters.into_iter().for_each(|(_, waker)| drop(catch_panic("a waker", || waker.wake())));
    }

    pub fn is_closing(&self) -> bool {
        self.phase.load(Acquire) >= CLOSING
    }

    pub fn is_closed(&self) -> bool {
        self.phase.load(Acquire) == CLOSED
    }

    /// `key` remembers where the waker is kept.
    pub fn poll_closed(&self, key: &mut Option<usize>, waker: &Waker) -> Poll<()> {
        // Wakers are the user's code, so they are cloned and dropped outside the lock.
        let mut waker = waker.clone();
        let mut waiters = self.waiters.lock();
        match key {
            _ if self.is_closed() => return Poll::Ready(()),
            Some(key) => std::mem::swap(&mut waiters[*key], &mut waker),
            None => *key = Some(waiters.insert(waker)),
        }
        Poll::Pending
    }

    pub fn stop_waiting(&self, key: usize) {
        let _waker = self.waiters.lock().try_remove(key);
    }
}
