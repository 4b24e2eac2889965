//! Values to bytes and back. This is the only module that knows the encoding.

mod checker;
mod cursor;
mod encoder;
mod failure;
mod fingerprint;
mod guard;
mod layout;
mod output;
mod recorder;
mod round_trip;
mod tracer;
mod variants;

use std::any::type_name;
use std::marker::PhantomData;

use caloris_bulk::__private::sharing;
use serde::de::{DeserializeOwned, DeserializeSeed};
use serde::{Serialize, Serializer};

use self::checker::Checker;
use self::encoder::Encoder;
pub(crate) use self::fingerprint::fingerprint_of;
pub(crate) use self::guard::Depth;
use self::layout::Root;
use crate::wire::{Input, Payload, encoding};
use crate::{Bytes, Error, ErrorKind, Result};

const NEEDS_DESCRIPTION: &str = "needs an encoding that describes itself, as serde's `flatten`, \
    `untagged` and `tag` and `serde_json::Value` do";
const ENDS_TOO_EARLY: &str = "the bytes end too early";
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
/// A `Vec` or slice of bytes or other [`Number`](crate::Number)s is encoded and decoded in one copy
/// each. Over 64 KiB, [`Bytes`] is faster still, since it needs neither.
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

/// Fails if the value would not arrive as it is, or as soon as it passes `limit` bytes.
#[inline]
pub(crate) fn encode<A: Value>(
    value: &(impl EncodesAs<A> + ?Sized),
    limit: usize,
) -> Result<Payload> {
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
    // Tracing records the layout too.
    fingerprint_of::<T>();
    if let Some(part) = Root::of::<T>().reader_of_any(type_name::<T>()) {
        tracing::warn!(
            rpc,
            "some values cannot travel: `{part}` or a field of it {NEEDS_DESCRIPTION}"
        );
    }
}

#[inline]
pub(crate) fn decode_input<T: DeserializeOwned>(input: Input<'_>, depth: Depth) -> Result<T> {
    match input {
        Input::Borrowed(bytes) => decode(bytes, depth),
        Input::Shared(bytes) => decode_shared(bytes, depth),
    }
}

#[cold]
fn decode_shared<T: DeserializeOwned>(bytes: &Bytes, depth: Depth) -> Result<T> {
    sharing(bytes.clone(), || decode(bytes, depth))
}

#[inline]
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], depth: Depth) -> Result<T> {
    decode_seed(PhantomData, bytes, depth).map_err(|cause| undecodable(type_name::<T>(), &cause))
}

/// Decodes what this side has written, and records the type's layout on the way.
fn record<T: DeserializeOwned>(bytes: &Bytes) -> bincode::Result<T> {
    // How deep a value may be is for its receiver to say.
    sharing(bytes.clone(), || decode_seed(recorder::seed(), bytes, Depth(u32::MAX)))
}

#[inline]
fn decode_seed<T>(
    seed: impl for<'de> DeserializeSeed<'de, Value = T>,
    bytes: &[u8],
    depth: Depth,
) -> bincode::Result<T> {
    let budget = guard::Budget::new(bytes, depth);
    let mut deserializer = bincode::Deserializer::with_bincode_read(&budget.input, encoding());
    let outcome = budget.guard(seed).deserialize(&mut deserializer);
    if outcome.is_ok() && !budget.input.is_empty() {
        return Err(serde::de::Error::custom("there are bytes remaining after its end"));
    }
    outcome
}

#[cold]
fn undecodable(type_name: &str, cause: &bincode::ErrorKind) -> Error {
    let message = format_args!("cannot decode a `{type_name}`: {}", reason(cause));
    Error::new(ErrorKind::TypeMismatch, message)
}

fn reason(cause: &bincode::ErrorKind) -> &dyn std::fmt::Display {
    match cause {
        bincode::ErrorKind::Io(_) => &ENDS_TOO_EARLY,
        _ => cause,
    }
}

#[cfg(test)]
mod tests;
