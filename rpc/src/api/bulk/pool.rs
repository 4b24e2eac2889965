//! Pools of registered buffers, with waits that drive the engine.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use caloris_fabric::Time;

use crate::node::{Served, Serving, is_worker};
use crate::shard::{self, RequestState, Shard, WaitTimer};
use crate::wire::Resource;
use crate::{Buffer, BufferPoolStatistics, Engine, Error, Request, Result};

/// A fixed set of buffers that are registered ahead, in one or more sizes. Clones share them.
///
/// Dropping a buffer returns it. It is not cleared, so it holds what its last user left there.
#[derive(Clone)]
pub struct BufferPool {
    shard: Arc<Shard>,
    pool: caloris_bulk::BufferPool,
}

/// The wait for a pool's buffer. Await it, or call [`wait`](Self::wait).
#[must_use = "it does nothing until it is awaited or waited for"]
pub struct GetBuffer {
    shard: Arc<Shard>,
    get: caloris_bulk::GetBuffer,
    deadline: Time,
    parent: Option<Arc<RequestState>>,
    /// Present only if no buffer was free.
    timer: Option<Box<WaitTimer>>,
}

impl Engine {
    /// A pool with `count` library buffers of `size` bytes for each `(count, size)`.
    ///
    /// Blocks to register them. Fails if there are none, or if the process cannot map or pin them.
    ///
    /// ```
    /// # let engine = caloris::Engine::listen("sm")?;
    /// # let peer = engine.peer(engine.address().unwrap())?;
    /// let pool = engine.buffer_pool(&[(1, 1 << 20)])?;
    /// let buffer = pool.get(4096).wait()?;
    /// assert!(pool.try_get(4096)?.is_none());
    /// drop(buffer);
    /// assert!(pool.try_get(4096)?.is_some());
    /// # engine.shutdown().wait()?;
    /// # Ok::<(), caloris::Error>(())
    /// ```
    pub fn buffer_pool(&self, classes: &[(usize, usize)]) -> Result<BufferPool> {
        Ok(BufferPool {
            shard: Arc::clone(&self.shard),
            pool: self.node().shares.new_buffer_pool(&self.node().bulk, classes)?,
        })
    }
}

impl BufferPool {
    /// Waits in line for a buffer of the smallest size that fits, cut to `len` bytes.
    ///
    /// In a handler, the buffer is charged to its caller, and callers take turns. Fails at once as
    /// [`TooLarge`](crate::ErrorKind::TooLarge) if no size fits.
    pub fn get(&self, len: usize) -> GetBuffer {
        GetBuffer {
            shard: self.shard.for_this_thread().into_owned(),
            get: self.pool.get(len),
            deadline: Time::NEVER,
            parent: None,
            timer: None,
        }
    }

    /// The smallest free buffer that fits, cut to `len` bytes, or `None` if none is free.
    pub fn try_get(&self, len: usize) -> Result<Option<Buffer>> {
        self.shard.node.check_process()?;
        Ok(self.pool.try_get_for(len, Serving::account().as_ref())?)
    }

    pub(crate) fn spare(&self, len: usize, parent: Option<&Request>) -> Option<Buffer> {
        let account = parent.map(|it| Arc::clone(&it.state.caller.account));
        self.pool.spare(len, account.or_else(Serving::account).as_ref())
    }

    /// The length of the longest buffers.
    pub fn max_len(&self) -> usize {
        self.pool.max_len()
    }

    /// The state of each size, smallest first.
    pub fn statistics(&self) -> Vec<BufferPoolStatistics> {
        self.pool.statistics()
    }
}

impl GetBuffer {
    /// Makes the wait end with a request's deadline or cancellation, and charges the buffer to its caller.
    pub fn within(mut self, request: &Request) -> Self {
        self.deadline = self.deadline.min(request.state.envelope.deadline);
        self.parent = Some(Arc::clone(&request.state));
        self.on(request.engine())
    }

    /// Has `engine`, which need not be the pool's, keep its time.
    pub(crate) fn on(mut self, engine: &Engine) -> Self {
        self.shard = Arc::clone(&engine.shard);
        self
    }

    /// Fails as [`TimedOut`](crate::ErrorKind::TimedOut) if no buffer comes within `timeout` from now.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.deadline = RequestState::deadline_within(
            self.parent.as_deref(),
            timeout.into(),
            self.shard.node.now(),
        );
        self
    }

    /// Blocks until there is a buffer, driving the engine unless another thread does.
    pub fn wait(mut self) -> Result<Buffer> {
        shard::block_on(&Arc::clone(&self.shard), Pin::new(&mut self))?
    }

    /// `current` is the request that this thread serves.
    #[cold]
    fn poll_failure(
        &mut self,
        current: Option<Arc<dyn Served>>,
        cx: &mut Context<'_>,
    ) -> Poll<Error> {
        let Self { shard, deadline, parent, timer, .. } = self;
        let new = || {
            let request = parent.clone().map(|it| it as _).or(current);
            Box::new(WaitTimer::new(shard, *deadline, parent.as_deref(), request, Resource::Buffer))
        };
        timer.get_or_insert_with(new).poll(parent.as_deref(), cx)
    }
}

impl Future for GetBuffer {
    type Output = Result<Buffer>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Buffer>> {
        let this = self.get_mut();
        this.shard.node.check_process()?;
        let current = if this.parent.is_none() { Serving::current() } else { None };
        let account = match &this.parent {
            Some(parent) => Some(parent.account()),
            None => current.as_ref().map(|request| request.account()),
        };
        // A worker that waited behind the other callers would be lost to them meanwhile.
        let Poll::Ready(buffer) = this.get.poll_for(account, is_worker(), cx) else {
            return this.poll_failure(current, cx).map(Err);
        };
        if let Some(timer) = this.timer.take() {
            timer.finish();
        }
        Poll::Ready(Ok(buffer?))
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BufferPool").field(&self.statistics()).finish()
    }
}

impl fmt::Debug for GetBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GetBuffer").finish_non_exhaustive()
    }
}
