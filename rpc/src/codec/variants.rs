//! The number under which `Deserialize` knows a variant.
//!
//! A derived `Serialize` counts all the variants, and a derived `Deserialize` only those that it
//! does not skip. The names that it lists include aliases, so they do not give the numbers either.
//! Its identifier type does: that takes both names and numbers.

use std::fmt;
use std::hash::BuildHasher;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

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
    /// If it has aliases: for each name, whether `Serialize` has been seen to use it.
    is_written: Vec<AtomicBool>,
}

#[derive(Clone, Copy)]
enum Tag {
    Name(&'static str),
    Number(u32),
}

impl Numbering {
    pub const NONE: Self =
        Self { name: "", identify: |_| None, in_order: &[], is_written: Vec::new() };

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
        let meanings = Vec::from_iter(variants.iter().map(|name| identify(Tag::Name(name))));
        let has_aliases = meanings.windows(2).any(|pair| pair[0].is_some() && pair[0] == pair[1]);
        let is_written = variants.iter().filter(|_| has_aliases).map(|_| false.into()).collect();
        Self { name, identify, in_order: if is_in_order { variants } else { &[] }, is_written }
    }

    pub fn has_aliases(&self) -> bool {
        !self.is_written.is_empty()
    }

    pub fn note_written(&self, names: Names, variant: &str) {
        let mut flags = names.iter().zip(&self.is_written);
        let flag = flags.find(|(name, flag)| **name == variant && !flag.load(Relaxed));
        flag.inspect(|(_, flag)| flag.store(true, Relaxed));
    }

    /// If it has aliases: the names of each variant, starting with the one that is written.
    pub fn variants(&self, names: Names) -> Vec<Vec<&'static str>> {
        let mut all: Vec<_> = names.iter().copied().zip(&self.is_written).collect();
        let identify = |name| (self.identify)(Tag::Name(name));
        let variants = all.chunk_by_mut(|one, next| identify(one.0) == identify(next.0));
        let own_first = |names: &mut [(&'static str, &AtomicBool)]| {
            names.sort_by_cached_key(|(_, is_written)| !is_written.load(Relaxed));
            names.iter().map(|(name, _)| *name).collect()
        };
        variants.map(own_first).collect()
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
