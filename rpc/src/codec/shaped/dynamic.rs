//! A value as a tree, for a program that learns its type only at run time.

use caloris_bulk::__private::shared;
use serde::Deserialize;

use super::Mismatch;
use super::reader::{Leaf, Reader};
use crate::wire::{Member, Shape};
use crate::{Bytes, RemoteBulk};

type Result<T> = std::result::Result<T, Mismatch>;

/// A value of any [`Shape`].
///
/// Decoding gives each shape one form. Encoding also takes the forms that JSON would have: an integer
/// for a float, a list for a tuple, a map for a struct, and for a variant its name or a map of one entry.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Dynamic {
    /// A unit, or `None`. A `Some` is just its value, unless that would be this or the next.
    Null,
    /// A `Some` that needs saying, such as `Some(None)`.
    Some(Box<Dynamic>),
    /// A `bool`.
    Bool(bool),
    /// Any integer up to `i128::MAX`.
    Int(i128),
    /// A larger one.
    U128(u128),
    /// An `f32`.
    F32(f32),
    /// An `f64`.
    F64(f64),
    /// A string or a `char`.
    Str(String),
    /// A sequence of numbers of that shape, as their little-endian bytes. Bytes are one of `U8`.
    Numbers(Shape, Bytes),
    /// Any other sequence.
    Seq(Vec<Dynamic>),
    /// A tuple or an array.
    Tuple(Vec<Dynamic>),
    /// A map's keys and values.
    Map(Vec<(Dynamic, Dynamic)>),
    /// A struct's fields, by name.
    Struct(Vec<(String, Dynamic)>),
    /// A variant's name, and its contents unless it is a unit.
    Variant(String, Option<Box<Dynamic>>),
    /// A descriptor.
    RemoteBulk(Box<RemoteBulk>),
}

impl Dynamic {
    /// The elements of [`Dynamic::Numbers`], one by one. There are none if `shape` is no number.
    pub fn numbers<'a>(shape: &'a Shape, bytes: &'a [u8]) -> impl Iterator<Item = Self> + 'a {
        let chunks = shape.width().map(|width| bytes.chunks_exact(width)).into_iter().flatten();
        chunks.map(|bytes| Leaf::number(shape, bytes).into())
    }
}

impl From<Leaf<'_>> for Dynamic {
    fn from(leaf: Leaf<'_>) -> Self {
        match leaf {
            Leaf::Unit => Self::Null,
            Leaf::Bool(value) => Self::Bool(value),
            Leaf::Char(value) => Self::Str(value.into()),
            Leaf::Str(value) => Self::Str(value.into()),
            Leaf::U64(value) => Self::Int(value.into()),
            Leaf::I64(value) => Self::Int(value.into()),
            Leaf::I128(value) => Self::Int(value),
            Leaf::U128(value) => Self::U128(value),
            Leaf::F32(value) => Self::F32(value),
            Leaf::F64(value) => Self::F64(value),
        }
    }
}

pub(super) fn read(reader: Reader<'_, '_>) -> Result<Dynamic> {
    let part = |shape| {
        reader.allowance.spend::<Mismatch>(size_of::<Dynamic>())?;
        reader.descend::<()>()?.enter(shape, read)
    };
    let element = |index, shape| part(shape).map_err(|why| why.in_element(index));
    let member = |Member { name, shape, .. }: &Member| {
        reader.allowance.spend::<Mismatch>(size_of::<String>() + name.len())?;
        reader.descend::<()>()?.enter(shape, read).map_err(|why| why.in_member(name))
    };
    Ok(match reader.shape() {
        Shape::Option(inner) if reader.flag()? => {
            match reader.descend::<()>()?.enter(inner, read)? {
                inside @ (Dynamic::Null | Dynamic::Some(_)) => {
                    reader.allowance.spend::<Mismatch>(size_of::<Dynamic>())?;
                    Dynamic::Some(inside.into())
                }
                inside => inside,
            }
        }
        Shape::Option(_) => Dynamic::Null,
        Shape::Seq(element) if let Some(width) = element.unnamed().width() => {
            let bytes = reader.packed(width)?;
            let bytes = shared(bytes).unwrap_or_else(|| Bytes::copy_from_slice(bytes));
            Dynamic::Numbers(element.unnamed().clone(), bytes)
        }
        Shape::Seq(shape) => {
            Dynamic::Seq((0..reader.count()?).map(|it| element(it, shape)).collect::<Result<_>>()?)
        }
        Shape::Tuple(parts) => {
            let parts = parts.iter().enumerate().map(|(index, shape)| element(index, shape));
            Dynamic::Tuple(parts.collect::<Result<_>>()?)
        }
        Shape::Map(key, value) => {
            let entry = |index| Ok((element(index, key)?, element(index, value)?));
            Dynamic::Map((0..reader.count()?).map(entry).collect::<Result<_>>()?)
        }
        shape if shape.is_remote_bulk() => {
            Dynamic::RemoteBulk(RemoteBulk::deserialize(reader)?.into())
        }
        Shape::Struct(fields) => {
            reader.allowance.spend::<Mismatch>(size_of::<Dynamic>() * fields.len())?;
            let fields = fields.iter().map(|field| Ok((field.name.clone(), member(field)?)));
            Dynamic::Struct(fields.collect::<Result<_>>()?)
        }
        Shape::Enum(variants) => {
            let variant = reader.variant(variants)?;
            let contents = Some(member(variant)?).filter(|_| variant.shape != Shape::Unit);
            Dynamic::Variant(variant.name.clone(), contents.map(Box::new))
        }
        _ => reader.leaf()?.into(),
    })
}
