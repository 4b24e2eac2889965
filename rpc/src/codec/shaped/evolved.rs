//! Hands a value to another version of its type, as a format with names would.
//!
//! The type's own `Deserialize` then applies `default`, `alias`, `other` and the ranges of numbers.

use std::any::{TypeId, type_name};

use caloris_bulk::__private::NumberVecBuilder;
use serde::de::value::StrDeserializer;
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::reader::{Leaf, Reader};
use super::{DEFAULTED, Mismatch};
use crate::codec::Names;
use crate::wire::{Member, Shape};

type Result<T> = std::result::Result<T, Mismatch>;

/// Stands for a parameter that its caller does not have.
pub(super) const ABSENT: &Shape = &Shape::Unit;

/// What is read element by element.
#[derive(Clone, Copy)]
pub(super) enum Parts<'s> {
    Seq(&'s Shape, usize),
    Tuple(&'s [Shape]),
    Fields(&'s [Member]),
    /// As many as are asked for: those past the end are absent.
    Parameters(&'s [Shape]),
}

pub(super) struct Elements<'s, 'de> {
    pub reader: Reader<'s, 'de>,
    pub parts: Parts<'s>,
    pub taken: usize,
}

/// What is read as keys and values.
#[derive(Clone, Copy)]
enum Pairs<'s> {
    Map(&'s Shape, &'s Shape, usize),
    /// With the names that the type knows.
    Fields(&'s [Member], Names),
}

struct Entries<'s, 'de> {
    reader: Reader<'s, 'de>,
    pairs: Pairs<'s>,
    taken: usize,
}

struct Variant<'s, 'de> {
    reader: Reader<'s, 'de>,
    written: &'s Member,
    known: Names,
}

impl<'de> Reader<'_, 'de> {
    /// Reads the next part, which lies directly in this one.
    pub fn part<S: DeserializeSeed<'de>>(self, part: &Shape, seed: S) -> Result<S::Value> {
        let value = self.enter(part, |part| seed.deserialize(part));
        value.map_err(|why| why.between(part, type_name::<S::Value>()))
    }
}

/// Reads one of as many elements as the peer chose.
fn element<'de, S: DeserializeSeed<'de>>(
    mut reader: Reader<'_, 'de>,
    shape: &Shape,
    seed: S,
) -> Result<S::Value> {
    reader.allowance = reader.allowance.charge::<S::Value, Mismatch>()?;
    reader.part(shape, seed)
}

/// The first of a member's names that the type knows, or else its own. So an `alias` works in both
/// directions.
#[inline]
fn known_name<'s>(reader: Reader<'_, '_>, member: &'s Member, known: Names) -> Result<&'s str> {
    if member.aliases.is_empty() {
        return Ok(&member.name);
    }
    reader.allowance.spend::<Mismatch>(member.aliases.len() * known.len())?;
    Ok(member.names().find(|name| known.contains(name)).unwrap_or(&member.name))
}

/// Has `read` read a value that may have become optional.
#[inline(always)]
fn required<'de, T>(
    reader: Reader<'_, 'de>,
    read: impl FnOnce(Reader<'_, 'de>) -> Result<T>,
) -> Result<T> {
    match reader.shape() {
        Shape::Option(inner) => inside_option(reader, inner, read),
        _ => read(reader),
    }
}

#[inline(never)]
fn inside_option<'de, T>(
    reader: Reader<'_, 'de>,
    inner: &Shape,
    read: impl FnOnce(Reader<'_, 'de>) -> Result<T>,
) -> Result<T> {
    match reader.flag()? {
        true => reader.descend::<()>()?.enter(inner, |inner| required(inner, read)),
        false => Err(Mismatch::new("it is `None`")),
    }
}

fn visit_leaf<'de, V: Visitor<'de>>(leaf: Leaf<'de>, visitor: V) -> Result<V::Value> {
    match leaf {
        Leaf::Unit => visitor.visit_unit(),
        Leaf::Bool(value) => visitor.visit_bool(value),
        Leaf::Char(value) => visitor.visit_char(value),
        Leaf::Str(value) => visitor.visit_borrowed_str(value),
        Leaf::U64(value) => visitor.visit_u64(value),
        Leaf::I64(value) => visitor.visit_i64(value),
        Leaf::I128(value) => visitor.visit_i128(value),
        Leaf::U128(value) => visitor.visit_u128(value),
        Leaf::F32(value) => visitor.visit_f32(value),
        Leaf::F64(value) => visitor.visit_f64(value),
    }
}

/// Whether `T` is a vector of the numbers that have that shape.
fn is_vec_of<T>(element: &Shape) -> bool {
    macro_rules! any {
        ($($shape:ident $($number:ty),*;)*) => {
            match element {
                $(Shape::$shape => [$(TypeId::of::<Vec<$number>>()),*].contains(&typeid::of::<T>()),)*
                _ => false,
            }
        };
    }
    any! {
        U8 u8; U16 u16; U32 u32; U64 u64, usize; U128 u128; F32 f32;
        I8 i8; I16 i16; I32 i32; I64 i64, isize; I128 i128; F64 f64;
    }
}

fn visit_elements<'de, V: Visitor<'de>>(reader: Reader<'_, 'de>, visitor: V) -> Result<V::Value> {
    let parts = match reader.shape() {
        Shape::Seq(element) => Parts::Seq(element, reader.count()?),
        Shape::Tuple(parts) => Parts::Tuple(parts),
        _ => return Err(Mismatch::new("the types do not fit")),
    };
    Elements::visit(reader, parts, visitor)
}

fn visit_entries<'de, V: Visitor<'de>>(
    reader: Reader<'_, 'de>,
    known: Names,
    visitor: V,
) -> Result<V::Value> {
    let (pairs, len) = match reader.shape() {
        Shape::Map(key, value) => reader.count().map(|len| (Pairs::Map(key, value, len), len))?,
        Shape::Struct(fields) => (Pairs::Fields(fields, known), fields.len()),
        // A unit struct or variant may get its first field.
        Shape::Unit if !known.is_empty() => (Pairs::Fields(&[], known), 0),
        _ => return Err(Mismatch::new("the types do not fit")),
    };
    let mut entries = Entries { reader: reader.descend::<V::Value>()?, pairs, taken: 0 };
    let value = visitor.visit_map(&mut entries)?;
    check_all_taken(entries.taken, len).map(|()| value)
}

fn check_all_taken(taken: usize, len: usize) -> Result<()> {
    match taken < len {
        true => Err(Mismatch::new(format_args!("it has {len} elements, and {taken} are read"))),
        false => Ok(()),
    }
}

impl<'de> Deserializer<'de> for Reader<'_, 'de> {
    type Error = Mismatch;

    /// A type that reads anything at all has no shape, so only those of leaves come here.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visit_leaf(required(self, |it| it.leaf())?, visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f64 char str string identifier
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match required(self, |it| it.leaf())? {
            Leaf::F64(wide) if wide.is_finite() && (wide as f32).is_infinite() => {
                Err(Mismatch::new(format_args!("{wide:e} is out of range")))
            }
            leaf => visit_leaf(leaf, visitor),
        }
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        required(self, |it| match it.shape() {
            Shape::Str => visitor.visit_borrowed_bytes(it.packed(1)?),
            Shape::Seq(element) if **element == Shape::U8 => {
                visitor.visit_borrowed_bytes(it.packed(1)?)
            }
            _ => visit_elements(it, visitor),
        })
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let inside = self.descend::<V::Value>()?;
        match self.shape() {
            Shape::Option(inner) if self.flag()? => {
                inside.enter(inner, |it| visitor.visit_some(it))
            }
            Shape::Option(_) | Shape::Unit => visitor.visit_none(),
            _ => visitor.visit_some(inside),
        }
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        skip_fields(self).and_then(|()| visitor.visit_unit())
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value> {
        match name == DEFAULTED && self.shape() == ABSENT {
            true => visitor.visit_none(),
            false => visitor.visit_newtype_struct(self.descend::<V::Value>()?),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        required(self, |it| match (it.shape(), NumberVecBuilder::in_place_of::<V>()) {
            (Shape::Seq(element), Some(builder)) if is_vec_of::<V::Value>(element.unnamed()) => {
                it.allowance.numbers(builder, it.count()?)
            }
            _ => visit_elements(it, visitor),
        })
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        required(self, |it| visit_elements(it, visitor))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        required(self, |it| visit_entries(it, &[], visitor))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        known: Names,
        visitor: V,
    ) -> Result<V::Value> {
        required(self, |it| match it.shape() {
            // This is faster, and a handwritten visitor may know no other way.
            Shape::Struct(fields) if fields.iter().map(|field| &field.name).eq(known) => {
                Elements::visit(it, Parts::Fields(fields), visitor)
            }
            Shape::Tuple(parts) => Elements::visit(it, Parts::Tuple(parts), visitor),
            _ => visit_entries(it, known, visitor),
        })
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        known: Names,
        visitor: V,
    ) -> Result<V::Value> {
        required(self, |it| {
            let Shape::Enum(variants) = it.shape() else {
                return Err(Mismatch::new("the types do not fit"));
            };
            let (reader, written) = (it.descend::<V::Value>()?, it.variant(variants)?);
            visitor.visit_enum(Variant { reader, written, known })
        })
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.skip().and_then(|()| visitor.visit_unit())
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// Reads as a unit what is one, or has got fields since.
fn skip_fields(reader: Reader<'_, '_>) -> Result<()> {
    match reader.shape() {
        Shape::Unit | Shape::Struct(_) => reader.skip(),
        _ => Err(Mismatch::new("the types do not fit")),
    }
}

impl<'s, 'de> Elements<'s, 'de> {
    fn visit<V: Visitor<'de>>(
        reader: Reader<'s, 'de>,
        parts: Parts<'s>,
        visitor: V,
    ) -> Result<V::Value> {
        let mut elements = Self { reader: reader.descend::<V::Value>()?, parts, taken: 0 };
        let value = visitor.visit_seq(&mut elements)?;
        check_all_taken(elements.taken, elements.len()).map(|()| value)
    }

    fn len(&self) -> usize {
        match self.parts {
            Parts::Seq(_, len) => len,
            Parts::Tuple(parts) | Parts::Parameters(parts) => parts.len(),
            Parts::Fields(fields) => fields.len(),
        }
    }

    fn next_shape(&self) -> Option<&'s Shape> {
        match self.parts {
            Parts::Seq(shape, len) => (self.taken < len).then_some(shape),
            Parts::Tuple(parts) => parts.get(self.taken),
            Parts::Fields(fields) => fields.get(self.taken).map(|field| &field.shape),
            Parts::Parameters(parts) => parts.get(self.taken).or(Some(ABSENT)),
        }
    }

    #[cold]
    fn blame(&self, why: Mismatch, read: &str) -> Mismatch {
        match (self.parts, self.taken - 1) {
            (Parts::Fields(fields), index) => why.in_member(&fields[index].name),
            (_, index) if index >= self.len() => super::parameters::absent(index, read),
            (_, index) => why.in_element(index),
        }
    }
}

impl<'de> SeqAccess<'de> for Elements<'_, 'de> {
    type Error = Mismatch;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(shape) = self.next_shape() else { return Ok(None) };
        self.taken += 1;
        let value = match self.parts {
            Parts::Seq(..) | Parts::Tuple(_) => element(self.reader, shape, seed),
            _ => self.reader.part(shape, seed),
        };
        value.map(Some).map_err(|why| self.blame(why, type_name::<S::Value>()))
    }

    fn size_hint(&self) -> Option<usize> {
        self.reader.allowance.plausible(self.len().checked_sub(self.taken))
    }
}

impl<'de> MapAccess<'de> for Entries<'_, 'de> {
    type Error = Mismatch;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        match self.pairs {
            Pairs::Map(key, _, len) if self.taken < len => {
                element(self.reader, key, seed).map(Some)
            }
            Pairs::Fields(fields, known) if let Some(field) = fields.get(self.taken) => {
                let name = known_name(self.reader, field, known)?;
                self.reader.allowance.spend::<Mismatch>(if known.is_empty() {
                    name.len()
                } else {
                    0
                })?;
                seed.deserialize(StrDeserializer::new(name)).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let index = self.taken;
        self.taken += 1;
        match self.pairs {
            Pairs::Map(_, value, _) => {
                element(self.reader, value, seed).map_err(|why| why.in_element(index))
            }
            Pairs::Fields(fields, _) => {
                let field =
                    fields.get(index).ok_or_else(|| Mismatch::new("a value without a key"))?;
                element(self.reader, &field.shape, seed).map_err(|why| why.in_member(&field.name))
            }
        }
    }
}

impl<'de> EnumAccess<'de> for Variant<'_, 'de> {
    type Error = Mismatch;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self)> {
        let name = known_name(self.reader, self.written, self.known)?;
        Ok((seed.deserialize(StrDeserializer::<Mismatch>::new(name))?, self))
    }
}

impl<'de> Variant<'_, 'de> {
    fn contents<T>(
        self,
        read_as: &str,
        read: impl FnOnce(Reader<'_, 'de>) -> Result<T>,
    ) -> Result<T> {
        let Member { name, shape, .. } = self.written;
        self.reader.enter(shape, read).map_err(|why| why.between(shape, read_as).in_member(name))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_, 'de> {
    type Error = Mismatch;

    fn unit_variant(self) -> Result<()> {
        match self.known.contains(&known_name(self.reader, self.written, self.known)?) {
            true => self.contents("()", skip_fields),
            // It has become the variant that is marked `other`.
            false => self.contents("()", |it| it.skip()),
        }
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        self.contents(type_name::<S::Value>(), |it| seed.deserialize(it))
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.contents(type_name::<V::Value>(), |it| it.deserialize_tuple(len, visitor))
    }

    fn struct_variant<V: Visitor<'de>>(self, known: Names, visitor: V) -> Result<V::Value> {
        self.contents(type_name::<V::Value>(), |it| it.deserialize_struct("", known, visitor))
    }
}
