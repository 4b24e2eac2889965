//! Posting operations and taking their completions, safely.
//!
//! libfabric cannot cancel an operation. So each one owns its context and its memory here, until
//! it completes or the endpoint is closed.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull, null_mut};
use std::sync::Arc;

use slab::Slab;

use super::abi::*;
use super::negotiate::{Info, Terms};
use super::objects::{Code, Objects, PeerIndex, check};
use super::regions::{Device, DeviceKey, Region};
use crate::memory::Hold;
use crate::sys::Mapping;
use crate::{Arena, Error, ErrorKind};

/// Just under what `rxm` sends without a rendezvous.
const PACKET: usize = 16_000;
const STRIDE: usize = 16 << 10;
const BUFFERS_PER_SHELF: usize = 16;
const RECEIVES: usize = 64;
const MAX_NAME: usize = 256;

/// One libfabric endpoint. `T` tells its user's operations apart.
pub struct Port<T> {
    device: Arc<Device>,
    wait_fd: Option<i32>,
    operations: Slab<Operation<T>>,
    /// By the operations' keys. The provider owns one while its operation is posted.
    contexts: Vec<NonNull<Context>>,
    shelves: Vec<(Mapping, Option<Region>)>,
    free: Vec<Buffer>,
    receives: usize,
    /// Whether the queue that is slept on has refused that, and so may hold something.
    has_refused_sleep: bool,
    is_handed_over: bool,
}

// SAFETY: the contexts and buffers belong to the port, not to a thread.
unsafe impl<T: Send> Send for Port<T> {}

#[repr(C)]
struct Context {
    scratch: UnsafeCell<fi_context2>,
    key: usize,
}

/// One of the port's own buffers, of `STRIDE` bytes. Whoever holds it has its only use.
struct Buffer {
    start: *mut u8,
    descriptor: *mut c_void,
}

enum Operation<T> {
    Receive(Buffer),
    Send(T, Buffer),
    Peek(T, Buffer, usize),
    Read(T, Hold),
}

pub enum Completion<'a, T> {
    Received(&'a [u8]),
    Sent(T, Result<(), Code>),
    Peeked(T, Result<&'a [u8], Code>),
    Read(T, Result<(), Code>, Hold),
}

/// Why an operation was not posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A full queue, a connection being made, or a dead peer: they look alike.
    NotNow,
    Failed(Code),
}

/// Registered bytes in a peer.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub peer: PeerIndex,
    pub at: DeviceKey,
}

fn posted(status: isize) -> Result<(), Refusal> {
    match -status {
        0 => Ok(()),
        FI_EAGAIN => Err(Refusal::NotNow),
        code => Err(Refusal::Failed(Code(code as i32))),
    }
}

impl<T> Port<T> {
    pub fn open(info: Info, terms: Terms) -> Result<Self, Error> {
        let objects = Objects::open(info, terms.quirks)?;
        let (wait_fd, device) = (objects.wait_fd, Arc::new(Device::new(objects, terms)));
        let (operations, contexts, shelves, free) = Default::default();
        let mut port = Self {
            device,
            wait_fd,
            operations,
            contexts,
            shelves,
            free,
            receives: 0,
            has_refused_sleep: false,
            is_handed_over: false,
        };
        port.post_receives().map_err(|code| {
            Error::new(ErrorKind::Io, format_args!("fi_recv: {}", port.describe(code)))
        })?;
        Ok(port)
    }

    /// Moves the duty to close the endpoint, and all that it may touch, to a new port.
    pub fn hand_over(&mut self) -> impl Send + use<T>
    where
        T: Send,
    {
        use std::mem::take;
        let (operations, contexts) = (take(&mut self.operations), take(&mut self.contexts));
        let (shelves, free) = (take(&mut self.shelves), take(&mut self.free));
        let (device, is_handed_over) =
            (Arc::clone(&self.device), std::mem::replace(&mut self.is_handed_over, true));
        Self {
            device,
            wait_fd: None,
            operations,
            contexts,
            shelves,
            free,
            receives: 0,
            has_refused_sleep: false,
            is_handed_over,
        }
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn terms(&self) -> &Terms {
        &self.device.terms
    }

    pub fn max_packet(&self) -> usize {
        self.terms().quirks.max_packet.unwrap_or(PACKET).min(self.terms().max_message)
    }

    /// Readable when there may be work, but only after [`Port::may_sleep`] has said yes.
    pub fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the completion queue keeps it open for as long as the port lives.
        self.wait_fd.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    #[inline]
    fn call<R>(&self, call: impl FnOnce(&Objects) -> R) -> R {
        call(self.device.turn().objects().expect("the device is open while its port lives"))
    }

    pub fn describe(&self, code: Code) -> String {
        self.call(|all| all.info.library.describe(code.0))
    }

    pub fn name(&self) -> Result<Vec<u8>, Code> {
        let (mut name, mut len) = (vec![0; MAX_NAME], MAX_NAME);
        // SAFETY: the endpoint is open, and `name` has `len` bytes.
        check(self.call(|all| unsafe {
            ((*(*all.ep).cm).getname)(all.ep.cast(), name.as_mut_ptr().cast(), &mut len)
        }))?;
        name.truncate(len);
        Ok(name)
    }

    pub fn insert(&mut self, name: &[u8]) -> Option<PeerIndex> {
        // The provider reads an address of its own length, or up to a zero.
        let (mut padded, mut index) = ([0u8; 2 * MAX_NAME], FI_ADDR_UNSPEC);
        padded[..MAX_NAME].get_mut(..name.len())?.copy_from_slice(name);
        // SAFETY: the vector is open, and `padded` is longer than any address.
        let count = self.call(|all| unsafe {
            ((*(*all.av).ops).insert)(all.av, padded.as_ptr().cast(), 1, &mut index, 0, null_mut())
        });
        (count == 1 && index != FI_ADDR_UNSPEC).then_some(PeerIndex(index))
    }

    /// No operation with the peer may be in flight.
    pub fn remove(&mut self, PeerIndex(mut index): PeerIndex) {
        // SAFETY: the vector is open, and the index came from it.
        self.call(|all| unsafe { ((*(*all.av).ops).remove)(all.av, &mut index, 1, 0) });
    }

    /// Registers a page of the table of slots.
    pub fn publish(&mut self, page: &Arc<Arena>) -> Option<Region> {
        self.terms()
            .can_read
            .then(|| self.device.open_region(page.bytes(), FI_REMOTE_READ, Some(page)).ok())?
    }

    fn buffer(&mut self) -> Result<Buffer, Code> {
        if self.free.is_empty() {
            let shelf =
                Mapping::private(BUFFERS_PER_SHELF * STRIDE).map_err(|_| Code(libc::ENOMEM))?;
            // Copy-on-write would part this process from the pages that an adapter has.
            let _ = shelf.advise(rustix::mm::Advice::LinuxDontFork);
            let bytes = NonNull::slice_from_raw_parts(shelf.start(), shelf.len());
            let register = || self.device.open_region(bytes, FI_SEND | FI_RECV | FI_READ, None);
            let region = self.terms().needs_local_registration().then(register).transpose()?;
            let descriptor = region.as_ref().and_then(Region::descriptor).unwrap_or(null_mut());
            let starts = (0..BUFFERS_PER_SHELF)
                .map(|index| shelf.start().as_ptr().wrapping_add(index * STRIDE));
            self.free.extend(starts.map(|start| Buffer { start, descriptor }));
            self.shelves.push((shelf, region));
        }
        Ok(self.free.pop().expect("a shelf was just added"))
    }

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
    #[inline]
    fn post(
        &mut self,
        post: impl FnOnce(&Objects, &Buffer, *mut c_void) -> isize,
        operation: impl FnOnce(Buffer) -> Operation<T>,
    ) -> Result<(), Refusal> {
        let (buffer, context) = (self.buffer().map_err(Refusal::Failed)?, self.next_context());
        let result = posted(self.call(|all| post(all, &buffer, context)));
        match result {
            Ok(()) => drop(self.operations.insert(operation(buffer))),
            Err(_) => self.free.push(buffer),
        }
        result
    }

    fn post_receives(&mut self) -> Result<(), Code> {
        let len = self.max_packet();
        while self.receives < RECEIVES.min(self.terms().max_receives) {
            let receive = |all: &Objects, into: &Buffer, context| {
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
                Err(Refusal::NotNow) => break,
                Err(Refusal::Failed(code)) => return Err(code),
            }
        }
        Ok(())
    }

    /// Sends a short packet, for which no completion comes. `None` if it is too long for that.
    #[inline]
    pub fn inject(&mut self, to: PeerIndex, packet: &[u8]) -> Option<Result<(), Refusal>> {
        // SAFETY: the provider is done with the bytes when it returns.
        let inject = |all: &Objects| unsafe {
            ((*(*all.ep).msg).inject)(all.ep, packet.as_ptr().cast(), packet.len(), to.0)
        };
        (packet.len() <= self.terms().inject_size).then(|| posted(self.call(inject)))
    }

    pub fn send(&mut self, to: PeerIndex, packet: &[u8], tag: T) -> Result<(), Refusal> {
        assert!(packet.len() <= STRIDE);
        // SAFETY: the packet fits the buffer, which stays with the operation, as the context does.
        let send = |all: &Objects, from: &Buffer, context| unsafe {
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
    pub fn peek(&mut self, from: Source, len: usize, tag: T) -> Result<(), Refusal> {
        assert!(len <= STRIDE);
        // SAFETY: the bytes fit the buffer, which stays with the operation, as the context does.
        let read = |all: &Objects, into: &Buffer, context| unsafe {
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
    pub fn read(&mut self, from: Source, into: Hold, tag: T) -> Result<(), (Refusal, Hold)> {
        let (bytes, context) = (into.bytes(), self.next_context());
        let descriptor = into.region().and_then(Region::descriptor).unwrap_or(null_mut());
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
            Err(refusal) => return Err((refusal, into)),
        }
        Ok(())
    }

    /// Drives the provider once, and returns how many operations completed.
    #[inline]
    pub fn poll(&mut self, mut complete: impl FnMut(Completion<'_, T>)) -> usize {
        // Last time's buffers go back now, so that doing it delayed no answer.
        let _ = self.post_receives();
        let has_quiet_queue = self.terms().quirks.signals_each_completion && self.wait_fd.is_some();
        let quiet =
            if has_quiet_queue { self.read_queue(|all| all.quiet_cq, &mut complete) } else { 0 };
        let is_due =
            std::mem::take(&mut self.has_refused_sleep) || self.operations.len() > self.receives;
        quiet
            + if is_due || !has_quiet_queue {
                self.read_queue(|all| all.cq, &mut complete)
            } else {
                0
            }
    }

    #[inline]
    fn read_queue(
        &mut self,
        queue: fn(&Objects) -> *mut fid_cq,
        complete: &mut impl FnMut(Completion<'_, T>),
    ) -> usize {
        let mut entries = [const { MaybeUninit::<fi_cq_msg_entry>::uninit() }; 16];
        // SAFETY: the queue is open, has this format, and fills in as many entries as it says.
        unsafe {
            match self.call(|all| {
                ((*(*queue(all)).ops).read)(queue(all), entries.as_mut_ptr().cast(), entries.len())
            }) {
                count @ 1.. => {
                    for entry in
                        entries[..count as usize].iter().map(|entry| entry.assume_init_ref())
                    {
                        self.finish(entry.op_context, Ok(entry.len), complete);
                    }
                    count as usize
                }
                status if status == -FI_EAVAIL => {
                    // It is zeroed since two fields are inputs, and doubled in case it has grown.
                    let mut failed: [fi_cq_err_entry; 2] = std::mem::zeroed();
                    self.call(|all| {
                        ((*(*queue(all)).ops).readerr)(queue(all), failed.as_mut_ptr(), 0)
                    });
                    self.finish(
                        failed[0].op_context,
                        Err(Code(failed[0].err.saturating_abs())),
                        complete,
                    );
                    1
                }
                _ => 0,
            }
        }
    }

    /// # Safety
    /// `context` must be null or that of an operation which the provider has just completed.
    unsafe fn finish(
        &mut self,
        context: *mut c_void,
        result: Result<usize, Code>,
        complete: &mut impl FnMut(Completion<'_, T>),
    ) {
        // An injected packet that fails has no context.
        // SAFETY: contexts live as long as the port.
        let Some(key) =
            NonNull::new(context.cast::<Context>()).map(|context| unsafe { context.as_ref().key })
        else {
            return;
        };
        // SAFETY: the provider is done with the buffer, which has `STRIDE` initialised bytes.
        let bytes = |buffer: &Buffer, len: usize| unsafe {
            &*ptr::slice_from_raw_parts(buffer.start, len.min(STRIDE))
        };
        let buffer = match self.operations.try_remove(key) {
            Some(Operation::Receive(buffer)) => {
                self.receives -= 1;
                result
                    .into_iter()
                    .for_each(|len| complete(Completion::Received(bytes(&buffer, len))));
                buffer
            }
            Some(Operation::Send(tag, buffer)) => {
                complete(Completion::Sent(tag, result.map(drop)));
                buffer
            }
            Some(Operation::Peek(tag, buffer, len)) => {
                complete(Completion::Peeked(tag, result.map(|_| bytes(&buffer, len))));
                buffer
            }
            Some(Operation::Read(tag, hold)) => {
                return complete(Completion::Read(tag, result.map(drop), hold));
            }
            None => return,
        };
        self.free.push(buffer);
    }

    /// Tells every layer of the provider that its driver is about to sleep on [`Port::wait_fd`].
    pub fn may_sleep(&mut self) -> bool {
        let _ = self.post_receives();
        // SAFETY: the fabric and the queues are open, and a read of no entries writes nothing.
        let is_idle = |all: &Objects| unsafe {
            ((*(*all.fabric).ops).trywait)(all.fabric, &mut all.cq.cast(), 1) == 0
    // That may have completed a receive.
    && (all.quiet_cq.is_null() || ((*(*all.quiet_cq).ops).read)(all.quiet_cq, null_mut(), 0) == -FI_EAGAIN)
        };
        self.has_refused_sleep = self.wait_fd.is_some() && !self.call(is_idle);
        !self.has_refused_sleep
    }
}

impl<T> Drop for Port<T> {
    fn drop(&mut self) {
        if !self.is_handed_over {
            self.device.close();
        }
        for (_, operation) in &mut self.operations {
            if let Operation::Read(_, hold) = operation {
                hold.write(|unverified| unverified.fill(0));
            }
        }
        // SAFETY: each is a leaked box, and the endpoint that could refer to it is closed.
        self.contexts
            .drain(..)
            .for_each(|context| drop(unsafe { Box::from_raw(context.as_ptr()) }));
    }
}
