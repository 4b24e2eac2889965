//! Sending memory that no device can read, by way of buffers that one can.
//!
//! The sender copies a chunk and announces it with `Staged`. The receiver's device reads it while the
//! sender copies the next, and the receiver answers `Taken`. The sender leaves a chunk alone until
//! then, and ends the flow well only afterwards, so that `End` vouches for the bytes.

use std::collections::VecDeque;

use super::frame::{Control, FlowId};
use super::outbox::Outbox;
use crate::error::Fault;
use crate::memory::{Intent, StagingBuffer};
use crate::{Domain, Place};

/// How many chunks a sender has out at once, and how many a receiver accepts.
const DEPTH: usize = 4;
pub(super) const MAX_DEPTH: usize = 16;
/// Less goes faster in messages.
pub(super) const MIN_STAGED: u64 = 128 << 10;

/// The sender's side.
#[derive(Default)]
pub(super) struct Staging {
    /// Those that have not been taken, oldest first, with their lengths.
    chunks: VecDeque<(StagingBuffer, u64)>,
    /// It can do nothing until one is.
    pub is_waiting: bool,
}

impl Staging {
    /// Stages the next of the `left` bytes at `source`, and returns how many. `None` means that
    /// nothing is out, and that the flow has to go on in plain frames for now.
    pub fn send(
        &mut self,
        (flow, source, left): (FlowId, Place, u64),
        domain: &Domain,
        outbox: &mut Outbox,
    ) -> Result<Option<u64>, Fault> {
        let has_any = !self.chunks.is_empty();
        let is_wanted =
            if has_any { left > 0 && self.chunks.len() < DEPTH } else { left >= MIN_STAGED };
        let pool = domain.staging().filter(|_| is_wanted);
        let Some(mut buffer) = pool.and_then(|pool| pool.take(&outbox.staging, false)) else {
            self.is_waiting = has_any;
            return Ok(has_any.then_some(0));
        };
        let len = left.min(StagingBuffer::LEN as u64);
        domain.lock(source, len, Intent::Read)?.gather(buffer.bytes_mut())?;
        let at = buffer.region().remote.expect("peers can read a staging buffer");
        outbox.control(Control::Staged { flow, at, len: len as u32 });
        self.chunks.push_back((buffer, len));
        Ok(Some(len))
    }

    /// Returns whether a chunk was out.
    pub fn on_taken(&mut self) -> bool {
        self.is_waiting = false;
        self.chunks.pop_front().is_some()
    }

    pub fn untaken_bytes(&self) -> u64 {
        self.chunks.iter().map(|(_, len)| len).sum()
    }
}
