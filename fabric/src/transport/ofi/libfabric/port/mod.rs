//! One libfabric endpoint, behind a safe interface.
//!
//! libfabric cannot cancel an operation. So each one owns its context and its memory here, until
//! it completes or the endpoint is closed.

mod completions;
mod post;

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use slab::Slab;

pub use self::completions::Completion;
pub use self::post::{Refusal, Source};
use super::abi::*;
use super::negotiate::{Info, Terms};
use super::objects::{Code, Objects, PeerIndex, check};
use super::regions::{ProviderDomain, descriptor};
use crate::memory::{Hold, Region};
use crate::sys::Mapping;
use crate::{Arena, Error, ErrorKind};

/// Just under what `rxm` sends without a rendezvous.
const PACKET: usize = 16_000;
const STRIDE: usize = 16 << 10;
const BUFFERS_PER_SHELF: usize = 16;
const MAX_NAME: usize = 256;

/// One libfabric endpoint. `T` tells its user's operations apart.
pub struct Port<T> {
    domain: Arc<ProviderDomain>,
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

impl<T> Port<T> {
    pub fn open(info: Info, terms: Terms) -> Result<Self, Error> {
        let objects = Objects::open(info, terms.quirks)?;
        let (wait_fd, domain) = (objects.wait_fd, Arc::new(ProviderDomain::new(objects, terms)));
        let (operations, contexts, shelves, free) = Default::default();
        let mut port = Self {
            domain,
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
        let (domain, is_handed_over) =
            (Arc::clone(&self.domain), std::mem::replace(&mut self.is_handed_over, true));
        Self {
            domain,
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

    pub fn domain(&self) -> &Arc<ProviderDomain> {
        &self.domain
    }

    pub fn terms(&self) -> &Terms {
        &self.domain.terms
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
        call(self.domain.turn().objects().expect("the domain is open while its port lives"))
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
            .then(|| self.domain.open_region(page.bytes(), FI_REMOTE_READ, Some(page)).ok())?
    }

    fn buffer(&mut self) -> Result<Buffer, Code> {
        if self.free.is_empty() {
            let shelf =
                Mapping::private(BUFFERS_PER_SHELF * STRIDE).map_err(|_| Code(libc::ENOMEM))?;
            // Copy-on-write would part this process from the pages that an adapter has.
            let _ = shelf.advise(rustix::mm::Advice::LinuxDontFork);
            let bytes = NonNull::slice_from_raw_parts(shelf.start(), shelf.len());
            let register = || self.domain.open_region(bytes, FI_SEND | FI_RECV | FI_READ, None);
            let region = self.terms().needs_local_registration().then(register).transpose()?;
            let descriptor = descriptor(region.as_ref());
            let starts = (0..BUFFERS_PER_SHELF)
                .map(|index| shelf.start().as_ptr().wrapping_add(index * STRIDE));
            self.free.extend(starts.map(|start| Buffer { start, descriptor }));
            self.shelves.push((shelf, region));
        }
        Ok(self.free.pop().expect("a shelf was just added"))
    }
}

impl<T> Drop for Port<T> {
    fn drop(&mut self) {
        if !self.is_handed_over {
            self.domain.close();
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
