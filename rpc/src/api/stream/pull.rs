//! Pulling in chunks.

use std::collections::VecDeque;
use std::fmt;

use super::pipe::{Flight, right_now};
use super::{Pipe, Remote};
use crate::{Buffer, BufferPool, Engine, Result};

/// A range or a stream that arrives in pooled buffers. While one is in use, the next are pulled.
#[must_use = "nothing is pulled before `next`"]
pub struct PullChunks {
    pipe: Pipe,
    flights: VecDeque<Flight<Buffer>>,
}

impl Engine {
    /// Pulls all of `from` through the buffers of `pool`, as the chunks are asked for. Does not block.
    pub fn pull_chunks(&self, from: &impl Remote, pool: &BufferPool) -> PullChunks {
        PullChunks::new(Pipe::new(self, None, from, pool))
    }
}

impl PullChunks {
    pub(crate) fn new(pipe: Pipe) -> Self {
        Self { pipe, flights: VecDeque::new() }
    }

    /// Sets how many chunks are pulled ahead, if the pool can spare the buffers. The default is 4.
    pub fn window(mut self, chunks: usize) -> Self {
        self.pipe.window = chunks;
        self
    }

    /// The next chunk, in order, or `None` after the last. Drop each one to return it to the pool.
    ///
    /// Any chunk of a stream may be short, since a slow reader's bytes are sent as they come.
    pub async fn next(&mut self) -> Result<Option<Buffer>> {
        if self.flights.is_empty() {
            let len = match self.pipe.room().await? {
                0 => return self.pipe.hand_in().await.map(|()| None),
                room => self.chunk_len(room),
            };
            let buffer = self.pipe.wait_for_buffer(len).await?;
            self.launch(buffer);
        }
        self.pull_ahead();
        let chunk = self.pipe.landing(&mut self.flights).await?;
        self.pull_ahead();
        Ok(chunk)
    }

    fn chunk_len(&self, room: usize) -> usize {
        room.min(self.pipe.pool.max_len().max(1))
    }

    fn pull_ahead(&mut self) {
        while self.flights.len() < self.pipe.window
            && let Some(Ok(room @ 1..)) = right_now(|cx| self.pipe.poll_room(cx))
            && let Some(buffer) = self.pipe.spare_buffer(self.chunk_len(room))
        {
            self.launch(buffer);
        }
    }

    fn launch(&mut self, buffer: Buffer) {
        let (part, ends_piece) = self.pipe.take(buffer.len());
        let transfer = self.pipe.start(self.pipe.engine.pull(&part, buffer));
        self.flights.push_back(Flight { transfer, ends_piece });
    }
}

impl fmt::Debug for PullChunks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PullChunks").field("in_flight", &self.flights.len()).finish_non_exhaustive()
    }
}
