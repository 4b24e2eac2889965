//! A type's fingerprint and its shape, each traced once, and shapes as bytes.

use std::any::type_name;

use serde::de::DeserializeOwned;

use super::layout::Root;
use super::tracer::{self, Aliases};
use super::{Depth, Value, decode, encode};
use crate::wire::{self, MAX_INLINE, Member, PeerShape, Shape};
use crate::{Error, ErrorKind, Result};

/// A struct inside another takes five of these levels.
const MAX_SHAPE_DEPTH: Depth = Depth(320);
/// Recursion repeats names, in texts and in the paths of errors.
const MAX_NAME: usize = 256;

/// The fingerprint of `T`, or zero if it cannot be traced or has aliases.
///
/// The first call for a type runs its `Deserialize` many times, so make it outside any lock. Threads
/// that come meanwhile do the same rather than wait. Later calls only read.
#[inline]
pub(crate) fn fingerprint_of<T: DeserializeOwned>() -> u32 {
    Root::of::<T>().fingerprint.get().copied().unwrap_or_else(trace_fingerprint::<T>)
}

#[cold]
#[inline(never)]
fn trace_fingerprint<T: DeserializeOwned>() -> u32 {
    let shape = tracer::trace::<T>(Aliases::Ignore, &|_| {});
    let fingerprint = shape.map_or(0, |shape| shape.fingerprint());
    *Root::of::<T>().fingerprint.get_or_init(|| fingerprint)
}

/// The shape of `T`, or why it has none. The first call is as costly as that of [`fingerprint_of`].
pub(crate) fn shape_of<T: Value>() -> Result<&'static Shape> {
    let cell = &Root::of::<T>().shape;
    let shape = cell.get().unwrap_or_else(|| {
        // Writing a value shows which of a variant's names is its own.
        let traced = tracer::trace::<T>(Aliases::Learn, &|it| drop(encode::<T>(it, MAX_INLINE)));
        cell.get_or_init(|| traced.map_err(|why| no_shape::<T>(&why)))
    });
    shape.as_ref().map_err(Error::clone)
}

fn no_shape<T>(why: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::TypeMismatch, format_args!("`{}` has no shape: {why}", type_name::<T>()))
}

/// Lets peers have the shape of `T`, and returns the fingerprint that they ask for it by.
#[inline]
pub(crate) fn publish_type<T: Value>() -> Result<u32> {
    Root::of::<T>().published.get().copied().map_or_else(publish_first::<T>, Ok)
}

#[cold]
#[inline(never)]
fn publish_first<T: Value>() -> Result<u32> {
    let shape = shape_of::<T>()?;
    // Where release 0.1.0 has a fingerprint, it has to be that one.
    let fingerprint = Some(fingerprint_of::<T>()).filter(|it| *it != 0);
    let fingerprint = fingerprint.unwrap_or_else(|| shape.fingerprint());
    publish(fingerprint, shape).map_err(|why| no_shape::<T>(&why))?;
    Ok(*Root::of::<T>().published.get_or_init(|| fingerprint))
}

pub(crate) fn publish(fingerprint: u32, shape: &Shape) -> Result<()> {
    wire::publish(fingerprint, shape, &shape_to_bytes(shape)?)
}

/// Fails unless a peer would accept it.
pub(crate) fn shape_to_bytes(shape: &Shape) -> Result<Vec<u8>> {
    let bytes = encode::<Shape>(shape, MAX_INLINE).map(|payload| payload.tail().to_vec());
    bytes.ok().filter(|bytes| shape_from_bytes(bytes).is_ok()).ok_or_else(|| {
        let why = "its shape is over 64 KiB, nests over 60 structs deep, or has a name of over 256 \
                   bytes; split the RPC, or send a part of the value as `Bytes`";
        Error::new(ErrorKind::TypeMismatch, why)
    })
}

pub(crate) fn shape_from_bytes(bytes: &[u8]) -> Result<Shape> {
    let shape = match bytes.len() {
        ..=MAX_INLINE => decode(bytes, MAX_SHAPE_DEPTH),
        _ => Err(Error::new(ErrorKind::TypeMismatch, "it is over 64 KiB")),
    };
    let shape = shape.and_then(|shape| match longest_name(&shape) {
        ..=MAX_NAME => Ok(shape),
        _ => Err(Error::new(ErrorKind::TypeMismatch, "a name in it is over 256 bytes")),
    });
    shape.map_err(|why| why.during("reading the shape of the peer's type"))
}

fn longest_name(shape: &Shape) -> usize {
    let of_member = |it: &Member| it.names().map(str::len).chain([longest_name(&it.shape)]).max();
    match shape {
        Shape::Named(name, inner) => name.len().max(longest_name(inner)),
        Shape::Option(inner) | Shape::Seq(inner) => longest_name(inner),
        Shape::Map(key, value) => longest_name(key).max(longest_name(value)),
        Shape::Tuple(parts) => parts.iter().map(longest_name).max().unwrap_or(0),
        Shape::Struct(all) | Shape::Enum(all) => all.iter().flat_map(of_member).max().unwrap_or(0),
        _ => 0,
    }
}

pub(crate) fn decode_peer_shape(shape: &PeerShape) -> Result<&Shape> {
    let decode = || shape_from_bytes(shape.encoded.get().map_or(&[], |bytes| bytes));
    shape.decoded.get_or_init(decode).as_ref().map_err(Error::clone)
}
