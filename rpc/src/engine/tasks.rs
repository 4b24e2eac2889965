//! The futures that the driving thread polls: async handlers, and the engine's own chores.
//!
//! A waker only queues its task, even after the close. It may be called under a lock of the
//! user's, or by another future that is being dropped, so dropping a future there could deadlock
//! or recurse without end.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::task::Waker;

use async_task::Runnable;
use caloris_fabric::__private::{CatchDrop, catch_panic};
use caloris_fabric::Bell;
use crossbeam::queue::SegQueue;
use parking_lot::Mutex;
use slab::Slab;

pub(crate) struct Tasks(Arc<Queue>);

struct Queue {
    runnable: SegQueue<Runnable>,
    /// A waker for each task, so that closing can drop those that wait for something else.
    alive: Mutex<Slab<Waker>>,
    /// How many of those are being polled or dropped.
    busy: AtomicUsize,
    sleepers: AtomicUsize,
    is_closed: AtomicBool,
    bell: Bell,
}

/// Strikes a task off the list when its future is dropped.
struct Listed(Arc<Queue>, usize);

impl Drop for Listed {
    fn drop(&mut self) {
        let _waker = self.0.alive.lock().remove(self.1);
    }
}

impl Tasks {
    pub(super) fn new(bell: Bell) -> Self {
        let (runnable, alive, busy, sleepers, is_closed) = Default::default();
        Self(Arc::new(Queue { runnable, alive, busy, sleepers, is_closed, bell }))
    }

    /// Has the next step poll `future`. After the close it is dropped at once.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.add(future).into_iter().for_each(Runnable::schedule);
    }

    /// Like [`Tasks::spawn`] for the driving thread, which polls it at once.
    pub fn spawn_and_poll(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.add(future).into_iter().for_each(|runnable| self.run(runnable));
    }

    fn add(&self, future: impl Future<Output = ()> + Send + 'static) -> Option<Runnable> {
        let (future, mut alive) = (CatchDrop::new(future), self.0.alive.lock());
        if self.0.is_closed.load(SeqCst) {
            drop(alive);
            return None;
        }
        let (queue, listed) =
            (Arc::clone(&self.0), Listed(Arc::clone(&self.0), alive.vacant_key()));
        let future = async move {
            let _listed = listed;
            future.await;
        };
        let (runnable, task) = async_task::spawn(future, move |runnable| queue.push(runnable));
        task.detach();
        alive.insert(runnable.waker());
        Some(runnable)
    }

    /// The close leaves a task that is being polled to the thread that polls it.
    fn run(&self, runnable: Runnable) {
        self.0.poll_or_drop(runnable);
        if self.0.is_closed.load(SeqCst) {
            self.0.drop_all();
        }
    }

    /// Polls the tasks that are runnable now. One that yields waits for the next step.
    #[inline]
    pub(super) fn run_runnable(&self) -> bool {
        if self.0.runnable.is_empty() {
            return false;
        }
        (0..self.0.runnable.len())
            .map_while(|_| self.0.runnable.pop())
            .for_each(|runnable| self.run(runnable));
        true
    }

    /// Returns whether the caller may sleep.
    pub(super) fn prepare_wait(&self) -> bool {
        self.0.sleepers.fetch_add(1, SeqCst);
        fence(SeqCst);
        self.0.runnable.is_empty()
    }

    pub(super) fn finish_wait(&self) {
        let _ = self.0.sleepers.fetch_update(SeqCst, SeqCst, |sleepers| sleepers.checked_sub(1));
    }

    /// Drops every task, now and to come.
    pub(super) fn close(&self) {
        self.0.is_closed.store(true, SeqCst);
        self.0.drop_all();
    }
}

impl Queue {
    fn push(&self, runnable: Runnable) {
        self.runnable.push(runnable);
        // Pairs with the fence in `prepare_wait`.
        fence(SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            self.bell.ring();
        }
    }

    fn poll_or_drop(&self, runnable: Runnable) {
        self.busy.fetch_add(1, SeqCst);
        if self.is_closed.load(SeqCst) {
            drop(runnable);
        } else {
            let _ = catch_panic("a task", || runnable.run());
        }
        self.busy.fetch_sub(1, SeqCst);
    }

    /// Drops every task that is not busy. Call it only once closed.
    #[cold]
    fn drop_all(&self) {
        let wakers: Vec<_> = self.alive.lock().iter().map(|(_, waker)| waker.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
        loop {
            match self.runnable.pop() {
                Some(runnable) => self.poll_or_drop(runnable),
                None if self.alive.lock().len() <= self.busy.load(SeqCst) => return,
                // Another thread has woken one, and is about to queue it.
                None => std::thread::yield_now(),
            }
        }
    }
}
