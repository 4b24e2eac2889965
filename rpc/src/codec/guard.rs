//! Limits on what decoding may cost.
//!
//! bincode checks a claimed length against the input only for strings. A few bytes can still nest
//! deeply enough to overflow the stack, claim 2^60 elements that take no bytes, or swell into
//! large elements. [`Guarded`] wraps each of serde's roles and charges for those. A vector of
//! numbers is charged for and copied as a whole.

use std::cell::Cell;
use std::fmt;

use caloris_bulk::__private::NumberVecBuilder;
use caloris_fabric::__private::is_stack_low;
use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

use super::cursor::Cursor;
use super::{ENDS_TOO_EARLY, Names, TOO_DEEP_FOR_STACK};

/// A message may decode into this much, plus so many times its length.
const BASE_BYTES: usize = 64 << 20;
const SWELLING: usize = 64;
/// An element that takes no memory still takes time.
const EMPTY_ELEMENT: usize = 64;
/// So many parts may be passed over, and so many more for each byte of the message.
const BASE_SKIPS: usize = 16 << 10;
const SKIPS_PER_BYTE: usize = 16;

const TOO_MANY: &str = "it has far more elements than bytes";

/// How many levels a value may still nest.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Depth(pub u32);

/// What one value's decoding has left, of its input and of memory.
pub(super) struct Budget<'a> {
    pub input: Cursor<'a>,
    input_len: usize,
    depth: Depth,
    bytes: Cell<usize>,
    skipped: Cell<usize>,
}

/// The budget, as one level of the value sees it.
#[derive(Clone, Copy)]
pub(super) struct Allowance<'a> {
    budget: &'a Budget<'a>,
    depth: Depth,
    /// The size of the enclosing value. A larger one inside it must be in a box of its own.
    paid: usize,
}

/// `IS_COLLECTION` says that the peer chose the number of elements here, so each is charged for.
pub(super) struct Guarded<'a, T, const IS_COLLECTION: bool = false> {
    inner: T,
    allowance: Allowance<'a>,
}

impl<'a> Budget<'a> {
    #[inline]
    pub fn new(input: &'a [u8], depth: Depth) -> Self {
        let bytes = Cell::new(input.len().saturating_mul(SWELLING).saturating_add(BASE_BYTES));
        Self {
            input: Cursor::new(input),
            input_len: input.len(),
            depth,
            bytes,
            skipped: Cell::new(0),
        }
    }

    #[inline]
    pub fn guard<T>(&'a self, inner: T) -> Guarded<'a, T> {
        self.allowance().guard(inner)
    }

    #[inline]
    pub fn allowance(&'a self) -> Allowance<'a> {
        Allowance { budget: self, depth: self.depth, paid: usize::MAX }
    }
}

#[cold]
#[inline(never)]
fn refuse<E: Error>(why: impl fmt::Display) -> E {
    E::custom(why)
}

impl<'a> Allowance<'a> {
    #[inline]
    fn guard<T>(self, inner: T) -> Guarded<'a, T> {
        self.guard_as(inner)
    }

    #[inline]
    fn guard_as<T, const IS_COLLECTION: bool>(self, inner: T) -> Guarded<'a, T, IS_COLLECTION> {
        Guarded { inner, allowance: self }
    }

    /// Enters a `T`, which holds other values.
    #[inline]
    pub fn descend<T, E: Error>(self) -> Result<Self, E> {
        let Some(depth) = self.depth.0.checked_sub(1).map(Depth) else {
            let limit = self.budget.depth.0;
            return Err(refuse(format_args!("it nests deeper than `max_depth`, {limit}")));
        };
        if is_stack_low() {
            return Err(refuse(TOO_DEEP_FOR_STACK));
        }
        let paid = size_of::<T>();
        if paid > self.paid {
            self.spend(paid)?;
        }
        Ok(Self { depth, paid, ..self })
    }

    /// Pays for one element of a collection.
    #[inline]
    pub fn charge<T, E: Error>(self) -> Result<Self, E> {
        let paid = size_of::<T>();
        self.spend(if paid == 0 { EMPTY_ELEMENT } else { paid })?;
        Ok(Self { paid, ..self })
    }

    #[inline]
    pub fn spend<E: Error>(self, bytes: usize) -> Result<(), E> {
        let left = self.budget.bytes.get().checked_sub(bytes);
        self.budget.bytes.set(left.ok_or_else(|| refuse(TOO_MANY))?);
        Ok(())
    }

    /// Pays for passing over a part, which takes time but no memory.
    pub fn skip<E: Error>(self) -> Result<(), E> {
        let Budget { skipped, input_len, .. } = self.budget;
        skipped.set(skipped.get() + 1);
        let is_allowed = skipped.get() <= BASE_SKIPS + input_len * SKIPS_PER_BYTE;
        if is_allowed { Ok(()) } else { Err(refuse(TOO_MANY)) }
    }

    /// The next `len` bytes of the input.
    #[inline]
    pub fn take<E: Error>(self, len: usize) -> Result<&'a [u8], E> {
        self.budget.input.next(len).ok_or_else(|| refuse(ENDS_TOO_EARLY))
    }

    /// Takes a vector of `len` numbers from the input.
    #[inline]
    pub fn numbers<T, E: Error>(self, builder: NumberVecBuilder<T>, len: usize) -> Result<T, E> {
        let bytes = self.take(len.saturating_mul(builder.width()))?;
        self.spend(bytes.len())?;
        Ok(builder.build(bytes))
    }

    /// Collections reserve room by the hint.
    pub fn plausible(self, hint: Option<usize>) -> Option<usize> {
        hint.map(|claimed| claimed.min(self.budget.input_len))
    }
}

macro_rules! forward_leaves {
    ($($method:ident)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
            self.inner.$method(visitor)
        }
    )*};
}

macro_rules! forward_nested {
    ($($method:ident($($argument:ident: $kind:ty),*) $is_collection:literal)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $kind,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method($($argument,)* self.allowance.descend::<V::Value, _>()?.guard_as::<_, $is_collection>(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Guarded<'_, D> {
    type Error = D::Error;

    forward_leaves! {
        deserialize_any deserialize_bool deserialize_char deserialize_f32 deserialize_f64
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf
        deserialize_unit deserialize_identifier deserialize_ignored_any
    }

    forward_nested! {
        deserialize_map() true
        deserialize_option() false
        deserialize_tuple(len: usize) false
        deserialize_newtype_struct(name: &'static str) false
        deserialize_tuple_struct(name: &'static str, len: usize) false
        deserialize_struct(name: &'static str, fields: Names) false
        deserialize_enum(name: &'static str, variants: Names) false
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        let allowance = self.allowance.descend::<V::Value, _>()?;
        // While a layout is being recorded, the visitor is the recorder's, which sees each element.
        match NumberVecBuilder::in_place_of::<V>() {
            Some(builder) => allowance.numbers(builder, usize::deserialize(self.inner)?),
            None => self.inner.deserialize_seq(allowance.guard_as::<_, true>(visitor)),
        }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        self.inner.deserialize_unit_struct(name, visitor)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

impl<'de, V: Visitor<'de>, const IS_COLLECTION: bool> Visitor<'de>
    for Guarded<'_, V, IS_COLLECTION>
{
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    fn visit_none<E: Error>(self) -> Result<V::Value, E> {
        self.inner.visit_none()
    }

    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(self.allowance.guard(value))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, value: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.allowance.guard(value))
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<V::Value, A::Error> {
        self.inner.visit_seq(self.allowance.guard_as::<_, IS_COLLECTION>(elements))
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<V::Value, A::Error> {
        self.inner.visit_map(self.allowance.guard_as::<_, IS_COLLECTION>(entries))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, choice: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.allowance.guard(choice))
    }
}

impl<'de, S: DeserializeSeed<'de>, const IS_COLLECTION: bool> DeserializeSeed<'de>
    for Guarded<'_, S, IS_COLLECTION>
{
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        let allowance =
            if IS_COLLECTION { self.allowance.charge::<S::Value, _>()? } else { self.allowance };
        self.inner.deserialize(allowance.guard(deserializer))
    }
}

impl<'de, A: SeqAccess<'de>, const IS_COLLECTION: bool> SeqAccess<'de>
    for Guarded<'_, A, IS_COLLECTION>
{
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_element_seed(self.allowance.guard_as::<_, IS_COLLECTION>(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.allowance.plausible(self.inner.size_hint())
    }
}

impl<'de, A: MapAccess<'de>, const IS_COLLECTION: bool> MapAccess<'de>
    for Guarded<'_, A, IS_COLLECTION>
{
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(self.allowance.guard_as::<_, IS_COLLECTION>(seed))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.next_value_seed(self.allowance.guard_as::<_, IS_COLLECTION>(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.allowance.plausible(self.inner.size_hint())
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Guarded<'a, A> {
    type Error = A::Error;
    type Variant = Guarded<'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        self.inner.variant_seed(seed).map(|(name, variant)| (name, self.allowance.guard(variant)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Guarded<'_, A> {
    type Error = A::Error;

    forward_nested! {
        tuple_variant(len: usize) false
        struct_variant(fields: Names) false
    }

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.allowance.guard(seed))
    }
}
