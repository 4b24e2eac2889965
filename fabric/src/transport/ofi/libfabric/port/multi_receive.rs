//! Large buffers that each take many packets (`FI_MULTI_RECV`), so that a burst has somewhere to land.
//!
//! A buffer is *free*, *posted*, or *released* by the provider with packets still to complete in it.
//! One on which a receive has failed may never be released, so it counts as if it were, and another is
//! posted. If too many are lost in that way, the port goes on with a receive for each packet.

use std::ffi::c_void;
use std::sync::Arc;

use super::super::abi::*;
use super::super::domain::{ProviderDomain, descriptor};
use super::super::negotiate::LEAST_ROOM;
use super::super::objects::{Code, EndpointObjects};
use super::super::quirks::MultiReceive;
use super::buffers::Chunk;
use super::post::{PostError, posted};

const LEN: usize = 512 << 10;
const POSTED: usize = 4;
const MAX_BUFFERS: usize = 16;

#[derive(Default)]
pub struct MultiReceives {
    buffers: Vec<Buffer>,
    pub posted: usize,
}

struct Buffer {
    /// The bytes, and then the context, which stays the provider's for as long as any packet does.
    memory: Chunk,
    state: State,
    received: Received,
}

/// The packets that have completed in a buffer.
#[derive(Default)]
struct Received {
    bytes: usize,
    /// Where the furthest ends.
    end: usize,
}

impl Received {
    fn add(&mut self, offset: usize, len: usize) {
        (self.bytes, self.end) = (self.bytes.saturating_add(len), self.end.max(offset + len));
    }

    /// Whether the last that fits is among them, and none before it is still arriving.
    fn is_all(&self) -> bool {
        self.bytes == self.end && self.end > LEN - LEAST_ROOM
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    Posted,
    Failed,
    Released,
}

impl Buffer {
    fn context(&self) -> *mut c_void {
        self.memory.start().wrapping_add(LEN).cast()
    }
}

impl MultiReceives {
    /// Posts what is missing. Returns false once too many buffers have been lost.
    pub fn post(
        &mut self,
        domain: &Arc<ProviderDomain>,
        all: &EndpointObjects,
    ) -> Result<bool, Code> {
        while self.posted < POSTED.min(domain.attrs.max_receives) {
            let position = self.buffers.iter().position(|buffer| buffer.state == State::Free);
            let buffer = match position {
                Some(position) => &mut self.buffers[position],
                None if self.buffers.len() == MAX_BUFFERS => return Ok(false),
                None => {
                    let memory = Chunk::new(domain, LEN + size_of::<fi_context2>())?;
                    let received = Received::default();
                    self.buffers.push_mut(Buffer { memory, state: State::Free, received })
                }
            };
            let bytes = libc::iovec { iov_base: buffer.memory.start().cast(), iov_len: LEN };
            let (mut desc, context) = (descriptor(buffer.memory.region()), buffer.context());
            let (addr, data) = (FI_ADDR_UNSPEC, 0);
            let message =
                fi_msg { msg_iov: &bytes, desc: &mut desc, iov_count: 1, addr, context, data };
            // SAFETY: the memory and the context live as long as the port, and are not in use.
            let receive = || unsafe { ((*(*all.ep).msg).recvmsg)(all.ep, &message, FI_MULTI_RECV) };
            match posted(domain.serialise(receive)) {
                Ok(()) => (buffer.state, buffer.received) = (State::Posted, Received::default()),
                Err(PostError::TryAgain) => break,
                Err(PostError::Failed(code)) => return Err(code),
            }
            self.posted += 1;
        }
        Ok(true)
    }

    /// `None` if the entry is not about one of these. Else its packet, which is empty if it has none.
    pub fn on_completion(
        &mut self,
        entry: &fi_cq_data_entry,
        has_failed: bool,
        trust: MultiReceive,
    ) -> Option<&[u8]> {
        let buffer = self.buffers.iter_mut().find(|buffer| buffer.context() == entry.op_context)?;
        let was_posted = buffer.state == State::Posted;
        let len = if entry.flags & FI_RECV != 0 && !has_failed { entry.len } else { 0 };
        let offset = entry.buf.addr().wrapping_sub(buffer.memory.start().addr());
        let has_packet = len > 0 && offset <= LEN && len <= LEN - offset;
        if has_packet {
            buffer.received.add(offset, len);
        }
        if entry.flags & FI_MULTI_RECV != 0 {
            buffer.state = State::Released;
        } else if has_failed && was_posted {
            buffer.state = State::Failed;
        }
        let is_complete = trust == MultiReceive::Sound || buffer.received.is_all();
        if buffer.state == State::Released && is_complete {
            buffer.state = State::Free;
        }
        self.posted -= usize::from(was_posted && buffer.state != State::Posted);
        if !has_packet {
            return Some(&[]);
        }
        // SAFETY: the range lies in the buffer, the provider is done with it, and it is not posted
        // again while `self` is borrowed.
        Some(unsafe { std::slice::from_raw_parts(buffer.memory.start().add(offset), len) })
    }
}

#[test]
fn a_full_buffer_is_not_complete_while_a_short_packet_is_still_arriving() {
    let mut received = Received::default();
    received.add(100, LEN - 200);
    assert!(!received.is_all());
    received.add(0, 100);
    assert!(received.is_all());
}
