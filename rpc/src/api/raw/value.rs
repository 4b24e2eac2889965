//! Bytes that have arrived, and the ways between them and typed values.

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use caloris_bulk::__private::decode_with_lease;
use parking_lot::Mutex;

use crate::codec::{self, Depth, Dynamic, Role};
use crate::shard::{self, Outcome, Shard};
use crate::wire::{Input, Kept, Payload, PeerShape, Received, Shape};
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
    /// Not a box, since dropping an `Arc` is code that the usual reply need not have inline.
    extras: Option<Arc<Extras>>,
    depth: Depth,
}

struct Extras {
    lease: Option<Lease>,
    shape: Option<Arc<PeerShape>>,
    channel: Mutex<Option<Box<dyn Any + Send>>>,
}

/// While any clone of it lives, the server keeps what its handler gave to
/// [`Request::keep`](crate::Request::keep), and the call counts against the server's window.
#[derive(Clone)]
#[must_use = "dropping it lets the server drop what it lends"]
pub struct Lease(Arc<shard::Lease>);

impl Payload {
    /// The bytes that a typed RPC sends for `value`. Fails as a typed call would, and as
    /// [`TooLarge`](crate::ErrorKind::TooLarge) as soon as they pass `max_value_bytes`.
    #[inline]
    pub fn encode<T: Value>(
        value: &(impl EncodesAs<T> + ?Sized),
        max_value_bytes: usize,
    ) -> Result<Self> {
        codec::encode(value, max_value_bytes)
    }

    /// The bytes that a type of that shape would send for `value`. An error names the field, and
    /// what was expected there.
    ///
    /// `convert` sees each part of the value first, with the shape that it has to fit, and returns what
    /// to take for it: `|_, part| Ok(part)` changes nothing.
    pub fn encode_dynamic(
        shape: &Shape,
        value: Dynamic,
        max_value_bytes: usize,
        mut convert: impl FnMut(&Shape, Dynamic) -> Result<Dynamic>,
    ) -> Result<Self> {
        codec::encode_dynamic(shape, value, max_value_bytes, &mut convert)
    }
}

fn decoded(shape: Option<&Arc<PeerShape>>) -> Result<Option<&Shape>> {
    shape.map(|shape| codec::decode_peer_shape(shape)).transpose()
}

impl<'a> Arguments<'a> {
    #[inline]
    pub(super) fn new(input: Input<'a>, shard: &Shard) -> Self {
        Self { input, depth: Depth(shard.node.settings.max_depth) }
    }

    /// The value that a typed caller has sent. If the RPC is evolving, its type may have been another.
    #[inline]
    pub fn decode<T: Value>(self) -> Result<T> {
        match self.input {
            Input::Borrowed(bytes) => codec::decode(bytes, self.depth),
            Input::Kept(Kept { value, shape }) => {
                codec::decode_received(value, decoded(shape.as_ref())?, Role::Arguments, self.depth)
            }
        }
    }

    /// The value as a tree. It has `shape`, or the caller's if the RPC is evolving and that differs.
    pub fn decode_dynamic(self, shape: &Shape) -> Result<Dynamic> {
        let Kept { value, shape: written } = self.input.keep();
        codec::decode_received_dynamic(
            &value,
            decoded(written.as_ref())?.unwrap_or(shape),
            self.depth,
        )
    }

    /// Bytes that outlast the borrow. Over 64 KiB that takes no copy.
    pub fn to_bytes(self) -> Bytes {
        self.input.keep().value.into_bytes()
    }
}

impl Extras {
    #[inline(never)]
    fn new(mut extras: Box<shard::Extras>, shard: &Arc<Shard>) -> Arc<Self> {
        let lease = shard::Lease::take(&mut extras, shard).map(|lease| Lease(Arc::new(lease)));
        Arc::new(Self { lease, shape: extras.shape, channel: extras.channel.into() })
    }
}

impl Reply {
    #[inline(always)]
    pub(super) fn new(outcome: Outcome, shard: &Arc<Shard>) -> Result<Self> {
        let extras = outcome.extras.map(|extras| Extras::new(extras, shard));
        Ok(Self { bytes: outcome.value?, extras, depth: Depth(shard.node.settings.max_depth) })
    }

    /// The value that a typed handler has sent. Each descriptor in it holds the lease.
    #[inline]
    pub fn decode<T: Value>(&self) -> Result<T> {
        match (&self.bytes, &self.extras) {
            (Received::Copied(bytes), None) => {
                codec::decode(bytes, self.depth).map_err(|error| error.ran(true))
            }
            _ => self.read(|written| {
                codec::decode_received(&self.bytes, written, Role::Other, self.depth)
            }),
        }
    }

    /// The value as a tree; see [`Arguments::decode_dynamic`]. Each descriptor in it holds the lease.
    pub fn decode_dynamic(&self, shape: &Shape) -> Result<Dynamic> {
        self.read(|written| {
            codec::decode_received_dynamic(&self.bytes, written.unwrap_or(shape), self.depth)
        })
    }

    #[inline(never)]
    fn read<T>(&self, decode: impl FnOnce(Option<&Shape>) -> Result<T>) -> Result<T> {
        let decode = || decode(decoded(self.extras.as_ref().and_then(|it| it.shape.as_ref()))?);
        let value = match self.lease() {
            Some(Lease(lease)) => decode_with_lease(lease, decode),
            None => decode(),
        };
        value.map_err(|error| error.ran(true))
    }

    pub(super) fn into_channel(self) -> Option<Box<dyn Any + Send>> {
        self.extras?.channel.lock().take()
    }

    /// The lease, if the reply lends memory. The reply holds it too.
    pub fn lease(&self) -> Option<Lease> {
        self.extras.as_ref()?.lease.clone()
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
        f.debug_struct("Reply").field("len", &self.len()).field("lease", &self.lease()).finish()
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").finish_non_exhaustive()
    }
}
