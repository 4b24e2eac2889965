//! The buffers that packets are sent from and received into. The pool grows as far as it is used.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

use super::super::abi::{FI_READ, FI_RECV, FI_SEND};
use super::super::domain::{ProviderDomain, descriptor};
use super::super::objects::Code;
use crate::memory::Region;
use crate::sys::Mapping;

pub const BUFFER_BYTES: usize = 16 << 10;
const BUFFERS_PER_CHUNK: usize = 16;

#[derive(Default)]
pub struct BufferPool {
    chunks: Vec<Chunk>,
    free: Vec<Buffer>,
}

/// [`BUFFER_BYTES`] initialised bytes, which live as long as the pool. Its holder has their only use.
pub struct Buffer {
    pub start: *mut u8,
    pub descriptor: *mut c_void,
}

impl BufferPool {
    pub fn take(&mut self, domain: &Arc<ProviderDomain>) -> Result<Buffer, Code> {
        if self.free.is_empty() {
            self.grow(domain)?;
        }
        Ok(self.free.pop().expect("it has just grown"))
    }

    pub fn put(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }

    #[cold]
    fn grow(&mut self, domain: &Arc<ProviderDomain>) -> Result<(), Code> {
        let chunk = Chunk::new(domain, BUFFERS_PER_CHUNK * BUFFER_BYTES)?;
        let descriptor = descriptor(chunk.region());
        let starts = (0..BUFFERS_PER_CHUNK).map(|it| chunk.start().wrapping_add(it * BUFFER_BYTES));
        self.free.extend(starts.map(|start| Buffer { start, descriptor }));
        self.chunks.push(chunk);
        Ok(())
    }
}

/// Zeroed memory for packets, registered if the provider demands that.
pub struct Chunk(Option<Region>, Mapping);

impl Chunk {
    pub fn new(domain: &Arc<ProviderDomain>, len: usize) -> Result<Self, Code> {
        let memory = Mapping::unforked(len).map_err(|_| Code(libc::ENOMEM))?;
        let bytes = NonNull::slice_from_raw_parts(memory.start(), memory.len());
        let register = || domain.open_region(bytes, FI_SEND | FI_RECV | FI_READ, None);
        Ok(Self(domain.attrs.needs_local_registration().then(register).transpose()?, memory))
    }

    pub fn start(&self) -> *mut u8 {
        self.1.start().as_ptr()
    }

    pub fn region(&self) -> Option<&Region> {
        self.0.as_ref()
    }
}
