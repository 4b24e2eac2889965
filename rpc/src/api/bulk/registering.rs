//! Registration that lets the engine go on with other work.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use caloris_bulk as bulk;
use parking_lot::Mutex;

use super::expose::ExposedMut;
use super::lift;
use crate::{Engine, Exposed, Memory, MemoryError, MemoryMut, Result, ThreadPool};

type Finish<M, T> = fn(bulk::Registering<M>) -> Result<T, bulk::MemoryError<M>>;
type Job<M> = Pin<Box<dyn Future<Output = Option<bulk::Registering<M>>> + Send>>;

/// Memory that is being registered without holding up the engine. Await it for a `T`.
///
/// A hit in the cache is ready at once. A miss is pinned in steps of some tens of microseconds
/// between the engine's other work, or [on a pool](Self::on).
#[must_use = "it does nothing until it is awaited"]
pub struct Registering<M: Memory, T> {
    /// Absent while the pool has it.
    work: Option<bulk::Registering<M>>,
    pool: Option<ThreadPool>,
    job: Option<Job<M>>,
    finish: Finish<M, T>,
}

impl Engine {
    /// Like [`Engine::expose`], but it never blocks for long.
    pub fn expose_async<M: Memory>(&self, memory: M) -> Registering<M, Exposed<M>> {
        self.registering(memory, bulk::Registering::expose)
    }

    /// Like [`Engine::expose_mut`], but it never blocks for long.
    pub fn expose_mut_async<M: MemoryMut>(&self, memory: M) -> Registering<M, ExposedMut<M>> {
        self.registering(memory, |work| work.expose_mut().map(ExposedMut))
    }

    /// Puts a buffer into the registration cache and gives it back, so that a later transfer into
    /// or out of it does not block.
    pub fn register_memory<M: Memory>(&self, memory: M) -> Registering<M, M> {
        self.registering(memory, |work| Ok(work.into_memory()))
    }

    fn registering<M: Memory, T>(&self, memory: M, finish: Finish<M, T>) -> Registering<M, T> {
        Registering { work: Some(self.node().bulk.register(memory)), pool: None, job: None, finish }
    }
}

impl<M: Memory, T> Registering<M, T> {
    /// Has a thread of `pool` do the work of a miss.
    pub fn on(mut self, pool: &ThreadPool) -> Self {
        self.pool = Some(pool.clone());
        self
    }
}

/// Gives the work back even if the pool refuses it. What is left, a failure too, happens in steps.
fn on_pool<M: Memory>(pool: &ThreadPool, work: bulk::Registering<M>) -> Job<M> {
    let work = Arc::new(Mutex::new(Some(work)));
    let lent = Arc::clone(&work);
    let job = pool.run(move || {
        if let Some(work) = &mut *lent.lock() {
            while let Ok(false) = work.step() {}
        }
    });
    Box::pin(async move {
        let _ = job.await;
        work.lock().take()
    })
}

impl<M: Memory, T> Future for Registering<M, T> {
    type Output = Result<T, MemoryError<M>>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { work, pool, job, finish } = self.get_mut();
        if let Some((pool, miss)) =
            pool.take().and_then(|pool| Some((pool, work.take_if(|work| !work.is_done())?)))
        {
            *job = Some(on_pool(&pool, miss));
        }
        if let Some(running) = job {
            *work = ready!(running.as_mut().poll(cx));
            *job = None;
        }
        let mut current = work.take().expect("a future was polled after it had ended");
        match current.step() {
            Ok(true) => Poll::Ready(finish(current).map_err(lift)),
            Ok(false) => {
                *work = Some(current);
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            Err(error) => Poll::Ready(Err(MemoryError::new(error.into(), current.into_memory()))),
        }
    }
}

impl<M: Memory, T> fmt::Debug for Registering<M, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registering").finish_non_exhaustive()
    }
}
