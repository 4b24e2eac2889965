//! A direct read of a peer's memory, between the steps that a back end takes of it.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use crate::Place;
use crate::error::Fault;
use crate::memory::{DeviceKey, Locked, SlotIndex, StagingBuffer};

/// What is left of a direct read.
pub(crate) struct RemoteRead {
    pub source: Place,
    pub left: u64,
    /// How far the processor has walked the source's segments.
    pub cursor: Option<SegmentCursor>,
    device: Option<Box<Pipeline>>,
}

/// The slot of the segment that begins at `start`, which is `hops` along the chain.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentCursor {
    pub(super) slot: SlotIndex,
    pub(super) start: u64,
    pub(super) hops: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Copied(usize),
    /// The back end will report the link as ready when there is more to tell.
    Pending,
    /// The owner has to send the rest.
    Unavailable,
    Failed(Fault),
}

/// How a device's operation has ended, and the buffer that has its bytes, if they are not in place.
pub(crate) struct Outcome(pub Step, pub Option<StagingBuffer>);

/// The operations that a device has under way for one read. They end in any order, and count in order.
///
/// After one that brings no bytes, the rest are waited for and discarded. So nothing is in flight when
/// the read is tried again or given up, and no late write can land on top of a newer one.
#[derive(Default)]
pub(crate) struct Pipeline {
    /// With their lengths. Whoever has one under way shares its place for the outcome.
    operations: VecDeque<(usize, Arc<OnceLock<Outcome>>)>,
    /// Those lengths together.
    ahead: u64,
    setback: Option<Step>,
    /// If the peer stages the bytes: the chunks that it has announced and that are not yet read.
    pub staged: VecDeque<(DeviceKey, u64)>,
    /// One has come since the last step.
    has_new_chunk: bool,
    /// How many slots have been looked at since it last read any bytes.
    pub looks: usize,
    pub has_begun: bool,
}

impl RemoteRead {
    #[inline]
    pub fn new(source: Place, left: u64, cursor: Option<SegmentCursor>) -> Self {
        Self { source, left, cursor, device: None }
    }

    pub fn pipeline(&mut self) -> &mut Pipeline {
        self.device.get_or_insert_default()
    }

    /// Whether a step would get anywhere.
    pub fn is_ready(&self) -> bool {
        self.device.as_ref().is_none_or(|device| {
            let next = device.operations.front();
            device.has_new_chunk || next.is_none_or(|(_, outcome)| outcome.get().is_some())
        })
    }

    /// Adds a chunk that the peer has staged, and returns how many there are.
    pub fn stage(&mut self, at: DeviceKey, len: u64) -> usize {
        self.left += len;
        let pipeline = self.pipeline();
        pipeline.staged.push_back((at, len));
        pipeline.has_new_chunk = true;
        pipeline.staged.len()
    }

    /// Moves past bytes that have been read. Returns whether they end a staged chunk.
    pub fn advance(&mut self, bytes: u64) -> bool {
        self.source.advance(bytes);
        self.left -= bytes;
        let Some(staged) = self.device.as_mut().map(|it| &mut it.staged) else { return false };
        staged.front_mut().into_iter().for_each(|it| *it = (it.0.advanced(bytes), it.1 - bytes));
        staged.pop_front_if(|(_, len)| *len == 0).is_some()
    }
}

impl Pipeline {
    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    /// How far into the `left` bytes a further operation would start, if there may be one.
    pub fn next_offset(&self, left: u64, depth: usize) -> Option<u64> {
        let has_room = self.setback.is_none() && self.operations.len() < depth;
        (has_room && self.ahead < left).then_some(self.ahead)
    }

    /// The rest of the staged chunk that holds that offset.
    pub fn staged_at(&self, mut offset: u64) -> Option<(DeviceKey, u64)> {
        self.staged.iter().find_map(|&(at, len)| match offset.checked_sub(len) {
            Some(further) => (offset = further, None).1,
            None => Some((at.advanced(offset), len - offset)),
        })
    }

    /// Adds an operation on the next `len` bytes. It is wanted for as long as the result is shared.
    pub fn push(&mut self, len: usize) -> Arc<OnceLock<Outcome>> {
        self.ahead += len as u64;
        Arc::clone(&self.operations.push_back_mut((len, Arc::default())).1)
    }

    /// The result of the step, once the operations for it have been added.
    pub fn take(&mut self, into: &mut Locked<'_>) -> Step {
        self.has_new_chunk = false;
        while let Some((len, outcome)) = self.operations.pop_front_if(|it| it.1.get().is_some()) {
            self.ahead -= len as u64;
            let Some(Outcome(step, buffer)) = outcome.get().filter(|_| self.setback.is_none())
            else {
                continue;
            };
            let scattered = buffer.as_ref().map_or(Ok(()), |it| into.scatter(&it.bytes()[..len]));
            match scattered.map_or_else(Step::Failed, |()| *step) {
                Step::Copied(1..) => return *step,
                // It has only looked something up.
                Step::Copied(0) if len == 0 => {}
                setback => self.setback = Some(setback),
            }
        }
        self.setback.take_if(|_| self.operations.is_empty()).unwrap_or(Step::Pending)
    }
}
