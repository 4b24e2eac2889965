//! `hg_proc_t`: a message, as the user's procs write it or read it.
//!
//! The layout is that of caloris's own values, so that a struct of C's is one of serde's.

use std::ffi::CStr;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use caloris::raw::Lease;

use crate::abi::{Opaque, ProcFn, ProcOp};
use crate::bulk::{Bulk, wire};
use crate::code::{Code, Result};

/// Room on the stack, so that most messages need no allocation. What is lent from a message stays in
/// place until that outgrows this, as it does on Mercury.
pub type Scratch = MaybeUninit<[u8; 4096]>;

/// The header's inline functions use the first three fields.
///
/// `left` bytes at `next` are room to write to, or the rest of the message to read. When it encodes, the
/// bytes from `start` to `next` have been written, and lie in `spilled` if that has any capacity.
#[repr(C)]
pub struct Proc<'a> {
    next: *mut u8,
    left: usize,
    pub op: ProcOp,
    /// A proc may overlook a failure, but the message as a whole must not.
    pub failure: Option<Code>,
    start: *mut u8,
    spilled: Vec<u8>,
    /// See [`EagerBytes`](crate::config::EagerBytes).
    eager_bytes: usize,
    lease: Option<&'a Lease>,
    scratch: PhantomData<&'a mut Scratch>,
}

impl<'a> Proc<'a> {
    fn new(op: ProcOp, start: *mut u8, left: usize) -> Self {
        let (failure, spilled, eager_bytes, lease, scratch) = Default::default();
        Self { next: start, left, op, failure, start, spilled, eager_bytes, lease, scratch }
    }

    pub fn encoder(scratch: &'a mut Scratch, eager_bytes: usize) -> Self {
        let start = scratch.as_mut_ptr().cast();
        Self { eager_bytes, ..Self::new(ProcOp::Encode, start, size_of::<Scratch>()) }
    }

    /// # Safety
    /// `message` must stay readable and unchanged while this is in use.
    pub unsafe fn decoder(message: NonNull<[u8]>, lease: Option<&'a Lease>) -> Self {
        Self { lease, ..Self::new(ProcOp::Decode, message.cast().as_ptr(), message.len()) }
    }

    pub fn freer() -> Self {
        Self::new(ProcOp::Free, NonNull::dangling().as_ptr(), 0)
    }

    /// # Safety
    /// `function` must be the proc of `value`.
    pub unsafe fn run(&mut self, function: ProcFn, value: Opaque) -> Result {
        // SAFETY: promised by the caller.
        unsafe { function(std::ptr::from_mut(self).cast(), value.0) }.into_result()?;
        self.failure.map_or(Ok(()), Err)
    }

    /// The message so far.
    pub fn encoded(&self) -> &[u8] {
        // SAFETY: they lie in one allocation, and a proc has written them or a peer has sent them.
        unsafe { slice::from_raw_parts(self.start, self.next.offset_from_unsigned(self.start)) }
    }

    /// Takes the message out, without a copy if it is long.
    pub fn take_encoded(&mut self) -> Vec<u8> {
        let (len, mut bytes) = (self.encoded().len(), std::mem::take(&mut self.spilled));
        match bytes.capacity() {
            0 => bytes = self.encoded().to_vec(),
            // SAFETY: so many have been written there.
            _ => unsafe { bytes.set_len(len) },
        }
        let nowhere = NonNull::dangling().as_ptr();
        (self.start, self.next, self.left) = (nowhere, nowhere, 0);
        bytes
    }

    /// Passes over the next `len` bytes, and tells where they lie until it goes on.
    ///
    /// # Safety
    /// If it encodes, they must be written before it goes on.
    pub unsafe fn advance(&mut self, len: usize) -> Result<*mut u8> {
        if len > self.left {
            self.grow(len).inspect_err(|code| self.failure = Some(*code))?;
        }
        let place = self.next;
        // SAFETY: so many are left.
        (self.next, self.left) = (unsafe { place.add(len) }, self.left - len);
        Ok(place)
    }

    #[cold]
    fn grow(&mut self, more: usize) -> Result {
        if self.op != ProcOp::Encode {
            let why = format_args!("a proc wants {more} bytes, but {} are left", self.left);
            return Err(Code::OVERFLOW.because(why));
        }
        let mut bytes = self.take_encoded();
        let result = bytes.try_reserve(more);
        (self.start, self.left) = (bytes.as_mut_ptr(), bytes.capacity() - bytes.len());
        (self.next, self.spilled) = (self.start.wrapping_add(bytes.len()), bytes);
        result.map_err(|_| Code::NOMEM.because(format_args!("no room to encode {more} more bytes")))
    }

    fn write(&mut self, bytes: &[u8]) -> Result {
        assert!(self.op == ProcOp::Encode);
        // SAFETY: it writes all of them, where there is room.
        unsafe { self.advance(bytes.len())?.copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    fn read(&mut self, len: usize) -> Result<&[u8]> {
        assert!(self.op == ProcOp::Decode);
        // SAFETY: they are a part of the message.
        Ok(unsafe { slice::from_raw_parts(self.advance(len)?, len) })
    }

    fn read_is_some(&mut self) -> Result<bool> {
        match self.read(1)? {
            [0] => Ok(false),
            [1] => Ok(true),
            _ => Err(Code::PROTOCOL_ERROR.because("the message has no string or handle there")),
        }
    }

    pub fn write_string(&mut self, string: Option<&CStr>) -> Result {
        self.write(&[string.is_some().into()])?;
        string.map_or(Ok(()), |string| {
            self.write(&(string.count_bytes() as u64).to_le_bytes())?;
            self.write(string.to_bytes())
        })
    }

    /// Its bytes, without a NUL.
    pub fn read_string(&mut self) -> Result<Option<&[u8]>> {
        if !self.read_is_some()? {
            return Ok(None);
        }
        let len = u64::from_le_bytes(self.read(8)?.try_into().expect("it read eight"));
        self.read(len as usize).map(Some)
    }

    pub fn write_bulk(&mut self, bulk: Option<&Arc<Bulk>>) -> Result {
        self.write(&[bulk.is_some().into()])?;
        let room = self.eager_bytes.saturating_sub(self.encoded().len());
        bulk.map_or(Ok(()), |bulk| self.write(&wire::encode(bulk, room)?))
    }

    pub fn read_bulk(&mut self) -> Result<Option<Arc<Bulk>>> {
        if !self.read_is_some()? {
            return Ok(None);
        }
        // SAFETY: they are the rest of the message.
        let rest = unsafe { slice::from_raw_parts(self.next, self.left) };
        let (bulk, len) = wire::decode(rest, self.lease.cloned())?;
        self.read(len).map(|_| Some(bulk))
    }
}
