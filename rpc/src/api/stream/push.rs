//! Pushing in chunks.

use std::collections::VecDeque;
use std::fmt;

use super::pipe::{Flight, right_now};
use super::{Pipe, Remote};
use crate::{Buffer, BufferPool, Engine, Error, ErrorKind, Result, SharedBuffer};

/// A range or a stream that is filled from pooled buffers. While one is filled, the last are pushed.
///
/// Repeat [`buffer`](Self::buffer), fill it and [`push`](Self::push) it; then [`finish`](Self::finish).
#[must_use = "chunks that are not finished may be lost"]
pub struct PushChunks {
    pipe: Pipe,
    flights: VecDeque<Flight<SharedBuffer>>,
}

impl Engine {
    /// Prepares to push to `to`, from its start, through the buffers of `pool`.
    pub fn push_chunks(&self, to: &impl Remote, pool: &BufferPool) -> PushChunks {
        PushChunks::new(Pipe::new(self, None, to, pool))
    }
}

impl PushChunks {
    pub(crate) fn new(pipe: Pipe) -> Self {
        Self { pipe, flights: VecDeque::new() }
    }

    /// Sets how many chunks may be in flight, if the pool can spare the buffers. The default is 4.
    pub fn window(mut self, chunks: usize) -> Self {
        self.pipe.window = chunks.max(1);
        self
    }

    /// A pooled buffer for the next chunk. It is at most `wanted` bytes long, and may be shorter.
    ///
    /// Fails as [`ErrorKind::OutOfRange`] if the range is full.
    pub async fn buffer(&mut self, wanted: u64) -> Result<Buffer> {
        let room = if wanted == 0 { 0 } else { self.room().await? };
        let len = room.min(self.pipe.pool.max_len().max(1)).min(wanted as usize);
        while !self.flights.is_empty() {
            match self.pipe.spare_buffer(len) {
                Some(buffer) => return Ok(buffer),
                None => self.land().await?,
            }
        }
        self.pipe.wait_for_buffer(len).await
    }

    /// Starts to push `chunk` after the chunks before it. It waits only for room in the window.
    pub async fn push(&mut self, chunk: impl Into<SharedBuffer>) -> Result<()> {
        let mut rest: SharedBuffer = chunk.into();
        while !rest.is_empty() {
            let len = self.room().await?.min(rest.len());
            let ((part, ends_piece), pipe) = (self.pipe.take(len), &self.pipe);
            let transfer = pipe.start(pipe.engine.push(&part, rest.slice(0..len)));
            self.flights.push_back(Flight { transfer, ends_piece });
            rest = rest.slice(len..rest.len());
        }
        Ok(())
    }

    /// Waits until every chunk has arrived and, for a stream, has been written by its owner.
    pub async fn finish(mut self) -> Result<()> {
        while !self.flights.is_empty() {
            self.land().await?;
        }
        self.pipe.check()?;
        self.pipe.hand_in().await
    }

    async fn land(&mut self) -> Result<()> {
        self.pipe.landing(&mut self.flights).await.map(drop)
    }

    /// Waits for a place in the window and for bytes to push to, and returns how many there are.
    async fn room(&mut self) -> Result<usize> {
        while right_now(|cx| self.pipe.poll_landing(&mut self.flights, cx))
            .transpose()?
            .flatten()
            .is_some()
        {}
        while !self.flights.is_empty() {
            match right_now(|cx| self.pipe.poll_room(cx)).transpose()? {
                Some(room @ 1..) if self.flights.len() < self.pipe.window => return Ok(room),
                _ => self.land().await?,
            }
        }
        match self.pipe.room().await? {
            0 => self.pipe.note(Err(Error::new(
                ErrorKind::OutOfRange,
                "push: the chunks reach past the end of the remote memory",
            ))),
            room => Ok(room),
        }
    }
}

impl fmt::Debug for PushChunks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PushChunks").field("in_flight", &self.flights.len()).finish_non_exhaustive()
    }
}
