//! The futures that the driving thread polls: async handlers, and the engine's own chores.
//!
//! A task is *idle*, *queued* or *being polled*, until its future is dropped. Only the shard's driver
//! polls it. A waker only queues its task, even after the close: it may be called under a lock of the
//! user's, or by another future that is being dropped, so dropping a future there could deadlock or
//! recurse without end.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize, fence};
use std::task::{Context, Poll, Wake, Waker};

use caloris_fabric::__private::{CatchDrop, catch_panic};
use caloris_fabric::Bell;
use crossbeam::queue::SegQueue;
use parking_lot::Mutex;
use slab::Slab;

type BoxedFuture = CatchDrop<Pin<Box<dyn Future<Output = ()> + Send>>>;

pub(crate) struct Tasks {
    queue: Arc<Queue>,
    /// Those that have a future, so that closing can drop it.
    alive: Mutex<Slab<Arc<Task>>>,
    /// Most handlers end in their first poll. They take turns with this task, and never join it.
    spare: Mutex<Option<Spare>>,
}

type Spare = (Arc<Task>, Waker);

struct Queue {
    runnable: SegQueue<Arc<Task>>,
    sleepers: AtomicUsize,
    is_closed: AtomicBool,
    bell: Bell,
}

struct Task {
    /// With its key in `alive`. It is locked while it is polled.
    future: Mutex<Option<(BoxedFuture, usize)>>,
    is_queued: AtomicBool,
    queue: Arc<Queue>,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.is_queued.swap(true, AcqRel) {
            return;
        }
        let queue = &self.queue;
        queue.runnable.push(Arc::clone(self));
        // Pairs with the fences in `prepare_wait` and `close`.
        fence(SeqCst);
        if queue.is_closed.load(SeqCst) {
            queue.clear();
        } else if queue.sleepers.load(SeqCst) > 0 {
            queue.bell.ring();
        }
    }
}

impl Queue {
    /// No future is dropped here, since `alive` or the closing thread holds each task that has one.
    fn clear(&self) {
        while self.runnable.pop().is_some() {}
    }
}

/// A panic ends the future.
#[inline]
fn poll(future: &mut (impl Future<Output = ()> + Unpin), waker: &Waker) -> Poll<()> {
    let poll = || Pin::new(future).poll(&mut Context::from_waker(waker));
    catch_panic("a task", poll).unwrap_or(Poll::Ready(()))
}

impl Tasks {
    pub(super) fn new(bell: Bell) -> Self {
        let (runnable, sleepers, is_closed, alive, spare) = Default::default();
        Self { queue: Arc::new(Queue { runnable, sleepers, is_closed, bell }), alive, spare }
    }

    fn new_task(&self) -> Arc<Task> {
        let (future, is_queued) = Default::default();
        Arc::new(Task { future, is_queued, queue: Arc::clone(&self.queue) })
    }

    /// Has the next step poll `future`. After the close it is dropped at once.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        let task = self.new_task();
        self.keep(&task, CatchDrop::new(Box::pin(future)));
        task.wake();
    }

    /// Like [`Tasks::spawn`] for the shard's driver, which polls it at once.
    #[inline]
    pub fn spawn_and_poll(&self, mut future: impl Future<Output = ()> + Unpin + Send + 'static) {
        if self.queue.is_closed.load(Acquire) {
            return;
        }
        let spare = self.spare.lock().take();
        let spare = spare.unwrap_or_else(|| self.new_spare());
        let (task, waker) = &spare;
        if poll(&mut future, waker).is_pending() {
            return self.keep(task, CatchDrop::new(Box::pin(future)));
        }
        drop(CatchDrop::new(future));
        // A clone of the waker may have outlived the future, and even have queued the task.
        if Arc::strong_count(task) == 2 && !task.is_queued.load(Acquire) {
            *self.spare.lock() = Some(spare);
        }
    }

    fn new_spare(&self) -> Spare {
        let task = self.new_task();
        (Arc::clone(&task), task.into())
    }

    fn keep(&self, task: &Arc<Task>, future: BoxedFuture) {
        let mut alive = self.alive.lock();
        if self.queue.is_closed.load(SeqCst) {
            return drop((alive, future));
        }
        *task.future.lock() = Some((future, alive.insert(Arc::clone(task))));
    }

    #[inline]
    pub(super) fn has_runnable(&self) -> bool {
        !self.queue.runnable.is_empty()
    }

    /// Polls the tasks that are runnable now. One that yields waits for the next step.
    pub(super) fn run_runnable(&self) {
        for task in (0..self.queue.runnable.len()).map_while(|_| self.queue.runnable.pop()) {
            task.is_queued.swap(false, AcqRel);
            let (waker, mut slot) = (Waker::from(Arc::clone(&task)), task.future.lock());
            let is_closed = || self.queue.is_closed.load(SeqCst);
            let ended = slot.take_if(|(future, _)| is_closed() || poll(future, &waker).is_ready());
            drop(slot);
            // The close leaves a task that is being polled to the thread that polls it.
            fence(SeqCst);
            let ended = ended.or_else(|| is_closed().then(|| task.future.lock().take())?);
            if let Some((future, key)) = ended {
                self.alive.lock().try_remove(key);
                drop(future);
            }
        }
    }

    /// Returns whether the caller may sleep.
    pub fn prepare_wait(&self) -> bool {
        self.queue.sleepers.fetch_add(1, SeqCst);
        fence(SeqCst);
        !self.has_runnable()
    }

    pub fn finish_wait(&self) {
        let _ = self.queue.sleepers.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
    }

    /// Drops every future, now and to come.
    pub fn close(&self) {
        self.queue.is_closed.store(true, SeqCst);
        fence(SeqCst);
        let alive = std::mem::take(&mut *self.alive.lock());
        for (_, task) in &alive {
            let _future = task.future.try_lock().and_then(|mut slot| slot.take());
        }
        self.queue.clear();
    }
}
