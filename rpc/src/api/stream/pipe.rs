//! What pulling and pushing in chunks share: the far side's memory, piece by piece.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use super::Remote;
use super::lender::{Lender, Watch};
use super::sealed::Kind;
use crate::{
    Buffer, BufferPool, Engine, Error, GetBuffer, Memory, PendingTransfer, RemoteBulk, Request,
    Result, Transfer,
};

const WINDOW: usize = 4;

pub(crate) struct Pipe {
    pub(super) engine: Engine,
    pub(super) parent: Option<Request>,
    pub(super) pool: BufferPool,
    pub(super) window: usize,
    /// The piece that is being worked through, and how much of it has been taken.
    piece: RemoteBulk,
    taken: u64,
    lender: Option<Lender>,
    /// After a failure there is a gap, so nothing more may succeed.
    failure: Option<Error>,
}

/// A chunk on its way.
pub(super) struct Flight<M: Memory> {
    pub transfer: PendingTransfer<M>,
    /// The length of the piece that it is the last of.
    pub ends_piece: Option<u64>,
}

/// Polls once, without arranging to be woken.
pub(super) fn right_now<T>(poll: impl FnOnce(&mut Context<'_>) -> Poll<T>) -> Option<T> {
    match poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

impl Pipe {
    pub fn new(
        engine: &Engine,
        parent: Option<&Request>,
        remote: &impl Remote,
        pool: &BufferPool,
    ) -> Self {
        let (engine, parent, pool) = (engine.clone(), parent.cloned(), pool.clone());
        let mut pipe = Self {
            engine,
            parent,
            pool,
            window: WINDOW,
            piece: RemoteBulk::default(),
            taken: 0,
            lender: None,
            failure: None,
        };
        match remote.kind() {
            Kind::Range(range) => pipe.piece = range.clone(),
            Kind::Stream(remote) => {
                pipe.lender = Some(Lender::new(&pipe.engine, remote));
                (0..remote.buffers.max(1)).for_each(|_| pipe.turn(None));
            }
        }
        pipe
    }

    /// Asks the owner of a stream for another piece.
    pub(super) fn turn(&mut self, returned: Option<u64>) {
        self.lender.iter_mut().for_each(|lender| lender.turn(returned, self.parent.as_ref()));
    }

    /// Starts a transfer of a part that [`Pipe::take`] gave.
    pub(super) fn start<'a, M: Memory>(&'a self, transfer: Transfer<'a, M>) -> PendingTransfer<M> {
        self.parent
            .iter()
            .fold(transfer, Transfer::within)
            .patient(self.lender.is_some())
            .into_future()
    }

    /// Waits for `poll`, but for the owner of a stream no longer than the stream's timeout.
    async fn wait<T>(
        &mut self,
        has_flights: bool,
        mut poll: impl FnMut(&mut Self, &mut Context<'_>) -> Poll<Result<T>>,
    ) -> Result<T> {
        let mut watch = Watch::default();
        let outcome = poll_fn(|cx| match (poll(self, cx), &self.lender) {
            (Poll::Pending, Some(lender)) => {
                watch.poll(lender, has_flights.then_some(&self.pool), cx).map(Err)
            }
            (outcome, _) => outcome,
        });
        let outcome = outcome.await;
        self.note(outcome)
    }

    /// Waits for [`Pipe::poll_room`]. Call it only with nothing in flight.
    pub(super) async fn room(&mut self) -> Result<usize> {
        self.wait(false, Self::poll_room).await
    }

    /// Waits for [`Pipe::poll_landing`].
    pub(super) async fn landing<M: Memory>(
        &mut self,
        flights: &mut VecDeque<Flight<M>>,
    ) -> Result<Option<M>> {
        let landed = self.wait(true, |pipe, cx| pipe.poll_landing(flights, cx)).await;
        landed.inspect_err(|_| flights.clear())
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    pub(super) fn note<T>(&mut self, result: Result<T, impl Into<Error>>) -> Result<T> {
        result.map_err(|error| self.failure.insert(error.into()).clone())
    }

    /// How many bytes the current piece has left. Zero is the end, or else every piece is in flight.
    pub(super) fn poll_room(&mut self, cx: &mut Context<'_>) -> Poll<Result<usize>> {
        self.check()?;
        if self.taken == self.piece.len()
            && let Some(piece) = ready!(self.poll_turn(cx))?
        {
            (self.piece, self.taken) = (piece, 0);
        }
        Poll::Ready(Ok((self.piece.len() - self.taken) as usize))
    }

    /// The answer to the oldest turn, or `None` if none is outstanding.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<RemoteBulk>>> {
        let Some(Lender { turns, .. }) = &mut self.lender else { return Poll::Ready(Ok(None)) };
        let Some(turn) = turns.front_mut() else { return Poll::Ready(Ok(None)) };
        let piece = ready!(Pin::new(turn).poll(cx));
        turns.pop_front();
        Poll::Ready(self.note(piece).map(Some))
    }

    /// The next `len` bytes of the current piece, and the piece's length if they are its last.
    pub(super) fn take(&mut self, len: usize) -> (RemoteBulk, Option<u64>) {
        let part = self
            .piece
            .slice(self.taken..self.taken + len as u64)
            .expect("`poll_room` said that it fits");
        self.taken += len as u64;
        (part, (self.taken == self.piece.len()).then_some(self.taken))
    }

    /// Waits for the oldest chunk.
    pub(super) fn poll_landing<M: Memory>(
        &mut self,
        flights: &mut VecDeque<Flight<M>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<M>>> {
        self.check()?;
        let Some(oldest) = flights.front_mut() else { return Poll::Ready(Ok(None)) };
        let (result, ends_piece) =
            (ready!(Pin::new(&mut oldest.transfer).poll(cx)), oldest.ends_piece);
        flights.pop_front();
        let memory = self.note(result).inspect_err(|_| flights.clear())?;
        if ends_piece.is_some() {
            self.turn(ends_piece);
        }
        Poll::Ready(Ok(Some(memory)))
    }

    /// Gives back a piece that is partly filled, and waits until the owner has dealt with them all.
    pub(super) async fn hand_in(&mut self) -> Result<()> {
        if (1..self.piece.len()).contains(&self.taken) {
            self.turn(Some(self.taken));
        }
        // Each turn is progress, and so has a wait of its own.
        while self.wait(false, Self::poll_turn).await?.is_some() {}
        self.lender = None;
        Ok(())
    }

    pub(super) fn spare_buffer(&self, len: usize) -> Option<Buffer> {
        self.pool.spare(len, self.parent.as_ref())
    }

    /// Call it only with nothing in flight: users of one pool must not wait while they hold buffers.
    pub(super) fn wait_for_buffer(&self, len: usize) -> GetBuffer {
        self.parent.iter().fold(self.pool.get(len).on(&self.engine), GetBuffer::within)
    }
}
