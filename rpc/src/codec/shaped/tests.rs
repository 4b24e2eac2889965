//! Generated pairs of types: an older one writes, and a newer one reads, here and in serde_json.
//!
//! A [`Type`] reads and writes itself as serde's derived code would.

use std::cell::Cell;
use std::fmt;

use bincode::Options;
use fastrand::Rng;
use proptest::prelude::*;
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, IgnoredAny, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};
use serde::ser::{SerializeStruct, Serializer};
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::*;
use crate::wire::{Member, encoding};

const NAMES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];
const LEAVES: [Shape; 8] = [
    Shape::U8,
    Shape::I16,
    Shape::U32,
    Shape::I64,
    Shape::U64,
    Shape::F64,
    Shape::Bool,
    Shape::Str,
];

#[derive(Clone, Debug)]
enum Type {
    Leaf(Shape),
    Option(Box<Type>),
    Seq(Box<Type>),
    Struct(Vec<Part>),
    /// With whether it has a variant that is marked `other`.
    Enum(Vec<Part>, bool),
}

#[derive(Clone, Debug)]
struct Part {
    name: &'static str,
    alias: Option<&'static str>,
    has_default: bool,
    kind: Type,
}

fn unused_name(parts: &[Part], random: &mut Rng) -> Option<&'static str> {
    let is_free = |name: &&str| parts.iter().all(|it| it.name != *name && it.alias != Some(name));
    random.choice(Vec::from_iter(NAMES.into_iter().filter(is_free)))
}

fn add_part(parts: &mut Vec<Part>, depth: u32, random: &mut Rng) {
    if let Some(name) = unused_name(parts, random) {
        let (has_default, kind) = (random.u8(..4) > 0, Type::any(depth, random));
        parts.insert(random.usize(..=parts.len()), Part { name, alias: None, has_default, kind });
    }
}

impl Type {
    fn any(depth: u32, random: &mut Rng) -> Self {
        let parts = |random: &mut Rng| {
            let mut parts = Vec::new();
            (0..random.u8(1..4)).for_each(|_| add_part(&mut parts, depth - 1, random));
            parts
        };
        match if depth == 0 { 0 } else { random.u8(..7) } {
            0 => Self::Leaf(random.choice(LEAVES).unwrap()),
            1 => Self::any(depth - 1, random).optional(),
            2 => Self::Seq(Self::any(depth - 1, random).into()),
            3 => Self::Enum(parts(random), random.bool()),
            _ => Self::Struct(parts(random)),
        }
    }

    /// JSON cannot tell `Some(None)` from `None`.
    fn optional(self) -> Self {
        if let Self::Option(_) = self { self } else { Self::Option(self.into()) }
    }

    fn changed(self, random: &mut Rng) -> Self {
        match (random.u8(..12), self) {
            (0, Self::Option(inner)) => *inner,
            (0, other) => other.optional(),
            (1 | 2, Self::Leaf(_)) => Self::any(0, random),
            (_, Self::Option(inner)) => inner.changed(random).optional(),
            (_, Self::Seq(inner)) => Self::Seq(inner.changed(random).into()),
            (_, Self::Struct(parts)) => Self::Struct(changed_parts(parts, random)),
            (_, Self::Enum(parts, other)) => Self::Enum(changed_parts(parts, random), other),
            (_, leaf) => leaf,
        }
    }

    fn shape(&self) -> Shape {
        let members = |parts: &[Part]| {
            parts.iter().map(|part| Member::new(part.name, part.kind.shape())).collect()
        };
        match self {
            Self::Leaf(shape) => shape.clone(),
            Self::Option(inner) => Shape::Option(inner.shape().into()),
            Self::Seq(inner) => Shape::Seq(inner.shape().into()),
            Self::Struct(parts) => Shape::Struct(members(parts)),
            Self::Enum(parts, _) => Shape::Enum(members(parts)),
        }
    }
}

fn changed_parts(mut parts: Vec<Part>, random: &mut Rng) -> Vec<Part> {
    let any = random.usize(..parts.len());
    match random.u8(..6) {
        0 => add_part(&mut parts, 1, random),
        1 if parts.len() > 1 => drop(parts.remove(any)),
        2 => random.shuffle(&mut parts),
        3 if let Some(name) = unused_name(&parts, random) => {
            parts[any].alias = Some(std::mem::replace(&mut parts[any].name, name));
        }
        _ => {}
    }
    parts.into_iter().map(|part| Part { kind: part.kind.changed(random), ..part }).collect()
}

/// The value of a type that a seed stands for.
struct Sample<'a>(&'a Type, u64);

impl Serialize for Sample<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut random = Rng::with_seed(self.1);
        let number = random.i64(..) >> random.choice([0, 40, 58, 62]).unwrap();
        match self.0 {
            Type::Leaf(Shape::U8) => out.serialize_u8(number as u8),
            Type::Leaf(Shape::I16) => out.serialize_i16(number as i16),
            Type::Leaf(Shape::U32) => out.serialize_u32(number as u32),
            Type::Leaf(Shape::I64) => out.serialize_i64(number),
            Type::Leaf(Shape::U64) => out.serialize_u64(number as u64),
            Type::Leaf(Shape::F64) => out.serialize_f64(f64::from(number as i16) / 4.0),
            Type::Leaf(Shape::Bool) => out.serialize_bool(number < 0),
            Type::Leaf(_) => out.serialize_str(&format!("é{number}")),
            Type::Option(_) if random.u8(..4) == 0 => out.serialize_none(),
            Type::Option(inner) => out.serialize_some(&Sample(inner, random.u64(..))),
            Type::Seq(inner) => {
                out.collect_seq((0..random.u8(..3)).map(|_| Sample(inner, random.u64(..))))
            }
            Type::Struct(parts) => {
                let mut fields = out.serialize_struct("", parts.len())?;
                for part in parts {
                    fields.serialize_field(part.name, &Sample(&part.kind, random.u64(..)))?;
                }
                fields.end()
            }
            Type::Enum(parts, _) => {
                let index = random.usize(..parts.len());
                let contents = Sample(&parts[index].kind, random.u64(..));
                out.serialize_newtype_variant("", index as u32, parts[index].name, &contents)
            }
        }
    }
}

/// Reads a value of a type, and gives it as JSON to compare.
#[derive(Clone, Copy)]
struct Reading<'a> {
    kind: &'a Type,
    /// serde_json lets only a unit variant become the `other` one, and has to be helped.
    is_json: bool,
}

impl<'a> Reading<'a> {
    fn of(self, kind: &'a Type) -> Self {
        Self { kind, ..self }
    }

    fn parts(self) -> &'a [Part] {
        if let Type::Struct(parts) | Type::Enum(parts, _) = self.kind { parts } else { &[] }
    }

    fn find(self, name: &str) -> Option<&'a Part> {
        self.parts().iter().find(|part| part.name == name || part.alias == Some(name))
    }

    fn names(self) -> &'static [&'static str] {
        let names = self.parts().iter().flat_map(|part| part.alias.into_iter().chain([part.name]));
        Vec::from_iter(names).leak()
    }
}

impl<'de> DeserializeSeed<'de> for Reading<'_> {
    type Value = Json;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Json, D::Error> {
        match self.kind {
            Type::Leaf(Shape::U8) => u8::deserialize(input).map(Json::from),
            Type::Leaf(Shape::I16) => i16::deserialize(input).map(Json::from),
            Type::Leaf(Shape::U32) => u32::deserialize(input).map(Json::from),
            Type::Leaf(Shape::I64) => i64::deserialize(input).map(Json::from),
            Type::Leaf(Shape::U64) => u64::deserialize(input).map(Json::from),
            Type::Leaf(Shape::F64) => f64::deserialize(input).map(Json::from),
            Type::Leaf(Shape::Bool) => bool::deserialize(input).map(Json::from),
            Type::Leaf(_) => String::deserialize(input).map(Json::from),
            Type::Option(_) => input.deserialize_option(self),
            Type::Seq(_) => input.deserialize_seq(self),
            Type::Struct(_) => input.deserialize_struct("", self.names(), self),
            Type::Enum(..) => input.deserialize_enum("", self.names(), self),
        }
    }
}

impl<'de> Visitor<'de> for Reading<'_> {
    type Value = Json;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind.shape())
    }

    fn visit_none<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_some<D: Deserializer<'de>>(self, input: D) -> Result<Json, D::Error> {
        let Type::Option(inner) = self.kind else { unreachable!() };
        self.of(inner).deserialize(input)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut all: A) -> Result<Json, A::Error> {
        if let Type::Seq(inner) = self.kind {
            return std::iter::from_fn(|| all.next_element_seed(self.of(inner)).transpose())
                .collect();
        }
        let mut field = |part: &Part| {
            let value = all.next_element_seed(Reading { kind: &part.kind, ..self })?;
            Ok((part.name, value.ok_or_else(|| A::Error::missing_field(part.name))?))
        };
        self.parts().iter().map(&mut field).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut all: A) -> Result<Json, A::Error> {
        let mut fields = json!({});
        while let Some(name) = all.next_key::<String>()? {
            match self.find(&name) {
                Some(part) => fields[part.name] = all.next_value_seed(self.of(&part.kind))?,
                None => drop(all.next_value::<IgnoredAny>()?),
            }
        }
        for Part { name, has_default, kind, .. } in self.parts() {
            match kind {
                _ if fields.get(name).is_some() => {}
                _ if *has_default => fields[name] = json!("default"),
                Type::Option(_) => fields[name] = Json::Null,
                _ => return Err(A::Error::missing_field(name)),
            }
        }
        Ok(fields)
    }

    fn visit_enum<A: EnumAccess<'de>>(self, input: A) -> Result<Json, A::Error> {
        let (name, contents) = input.variant::<String>()?;
        match (self.find(&name), self.kind) {
            (Some(part), _) => {
                Ok(json!({ part.name: contents.newtype_variant_seed(self.of(&part.kind))? }))
            }
            (None, Type::Enum(_, false)) => Err(A::Error::unknown_variant(&name, &[])),
            _ if self.is_json => contents.newtype_variant().map(|IgnoredAny| json!("other")),
            _ => contents.unit_variant().map(|()| json!("other")),
        }
    }
}

#[test]
fn a_changed_type_reads_what_it_would_read_from_json() {
    let (successes, failures) = (Cell::new(0), Cell::new(0));
    proptest!(ProptestConfig::with_cases(5000), |(seed: u64)| {
        let mut random = Rng::with_seed(seed);
        let written = Type::any(4, &mut random);
        let (sample, kind) = (Sample(&written, seed), &written.clone().changed(&mut random));
        let (bytes, json) = (encoding().serialize(&sample)?, serde_json::to_string(&sample)?);
        let ours = read_all(&bytes, Depth(128), |outside| {
            outside.part(&written.shape(), Reading { kind, is_json: false })
        });
        let input = &mut serde_json::Deserializer::from_str(&json);
        let theirs = Reading { kind, is_json: true }.deserialize(input);
        prop_assert_eq!(ours.as_ref().ok(), theirs.as_ref().ok(), "{} as {}", json, kind.shape());
        if ours.is_ok() { &successes } else { &failures }.update(|count| count + 1);

        let tree = decode_dynamic(&bytes, &written.shape(), Depth(128))?;
        let again = encode_dynamic(&written.shape(), tree, usize::MAX, &mut |_, part| Ok(part))?;
        prop_assert_eq!(again.tail(), bytes);
    });
    assert!(successes.get() > 2000 && failures.get() > 500, "{successes:?} and {failures:?}");
}
