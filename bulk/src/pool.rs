//! Pools of buffers that are registered ahead.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use caloris_fabric::{Error, ErrorKind};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::memory::{Pages, Recycle, Region};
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

#[derive(Debug)]
struct SizeClass {
    size: usize,
    count: usize,
    state: Mutex<ClassState>,
}

/// While anyone waits, nothing is free: a returned buffer goes straight to the first in line.
#[derive(Debug, Default)]
struct ClassState {
    #[expect(clippy::vec_box, reason = "a buffer takes its region's box, to need no allocation")]
    free: Vec<Box<Region>>,
    waiting: BTreeMap<Ticket, Waker>,
    granted: BTreeMap<Ticket, Box<Region>>,
    next_ticket: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Ticket(u64);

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
        self.0.domain.check_process()?;
        let mut counts = BTreeMap::<usize, usize>::new();
        for &(count, size) in classes.iter().filter(|(count, _)| *count > 0) {
            *counts.entry(size).or_default() += count;
        }
        if counts.is_empty() {
            return Err(Error::new(ErrorKind::OutOfRange, "a pool needs at least one buffer"));
        }
        let class = |(size, count)| {
            let free =
                (0..count).map(|_| self.registered_region(size)).collect::<Result<_, _>>()?;
            Ok(Arc::new(SizeClass {
                size,
                count,
                state: Mutex::new(ClassState { free, ..ClassState::default() }),
            }))
        };
        Ok(BufferPool { classes: counts.into_iter().map(class).collect::<Result<_, Error>>()? })
    }

    fn registered_region(&self, size: usize) -> Result<Box<Region>, Error> {
        let mut region = self.0.allocator.region(size, Pages::Ordinary)?;
        // SAFETY: the region keeps the registration, and drops it before its memory.
        let registration = self
            .0
            .cache
            .complete(unsafe { self.0.domain.register(region.bytes, region.arena()) })?;
        region.pool_registration = Some((self.0.domain.id(), Arc::new(registration)));
        Ok(region)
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
        Ok(self.fitting(len)?.iter().find_map(|class| class.take_free(len)))
    }

    /// A buffer to work ahead with, if the smallest size that fits can spare one. A quarter of them
    /// is left for callers that have none.
    #[doc(hidden)]
    pub fn spare(&self, len: usize) -> Option<Buffer> {
        let class = &self.fitting(len).ok()?[0];
        let mut state = class.state.lock();
        let can_spare = state.free.len() > class.count.div_ceil(4);
        state.free.pop_if(|_| can_spare).map(|region| class.buffer(region, len))
    }

    /// The state of each size, smallest first.
    pub fn statistics(&self) -> Vec<BufferPoolStatistics> {
        let stats = |class: &Arc<SizeClass>| {
            let state = class.state.lock();
            BufferPoolStatistics {
                size: class.size,
                count: class.count,
                free: state.free.len(),
                waiting: state.waiting.len(),
            }
        };
        self.classes.iter().map(stats).collect()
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

impl SizeClass {
    fn take_free(self: &Arc<Self>, len: usize) -> Option<Buffer> {
        let region = self.state.lock().free.pop()?;
        Some(self.buffer(region, len))
    }

    fn buffer(self: &Arc<Self>, region: Box<Region>, len: usize) -> Buffer {
        Buffer::new(region, len, Some(Arc::clone(self) as Arc<dyn Recycle>))
    }
}

impl Recycle for SizeClass {
    fn recycle(&self, region: Box<Region>) {
        let mut state = self.state.lock();
        if state.waiting.is_empty() {
            return state.free.push(region);
        }
        let (ticket, waker) = state.waiting.pop_first().expect("someone waits");
        state.granted.insert(ticket, region);
        drop(state);
        waker.wake();
    }
}

impl Future for GetBuffer {
    type Output = Result<Buffer, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { class, len, ticket } = self.get_mut();
        let class = class.as_ref().map_err(Error::clone)?;
        if ticket.is_none()
            && let Some(buffer) = class.take_free(*len)
        {
            return Poll::Ready(Ok(buffer));
        }
        // Wakers are the user's code, so they are cloned and dropped outside the lock.
        let (waker, _replaced);
        waker = cx.waker().clone();
        let mut state = class.state.lock();
        let region = match ticket {
            Some(ticket) => state.granted.remove(ticket),
            None => state.free.pop(),
        };
        if let Some(region) = region {
            *ticket = None;
            return Poll::Ready(Ok(class.buffer(region, *len)));
        }
        state.next_ticket += 1;
        let ticket = *ticket.get_or_insert(Ticket(state.next_ticket));
        _replaced = state.waiting.insert(ticket, waker);
        Poll::Pending
    }
}

impl Drop for GetBuffer {
    fn drop(&mut self) {
        let (Ok(class), Some(ticket)) = (&self.class, self.ticket) else { return };
        let mut state = class.state.lock();
        let (_waker, granted) = (state.waiting.remove(&ticket), state.granted.remove(&ticket));
        drop(state);
        if let Some(region) = granted {
            class.recycle(region);
        }
    }
}
