//! Posting operations.

use std::cell::UnsafeCell;
use std::ffi::c_void;

use super::super::abi::*;
use super::super::domain::descriptor;
use super::super::objects::{Code, EndpointObjects, PeerIndex};
use super::{BUFFER_BYTES, Buffer, Context, Operation, Port};
use crate::memory::{DeviceKey, Hold};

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

fn posted(status: isize) -> Result<(), PostError> {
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
        post: impl FnOnce(&EndpointObjects, &Buffer, *mut c_void) -> isize,
        operation: impl FnOnce(Buffer) -> Operation<T>,
    ) -> Result<(), PostError> {
        let buffer = self.buffers.take(&self.domain).map_err(PostError::Failed)?;
        let context = self.next_context();
        let result = posted(self.call(|all| post(all, &buffer, context)));
        match result {
            Ok(()) => drop(self.operations.insert(operation(buffer))),
            Err(_) => self.buffers.put(buffer),
        }
        result
    }

    pub(super) fn post_receives(&mut self) -> Result<(), Code> {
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
            match self.post(receive, Operation::Receive) {
                Ok(()) => self.receives += 1,
                Err(PostError::TryAgain) => break,
                Err(PostError::Failed(code)) => return Err(code),
            }
        }
        Ok(())
    }

    /// Sends a short packet, for which no completion comes. `None` if it is too long for that.
    pub fn inject(&mut self, to: PeerIndex, packet: &[u8]) -> Option<Result<(), PostError>> {
        // SAFETY: the provider is done with the bytes when it returns.
        let inject = |all: &EndpointObjects| unsafe {
            ((*(*all.ep).msg).inject)(all.ep, packet.as_ptr().cast(), packet.len(), to.0)
        };
        (packet.len() <= self.attrs().inject_size).then(|| posted(self.call(inject)))
    }

    pub fn send(&mut self, to: PeerIndex, packet: &[u8], tag: T) -> Result<(), PostError> {
        assert!(packet.len() <= BUFFER_BYTES);
        // SAFETY: the packet fits the buffer, which stays with the operation, as the context does.
        let send = |all: &EndpointObjects, from: &Buffer, context| unsafe {
            from.start.copy_from_nonoverlapping(packet.as_ptr(), packet.len());
            ((*(*all.ep).msg).send)(
                all.ep,
                from.start.cast(),
                packet.len(),
                from.descriptor,
                to.0,
                context,
            )
        };
        self.post(send, |buffer| Operation::Send(tag, buffer))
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
        self.post(read, |buffer| Operation::Peek(tag, buffer, len))
    }

    /// Reads a peer's bytes into held memory, which comes back with the completion or the refusal.
    pub fn read(&mut self, from: Source, into: Hold, tag: T) -> Result<(), (PostError, Hold)> {
        let (bytes, context) = (into.bytes(), self.next_context());
        let descriptor = descriptor(into.region());
        // SAFETY: the hold keeps the bytes valid and untouched, and stays with the operation.
        let status = self.call(|all| unsafe {
            ((*(*all.ep).rma).read)(
                all.ep,
                bytes.as_ptr().cast(),
                bytes.len(),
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
