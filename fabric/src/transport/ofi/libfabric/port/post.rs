//! Posting operations.

use std::cell::UnsafeCell;
use std::ffi::c_void;

use super::super::abi::*;
use super::super::domain::descriptor;
use super::super::objects::{Code, EndpointObjects, PeerIndex};
use super::{BUFFER_BYTES, Buffer, Context, Landing, Operation, Port};
use crate::memory::DeviceKey;

const RECEIVES: usize = 64;

/// Why an operation was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PostError {
    /// A full queue, a connection being made, or a dead peer: they look alike.
    TryAgain,
    Failed(Code),
}

/// Registered bytes in a peer.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub peer: PeerIndex,
    pub at: DeviceKey,
}

/// A packet that lies where it will be sent from. Hand it back to the port.
#[must_use]
pub struct Packet {
    buffer: Buffer,
    pub len: usize,
}

pub(super) fn posted(status: isize) -> Result<(), PostError> {
    match -status {
        0 => Ok(()),
        FI_EAGAIN => Err(PostError::TryAgain),
        code => Err(PostError::Failed(Code(code as i32))),
    }
}

impl<T> Port<T> {
    /// The context of the operation that is inserted next.
    fn next_context(&mut self) -> *mut c_void {
        let key = self.operations.vacant_key();
        if key == self.contexts.len() {
            let context =
                Context { scratch: UnsafeCell::new(fi_context2 { internal: [0; 8] }), key };
            self.contexts.push(Box::leak(Box::new(context)).into());
        }
        self.contexts[key].as_ptr().cast()
    }

    /// Posts an operation on one of the port's buffers, and keeps the buffer for it.
    fn post(
        &mut self,
        buffer: Buffer,
        post: impl FnOnce(&EndpointObjects, &Buffer, *mut c_void) -> isize,
        operation: impl FnOnce(Buffer) -> Operation<T>,
    ) -> Result<(), PostError> {
        let context = self.next_context();
        let result = posted(self.call(|all| post(all, &buffer, context)));
        match result {
            Ok(()) => drop(self.operations.insert(operation(buffer))),
            Err(_) => self.buffers.put(buffer),
        }
        result
    }

    pub(super) fn post_receives(&mut self) -> Result<(), Code> {
        if self.attrs().has_multi_receive
            && self.multi_receives.post(&self.domain, &self.objects)?
        {
            return Ok(());
        }
        let len = self.max_packet();
        while self.receives < RECEIVES.min(self.attrs().max_receives) {
            let receive = |all: &EndpointObjects, into: &Buffer, context| {
                // SAFETY: the buffer and the context stay with the operation until it completes.
                unsafe {
                    ((*(*all.ep).msg).recv)(
                        all.ep,
                        into.start.cast(),
                        len,
                        into.descriptor,
                        FI_ADDR_UNSPEC,
                        context,
                    )
                }
            };
            let buffer = self.buffers.take(&self.domain)?;
            match self.post(buffer, receive, Operation::Receive) {
                Ok(()) => self.receives += 1,
                Err(PostError::TryAgain) => break,
                Err(PostError::Failed(code)) => return Err(code),
            }
        }
        Ok(())
    }

    /// `write` puts the packet at the start of what it is given, and returns its length.
    pub fn build(&mut self, write: impl FnOnce(&mut [u8]) -> usize) -> Result<Packet, PostError> {
        let buffer = self.buffers.take(&self.domain).map_err(PostError::Failed)?;
        // SAFETY: the buffer has so many initialised bytes, and nothing else uses them.
        let len = write(unsafe { std::slice::from_raw_parts_mut(buffer.start, BUFFER_BYTES) });
        Ok(Packet { buffer, len })
    }

    pub fn discard(&mut self, packet: Packet) {
        self.buffers.put(packet.buffer);
    }

    /// Sends a packet of up to `inject_size`, for which no completion comes.
    pub fn inject(&mut self, to: PeerIndex, packet: Packet) -> Result<(), PostError> {
        assert!(packet.len <= BUFFER_BYTES);
        // SAFETY: the bytes lie in the buffer, and the provider is done with them when it returns.
        let status = self.call(|all| unsafe {
            ((*(*all.ep).msg).inject)(all.ep, packet.buffer.start.cast(), packet.len, to.0)
        });
        self.discard(packet);
        posted(status)
    }

    pub fn send(&mut self, to: PeerIndex, packet: Packet, tag: T) -> Result<(), PostError> {
        let Packet { buffer, len } = packet;
        assert!(len <= BUFFER_BYTES);
        // SAFETY: the bytes lie in the buffer, which stays with the operation, as the context does.
        let send = |all: &EndpointObjects, from: &Buffer, context| unsafe {
            ((*(*all.ep).msg).send)(all.ep, from.start.cast(), len, from.descriptor, to.0, context)
        };
        self.post(buffer, send, |buffer| Operation::Send(tag, buffer))
    }

    /// Reads a few of a peer's bytes into one of the port's buffers.
    pub fn peek(&mut self, from: Source, len: usize, tag: T) -> Result<(), PostError> {
        assert!(len <= BUFFER_BYTES);
        // SAFETY: the bytes fit the buffer, which stays with the operation, as the context does.
        let read = |all: &EndpointObjects, into: &Buffer, context| unsafe {
            ((*(*all.ep).rma).read)(
                all.ep,
                into.start.cast(),
                len,
                into.descriptor,
                from.peer.0,
                from.at.address,
                from.at.key,
                context,
            )
        };
        let buffer = self.buffers.take(&self.domain).map_err(PostError::Failed)?;
        self.post(buffer, read, |buffer| Operation::Peek(tag, buffer, len))
    }

    /// Reads a peer's bytes. Their memory comes back with the completion or the refusal.
    pub fn read(
        &mut self,
        from: Source,
        mut into: Landing,
        tag: T,
    ) -> Result<(), (PostError, Landing)> {
        let (len, context, (start, region)) = (into.len(), self.next_context(), into.raw());
        let descriptor = descriptor(region);
        // SAFETY: the landing keeps the bytes valid and untouched, and stays with the operation.
        let status = self.call(|all| unsafe {
            ((*(*all.ep).rma).read)(
                all.ep,
                start.as_ptr().cast(),
                len,
                descriptor,
                from.peer.0,
                from.at.address,
                from.at.key,
                context,
            )
        });
        match posted(status) {
            Ok(()) => drop(self.operations.insert(Operation::Read(tag, into))),
            Err(error) => return Err((error, into)),
        }
        Ok(())
    }
}
