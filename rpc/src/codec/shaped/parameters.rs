//! Arguments whose list of parameters has grown at its end.
//!
//! No parameter travels as `()`, one as itself, and more as a tuple. The first parameter may be a tuple
//! too, so the two sides compare how many tuples begin at the start of their arguments.

use std::any::type_name;
use std::marker::PhantomData;

use serde::de::{Deserializer, Visitor};

use super::evolved::{ABSENT, Elements, Parts};
use super::{Mismatch, Reader};
use crate::codec::{Value, shape_of};
use crate::wire::Shape;

type Result<T> = std::result::Result<T, Mismatch>;

/// A newtype of this name is given `None` for a parameter that is absent.
pub(crate) const DEFAULTED: &str = "#[serde(default)] ";

/// The parameters that a caller has, for a tuple to read.
struct Parameters<'s, 'de>(Reader<'s, 'de>, &'s [Shape]);

fn leading_tuples(shape: &Shape) -> usize {
    match shape {
        Shape::Named(_, inner) | Shape::Option(inner) => leading_tuples(inner),
        // An array may have become a vector.
        Shape::Seq(first) => 1 + leading_tuples(first),
        Shape::Tuple(parts) => 1 + parts.first().map_or(0, leading_tuples),
        _ => 0,
    }
}

pub(super) fn absent(index: usize, read: &str) -> Mismatch {
    Mismatch::new(format_args!(
        "the caller has no parameter {}, which here is a `{read}`; make it an `Option`, or give it \
         `#[serde(default)]`",
        index + 1
    ))
}

pub(super) fn read<T: Value>(outside: Reader<'_, '_>, written: &Shape) -> Result<T> {
    let (theirs, ours) = (leading_tuples(written), shape_of::<T>().map_or(0, leading_tuples));
    // Neither an array nor a tuple struct is a list of parameters.
    let (name, is_list) = (type_name::<T>(), type_name::<T>().starts_with('('));
    outside.enter(written, |all| match all.shape() {
        _ if name == "()" => all.skip().and_then(|()| outside.part(ABSENT, PhantomData)),
        Shape::Unit if is_list => T::deserialize(Parameters(all, &[])),
        Shape::Unit => outside.part(ABSENT, PhantomData).map_err(|_| absent(0, name)),
        Shape::Tuple(parts)
            if let [first, rest @ ..] = &parts[..]
                && theirs == ours + 1 =>
        {
            let value = all.part(first, PhantomData)?;
            rest.iter().try_for_each(|part| all.skip_part(part)).map(|()| value)
        }
        _ if is_list && ours == theirs + 1 => {
            T::deserialize(Parameters(outside, std::slice::from_ref(written)))
        }
        Shape::Tuple(parts) if is_list => T::deserialize(Parameters(all, parts)),
        _ => outside.part(written, PhantomData),
    })
}

impl<'de> Deserializer<'de> for Parameters<'_, 'de> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
        Err(Mismatch::new("only a tuple is a list of parameters"))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value> {
        let (reader, parts) = (self.0.descend::<V::Value>()?, self.1);
        let mut elements = Elements { reader, parts: Parts::Parameters(parts), taken: 0 };
        let value = visitor.visit_seq(&mut elements)?;
        parts
            .iter()
            .skip(elements.taken)
            .try_for_each(|part| reader.skip_part(part))
            .map(|()| value)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option
        unit unit_struct newtype_struct seq tuple_struct map struct enum identifier ignored_any
    }
}
