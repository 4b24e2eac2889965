//! A hash of a type's shape, by which two programs find out that they disagree.

use std::fmt;

use serde::de::DeserializeOwned;

use super::layout::Root;
use super::tracer;
use crate::wire::stable_hash;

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
