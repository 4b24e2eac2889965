//! A pull or a push, before it starts and while it runs.

use std::borrow::Cow;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use caloris_bulk::{self as bulk, Bulk, Extent};
use caloris_fabric::Time;

use super::lift;
use crate::node::check_may_block;
use crate::shard::{Copying, Operation, RequestState, Shard, TransferOptions};
use crate::{Engine, Error, Memory, MemoryError, MemoryMut, Ranges, RemoteBulk, Request, Result};

type Prepare<M> = fn(
    &Bulk,
    &RemoteBulk,
    Option<Box<Ranges>>,
    M,
    Extent,
) -> Result<bulk::Transfer<M>, bulk::MemoryError<M>>;

/// A transfer that has not started. End it with [`wait`](Self::wait), `.await` or [`start`](Self::start).
///
/// It owns this side's memory and hands it back at the end, inside the error if it fails. By
/// default it moves all of the source to the start of the destination.
///
/// All three endings block to register memory that the cache lacks, with `pin` or on libfabric.
/// A pool's buffers and [`Engine::register_memory`] avoid that.
#[must_use = "nothing moves before `wait`, `.await` or `start`"]
pub struct Transfer<'a, M: Memory> {
    shard: &'a Arc<Shard>,
    verb: &'static str,
    prepare: Prepare<M>,
    remote: &'a RemoteBulk,
    memory: M,
    extent: Extent,
    ranges: Option<Box<Ranges>>,
    timeout: Option<Duration>,
    parent: Option<&'a RequestState>,
    is_patient: bool,
}

/// A transfer under way. Dropping it cancels the transfer and drops the memory.
#[must_use = "dropping it cancels the transfer"]
pub struct PendingTransfer<M: Memory> {
    operation: Operation,
    verb: &'static str,
    /// Absent once it has ended.
    transfer: Option<Result<bulk::Transfer<M>, bulk::MemoryError<M>>>,
}

impl Engine {
    /// Prepares to copy from a peer's memory into `into`. If that fails, what it had copied is zeroed.
    ///
    /// ```
    /// # let engine = caloris::Engine::listen("sm")?;
    /// # let peer = engine.peer(engine.address().unwrap())?;
    /// let exposed = engine.expose(vec![7u8; 10_000])?;
    /// let remote = exposed.remote(); // It usually travels in a call.
    /// let copy = engine.pull(&remote, engine.buffer(100)?).remote_offset(50).len(100).wait()?;
    /// assert_eq!(copy[..], exposed.take_back()[50..150]);
    /// # engine.shutdown().wait()?;
    /// # Ok::<(), caloris::Error>(())
    /// ```
    pub fn pull<'a, M: MemoryMut>(&'a self, from: &'a RemoteBulk, into: M) -> Transfer<'a, M> {
        let pull: Prepare<M> = |bulk, remote, ranges, memory, extent| match ranges {
            Some(ranges) => bulk.pull_ranges(remote, *ranges, memory, extent),
            None => bulk.pull(remote, memory, extent),
        };
        Transfer::new(&self.shard, "pull", pull, from, into)
    }

    /// Prepares to copy `from` to a peer's memory. The peer has to be driving its engine.
    pub fn push<'a, M: Memory>(&'a self, to: &'a RemoteBulk, from: M) -> Transfer<'a, M> {
        let push: Prepare<M> = |bulk, remote, ranges, memory, extent| match ranges {
            Some(ranges) => bulk.push_ranges(remote, *ranges, memory, extent),
            None => bulk.push(remote, memory, extent),
        };
        Transfer::new(&self.shard, "push", push, to, from)
    }
}

impl<'a, M: Memory> Transfer<'a, M> {
    fn new(
        shard: &'a Arc<Shard>,
        verb: &'static str,
        prepare: Prepare<M>,
        remote: &'a RemoteBulk,
        memory: M,
    ) -> Self {
        Self {
            shard,
            verb,
            prepare,
            remote,
            memory,
            extent: Extent::default(),
            ranges: None,
            timeout: None,
            parent: None,
            is_patient: false,
        }
    }

    /// A patient one outlasts `stall_timeout`.
    pub(crate) fn patient(mut self, is_patient: bool) -> Self {
        self.is_patient = is_patient;
        self
    }

    /// Makes it inherit a request's deadline and cancellation, as [`Request::pull`] does.
    pub fn within(mut self, request: &'a Request) -> Self {
        self.parent = Some(&request.state);
        if Arc::ptr_eq(&self.shard.node, &request.engine().shard.node) {
            self.shard = &request.engine().shard;
        }
        self
    }

    /// Starts so many bytes into this side's memory.
    pub fn local_offset(mut self, offset: usize) -> Self {
        self.extent.local_offset = offset as u64;
        self
    }

    /// Starts so many bytes into the descriptor's range.
    pub fn remote_offset(mut self, offset: u64) -> Self {
        self.extent.remote_offset = offset;
        self
    }

    /// Moves these ranges of the descriptor, in turn. They count from the `remote_offset`. For ranges
    /// on this side, pass [`Selected`](crate::Selected) memory.
    ///
    /// To the owner, each is a push of its own: if it fails, only those that were half written are damaged.
    pub fn remote_ranges(mut self, ranges: Ranges) -> Self {
        self.ranges = Some(Box::new(ranges));
        self
    }

    /// Moves so many bytes, rather than the rest of the source.
    pub fn len(mut self, len: usize) -> Self {
        self.extent.len = Some(len as u64);
        self
    }

    /// Limits the whole transfer's time. Without it, there is only the limit on time without
    /// progress, and the deadline of the request that it was made through.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout = timeout.into();
        self
    }

    /// Blocks until the transfer ends, driving the engine unless another thread does.
    ///
    /// On `sm`, a pool's worker that waits for a pull, or awaits it, copies the bytes itself.
    pub fn wait(self) -> Result<M, MemoryError<M>> {
        match check_may_block() {
            Ok(()) => self.into_future().wait(),
            Err(error) => Err(MemoryError::new(error, self.memory)),
        }
    }

    /// Starts the transfer, to be waited for or awaited later.
    pub fn start(self) -> Result<PendingTransfer<M>, MemoryError<M>> {
        let mut pending = self.begin(Copying::Never);
        match pending.operation.refusal() {
            Some(error) => Err(pending.fail(error)),
            None => Ok(pending),
        }
    }

    /// Like `into_future`, but on `sm` this thread copies a pull of any length before it returns, so that
    /// several threads copy at once. The driver has other work, and should not use it.
    pub fn start_on_this_thread(self) -> PendingTransfer<M> {
        self.begin(Copying::Always)
    }

    fn begin(self, copying: Copying) -> PendingTransfer<M> {
        let Self {
            shard,
            verb,
            prepare,
            remote,
            memory,
            extent,
            ranges,
            timeout,
            parent,
            is_patient,
        } = self;
        // The link that brought a request is alive; the caller may have given up its others.
        let shard = if parent.is_some() { Cow::Borrowed(shard) } else { shard.for_this_thread() };
        let now = timeout.map_or(Time::ZERO, |_| shard.node.now());
        let deadline = RequestState::deadline_within(parent, timeout, now);
        let mut transfer = prepare(&shard.node.bulk, remote, ranges, memory, extent);
        let operation = match &mut transfer {
            Ok(transfer) => {
                if is_patient {
                    transfer.set_patient();
                }
                let options = TransferOptions { deadline, parent, copying };
                Operation::transfer(&shard, transfer, options)
            }
            Err(failed) => Operation::new(shard.into_owned(), Err(failed.error().clone().into())),
        };
        PendingTransfer { operation, verb, transfer: Some(transfer) }
    }
}

impl<M: Memory> IntoFuture for Transfer<'_, M> {
    type Output = Result<M, MemoryError<M>>;
    type IntoFuture = PendingTransfer<M>;

    fn into_future(self) -> PendingTransfer<M> {
        self.begin(Copying::IfShortOrWorker)
    }
}

impl<M: Memory> PendingTransfer<M> {
    /// Blocks until the transfer ends, driving the engine unless another thread does.
    pub fn wait(mut self) -> Result<M, MemoryError<M>> {
        let outcome = self.operation.wait(|shard| shard);
        self.finish(outcome.and_then(|outcome| outcome.value.map(drop)))
    }

    /// Whether waiting for it would return at once. It does not drive the engine.
    pub fn has_ended(&self) -> bool {
        self.operation.has_ended()
    }

    /// Gives the transfer up. The error holds the memory.
    pub fn cancel(mut self) -> MemoryError<M> {
        self.fail(Error::new(crate::ErrorKind::Cancelled, "it was cancelled"))
    }

    /// A mapped file outlives it, and keeps the bytes of a pull only if that has ended well.
    #[cold]
    fn abandon(&mut self) {
        let ended = self.operation.poll_done(&mut Context::from_waker(Waker::noop()));
        drop(self.finish(if let Poll::Ready(it) = ended { it } else { Err(Error::cancelled()) }));
    }

    fn fail(&mut self, error: Error) -> MemoryError<M> {
        self.finish(Err(error)).err().expect("a transfer that is given an error fails")
    }

    fn finish(&mut self, result: Result<()>) -> Result<M, MemoryError<M>> {
        let finished = match self.transfer.take() {
            Some(Ok(transfer)) => transfer.finish(result),
            Some(Err(failed)) => Err(lift(failed)),
            None => unreachable!("a transfer ends once"),
        };
        finished.map_err(|failed| failed.map(|error| error.during(self.verb)))
    }
}

impl<M: Memory> Drop for PendingTransfer<M> {
    #[inline]
    fn drop(&mut self) {
        if self.transfer.is_some() {
            self.abandon();
        }
    }
}

impl<M: Memory> Future for PendingTransfer<M> {
    type Output = Result<M, MemoryError<M>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let result = ready!(self.operation.poll_done(cx));
        Poll::Ready(self.finish(result))
    }
}

impl<M: Memory> fmt::Debug for Transfer<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field(self.verb, self.remote)
            .field("extent", &self.extent)
            .finish()
    }
}

impl<M: Memory> fmt::Debug for PendingTransfer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingTransfer").field(self.verb, &self.transfer).finish()
    }
}
