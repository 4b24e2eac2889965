//! Stands between a type's `Deserialize` and a deserializer, and records the type's
//! [layout](super::layout) as it goes by.
//!
//! Results are passed straight on where possible: each one that is held is a copy on the stack.

use std::any::{TypeId, type_name};
use std::fmt;
use std::marker::PhantomData;

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, EnumAccess, Error, IntoDeserializer, MapAccess,
    SeqAccess, VariantAccess, Visitor,
};

use super::Names;
use super::layout::{Kind, Layout, Root, Slot};
use super::variants::Numbering;

/// A larger value is taken to read something, which saves a copy of it.
const SMALL_VALUE: usize = 256;

/// A seed, a deserializer or a visitor for what lies in one slot.
pub(super) struct Recorder<T> {
    inner: T,
    slot: &'static Slot,
}

/// The visitor of a struct, a sequence or a map, and then its elements.
struct Elements<T> {
    inner: T,
    layout: &'static Layout,
    position: usize,
}

/// The visitor of an enum, and then its choice of a variant.
struct Choice<T> {
    inner: T,
    declared: Enum,
}

#[derive(Clone, Copy)]
struct Enum {
    slot: &'static Slot,
    visitor: (TypeId, &'static str),
    name: &'static str,
    variants: Names,
}

/// A variant's identifier, and the access to its contents.
type Chosen<I, A> = (I, Recorder<A>);

pub(super) fn seed<T>() -> Recorder<PhantomData<T>> {
    Recorder { inner: PhantomData, slot: &Root::of::<T>().slot }
}

fn identity<'de, V: Visitor<'de>>() -> (TypeId, &'static str) {
    (typeid::of::<V>(), type_name::<V::Value>())
}

impl<T> Recorder<T> {
    fn leaf(self, kind: Kind) -> T {
        self.slot.fill(kind, Layout::opaque());
        self.inner
    }

    fn open<'de, V: Visitor<'de>>(&self, kind: Kind, names: Names, len: usize) -> &'static Layout {
        let layout = Layout::of(identity::<V>(), (kind, names, len), &|| Numbering::NONE);
        self.slot.fill(kind, layout);
        layout
    }

    fn elements<'de, V: Visitor<'de>>(
        &self,
        (kind, names, len): (Kind, Names, usize),
        visitor: V,
    ) -> Elements<V> {
        Elements { inner: visitor, layout: self.open::<V>(kind, names, len), position: 0 }
    }

    fn bytes<'de, V: Visitor<'de>>(self) -> T {
        self.open::<V>(Kind::Seq, &[], 1).element(0).fill(Kind::U8, Layout::opaque());
        self.inner
    }
}

/// A type that reads nothing at all would leave its slot empty.
fn note_if_unread<T, E>(slot: &Slot, read: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    read().inspect(|_| slot.fill(Kind::Unit, Layout::opaque()))
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Recorder<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        let Self { inner: seed, slot } = self;
        let read = || seed.deserialize(Recorder { inner: deserializer, slot });
        if size_of::<S::Value>() > SMALL_VALUE { read() } else { note_if_unread(slot, read) }
    }
}

macro_rules! leaves {
    ($($method:ident $kind:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            self.leaf(Kind::$kind).$method(visitor)
        }
    )*};
}

macro_rules! containers {
    ($($method:ident($($argument:ident: $type:ty),*) $layout:expr;)*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            let visitor = self.elements($layout, visitor);
            self.inner.$method($($argument,)* visitor)
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Recorder<D> {
    type Error = D::Error;

    leaves! {
        deserialize_unit Unit deserialize_bool Bool deserialize_char Char
        deserialize_f32 F32 deserialize_f64 F64 deserialize_str Str deserialize_string Str
        deserialize_i8 I8 deserialize_i16 I16 deserialize_i32 I32 deserialize_i64 I64
        deserialize_u8 U8 deserialize_u16 U16 deserialize_u32 U32 deserialize_u64 U64
        deserialize_i128 I128 deserialize_u128 U128
        deserialize_any Any deserialize_identifier Any deserialize_ignored_any Any
    }

    containers! {
        deserialize_seq() (Kind::Seq, &[], 1);
        deserialize_map() (Kind::Map, &[], 2);
        deserialize_tuple(len: usize) (Kind::Fields, &[], len);
        deserialize_tuple_struct(name: &'static str, len: usize) (Kind::Fields, &[], len);
        deserialize_struct(name: &'static str, fields: Names) (Kind::Fields, fields, fields.len());
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.bytes::<V>().deserialize_bytes(visitor)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        self.bytes::<V>().deserialize_byte_buf(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        let slot = self.open::<V>(Kind::Option, &[], 1).element(0);
        self.inner.deserialize_option(Recorder { inner: visitor, slot })
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.leaf(Kind::Unit).deserialize_unit_struct(name, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.inner.deserialize_newtype_struct(name, Recorder { inner: visitor, slot: self.slot })
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        let declared = Enum { slot: self.slot, visitor: identity::<V>(), name, variants };
        self.inner.deserialize_enum(name, variants, Choice { inner: visitor, declared })
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Recorder<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    fn visit_none<E: Error>(self) -> Result<V::Value, E> {
        self.inner.visit_none()
    }

    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(Recorder { inner: value, slot: self.slot })
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, value: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(Recorder { inner: value, slot: self.slot })
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Elements<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        let mut elements = Elements { inner: elements, layout: self.layout, position: 0 };
        let outcome = self.inner.visit_seq(&mut elements);
        if outcome.is_ok() {
            self.layout.fields_read.get_or_init(|| elements.position.min(self.layout.len));
        }
        outcome
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        // A struct is given a map only to learn its aliases, and has no slot for keys.
        let layout = if self.layout.names.is_empty() { self.layout } else { Layout::opaque() };
        self.inner.visit_map(Elements { inner: entries, layout, position: 0 })
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Elements<A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        let slot = self.layout.element(self.position);
        self.position += 1;
        self.inner.next_element_seed(Recorder { inner: seed, slot })
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Elements<A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(Recorder { inner: seed, slot: self.layout.element(0) })
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(Recorder { inner: seed, slot: self.layout.element(1) })
    }

    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Choice<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    fn visit_enum<A: EnumAccess<'de>>(self, choice: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(Choice { inner: choice, declared: self.declared })
    }
}

impl<'de, A: EnumAccess<'de>> Choice<A> {
    fn choose<S: DeserializeSeed<'de>>(
        self,
        seed: S,
        numbering: fn(&'static str, Names) -> Numbering,
    ) -> Result<Chosen<S::Value, A::Variant>, A::Error> {
        let Enum { slot, visitor, name, variants } = self.declared;
        let declared = (Kind::Enum, variants, variants.len());
        let layout = Layout::of(visitor, declared, &|| numbering(name, variants));
        slot.fill(Kind::Enum, layout);
        let (number, inner): (u32, _) = self.inner.variant()?;
        let identifier = seed.deserialize(number.into_deserializer())?;
        Ok((identifier, Recorder { inner, slot: layout.variant(number) }))
    }
}

impl<'de, A: EnumAccess<'de>> EnumAccess<'de> for Choice<A> {
    type Error = A::Error;
    type Variant = Recorder<A::Variant>;

    /// Derived code calls this one. Unlike a seed, a type can be asked more than once.
    fn variant<I: Deserialize<'de>>(self) -> Result<(I, Self::Variant), A::Error> {
        self.choose(PhantomData, Numbering::by_identifier::<I>)
    }

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        self.choose(seed, Numbering::by_position)
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Recorder<A> {
    type Error = A::Error;

    containers! {
        tuple_variant(len: usize) (Kind::Fields, &[], len);
        struct_variant(fields: Names) (Kind::Fields, fields, fields.len());
    }

    fn unit_variant(self) -> Result<(), A::Error> {
        self.leaf(Kind::Unit).unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(Recorder { inner: seed, slot: self.slot })
    }
}
