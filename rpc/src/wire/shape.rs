//! What a type looks like to serde.

use std::fmt::{self, Write};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::stable_hash;

/// So many names may wrap one value. A shape that a peer has made up may loop.
const MAX_WRAPPERS: u32 = 16;

/// The structure of a type, which is enough to decode its values without the type.
///
/// [`Shape::of`] traces that of a Rust type. Printed, it reads like Rust; `{:#}` takes several lines.
// The order of the variants is part of the wire format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "the primitives are named after their types")]
pub enum Shape {
    /// `()`, a unit struct, or the contents of a unit variant.
    Unit,
    Bool,
    Char,
    Str,
    U8,
    U16,
    U32,
    U64,
    U128,
    I8,
    I16,
    I32,
    I64,
    I128,
    F32,
    F64,
    Option(Box<Shape>),
    /// Any number of elements. Bytes are a sequence of `U8`.
    Seq(Box<Shape>),
    /// Any number of keys, each with a value.
    Map(Box<Shape>, Box<Shape>),
    /// A tuple or an array.
    Tuple(Vec<Shape>),
    Struct(Vec<Member>),
    Enum(Vec<Member>),
    /// A struct, a newtype or an enum has one around it. The name is only for people.
    Named(String, Box<Shape>),
    /// The `Named` that encloses this, with so many others between the two.
    Recursion(u32),
}

/// A field of a struct, or a variant of an enum.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// Its name.
    pub name: String,
    /// Its other names.
    pub aliases: Vec<String>,
    /// What it holds.
    pub shape: Shape,
}

/// A place in a shape, which knows what encloses it.
#[derive(Clone, Copy)]
pub(crate) struct Position<'a> {
    pub shape: &'a Shape,
    /// The inside of the nearest `Named`, and that one's own surroundings.
    named: Option<&'a Position<'a>>,
}

impl Member {
    /// One without aliases.
    pub fn new(name: impl Into<String>, shape: Shape) -> Self {
        Self { name: name.into(), aliases: Vec::new(), shape }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        [&self.name].into_iter().chain(&self.aliases).map(String::as_str)
    }
}

impl Shape {
    /// The hash by which two programs find out that they disagree. The names of types do not count.
    pub(crate) fn fingerprint(&self) -> u32 {
        let hash = stable_hash(self.canonical().as_bytes());
        ((hash >> 32) as u32 ^ hash as u32).max(1)
    }

    /// What is inside the names around it.
    pub fn unnamed(&self) -> &Self {
        match self {
            Self::Named(_, inner) => inner.unnamed(),
            _ => self,
        }
    }

    /// Whether it is that of a [`RemoteBulk`](crate::RemoteBulk).
    pub fn is_remote_bulk(&self) -> bool {
        static FIELDS: LazyLock<[Member; 8]> = LazyLock::new(|| {
            let bytes = || Shape::Seq(Shape::U8.into());
            [
                Member::new("owner", Shape::U64),
                Member::new("key", Shape::Tuple(vec![Shape::U8; 12])),
                Member::new("offset", Shape::U64),
                Member::new("len", Shape::U64),
                Member::new("writable", Shape::Bool),
                Member::new("address", bytes()),
                Member::new("snapshot", bytes()),
                Member::new("extra", bytes()),
            ]
        });
        matches!(self.unnamed(), Self::Struct(fields) if *fields == *FIELDS)
    }

    /// Those of a [`Channel`](crate::Channel)'s values: what its caller sends, and what its handler does.
    /// Any pair has such parts; [`Description::is_channel`](crate::raw::Description::is_channel) tells which is one.
    pub fn channel_parts(&self) -> Option<(&Self, &Self)> {
        match self.unnamed() {
            Self::Tuple(parts) if let [up, down] = &parts[..] => Some((up, down)),
            _ => None,
        }
    }

    /// The bytes of one value, if it is a number.
    pub(crate) fn width(&self) -> Option<usize> {
        Some(match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
            Self::U128 | Self::I128 => 16,
            _ => return None,
        })
    }

    /// The first word of its canonical text.
    pub(crate) fn kind(&self) -> &'static str {
        match self {
            Self::Unit => "unit",
            Self::Bool => "bool",
            Self::Char => "char",
            Self::Str => "str",
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
            Self::U128 => "u128",
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::I128 => "i128",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::Option(_) => "option",
            Self::Seq(_) => "seq",
            Self::Map(..) => "map",
            Self::Tuple(_) => "tuple",
            Self::Struct(_) => "struct",
            Self::Enum(_) => "enum",
            Self::Named(_, inner) => inner.kind(),
            Self::Recursion(_) => "^",
        }
    }

    /// The text that its fingerprint is the hash of.
    pub(crate) fn canonical(&self) -> String {
        let mut text = String::new();
        self.write_canonical(&mut text).expect("a string takes any text");
        text
    }

    fn write_canonical(&self, text: &mut String) -> fmt::Result {
        let unnamed = |shape| (String::new(), shape);
        let parts: Vec<(String, &Self)> = match self {
            Self::Named(_, inner) => return inner.write_canonical(text),
            Self::Recursion(levels) => return write!(text, "^{levels}"),
            Self::Option(inner) | Self::Seq(inner) => vec![unnamed(&**inner)],
            Self::Map(key, value) => vec![unnamed(&**key), unnamed(&**value)],
            Self::Tuple(parts) => parts.iter().map(unnamed).collect(),
            Self::Struct(members) | Self::Enum(members) => {
                let label = |member: &Member| {
                    let mut names: Vec<_> = member.names().collect();
                    names.sort_unstable();
                    names.join("|") + ":"
                };
                members.iter().map(|member| (label(member), &member.shape)).collect()
            }
            leaf => return text.write_str(leaf.kind()),
        };
        write!(text, "{}(", self.kind())?;
        for (index, (label, part)) in parts.iter().enumerate() {
            write!(text, "{}{label}", if index == 0 { "" } else { "," })?;
            part.write_canonical(text)?;
        }
        text.write_str(")")
    }
}

impl<'a> Position<'a> {
    /// Outside any shape.
    pub const OUTSIDE: Self = Self { shape: &Shape::Unit, named: None };

    /// Visits `part`, which lies directly in this place, without the names and recursions around it.
    /// `visit` sees one of those only if the shape is malformed.
    #[inline]
    pub fn enter<T>(self, part: &Shape, visit: impl FnOnce(Position<'_>) -> T) -> T {
        let at = Position { shape: part, named: self.named };
        match part {
            Shape::Named(..) | Shape::Recursion(_) => at.unwrap(MAX_WRAPPERS, visit),
            _ => visit(at),
        }
    }

    fn unwrap<T>(self, steps: u32, visit: impl FnOnce(Position<'_>) -> T) -> T {
        let inside = match self.shape {
            Shape::Named(_, inner) => Some(Position { shape: inner, named: self.named }),
            Shape::Recursion(levels) => {
                std::iter::successors(self.named, |it| it.named).nth(*levels as usize).copied()
            }
            _ => None,
        };
        match inside {
            Some(inside) if steps > 0 => {
                Position { shape: inside.shape, named: Some(&inside) }.unwrap(steps - 1, visit)
            }
            _ => visit(self),
        }
    }
}
