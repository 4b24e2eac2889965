//! The futures that the driving thread polls: async handlers, and the engine's own chores.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::task::Waker;

use async_task::Runnable;
use caloris_fabric::Bell;
use crossbeam::queue::SegQueue;
use parking_lot::Mutex;
use slab::Slab;

pub(crate) struct Tasks(Arc<Queue>);

struct Queue {
    runnable: SegQueue<Runnable>,
    /// A waker for each task, so that closing can drop those that wait for something else.
    alive: Mutex<Slab<Waker>>,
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
        let (runnable, alive, sleepers, is_closed) = Default::default();
        Self(Arc::new(Queue { runnable, alive, sleepers, is_closed, bell }))
    }

    /// Makes a task. Schedule it, or run it at once if this is the driving thread.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) -> Runnable {
        let (queue, mut alive) = (Arc::clone(&self.0), self.0.alive.lock());
        let listed = Listed(Arc::clone(&self.0), alive.vacant_key());
        let future = async move {
            let _listed = listed;
            future.await;
        };
        let (runnable, task) = async_task::spawn(future, move |runnable| queue.push(runnable));
        task.detach();
        alive.insert(runnable.waker());
        runnable
    }

    /// Polls a task. The panic hook has reported a panic by the time that it is caught here.
    pub fn run(runnable: Runnable) {
        let _ = catch_unwind(AssertUnwindSafe(|| runnable.run()));
    }

    /// Polls the tasks that are runnable now. One that yields waits for the next step.
    #[inline]
    pub(super) fn run_runnable(&self) -> bool {
        if self.0.runnable.is_empty() {
            return false;
        }
        (0..self.0.runnable.len()).map_while(|_| self.0.runnable.pop()).for_each(Self::run);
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
        let wakers: Vec<_> = self.0.alive.lock().iter().map(|(_, waker)| waker.clone()).collect();
        wakers.into_iter().for_each(Waker::wake);
        self.0.discard();
    }
}

impl Queue {
    fn push(&self, runnable: Runnable) {
        self.runnable.push(runnable);
        // Pairs with the fence in `prepare_wait`, and with the store in `close`.
        fence(SeqCst);
        if self.is_closed.load(SeqCst) {
            self.discard();
        } else if self.sleepers.load(SeqCst) > 0 {
            self.bell.ring();
        }
    }

    fn discard(&self) {
        while self.runnable.pop().is_some() {}
    }
}
