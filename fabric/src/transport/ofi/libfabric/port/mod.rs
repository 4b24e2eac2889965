//! One libfabric endpoint, behind a safe interface.
//!
//! libfabric cannot cancel an operation. So each one owns its context and its memory here, until
//! it completes or the endpoint is closed.

mod buffers;
mod completions;
mod landing;
mod multi_receive;
mod post;

use std::cell::UnsafeCell;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use slab::Slab;

use self::buffers::{BUFFER_BYTES, Buffer, BufferPool};
pub use self::completions::Completion;
pub use self::landing::Landing;
use self::multi_receive::MultiReceives;
pub use self::post::{Packet, PostError, Source};
use super::abi::*;
use super::domain::ProviderDomain;
use super::negotiate::{Attributes, PACKET};
use super::objects::{Code, EndpointObjects, PeerIndex, check};
use crate::memory::Region;
use crate::{Arena, Error, ErrorKind};

const MAX_NAME: usize = 256;

/// One libfabric endpoint. `T` tells its user's operations apart.
pub struct Port<T> {
    domain: Arc<ProviderDomain>,
    objects: EndpointObjects,
    operations: Slab<Operation<T>>,
    /// By the operations' keys. The provider owns one while its operation is posted.
    contexts: Vec<NonNull<Context>>,
    buffers: BufferPool,
    multi_receives: MultiReceives,
    /// How many receives of a single packet are posted.
    receives: usize,
    /// Whether the queue that is slept on has refused that, and so may hold something.
    has_refused_sleep: bool,
}

// SAFETY: the objects, contexts and buffers belong to the port, not to a thread.
unsafe impl<T: Send> Send for Port<T> {}

#[repr(C)]
struct Context {
    scratch: UnsafeCell<fi_context2>,
    key: usize,
}

enum Operation<T> {
    Receive(Buffer),
    Send(T, Buffer),
    Peek(T, Buffer, usize),
    Read(T, Landing),
}

impl<T> Port<T> {
    pub fn open(domain: Arc<ProviderDomain>) -> Result<Self, Error> {
        let mut port = Self {
            objects: domain.open_endpoint()?,
            domain,
            operations: Slab::new(),
            contexts: Vec::new(),
            buffers: BufferPool::default(),
            multi_receives: MultiReceives::default(),
            receives: 0,
            has_refused_sleep: false,
        };
        port.post_receives().map_err(|code| {
            Error::new(ErrorKind::Io, format_args!("fi_recv: {}", port.describe(code)))
        })?;
        Ok(port)
    }

    pub fn domain(&self) -> &Arc<ProviderDomain> {
        &self.domain
    }

    pub fn attrs(&self) -> &Attributes {
        &self.domain.attrs
    }

    pub fn max_packet(&self) -> usize {
        self.attrs().quirks.max_packet.unwrap_or(PACKET).min(self.attrs().max_message)
    }

    /// Readable when there may be work, but only after [`Port::may_sleep`] has said yes.
    pub fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the completion queue keeps it open for as long as the port lives.
        self.objects.wait_fd.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    fn call<R>(&self, call: impl FnOnce(&EndpointObjects) -> R) -> R {
        self.domain.serialise(|| call(&self.objects))
    }

    pub fn describe(&self, code: Code) -> String {
        self.domain.library.describe(code.0)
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
    pub fn publish(&self, page: &Arc<Arena>) -> Option<Region> {
        self.attrs()
            .can_read
            .then(|| self.domain.open_region(page.bytes(), FI_REMOTE_READ, Some(page)).ok())?
    }
}

impl<T> Drop for Port<T> {
    fn drop(&mut self) {
        self.domain.close_endpoint(&mut self.objects);
        for (_, operation) in &mut self.operations {
            if let Operation::Read(_, landing) = operation {
                landing.zero_in_place();
            }
        }
        // SAFETY: each is a leaked box, and the endpoint that could refer to it is closed.
        self.contexts
            .drain(..)
            .for_each(|context| drop(unsafe { Box::from_raw(context.as_ptr()) }));
    }
}
