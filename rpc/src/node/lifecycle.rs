//! How far an engine is through its life, and who waits for a later phase.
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
    /// Set as soon as it is no longer running.
    pub ending: Latch,
    pub closed: Latch,
}

/// Something that happens once, with those who wait for it until it has.
pub(crate) struct Latch(Mutex<Option<Slab<Waker>>>);

impl Lifecycle {
    /// True for the one caller that has to drain the engine, and then to set `ending`.
    pub fn begin_draining(&self) -> bool {
        self.phase.fetch_max(DRAINING, AcqRel) < DRAINING
    }

    /// True for the one caller that has to close the engine.
    pub fn begin_closing(&self) -> bool {
        self.phase.fetch_max(CLOSING, AcqRel) < CLOSING
    }

    pub fn finish_closing(&self) {
        self.phase.fetch_max(CLOSED, AcqRel);
        self.ending.set();
        self.closed.set();
    }

    pub fn is_running(&self) -> bool {
        self.phase.load(Acquire) < DRAINING
    }

    pub fn is_closing(&self) -> bool {
        self.phase.load(Acquire) >= CLOSING
    }

    pub fn is_closed(&self) -> bool {
        self.phase.load(Acquire) == CLOSED
    }
}

impl Default for Latch {
    fn default() -> Self {
        Self(Mutex::new(Some(Slab::new())))
    }
}

impl Latch {
    pub fn set(&self) {
        let waiters = self.0.lock().take().unwrap_or_default();
        waiters.into_iter().for_each(|(_, waker)| drop(catch_panic("a waker", || waker.wake())));
    }

    /// `key` remembers where the waker is kept.
    pub fn poll(&self, key: &mut Option<usize>, waker: &Waker) -> Poll<()> {
        // Wakers are the user's code, so they are cloned and dropped outside the lock.
        let mut waker = waker.clone();
        let mut waiters = self.0.lock();
        match (&mut *waiters, &key) {
            (None, _) => return Poll::Ready(()),
            (Some(waiters), Some(key)) => std::mem::swap(&mut waiters[*key], &mut waker),
            (Some(waiters), None) => *key = Some(waiters.insert(waker)),
        }
        Poll::Pending
    }

    pub fn stop_waiting(&self, key: usize) {
        let _waker = self.0.lock().as_mut().map(|waiters| waiters.remove(key));
    }

    pub async fn wait(&self) {
        struct Place<'a>(&'a Latch, Option<usize>);
        impl Drop for Place<'_> {
            fn drop(&mut self) {
                self.1.inspect(|key| self.0.stop_waiting(*key));
            }
        }
        let mut place = Place(self, None);
        std::future::poll_fn(|cx| self.poll(&mut place.1, cx.waker())).await
    }
}
