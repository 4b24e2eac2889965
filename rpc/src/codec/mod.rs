//! Values to bytes and back. This is the only module that knows the encoding.

mod encoded;
mod fingerprint;
mod guard;
mod tracer;

use bincode::Options;
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};

pub(crate) use self::encoded::{Encoded, Spares};
pub(crate) use self::fingerprint::{Fingerprints, Types, stable_hash};
pub(crate) use self::guard::Depth;
use crate::{Bytes, Error, ErrorKind, Result};

/// A type that can be an RPC's arguments or reply: any that serde can write and read.
///
/// The encoding does not describe itself, so serde's `flatten`, `untagged` and `skip_serializing_if`
/// do not work. For more than a few bytes use [`Bytes`], which is far faster, rather than
/// `Vec<u8>`.
pub trait Value: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Value for T {}

/// A type that a caller may pass where an RPC says `A`, such as `str` for `String`.
///
/// Implement it for a borrowed twin of your own type if the two serialize alike.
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

#[inline]
pub(crate) fn encode<A>(value: &(impl EncodesAs<A> + ?Sized)) -> Result<Encoded> {
    let mut bytes = Encoded::recycled();
    match value.serialize_as(&mut bincode::Serializer::new(&mut bytes, options())) {
        Ok(()) => Ok(bytes),
        Err(cause) => Err(failed::<A>("encode", &cause)),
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
    caloris_bulk::__private::sharing(bytes.clone(), || decode(bytes, depth))
}

#[inline]
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], depth: Depth) -> Result<T> {
    let budget = guard::Budget::new(bytes.len(), depth);
    let seed = budget.guard(std::marker::PhantomData);
    options().deserialize_seed(seed, bytes).map_err(|cause| failed::<T>("decode", &cause))
}

#[cold]
fn failed<T>(verb: &str, cause: &bincode::ErrorKind) -> Error {
    let cause: &dyn std::fmt::Display = match cause {
        bincode::ErrorKind::Io(_) => &"the bytes end too early",
        _ => cause,
    };
    let name = std::any::type_name::<T>();
    Error::new(ErrorKind::TypeMismatch, format_args!("cannot {verb} a `{name}`: {cause}"))
}

#[cfg(test)]
mod tests;
