//! Values to bytes and back. This is the only module that knows the encoding.

mod checker;
mod encoded;
mod encoder;
mod failure;
mod fingerprint;
mod guard;
mod layout;
mod recorder;
mod round_trip;
mod tracer;
mod variants;

use std::any::type_name;
use std::sync::atomic::Ordering::Acquire;

use bincode::Options;
use caloris_bulk::__private::sharing;
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};

use self::checker::Checker;
pub(crate) use self::encoded::{Encoded, Spares};
use self::encoder::Encoder;
pub(crate) use self::fingerprint::{Fingerprints, Types, stable_hash};
pub(crate) use self::guard::Depth;
use self::layout::Root;
use crate::{Bytes, Error, ErrorKind, Result};

const NEEDS_DESCRIPTION: &str = "needs an encoding that describes itself, as serde's `flatten`, \
    `untagged` and `tag` and `serde_json::Value` do";
const TOO_DEEP_FOR_STACK: &str = "it nests too deeply for this thread's stack";

/// Those of a struct's fields or an enum's variants.
type Names = &'static [&'static str];

/// A type that can be an RPC's arguments or reply.
///
/// The encoding does not describe itself, so serde's `flatten`, `untagged` and `tag` do not work,
/// and nor does a field that is only written or only read, as with `skip_serializing_if`. Encoding
/// such a value fails as [`TypeMismatch`](ErrorKind::TypeMismatch), and names the place. To find
/// out, the sender runs the type's `Deserialize` too.
///
/// For more than a few bytes use [`Bytes`], which is far faster, rather than `Vec<u8>`.
pub trait Value: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Value for T {}

/// A type that a caller may pass where an RPC says `A`, such as `str` for `String`.
///
/// Implement it for a borrowed twin of your own type if the two serialize alike. Give its fields and
/// variants the same names, or each value is decoded once more to check it.
#[diagnostic::on_unimplemented(message = "this RPC takes `{A}`, not `{Self}`")]
pub trait EncodesAs<A>: Serialize {
    /// Serializes `self` as an `A` would be.
    fn serialize_as<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.serialize(serializer)
    }
}

impl<T: Serialize> EncodesAs<T> for T {}
impl EncodesAs<String> for str {}
impl<T: Serialize> EncodesAs<Vec<T>> for [T] {}

impl EncodesAs<Bytes> for [u8] {
    fn serialize_as<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

fn options() -> impl Options {
    bincode::DefaultOptions::new()
        .with_fixint_encoding()
        .with_little_endian()
        .reject_trailing_bytes()
}

/// Fails if the value would not arrive as it is, or as soon as it passes `limit` bytes.
#[inline]
pub(crate) fn encode<A: Value>(
    value: &(impl EncodesAs<A> + ?Sized),
    limit: usize,
) -> Result<Encoded> {
    let mut checker = Checker::new::<A>(limit);
    let mut outcome = value.serialize_as(Encoder::new(&mut checker));
    if checker.findings.has_differences && outcome.is_ok() {
        outcome = round_trip::verify(value, &checker, limit);
    }
    let encoded = outcome.and_then(|()| checker.output.finish());
    encoded.map_err(|failure| failure.into_error(type_name::<A>()))
}

/// Warns if `T`, or a part of it, can never be decoded.
pub(crate) fn warn_if_undecodable<T: Value>(rpc: &str) {
    let (root, whole) = (Root::of::<T>(), type_name::<T>());
    if !root.is_traced.load(Acquire) {
        tracer::trace::<T>();
    }
    if let Some(part) = root.reader_of_any(whole) {
        tracing::warn!(
            rpc,
            "some values cannot travel: `{part}` or a field of it {NEEDS_DESCRIPTION}"
        );
    }
}

/// A value as it has arrived.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Borrowed(&'a [u8]),
    /// Long strings can go on referring to it.
    Shared(&'a Bytes),
}

impl Input<'_> {
    #[inline]
    pub fn decode<T: DeserializeOwned>(self, depth: Depth) -> Result<T> {
        match self {
            Self::Borrowed(bytes) => decode(bytes, depth),
            Self::Shared(bytes) => decode_shared(bytes, depth),
        }
    }
}

#[cold]
fn decode_shared<T: DeserializeOwned>(bytes: &Bytes, depth: Depth) -> Result<T> {
    sharing(bytes.clone(), || decode(bytes, depth))
}

#[inline]
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], depth: Depth) -> Result<T> {
    let budget = guard::Budget::new(bytes.len(), depth);
    let seed = budget.guard(std::marker::PhantomData);
    options().deserialize_seed(seed, bytes).map_err(|cause| undecodable(type_name::<T>(), &cause))
}

/// Decodes what this side has written, and records the type's layout on the way.
fn record<T: DeserializeOwned>(bytes: &Bytes) -> bincode::Result<T> {
    // How deep a value may be is for its receiver to say.
    let budget = guard::Budget::new(bytes.len(), Depth(u32::MAX));
    sharing(bytes.clone(), || options().deserialize_seed(budget.guard(recorder::seed()), bytes))
}

#[cold]
fn undecodable(type_name: &str, cause: &bincode::ErrorKind) -> Error {
    let message = format_args!("cannot decode a `{type_name}`: {}", reason(cause));
    Error::new(ErrorKind::TypeMismatch, message)
}

fn reason(cause: &bincode::ErrorKind) -> &dyn std::fmt::Display {
    match cause {
        bincode::ErrorKind::Io(_) => &"the bytes end too early",
        _ => cause,
    }
}

#[cfg(test)]
mod tests;
