//! Users' values to bytes and back.

mod borrowed;
mod checker;
mod cursor;
mod draft;
mod encoder;
mod failure;
mod guard;
mod layout;
mod output;
mod recorder;
mod round_trip;
mod shaped;
mod shapes;
mod tracer;
mod variants;

use std::any::type_name;
use std::marker::PhantomData;

use caloris_bulk::__private::sharing;
use serde::de::{DeserializeOwned, DeserializeSeed};
use serde::{Serialize, Serializer};

pub use self::borrowed::{Borrowed, encoded_as};
use self::checker::Checker;
use self::encoder::Encoder;
pub(crate) use self::guard::Depth;
use self::layout::Root;
pub use self::shaped::Dynamic;
pub(crate) use self::shaped::{DEFAULTED, Role, decode_dynamic, encode_dynamic};
pub(crate) use self::shapes::{
    decode_peer_shape, fingerprint_of, publish, publish_type, shape_from_bytes, shape_of,
    shape_to_bytes,
};
use crate::wire::{Payload, Received, Shape, encoding};
use crate::{Bytes, Error, ErrorKind, Result};

const NEEDS_DESCRIPTION: &str = "needs an encoding that describes itself, as serde's `flatten`, \
    `untagged` and `tag` and `serde_json::Value` do";
const ENDS_TOO_EARLY: &str = "the bytes end too early";
const BYTES_REMAIN: &str = "there are bytes remaining after its end";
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

/// `written` is the shape that the value is written in, unless that is the one of `T`.
#[inline(never)]
pub(crate) fn decode_received<T: Value>(
    value: &Received,
    written: Option<&Shape>,
    role: Role,
    depth: Depth,
) -> Result<T> {
    sharing_if_pulled(value, || match written {
        Some(shape) => shaped::decode(value, shape, role, depth),
        None => decode(value, depth),
    })
}

pub(crate) fn decode_shaped<T: Value>(bytes: &[u8], written: &Shape, depth: Depth) -> Result<T> {
    shaped::decode(bytes, written, Role::Other, depth)
}

pub(crate) fn decode_received_dynamic(
    value: &Received,
    written: &Shape,
    depth: Depth,
) -> Result<Dynamic> {
    sharing_if_pulled(value, || decode_dynamic(value, written, depth))
}

/// Lets long strings go on referring to a value that has a buffer of its own.
fn sharing_if_pulled<T>(value: &Received, decode: impl FnOnce() -> T) -> T {
    match value {
        Received::Pulled(bytes) => sharing(bytes.clone(), decode),
        Received::Copied(_) => decode(),
    }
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
        return Err(serde::de::Error::custom(BYTES_REMAIN));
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
