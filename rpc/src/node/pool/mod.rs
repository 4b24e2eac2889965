//! A named pool of threads for work that blocks.

mod config;
mod pools;
mod simulated;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use caloris_bulk::__private::{Account, Claim, Holding, LoanId, Monitor, Review, Share};
use caloris_fabric::__private::{CatchDrop, catch_panic};
use caloris_fabric::Time;
use futures_channel::oneshot;
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

pub(crate) use self::config::MAX_THREADS;
pub use self::config::ThreadPoolConfig;
pub(crate) use self::pools::Pools;
use self::simulated::SimulatedJob;
pub(crate) use self::simulated::{is_simulated_job, pause_simulated_job};
use super::thread::as_worker;
use super::{Serving, Spawner, WaitStrategy};
use crate::{Error, ErrorKind, Result};

/// It is told whether it may run, or why not.
type Job = CatchDrop<Box<dyn FnOnce(Result<()>) + Send>>;

const WARN_EVERY: Duration = Duration::from_secs(60);
/// While jobs come closer together than this, one idle worker polls for them rather than sleeping.
const POLL_FOR: Duration = Duration::from_micros(50);

thread_local! {
    /// The pool that this thread works for, and whether it counts among that pool's `waiting`.
    static OWN_POOL: RefCell<Option<ThreadPool>> = const { RefCell::new(None) };
    static IS_WAITING: Cell<bool> = const { Cell::new(false) };
}

/// Threads for handlers that block. Its callers take turns, and it ends with its engine.
///
/// A worker may block on calls and transfers, but never drives an engine: another thread must.
#[derive(Clone)]
pub struct ThreadPool(Arc<Inner>);

struct Inner {
    name: String,
    spawner: Spawner,
    may_poll: bool,
    state: Mutex<State>,
    has_work: Condvar,
}

struct State {
    /// A unit is a worker, and a waiter a job. `None` once closed.
    queue: Option<Share<Job>>,
    /// It grows whenever a job may have become free to run.
    changes: u64,
    config: ThreadPoolConfig,
    threads: usize,
    busy: usize,
    /// How many of the busy ones wait for calls.
    waiting: usize,
    /// Whether an idle one is polling, and so needs no notification.
    is_polled: bool,
    next_warning: Time,
    done: u64,
    refused: u64,
    /// A simulation runs its jobs one at a time, so its own threads take none.
    is_simulated: bool,
    /// The jobs of a simulation that are blocked.
    paused: Vec<SimulatedJob>,
}

/// One pool of threads.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ThreadPoolStatistics {
    /// Its name.
    pub name: String,
    /// The threads that work for it now, lent ones included.
    pub threads: usize,
    /// Those of them that are running a job.
    pub busy: usize,
    /// The jobs that wait.
    pub queued: usize,
    /// The jobs that have ended.
    pub done: u64,
    /// The jobs that were refused because the queue was full or the pool had closed.
    pub refused: u64,
}

impl State {
    /// A simulation must not depend on how soon the threads have started.
    fn capacity(&self) -> usize {
        if self.is_simulated { self.threads.max(self.config.threads) } else { self.threads }
    }

    fn update_capacity(&mut self) {
        let capacity = self.capacity();
        self.queue.iter_mut().for_each(|queue| queue.set_capacity(capacity));
    }
}

fn run_job(state: &mut MutexGuard<'_, State>, loan: LoanId, job: Job) {
    state.busy += 1;
    MutexGuard::unlocked(state, || {
        let _ = catch_panic("a pool's job", || job.into_inner()(Ok(())));
        end_waiting_for_call();
    });
    state.queue.iter_mut().for_each(|queue| _ = queue.give_back(loan));
    (state.busy, state.done) = (state.busy - 1, state.done + 1);
}

impl ThreadPool {
    /// One without threads so far.
    fn new(
        name: &str,
        config: ThreadPoolConfig,
        spawner: Spawner,
        waiting: WaitStrategy,
        monitor: &Arc<Monitor>,
    ) -> Self {
        let state = Mutex::new(State {
            queue: Some(Share::new(0, 0, Some(monitor))),
            changes: 0,
            config: ThreadPoolConfig { threads: 0, ..config },
            threads: 0,
            busy: 0,
            waiting: 0,
            is_polled: false,
            next_warning: Time::ZERO,
            done: 0,
            refused: 0,
            is_simulated: false,
            paused: Vec::new(),
        });
        let (name, may_poll) = (name.into(), waiting != WaitStrategy::Sleep);
        Self(Arc::new(Inner { name, spawner, may_poll, state, has_work: Condvar::new() }))
    }

    /// The name that it was made with.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Starts more threads, through the engine's spawner.
    pub fn add_threads(&self, count: usize) -> Result<()> {
        for _ in 0..count {
            let (pool, ThreadPoolConfig { threads, cpus, .. }) =
                (self.clone(), self.0.state.lock().config.clone());
            self.0
                .spawner
                .spawn(&format!("{}-{threads}", self.name()), &cpus, move || pool.work())?;
            self.0.state.lock().config.threads += 1;
        }
        Ok(())
    }

    /// Lends this thread to the pool, and blocks until the pool or its engine has closed.
    pub fn work(&self) -> Result<()> {
        as_worker(|| {
            end_waiting_for_call();
            let outer = OWN_POOL.replace(Some(self.clone()));
            let mut state = self.0.state.lock();
            state.threads += 1;
            state.update_capacity();
            let mut last_gap = Duration::MAX;
            while let State { queue: Some(queue), is_simulated, .. } = &mut *state {
                let Some((_, loan, job)) = (!*is_simulated).then(|| queue.lend_next()).flatten()
                else {
                    last_gap = self.wait_for_job(&mut state, last_gap);
                    continue;
                };
                run_job(&mut state, loan, job);
            }
            state.threads -= 1;
            OWN_POOL.set(outer);
        })
    }

    /// Returns how long that took. It may return without a job.
    fn wait_for_job(&self, state: &mut MutexGuard<'_, State>, last_gap: Duration) -> Duration {
        let seen = state.changes;
        let is_idle = |state: &State| state.queue.is_some() && state.changes == seen;
        let began = Time::recent();
        if self.0.may_poll && last_gap < POLL_FOR && !state.is_polled {
            state.is_polled = true;
            while is_idle(state) && Time::recent() < began + POLL_FOR {
                // The thread that brings the jobs may need this very CPU.
                MutexGuard::unlocked(state, std::thread::yield_now);
            }
            state.is_polled = false;
        }
        if is_idle(state) {
            self.0.has_work.wait(state);
        }
        Time::recent() - began
    }

    /// Runs `work` on the pool, and gives a future of its result. It is queued at once.
    ///
    /// In a handler, the job counts as its caller's, and so takes turns with those of other callers.
    /// If the future is dropped before a thread is free, `work` does not run. Fails if `work`
    /// panics or the pool closes first, and as [`ErrorKind::Overloaded`] beyond `max_queued`.
    pub fn run<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let request = Serving::current();
        // The handler may hold a buffer until the job has run.
        let claim =
            Claim { is_exempt: true, ..Claim::new(request.as_ref().map(|it| it.account()), 1) };
        self.submit(claim, move |admitted| {
            if !sender.is_canceled() {
                let _entered = request.as_ref().and_then(|it| it.span()).map(|span| span.enter());
                let _serving = request.clone().map(Serving::begin);
                let run = || catch_panic("a pool's job", work).map_err(Error::panicked);
                let _ = sender.send(admitted.and_then(|()| run()));
            }
        });
        async { receiver.await.unwrap_or_else(|_| Err(Error::shut_down())) }
    }

    /// In a full queue, the job takes the place of the newest of a peer that has more there.
    pub(crate) fn submit(&self, claim: Claim, job: impl FnOnce(Result<()>) + Send + 'static) {
        let (job, mut state): (Job, _) = (CatchDrop::new(Box::new(job)), self.0.state.lock());
        // A job that an idle thread is about to take does not count as waiting.
        let room = state.config.max_queued.map_or(usize::MAX, |max| {
            max.saturating_add(state.capacity().saturating_sub(state.busy))
        });
        let Some(queue) = &mut state.queue else {
            state.refused += 1;
            drop(state);
            return self.refuse(job, ErrorKind::ShutDown, "has shut down");
        };
        let refused = match (queue.waiting() >= room).then(|| queue.displace_for(&claim)) {
            Some(None) => Some(job),
            displaced => (queue.wait(claim, job), displaced.flatten()).1,
        };
        let needs_worker = queue.waiting() > 1 || !state.is_polled;
        (state.changes, state.refused) =
            (state.changes + 1, state.refused + u64::from(refused.is_some()));
        self.warn_if_stuck(state);
        if needs_worker {
            self.0.has_work.notify_one();
        }
        if let Some(job) = refused {
            self.refuse(job, ErrorKind::Overloaded, "has a full queue");
        }
    }

    fn refuse(&self, job: Job, kind: ErrorKind, why: &str) {
        job.into_inner()(Err(Error::new(kind, format_args!("the pool `{}` {why}", self.name()))));
    }

    /// It may only be slow, so this can do no more than tell.
    fn warn_if_stuck(&self, mut state: MutexGuard<'_, State>) {
        let (threads, queued) = (state.capacity(), state.queue.as_ref().map_or(0, Share::waiting));
        if state.waiting < threads.max(1) || queued == 0 || Time::now() < state.next_warning {
            return;
        }
        state.next_warning = Time::now() + WARN_EVERY;
        drop(state);
        tracing::warn!(
            pool = self.name(),
            threads,
            queued,
            "all of a pool's workers wait on calls while requests queue; if those calls need the \
             queued requests, that is a deadlock until their deadline: await them in \
             `handle_async`, or serve the two kinds of request on different pools"
        );
    }

    /// Fails the jobs that wait, now and to come. Each thread returns after the job that it has.
    pub fn close(&self) {
        let mut state = self.0.state.lock();
        let _unrun = (state.queue.take(), std::mem::take(&mut state.paused));
        drop(state);
        self.0.has_work.notify_all();
    }

    /// Returns whether it needs another tick.
    pub(crate) fn review(&self, review: Review) -> bool {
        let mut state = self.0.state.lock();
        let needs_tick = state.queue.as_mut().is_some_and(|queue| queue.review(review));
        if needs_tick {
            state.changes += 1;
            self.0.has_work.notify_all();
        }
        needs_tick
    }

    /// Tells whose each job is that runs or waits.
    pub(crate) fn holdings(&self, mut visit: impl FnMut(&Arc<Account>, Holding)) {
        self.0
            .state
            .lock()
            .queue
            .iter()
            .flat_map(Share::holdings)
            .for_each(|(of, it)| visit(of, it));
    }

    /// Its name and settings, unless it has closed.
    pub(crate) fn config(&self) -> Option<(String, ThreadPoolConfig)> {
        let state = self.0.state.lock();
        state.queue.is_some().then(|| (self.0.name.clone(), state.config.clone()))
    }

    pub(crate) fn statistics(&self) -> ThreadPoolStatistics {
        let state = self.0.state.lock();
        let State { ref queue, threads, busy, done, refused, .. } = *state;
        let queued = queue.as_ref().map_or(0, Share::waiting);
        ThreadPoolStatistics { name: self.0.name.clone(), threads, busy, queued, done, refused }
    }
}

/// Counts this thread, if it is a worker, as waiting for a call until its wait or its job ends.
#[cold]
pub(crate) fn begin_waiting_for_call() {
    if let Some(pool) = OWN_POOL.with_borrow(Clone::clone).filter(|_| !IS_WAITING.replace(true)) {
        let mut state = pool.0.state.lock();
        state.waiting += 1;
        pool.warn_if_stuck(state);
    }
}

/// Whether this thread is a worker that runs one peer's job, while others' jobs wait for a worker.
pub(crate) fn is_worker_wanted() -> bool {
    let (Some(pool), Some(account)) = (OWN_POOL.with_borrow(Clone::clone), Serving::account())
    else {
        return false;
    };
    let state = pool.0.state.lock();
    state.busy >= state.capacity()
        && state.queue.as_ref().is_some_and(|it| it.has_waiter_besides(&account))
}

pub(crate) fn end_waiting_for_call() {
    if IS_WAITING.replace(false) {
        OWN_POOL.with_borrow(|pool| pool.iter().for_each(|pool| pool.0.state.lock().waiting -= 1));
    }
}

impl fmt::Debug for ThreadPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ThreadPool").field(&self.statistics()).finish()
    }
}
