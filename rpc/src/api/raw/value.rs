//! Bytes that have arrived, and the ways between them and typed values.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use caloris_bulk::__private::decode_with_lease;

use crate::codec::{self, Depth};
use crate::shard::{self, Outcome, Shard};
use crate::wire::{Input, Payload, Received};
use crate::{Bytes, EncodesAs, Result, Value};

/// A request's bytes, as its handler borrows them. It derefs to `[u8]`.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    input: Input<'a>,
    depth: Depth,
}

/// A reply's bytes. It derefs to `[u8]`.
pub struct Reply {
    bytes: Received,
    lease: Option<Lease>,
    depth: Depth,
}

/// While any clone of it lives, the server keeps what its handler gave to
/// [`Request::keep`](crate::Request::keep), and the call counts against the server's window.
#[derive(Clone)]
#[must_use = "dropping it lets the server drop what it lends"]
pub struct Lease(Arc<shard::Lease>);

impl Payload {
    /// The bytes that a typed RPC sends for `value`. Fails as a typed call would, and as
    /// [`TooLarge`](crate::ErrorKind::TooLarge) as soon as they pass `max_bytes`.
    #[inline]
    pub fn encode<T: Value>(
        value: &(impl EncodesAs<T> + ?Sized),
        max_bytes: usize,
    ) -> Result<Self> {
        codec::encode(value, max_bytes)
    }
}

impl<'a> Arguments<'a> {
    #[inline]
    pub(super) fn new(input: Input<'a>, shard: &Shard) -> Self {
        Self { input, depth: Depth(shard.node.settings.max_depth) }
    }

    /// The value that a typed caller has sent.
    #[inline]
    pub fn decode<T: Value>(self) -> Result<T> {
        codec::decode_input(self.input, self.depth)
    }

    /// Bytes that outlast the borrow. Over 64 KiB that takes no copy.
    pub fn to_bytes(self) -> Bytes {
        match self.input {
            Input::Borrowed(bytes) => Bytes::copy_from_slice(bytes),
            Input::Shared(bytes) => bytes.clone(),
        }
    }
}

impl Reply {
    #[inline(always)]
    pub(super) fn new(outcome: Outcome, shard: &Arc<Shard>) -> Result<Self> {
        let lease = shard::Lease::of(&outcome, shard).map(|lease| Lease(Arc::new(lease)));
        Ok(Self { bytes: outcome.value?, lease, depth: Depth(shard.node.settings.max_depth) })
    }

    /// The value that a typed handler has sent. Each descriptor in it holds the lease.
    #[inline]
    pub fn decode<T: Value>(&self) -> Result<T> {
        let decode = || codec::decode_input(self.bytes.as_input(), self.depth);
        let value = match &self.lease {
            Some(Lease(lease)) => decode_with_lease(Arc::clone(lease) as _, decode),
            None => decode(),
        };
        value.map_err(|error| error.ran(true))
    }

    /// The lease, if the reply lends memory. The reply holds it too.
    pub fn lease(&self) -> Option<Lease> {
        self.lease.clone()
    }

    /// The bytes, without the lease. Over 64 KiB that takes no copy.
    pub fn into_bytes(self) -> Bytes {
        self.bytes.into_bytes()
    }
}

impl Deref for Arguments<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.input.bytes()
    }
}

impl Deref for Reply {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl fmt::Debug for Arguments<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arguments").field("len", &self.len()).finish()
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("len", &self.len()).field("lease", &self.lease).finish()
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").finish_non_exhaustive()
    }
}
