//! Pools of buffers that are registered ahead.

mod class;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use caloris_fabric::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

pub use self::class::ExposedMemory;
use self::class::SizeClass;
use crate::share::{Account, Claim, Holding, Monitor, Review, Ticket};
use crate::{Buffer, Bulk};

/// A fixed set of registered buffers, in one or more sizes. Clones share the buffers.
///
/// Dropping a buffer returns it. It is not cleared, so it holds what its last user left there.
#[derive(Clone, Debug)]
pub struct BufferPool {
    /// By rising size.
    classes: Arc<[Arc<SizeClass>]>,
}

/// The state of one size of buffers in a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BufferPoolStatistics {
    /// The length of each buffer.
    pub size: usize,
    /// How many there are.
    pub count: usize,
    /// How many of them are in the pool.
    pub free: usize,
    /// How many callers wait for one.
    pub waiting: usize,
}

/// A pool as its engine's reviews know it, without keeping its memory.
#[derive(Debug)]
pub struct WeakBufferPool(Weak<[Arc<SizeClass>]>);

/// The future of [`BufferPool::get`]. It takes its place in line when it is first polled.
#[derive(Debug)]
#[must_use = "it does nothing until it is awaited"]
pub struct GetBuffer {
    class: Result<Arc<SizeClass>, Error>,
    len: usize,
    ticket: Option<Ticket>,
}

impl Bulk {
    /// A pool with `count` buffers of `size` bytes for each `(count, size)`. Blocks to register them.
    pub fn buffer_pool(&self, classes: &[(usize, usize)]) -> Result<BufferPool, Error> {
        self.buffer_pool_for(classes, None)
    }

    /// Likewise, to be shared among the peers of `monitor`.
    #[doc(hidden)]
    pub fn buffer_pool_for(
        &self,
        classes: &[(usize, usize)],
        monitor: Option<&Arc<Monitor>>,
    ) -> Result<BufferPool, Error> {
        self.0.domain.check_process()?;
        let mut counts = BTreeMap::<usize, usize>::new();
        for &(count, size) in classes.iter().filter(|(count, _)| *count > 0) {
            *counts.entry(size).or_default() += count;
        }
        if counts.is_empty() {
            return Err(Error::new(ErrorKind::OutOfRange, "a pool needs at least one buffer"));
        }
        let class = |(size, count)| SizeClass::new(self, size, count, monitor);
        Ok(BufferPool { classes: counts.into_iter().map(class).collect::<Result<_, Error>>()? })
    }
}

impl BufferPool {
    /// The length of the longest buffers.
    pub fn max_len(&self) -> usize {
        self.classes.last().map_or(0, |class| class.size)
    }

    /// Waits in line for a buffer of the smallest size that fits, and cuts it to `len` bytes.
    ///
    /// Fails at once if no size fits.
    #[inline]
    pub fn get(&self, len: usize) -> GetBuffer {
        GetBuffer {
            class: self.fitting(len).map(|classes| Arc::clone(&classes[0])),
            len,
            ticket: None,
        }
    }

    /// The smallest free buffer that fits, cut to `len` bytes, or `None` if none is free.
    ///
    /// Fails if no size fits.
    pub fn try_get(&self, len: usize) -> Result<Option<Buffer>, Error> {
        self.try_get_for(len, None)
    }

    /// Likewise, charged to `account`.
    #[doc(hidden)]
    pub fn try_get_for(
        &self,
        len: usize,
        account: Option<&Arc<Account>>,
    ) -> Result<Option<Buffer>, Error> {
        // It cannot wait, so it gets whatever is free.
        let claim = Claim { is_exempt: true, ..Claim::new(account, 1) };
        Ok(self.fitting(len)?.iter().find_map(|class| class.try_take(len, claim.clone(), 0)))
    }

    /// A buffer to work ahead with, if the smallest size that fits can spare one. A quarter of them
    /// is left for callers that have none.
    #[doc(hidden)]
    pub fn spare(&self, len: usize, account: Option<&Arc<Account>>) -> Option<Buffer> {
        let class = &self.fitting(len).ok()?[0];
        class.try_take(len, Claim::new(account, 1), class.count.div_ceil(4))
    }

    /// The state of each size, smallest first.
    pub fn statistics(&self) -> Vec<BufferPoolStatistics> {
        self.classes.iter().map(|class| class.statistics()).collect()
    }

    #[doc(hidden)]
    pub fn downgrade(&self) -> WeakBufferPool {
        WeakBufferPool(Arc::downgrade(&self.classes))
    }

    /// Replaces the buffers that peers keep, and returns whether it needs another tick.
    #[doc(hidden)]
    pub fn review<'a>(
        &self,
        review: Review,
        bulk: &Bulk,
        exposed: impl Fn() -> &'a ExposedMemory,
    ) -> bool {
        self.classes.iter().fold(false, |any, class| class.review(review, bulk, &exposed) | any)
    }

    /// Tells what each peer holds or waits for, with the length of the buffers.
    #[doc(hidden)]
    pub fn holdings(&self, mut visit: impl FnMut(&Arc<Account>, Holding, usize)) {
        self.classes.iter().for_each(|class| class.holdings(&mut visit));
    }

    fn fitting(&self, len: usize) -> Result<&[Arc<SizeClass>], Error> {
        match &self.classes[self.classes.partition_point(|class| class.size < len)..] {
            [] => {
                let message = format!(
                    "{len} bytes do not fit the pool's longest buffers, of {}",
                    self.max_len()
                );
                Err(Error::new(ErrorKind::TooLarge, message))
            }
            classes => Ok(classes),
        }
    }
}

impl WeakBufferPool {
    /// The pool, if anyone still has it.
    pub fn upgrade(&self) -> Option<BufferPool> {
        self.0.upgrade().map(|classes| BufferPool { classes })
    }
}

impl GetBuffer {
    /// Polls it on behalf of a peer. `is_exempt` is as in a `Claim`.
    #[doc(hidden)]
    #[inline]
    pub fn poll_for(
        &mut self,
        account: Option<&Arc<Account>>,
        is_exempt: bool,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Buffer, Error>> {
        let class = self.class.as_ref().map_err(Error::clone)?;
        let claim = || Claim { account: account.cloned(), amount: 1, is_exempt };
        class.poll_take(self.len, &mut self.ticket, claim, cx).map(Ok)
    }
}

impl Future for GetBuffer {
    type Output = Result<Buffer, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.get_mut().poll_for(None, false, cx)
    }
}

impl Drop for GetBuffer {
    #[inline]
    fn drop(&mut self) {
        if let (Ok(class), Some(ticket)) = (&self.class, self.ticket) {
            class.cancel(ticket);
        }
    }
}
