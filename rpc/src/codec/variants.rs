//! The number under which `Deserialize` knows a variant.
//!
//! A derived `Serialize` counts all the variants, and a derived `Deserialize` only those that it
//! does not skip. The names that it lists include aliases, so they do not give the numbers either.
//! Its identifier type does: that takes both names and numbers.

use std::fmt;
use std::hash::BuildHasher;

use serde::de::value::{StrDeserializer, U32Deserializer};
use serde::de::{self, Deserialize};

use super::Names;

/// How an enum's `Deserialize` tells its variants apart.
pub(super) struct Numbering {
    /// serde's name for the enum.
    pub name: &'static str,
    /// Equal for two tags that mean the same variant, and `None` for one that is not accepted.
    identify: fn(Tag) -> Option<u64>,
    /// The names, if each has its position for its number. Otherwise it is empty.
    in_order: Names,
}

#[derive(Clone, Copy)]
enum Tag {
    Name(&'static str),
    Number(u32),
}

impl Numbering {
    pub const NONE: Self = Self { name: "", identify: |_| None, in_order: &[] };

    /// For an enum that keeps its identifier type to itself.
    pub fn by_position(name: &'static str, variants: Names) -> Self {
        Self { name, in_order: variants, ..Self::NONE }
    }

    pub fn by_identifier<'de, I: Deserialize<'de>>(name: &'static str, variants: Names) -> Self {
        let identify = |tag| {
            let identifier: Result<I, Rejected> = match tag {
                Tag::Name(name) => I::deserialize(StrDeserializer::new(name)),
                Tag::Number(number) => I::deserialize(U32Deserializer::new(number)),
            };
            let variant = std::mem::discriminant(&identifier.ok()?);
            Some(foldhash::quality::FixedState::default().hash_one(variant))
        };
        Self::new(name, variants, identify)
    }

    fn new(name: &'static str, variants: Names, identify: fn(Tag) -> Option<u64>) -> Self {
        let is_in_order = (0..).zip(variants).all(|(number, name)| {
            identify(Tag::Name(name)).is_none_or(|it| identify(Tag::Number(number)) == Some(it))
        });
        Self { name, identify, in_order: if is_in_order { variants } else { &[] } }
    }

    /// A quick way to see that `index` is the variant's number. False means that it may not be.
    #[inline(always)]
    pub fn confirms(&self, index: u32, variant: &str) -> bool {
        self.in_order.get(index as usize) == Some(&variant)
    }

    /// The number of `variant`, if it is among `variants`. If several mean it, `index` comes first.
    pub fn number(&self, variants: Names, index: u32, variant: &'static str) -> Option<u32> {
        // An enum with `other` accepts any name, so the list has to decide.
        let wanted = (self.identify)(Tag::Name(variant)).filter(|_| variants.contains(&variant))?;
        let count = variants.len() as u32;
        // A skip moves a variant down, and seldom far.
        let mut candidates = (0..=index.min(count)).rev().chain(index.saturating_add(1)..count);
        let means_it = |number: &u32| (self.identify)(Tag::Number(*number)) == Some(wanted);
        Some(index).filter(means_it).or_else(|| candidates.find(means_it))
    }
}

/// An error that costs nothing to make.
#[derive(Debug, thiserror::Error)]
#[error("no such variant")]
struct Rejected;

impl de::Error for Rejected {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self
    }
}
