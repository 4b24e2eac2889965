//! Finds a type's shape by watching what its `Deserialize` asks for.
//!
//! One pass sees one variant of each enum, so passes repeat until all are seen. Where a type
//! contains itself, the tracer stops recording and gives the smallest value that it can.

use std::any::TypeId;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::de::value::Error;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error as _, IntoDeserializer,
    MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::fingerprint::Shape;
use super::guard::{Budget, Depth};
use super::{Names, recorder};

const MAX_PASSES: usize = 10_000;
const MAX_DEPTH: usize = 128;
/// This counts types without a name too. Through `transparent`, those can contain themselves.
const MAX_NESTING: Depth = Depth(1024);

/// `None` if the type refuses the made-up values, or wants an encoding that describes itself.
///
/// Either way, as much of its layout as the passes reach is recorded.
pub(super) fn trace<T: DeserializeOwned>() -> Option<Shape> {
    let (mut shape, mut walk) = (Shape::default(), Walk::default());
    for _ in 0..MAX_PASSES {
        walk.path.clear();
        let tracer = Tracer { shape: Some(&mut shape), walk: &mut walk };
        let budget = Budget::new(&[], MAX_NESTING);
        let pass = || budget.guard(recorder::seed::<T>()).deserialize(tracer).is_ok();
        match catch_unwind(AssertUnwindSafe(pass)).ok()? {
            true if shape.is_explored() => return (!walk.has_aliases).then_some(shape),
            false if !std::mem::take(&mut walk.has_learnt) => return None,
            _ => {}
        }
    }
    None
}

/// Types are told apart by their visitors.
#[derive(Default)]
struct Walk {
    /// The enclosing types, and whether each is being recorded.
    path: Vec<(TypeId, bool)>,
    /// For each recursive enum, the first variant that is not known to recur.
    exits: HashMap<TypeId, usize>,
    has_learnt: bool,
    has_aliases: bool,
}

struct Tracer<'a> {
    /// `None` below a recursion.
    shape: Option<&'a mut Shape>,
    walk: &'a mut Walk,
}

/// The elements of a sequence, a map or a struct.
struct Children<'a> {
    shapes: Option<std::slice::IterMut<'a, Shape>>,
    left: usize,
    walk: &'a mut Walk,
}

impl<'a> Tracer<'a> {
    fn leaf(self, name: &'static str) {
        self.shape.into_iter().for_each(|shape| *shape = Shape::Leaf(name));
    }

    fn node(self, kind: &'static str, names: Names, len: usize) -> Children<'a> {
        let shapes = self.shape.map(|shape| {
            if !matches!(shape, Shape::Node { children, .. } if children.len() == len) {
                *shape = Shape::Node {
                    kind,
                    names,
                    children: (0..len).map(|_| Shape::Unexplored).collect(),
                };
            }
            let Shape::Node { children, .. } = shape else {
                unreachable!("it was just made a node")
            };
            children.iter_mut()
        });
        Children { shapes, left: len, walk: self.walk }
    }

    /// Like `node`, for something that may be empty, and is when nothing is recorded.
    fn collection(self, kind: &'static str, len: usize) -> Children<'a> {
        let len = if self.shape.is_some() { len } else { 0 };
        self.node(kind, &[], len)
    }

    /// Enters a type that has a name of its own, and so may contain itself.
    fn named<V, T>(
        mut self,
        visit: impl FnOnce(Tracer<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let name = typeid::of::<V>();
        let outer = self.walk.path.iter().rev().position(|(outer, _)| *outer == name);
        if let Some((levels, shape)) = outer.and_then(|levels| Some((levels, self.shape.take()?))) {
            *shape = Shape::Recursion(levels);
        }
        if self.walk.path.len() >= MAX_DEPTH {
            return Err(Error::custom("the type has no small value"));
        }
        self.walk.path.push((name, self.shape.is_some()));
        let outcome = visit(Tracer { shape: self.shape, walk: self.walk });
        if outcome.is_ok() {
            self.walk.path.pop();
        }
        outcome
    }

    /// The variant to visit, and a tracer for its contents.
    fn choose(self, name: TypeId, variants: Names) -> Result<Choice<'a>, Error> {
        let Children { shapes, walk, .. } = self.node("enum", variants, variants.len());
        let exit = walk.exits.entry(name).or_default();
        let Some(mut shapes) = shapes else {
            if walk.path.iter().filter(|outer| **outer == (name, false)).count() > 1 {
                *exit += 1;
                walk.has_learnt = *exit < variants.len();
                return Err(Error::custom("that variant recurs"));
            }
            return Ok(Choice { index: *exit, contents: Tracer { shape: None, walk } });
        };
        let index = shapes.as_slice().iter().position(|shape| !shape.is_explored()).unwrap_or(0);
        Ok(Choice { index, contents: Tracer { shape: shapes.nth(index), walk } })
    }
}

impl Children<'_> {
    fn next(&mut self) -> Option<Tracer<'_>> {
        self.left = self.left.checked_sub(1)?;
        Some(Tracer { shape: self.shapes.as_mut().and_then(Iterator::next), walk: self.walk })
    }

    /// Aliases make a struct list more fields than it reads, and then its names mean nothing.
    fn visit<'de, V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        let outcome = visitor.visit_seq(&mut self);
        if outcome.is_ok() && self.left > 0 {
            self.walk.has_aliases = true;
            self.shapes.into_iter().flatten().for_each(|unread| *unread = Shape::Leaf("alias"));
        }
        outcome
    }
}

macro_rules! leaves {
    ($($method:ident $name:literal $visit:ident($($sample:expr)?))*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.leaf($name);
            visitor.$visit($($sample)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Tracer<'_> {
    type Error = Error;

    // Numbers are 1, for the sake of `NonZero`. Bytes are encoded as a sequence of `u8` is.
    leaves! {
        deserialize_bool "bool" visit_bool(false)
        deserialize_char "char" visit_char('a')
        deserialize_f32 "f32" visit_f32(1.0)
        deserialize_f64 "f64" visit_f64(1.0)
        deserialize_i8 "i8" visit_i8(1)
        deserialize_i16 "i16" visit_i16(1)
        deserialize_i32 "i32" visit_i32(1)
        deserialize_i64 "i64" visit_i64(1)
        deserialize_i128 "i128" visit_i128(1)
        deserialize_u8 "u8" visit_u8(1)
        deserialize_u16 "u16" visit_u16(1)
        deserialize_u32 "u32" visit_u32(1)
        deserialize_u64 "u64" visit_u64(1)
        deserialize_u128 "u128" visit_u128(1)
        deserialize_str "str" visit_str("")
        deserialize_string "str" visit_str("")
        deserialize_bytes "seq(u8)" visit_bytes(&[])
        deserialize_byte_buf "seq(u8)" visit_byte_buf(Vec::new())
        deserialize_unit "unit" visit_unit()
    }

    serde::forward_to_deserialize_any!(identifier ignored_any);

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(Error::custom("the encoding does not describe itself"))
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.collection("option", 1).next() {
            Some(value) => visitor.visit_some(value),
            None => visitor.visit_none(),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.collection("seq", 1).visit(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.collection("map", 2))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.node("tuple", &[], len).visit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.named::<V, _>(|tracer| {
            visitor.visit_newtype_struct(
                tracer.node("newtype", &[], 1).next().expect("it has one child"),
            )
        })
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.named::<V, _>(|tracer| tracer.deserialize_tuple(len, visitor))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.named::<V, _>(|tracer| tracer.node("struct", fields, fields.len()).visit(visitor))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.named::<V, _>(|tracer| visitor.visit_enum(tracer.choose(typeid::of::<V>(), variants)?))
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

impl<'de> SeqAccess<'de> for Children<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next().map(|tracer| seed.deserialize(tracer)).transpose()
    }
}

impl<'de> MapAccess<'de> for Children<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.next_element_seed(seed)?.ok_or_else(|| Error::custom("a value without a key"))
    }
}

struct Choice<'a> {
    index: usize,
    contents: Tracer<'a>,
}

impl<'a, 'de> EnumAccess<'de> for Choice<'a> {
    type Error = Error;
    type Variant = Tracer<'a>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Tracer<'a>), Error> {
        Ok((seed.deserialize((self.index as u32).into_deserializer())?, self.contents))
    }
}

impl<'de> VariantAccess<'de> for Tracer<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.leaf("unit");
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value, Error> {
        self.node("struct", fields, fields.len()).visit(visitor)
    }
}
