//! What a link has yet to write.

use std::io::IoSlice;

use smallvec::SmallVec;

use super::frame::{Control, FlowId, Frame, message_header};
use crate::error::Fault;
use crate::memory::{Intent, Locked, StagingQuota};
use crate::transport::Transport;
use crate::{Domain, Error, ErrorKind, LinkId, Place};

static PADDING: [u8; 16 << 10] = [0; 16 << 10];
const MAX_PIECES: usize = 512;
/// Long writes are the fastest, but a message waits behind one. So after a message has met a
/// transfer, so many chunks are short.
const LONG_CHUNK: u64 = 1 << 20;
const SHORT_CHUNK: u64 = 128 << 10;
const SHORT_CHUNKS: u8 = 64;

/// Frames in order, and among them at most one chunk that is written straight from an exposure.
#[derive(Default)]
pub(super) struct Outbox {
    frames: Vec<u8>,
    /// How much of `frames` has been written.
    sent: usize,
    /// How many bytes of frames came before `frames[0]`.
    dropped: u64,
    chunk: Option<Chunk>,
    short_chunks_left: u8,
    /// The flows of which a chunk before the last was padded, until their next step ends them.
    faults: Vec<(FlowId, Fault)>,
    pub staging: StagingQuota,
}

struct Chunk {
    flow: FlowId,
    /// Where in `frames` it belongs.
    at: usize,
    source: Place,
    left: usize,
    /// Where in `frames` the status of the flow's `End` lies, if this is its last chunk.
    status: Option<usize>,
    /// Its source has failed. The frame has promised its length, so the rest is padding.
    is_padded: bool,
}

/// A point in the sequence of frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mark(u64);

impl Outbox {
    pub fn starting_with(frames: Vec<u8>) -> Self {
        Self { frames, ..Self::default() }
    }

    #[inline(always)]
    pub fn message(&mut self, parts: &[&[u8]], len: usize) {
        self.frames.extend_from_slice(&message_header(len));
        for part in parts {
            self.frames.extend_from_slice(part);
        }
    }

    /// Writes a message from where its parts lie, and queues only what finds no room.
    /// Call it only while the outbox is empty.
    pub fn write_through(
        &mut self,
        transport: &mut dyn Transport,
        link: LinkId,
        parts: &[&[u8]],
        len: usize,
    ) -> Result<(), Error> {
        let header = message_header(len);
        let slices = std::iter::once(&header[..]).chain(parts.iter().copied()).map(IoSlice::new);
        let mut slices: SmallVec<[_; 4]> = slices.collect();
        let written = transport.write(link, &slices[..slices.len().min(MAX_PIECES)])?;
        self.dropped += written as u64;
        let mut rest = &mut slices[..];
        IoSlice::advance_slices(&mut rest, written);
        rest.iter().for_each(|slice| self.frames.extend_from_slice(slice));
        Ok(())
    }

    pub fn frame(&mut self, frame: Frame<'_>) {
        frame.encode(&mut self.frames);
    }

    pub fn control(&mut self, control: Control) {
        self.frame(Frame::Transfer(control));
    }

    pub fn make_way_for_messages(&mut self) {
        self.short_chunks_left = SHORT_CHUNKS;
    }

    pub fn next_chunk_len(&mut self) -> u64 {
        self.short_chunks_left = self.short_chunks_left.saturating_sub(1);
        if self.short_chunks_left > 0 { SHORT_CHUNK } else { LONG_CHUNK }
    }

    /// Queues `len` bytes of an exposure, and after the last chunk the flow's `End`.
    pub fn chunk(&mut self, flow: FlowId, source: Place, len: u32, is_last: bool) {
        debug_assert!(self.chunk.is_none());
        self.control(Control::Data { flow, len });
        let at = self.frames.len();
        let status = is_last.then(|| {
            self.control(Control::End { flow, fault: None });
            self.frames.len() - 1
        });
        self.chunk = Some(Chunk { flow, at, source, left: len as usize, status, is_padded: false });
    }

    /// Queues a copy of a flow's last bytes, so that several flows can share one write.
    pub fn copy_chunk(&mut self, flow: FlowId, source: &Locked<'_>, len: u32) {
        self.control(Control::Data { flow, len });
        source.pieces().for_each(|piece| self.frames.extend_from_slice(piece));
        self.control(Control::End { flow, fault: None });
    }

    /// Why a chunk of `flow` could not be sent, if so.
    pub fn take_fault(&mut self, flow: FlowId) -> Option<Fault> {
        self.faults.extract_if(.., |(padded, _)| *padded == flow).next().map(|(_, fault)| fault)
    }

    /// Gives the chunk's source up, and sees to it that its flow ends with `fault`.
    #[cold]
    fn pad_chunk(&mut self, fault: Fault) {
        let Some(chunk) = &mut self.chunk else { return };
        chunk.is_padded = true;
        match chunk.status {
            Some(status) => self.frames[status] = fault as u8,
            None => self.faults.push((chunk.flow, fault)),
        }
    }

    #[inline]
    pub fn has_chunk(&self) -> bool {
        self.chunk.is_some()
    }

    /// The bytes of frames that wait.
    #[inline]
    pub fn backlog(&self) -> usize {
        self.frames.len() - self.sent
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        // A chunk's `Data` frame stays until the chunk is out.
        self.frames.is_empty()
    }

    /// The end of what is queued now.
    pub fn mark(&self) -> Mark {
        Mark(self.dropped + self.frames.len() as u64)
    }

    pub fn has_written(&self, mark: Mark) -> bool {
        mark <= Mark(self.dropped + self.sent as u64)
    }

    /// Empties the outbox if `write` takes all of it. Call it only while there is no chunk.
    #[inline(always)]
    pub fn flush_whole(&mut self, write: impl FnOnce(&[u8]) -> bool) -> bool {
        let is_written = self.sent == 0 && write(&self.frames);
        if is_written {
            self.dropped += self.frames.len() as u64;
            self.frames.clear();
        }
        is_written
    }

    /// Writes until all is out or the transport is full, and returns how much that was.
    #[inline]
    pub fn flush(
        &mut self,
        transport: &mut dyn Transport,
        link: LinkId,
        domain: &Domain,
    ) -> Result<usize, Error> {
        if self.chunk.is_some() || self.sent > 0 {
            return self.resume(transport, link, domain);
        }
        let written = transport.write(link, &[IoSlice::new(&self.frames)])?;
        if written == self.frames.len() {
            self.dropped += written as u64;
            self.frames.clear();
        } else {
            self.sent = written;
        }
        Ok(written)
    }

    #[inline(never)]
    fn resume(
        &mut self,
        transport: &mut dyn Transport,
        link: LinkId,
        domain: &Domain,
    ) -> Result<usize, Error> {
        let (mut total, mut has_room) = (0, true);
        while has_room && self.chunk.is_some() {
            match self.write_chunk(transport, link, domain)? {
                Ok((written, offered)) => (total, has_room) = (total + written, written == offered),
                Err(fault) => self.pad_chunk(fault),
            }
        }
        if has_room && self.backlog() > 0 {
            let written = transport.write(link, &[IoSlice::new(&self.frames[self.sent..])])?;
            self.sent += written;
            total += written;
        }
        if self.chunk.is_none() && self.sent >= self.backlog() {
            self.frames.drain(..self.sent);
            self.dropped += std::mem::take(&mut self.sent) as u64;
        }
        Ok(total)
    }

    /// One write of the frames before the chunk, the chunk, and the frames after it.
    ///
    /// Returns how much was written and how much was offered, unless the chunk's source has failed.
    fn write_chunk(
        &mut self,
        transport: &mut dyn Transport,
        link: LinkId,
        domain: &Domain,
    ) -> Result<Result<(usize, usize), Fault>, Error> {
        let Some(chunk) = &mut self.chunk else { return Ok(Ok((0, 0))) };
        let lock =
            || domain.lock(chunk.source, chunk.left as u64, Intent::Read)?.check_backed(MAX_PIECES);
        let source = match (!chunk.is_padded).then(lock).transpose() {
            Ok(source) => source,
            Err(fault) => return Ok(Err(fault)),
        };
        let before = &self.frames[self.sent..chunk.at];
        let mut parts = SmallVec::<[IoSlice<'_>; 4]>::from_elem(IoSlice::new(before), 1);
        match &source {
            Some(source) => parts.extend(source.pieces().take(MAX_PIECES).map(IoSlice::new)),
            None => parts.push(IoSlice::new(&PADDING[..chunk.left.min(PADDING.len())])),
        }
        let payload: usize = parts[1..].iter().map(|part| part.len()).sum();
        let after = if payload == chunk.left { &self.frames[chunk.at..] } else { &[] };
        parts.push(IoSlice::new(after));
        let written = match transport.write(link, &parts) {
            Err(error) if error.kind() == ErrorKind::OutOfRange && source.is_some() => {
                return Ok(Err(Fault::Truncated));
            }
            written => written?,
        };
        let of_payload = written.saturating_sub(before.len()).min(payload);
        let offered = before.len() + payload + after.len();
        drop(parts);
        self.sent += written - of_payload;
        chunk.source.advance(of_payload as u64);
        chunk.left -= of_payload;
        self.chunk.take_if(|chunk| chunk.left == 0);
        Ok(Ok((written, offered)))
    }

    /// An idle link keeps only a little memory.
    pub fn shrink(&mut self) {
        if self.frames.is_empty() && self.frames.capacity() > 4 << 10 {
            self.frames = Vec::new();
        }
    }
}
