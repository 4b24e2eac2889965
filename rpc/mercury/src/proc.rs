//! `hg_proc_t`: a message, as the user's procs write it or read it.
//!
//! The layout is that of caloris's own values, so that a struct of C's is one of serde's.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use caloris::raw::Lease;
use smallvec::SmallVec;

use crate::abi::{Opaque, ProcFn, ProcOp};
use crate::bulk::{Bulk, wire};
use crate::code::{Code, Result};

/// Most messages need no allocation.
pub type Encoded = SmallVec<[u8; 256]>;

#[allow(clippy::large_enum_variant, reason = "it lies on the stack so that it allocates nothing")]
pub enum Proc {
    Encode(Encoder),
    Decode(Decoder),
    Free,
}

pub struct Encoder {
    bytes: Encoded,
    /// See [`EagerBytes`](crate::config::EagerBytes).
    eager_bytes: usize,
    /// A proc may overlook a failure, but the message must not be sent.
    failure: Option<Code>,
}

pub struct Decoder {
    rest: NonNull<[u8]>,
    lease: Option<Lease>,
    failure: Option<Code>,
}

impl Proc {
    pub fn encoder(eager_bytes: usize) -> Self {
        Self::Encode(Encoder { bytes: Encoded::new(), eager_bytes, failure: None })
    }

    /// # Safety
    /// `message` must stay readable and unchanged while this lives.
    pub unsafe fn decoder(message: NonNull<[u8]>, lease: Option<Lease>) -> Self {
        Self::Decode(Decoder { rest: message, lease, failure: None })
    }

    pub fn op(&self) -> ProcOp {
        match self {
            Self::Encode(_) => ProcOp::Encode,
            Self::Decode(_) => ProcOp::Decode,
            Self::Free => ProcOp::Free,
        }
    }

    /// # Safety
    /// `function` must be the proc of `value`.
    pub unsafe fn run(&mut self, function: ProcFn, value: Opaque) -> Result {
        // SAFETY: promised by the caller. C only hands the proc back.
        unsafe { function(std::ptr::from_mut(self).cast::<c_void>(), value.0) }.into_result()?;
        self.failure().map_or(Ok(()), Err)
    }

    pub fn failure(&self) -> Option<Code> {
        match self {
            Self::Encode(Encoder { failure, .. }) | Self::Decode(Decoder { failure, .. }) => {
                *failure
            }
            Self::Free => None,
        }
    }

    pub fn encoded(&mut self) -> Option<&mut Encoded> {
        if let Self::Encode(encoder) = self { Some(&mut encoder.bytes) } else { None }
    }
}

impl Encoder {
    /// Adds `len` bytes, and returns where they lie until the next are added.
    ///
    /// # Safety
    /// `fill` must initialise them.
    #[inline(always)]
    unsafe fn append(&mut self, len: usize, fill: impl FnOnce(*mut u8)) -> Result<*mut u8> {
        if self.bytes.try_reserve(len).is_err() {
            let why = format_args!("there is no room to encode {len} more bytes");
            return Err(*self.failure.insert(Code::NOMEM.because(why)));
        }
        let start = self.bytes.len();
        // SAFETY: so many are reserved, and they are written before they count.
        unsafe {
            fill(self.bytes.as_mut_ptr().add(start));
            self.bytes.set_len(start + len);
            Ok(self.bytes.as_mut_ptr().add(start))
        }
    }

    /// # Safety
    /// `len` bytes must be readable at `source`. A struct's padding travels as it is.
    pub unsafe fn write_from(&mut self, source: *const u8, len: usize) -> Result {
        // SAFETY: promised by the caller.
        unsafe { self.append(len, |end| end.copy_from(source, len)) }.map(drop)
    }

    fn write(&mut self, bytes: &[u8]) -> Result {
        // SAFETY: they are those of a slice.
        unsafe { self.write_from(bytes.as_ptr(), bytes.len()) }
    }

    /// Zeroed bytes for a proc to fill.
    pub fn lend(&mut self, len: usize) -> Result<*mut u8> {
        // SAFETY: it writes all of them.
        unsafe { self.append(len, |end| end.write_bytes(0, len)) }
    }

    pub fn write_string(&mut self, string: Option<&CStr>) -> Result {
        self.write(&[string.is_some().into()])?;
        string.map_or(Ok(()), |string| {
            self.write(&(string.count_bytes() as u64).to_le_bytes())?;
            self.write(string.to_bytes())
        })
    }

    pub fn write_bulk(&mut self, bulk: Option<&Arc<Bulk>>) -> Result {
        self.write(&[bulk.is_some().into()])?;
        let room = self.eager_bytes.saturating_sub(self.bytes.len());
        bulk.map_or(Ok(()), |bulk| self.write(&wire::encode(bulk, room)?))
    }
}

impl Decoder {
    pub fn lend(&mut self, len: usize) -> Result<NonNull<u8>> {
        let (start, available) = (self.rest.cast::<u8>(), self.rest.len());
        let Some(left) = available.checked_sub(len) else {
            let why =
                format_args!("a proc wants {len} bytes, but the message has {available} left");
            return Err(*self.failure.insert(Code::OVERFLOW.because(why)));
        };
        // SAFETY: it stays within the message.
        self.rest = NonNull::slice_from_raw_parts(unsafe { start.add(len) }, left);
        Ok(start)
    }

    pub fn read(&mut self, len: usize) -> Result<&[u8]> {
        // SAFETY: `Proc::decoder` was promised that the message is readable.
        Ok(unsafe { NonNull::slice_from_raw_parts(self.lend(len)?, len).as_ref() })
    }

    fn read_is_some(&mut self) -> Result<bool> {
        match self.read(1)? {
            [0] => Ok(false),
            [1] => Ok(true),
            _ => Err(Code::PROTOCOL_ERROR.because("the message has no string or handle there")),
        }
    }

    /// Its bytes, without a NUL.
    pub fn read_string(&mut self) -> Result<Option<&[u8]>> {
        if !self.read_is_some()? {
            return Ok(None);
        }
        let len = u64::from_le_bytes(self.read(8)?.try_into().expect("it read eight"));
        self.read(len as usize).map(Some)
    }

    pub fn read_bulk(&mut self) -> Result<Option<Arc<Bulk>>> {
        if !self.read_is_some()? {
            return Ok(None);
        }
        // SAFETY: as in `read`.
        let (bulk, len) = wire::decode(unsafe { self.rest.as_ref() }, self.lease.clone())?;
        self.lend(len).map(|_| Some(bulk))
    }
}
