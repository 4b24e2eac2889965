//! A connection's two streams of bytes: the window on what is sent, and the order of what arrives.
//!
//! Positions count bytes and wrap. Outwards, `peer_consumed <= sent <= peer_consumed + WINDOW`.
//! Inwards, `reported <= consumed <= received`, and the inbox holds the bytes between the last two.

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;

use crate::Error;

/// How many bytes may be sent and not yet consumed.
pub(super) const WINDOW: u32 = 512 << 10;

#[derive(Default)]
pub(super) struct Stream {
    sent: u32,
    peer_consumed: u32,
    inbox: VecDeque<u8>,
    /// Packets that overtook others, by their offsets, and their bytes together.
    early: BTreeMap<u32, Vec<u8>>,
    early_bytes: usize,
    received: u32,
    /// What the last packet sent said was consumed.
    reported: u32,
}

impl Stream {
    pub fn sent(&self) -> u32 {
        self.sent
    }

    pub fn received(&self) -> u32 {
        self.received
    }

    pub fn consumed(&self) -> u32 {
        self.received.wrapping_sub(self.inbox.len() as u32)
    }

    pub fn room(&self) -> usize {
        (WINDOW - self.sent.wrapping_sub(self.peer_consumed)) as usize
    }

    /// A packet with the present positions and so many bytes of data has been posted.
    pub fn on_posted(&mut self, data: usize) {
        (self.sent, self.reported) = (self.sent.wrapping_add(data as u32), self.consumed());
    }

    /// Ignores a report that was overtaken, or that names bytes which were never sent.
    pub fn on_report(&mut self, consumed: u32) {
        if consumed.wrapping_sub(self.peer_consumed) <= self.sent.wrapping_sub(self.peer_consumed) {
            self.peer_consumed = consumed;
        }
    }

    /// Fails if the bytes lie beyond the window, or more than `limit` would be buffered.
    pub fn on_data(&mut self, offset: u32, bytes: &[u8], limit: usize) -> Result<(), Error> {
        // Small packets are charged extra, or a peer could fill the map with them.
        let buffered = self.inbox.len() + self.early_bytes + self.early.len() * 16;
        if buffered + bytes.len() > limit || offset.wrapping_sub(self.received) > WINDOW {
            return Err(Error::protocol("it sent more than its window"));
        }
        if offset != self.received {
            self.early_bytes += bytes.len();
            self.early.insert(offset, bytes.to_vec());
            return Ok(());
        }
        self.append(bytes);
        while let Some(next) = self.early.remove(&self.received) {
            self.early_bytes -= next.len();
            self.append(&next);
        }
        Ok(())
    }

    fn append(&mut self, bytes: &[u8]) {
        self.inbox.extend(bytes);
        self.received = self.received.wrapping_add(bytes.len() as u32);
    }

    pub fn is_readable(&self) -> bool {
        !self.inbox.is_empty()
    }

    pub fn read(&mut self, into: &mut [u8]) -> usize {
        self.inbox.read(into).unwrap_or(0)
    }

    /// Whether so much has been consumed that the peer should hear of it without waiting for data.
    pub fn is_report_due(&self) -> bool {
        self.consumed().wrapping_sub(self.reported) >= WINDOW / 4
    }

    /// An idle connection keeps only a little memory.
    pub fn shrink(&mut self) {
        self.inbox.shrink_to(1 << 10);
    }
}
