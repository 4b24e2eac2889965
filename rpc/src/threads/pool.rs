//! A named pool of threads for work that blocks.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures_channel::oneshot;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::fair_queue::{FairQueue, Lane};
use crate::engine::never_drive_on_this_thread;
use crate::protocol::Phase;
use crate::{Engine, Error, ErrorKind, Result};

/// It is told whether it may run, or why not.
type Job = Box<dyn FnOnce(Result<()>) + Send>;

/// Threads for handlers that block. Its callers take turns, and it ends with its engine.
///
/// A worker may block on calls and transfers, but never drives an engine: another thread must.
#[derive(Clone)]
pub struct ThreadPool(Arc<Inner>);

struct Inner {
    name: String,
    /// `None` once closed.
    queue: Mutex<Option<FairQueue<Job>>>,
    has_work: Condvar,
}

impl Engine {
    /// Makes a pool, and starts that many threads for it. With none, lend it threads of your own
    /// through [`ThreadPool::work`].
    pub fn thread_pool(&self, name: &str, threads: usize) -> Result<ThreadPool> {
        let inner = Inner {
            name: name.into(),
            queue: Mutex::new(Some(FairQueue::default())),
            has_work: Condvar::new(),
        };
        let pool = ThreadPool(Arc::new(inner));
        self.shared.pools.lock().push(pool.clone());
        if self.shared.lock().phase == Phase::Closed {
            return Err(Error::shut_down());
        }
        for index in 0..threads {
            let pool = pool.clone();
            std::thread::Builder::new()
                .name(format!("{name}-{index}"))
                .spawn(move || pool.work())?;
        }
        Ok(pool)
    }
}

impl ThreadPool {
    /// The name that it was made with.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Lends this thread to the pool, and blocks until the engine has closed.
    pub fn work(&self) -> Result<()> {
        never_drive_on_this_thread(|| {
            let mut queue = self.0.queue.lock();
            while let Some(jobs) = &mut *queue {
                match jobs.pop() {
                    Some(job) => MutexGuard::unlocked(&mut queue, || {
                        drop(catch_unwind(AssertUnwindSafe(|| job(Ok(())))))
                    }),
                    None => self.0.has_work.wait(&mut queue),
                }
            }
        })
    }

    /// Runs `work` on the pool, and gives a future of its result. It is queued at once.
    ///
    /// If the future is dropped before a thread is free, `work` does not run. Fails if `work`
    /// panics or the engine closes first.
    pub fn run<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.submit(Lane::Local, move |admitted| {
            if !sender.is_canceled() {
                let run = || {
                    catch_unwind(AssertUnwindSafe(work))
                        .map_err(|panic| Error::panicked("a pool's job", &*panic))
                };
                let _ = sender.send(admitted.and_then(|()| run()));
            }
        });
        async { receiver.await.unwrap_or_else(|_| Err(Error::shut_down())) }
    }

    pub(crate) fn submit(&self, lane: Lane, job: impl FnOnce(Result<()>) + Send + 'static) {
        let mut queue = self.0.queue.lock();
        let Some(jobs) = &mut *queue else {
            drop(queue);
            return job(Err(Error::new(
                ErrorKind::ShutDown,
                format_args!("the pool `{}` has shut down", self.name()),
            )));
        };
        jobs.push(lane, Box::new(job));
        drop(queue);
        self.0.has_work.notify_one();
    }

    pub(crate) fn close(&self) {
        let _unrun = self.0.queue.lock().take();
        self.0.has_work.notify_all();
    }
}

impl fmt::Debug for ThreadPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let queued = self.0.queue.lock().as_ref().map(FairQueue::len);
        f.debug_struct("ThreadPool").field("name", &self.name()).field("queued", &queued).finish()
    }
}
