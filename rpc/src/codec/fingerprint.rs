//! A hash of a type's shape, by which two programs find out that they disagree.

use std::any::TypeId;
use std::fmt;

use serde::de::DeserializeOwned;

use super::layout::Root;
use super::tracer;
use crate::Value;

/// 64-bit FNV-1a. It is part of the wire format, and has to run in a `const`.
pub(crate) const fn stable_hash(bytes: &[u8]) -> u64 {
    let (mut hash, mut index) = (0xcbf2_9ce4_8422_2325_u64, 0);
    while index < bytes.len() {
        hash = (hash ^ bytes[index] as u64).wrapping_mul(0x100_0000_01b3);
        index += 1;
    }
    hash
}

/// The fingerprints of an RPC's two types. Zero means unknown, and matches anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fingerprints {
    pub arguments: u32,
    pub reply: u32,
}

/// An RPC's two types, without the generics.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Types {
    pub id: TypeId,
    /// Runs the user's `Deserialize` code, many times. Call it once, and outside any lock.
    pub trace: fn() -> Fingerprints,
}

impl Types {
    #[inline]
    pub fn of<A: Value, R: Value>() -> Self {
        let trace =
            || Fingerprints { arguments: fingerprint_of::<A>(), reply: fingerprint_of::<R>() };
        Self { id: TypeId::of::<(A, R)>(), trace }
    }
}

impl Fingerprints {
    /// Which of the two differs, if either does.
    #[inline]
    pub fn disagreement(self, other: Self) -> Option<&'static str> {
        let differ = |one, other| one != other && one != 0 && other != 0;
        if differ(self.arguments, other.arguments) {
            Some("arguments")
        } else {
            differ(self.reply, other.reply).then_some("reply")
        }
    }
}

/// The fingerprint of `T`, or zero if it cannot be traced.
///
/// The first call for a type runs its `Deserialize` many times, so make it outside any lock. Threads
/// that come meanwhile do the same rather than wait. Later calls only read.
#[inline]
pub(crate) fn fingerprint_of<T: DeserializeOwned>() -> u32 {
    Root::of::<T>().fingerprint.get().copied().unwrap_or_else(trace_once::<T>)
}

#[cold]
#[inline(never)]
fn trace_once<T: DeserializeOwned>() -> u32 {
    let fingerprint = tracer::trace::<T>().map_or(0, |shape| {
        let hash = stable_hash(shape.to_string().as_bytes());
        ((hash >> 32) as u32 ^ hash as u32).max(1)
    });
    *Root::of::<T>().fingerprint.get_or_init(|| fingerprint)
}

/// What a type looks like to serde. The names of types are left out, so they can be changed.
#[derive(Debug, Default)]
pub(super) enum Shape {
    #[default]
    Unexplored,
    Leaf(&'static str),
    /// The type that is so many levels further out.
    Recursion(usize),
    Node {
        kind: &'static str,
        names: &'static [&'static str],
        children: Vec<Shape>,
    },
}

impl Shape {
    pub fn is_explored(&self) -> bool {
        match self {
            Self::Unexplored => false,
            Self::Node { children, .. } => children.iter().all(Self::is_explored),
            _ => true,
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unexplored => f.write_str("?"),
            Self::Leaf(name) => f.write_str(name),
            Self::Recursion(levels) => write!(f, "^{levels}"),
            Self::Node { kind: "newtype", children, .. } => children[0].fmt(f),
            Self::Node { kind, names, children } => {
                write!(f, "{kind}(")?;
                for (index, child) in children.iter().enumerate() {
                    f.write_str(if index == 0 { "" } else { "," })?;
                    names.get(index).map_or(Ok(()), |name| write!(f, "{name}:"))?;
                    child.fmt(f)?;
                }
                f.write_str(")")
            }
        }
    }
}
