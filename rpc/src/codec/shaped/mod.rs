//! Values whose type this side lacks, read and written by their shape.
//!
//! One [`Reader`] walks the bytes along their writer's shape. [`evolved`] hands what it finds to a
//! Rust type, by the names of fields and variants, and [`dynamic`] builds a tree of it.

mod dynamic;
mod evolved;
mod mismatch;
mod parameters;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::any::type_name;

pub use self::dynamic::Dynamic;
use self::mismatch::Mismatch;
pub(crate) use self::parameters::DEFAULTED;
use self::reader::Reader;
pub(crate) use self::writer::encode_dynamic;
use super::guard::{Budget, Depth};
use super::{BYTES_REMAIN, Value};
use crate::Result;
use crate::wire::Shape;

/// What a value is to its call.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    /// A list of parameters, which may have grown at its end.
    Arguments,
    Other,
}

/// Decodes a `T` from bytes that were written for another version of it.
pub(super) fn decode<T: Value>(
    bytes: &[u8],
    written: &Shape,
    role: Role,
    depth: Depth,
) -> Result<T> {
    let value = read_all(bytes, depth, |outside| match role {
        Role::Arguments => parameters::read(outside, written),
        Role::Other => outside.part(written, std::marker::PhantomData),
    });
    value.map_err(|why| why.into_error(format_args!("cannot decode a `{}`", type_name::<T>())))
}

pub(crate) fn decode_dynamic(bytes: &[u8], written: &Shape, depth: Depth) -> Result<Dynamic> {
    let value = read_all(bytes, depth, |outside| outside.enter(written, dynamic::read));
    value.map_err(|why| why.into_error("cannot decode a value"))
}

fn read_all<T>(
    bytes: &[u8],
    depth: Depth,
    read: impl FnOnce(Reader<'_, '_>) -> Result<T, Mismatch>,
) -> Result<T, Mismatch> {
    let budget = Budget::new(bytes, depth);
    let value = read(Reader::outside(budget.allowance()))?;
    if budget.input.is_empty() { Ok(value) } else { Err(Mismatch::new(BYTES_REMAIN)) }
}
