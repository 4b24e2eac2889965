//! The names of endpoints, links and transfers.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One life of an endpoint or engine. It is random, so a restarted peer has another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub(crate) u64);

impl PeerId {
    /// The id as it travels.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// Undoes [`PeerId::to_bits`].
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// It is its bits.
impl Serialize for PeerId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for PeerId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        u64::deserialize(deserializer).map(Self)
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// One connection of an endpoint. A new connection to the same peer has another id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(u64);

impl LinkId {
    /// No link has it.
    pub(crate) const NONE: Self = Self(0);

    /// The serial number, which is never zero, is the high half, so that ids sort by age.
    pub(crate) const fn new(serial: u32, index: usize) -> Self {
        Self((serial as u64) << 32 | index as u64)
    }

    /// The id as one word, for an atomic.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// Undoes [`LinkId::to_bits`]. Zero names no link.
    #[inline]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// A transfer that this endpoint started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransferId {
    pub(crate) link: LinkId,
    pub(crate) serial: u64,
}

impl TransferId {
    /// The link that it runs on.
    pub fn link(self) -> LinkId {
        self.link
    }
}

/// A value for each of an endpoint's links, found without hashing.
#[derive(Debug)]
pub struct ByLink<T>(Vec<Option<(LinkId, Box<T>)>>);

impl<T> Default for ByLink<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> ByLink<T> {
    /// Stores the value of `link`.
    pub fn insert(&mut self, link: LinkId, value: T) -> &mut T {
        if link.index() >= self.0.len() {
            self.0.resize_with(link.index() + 1, || None);
        }
        &mut self.0[link.index()].insert((link, Box::new(value))).1
    }

    /// The value of `link`, which gets the default if it has none. It must not have closed.
    pub fn get_or_default(&mut self, link: LinkId) -> &mut T
    where
        T: Default,
    {
        if self.get(link).is_none() {
            debug_assert!(self.id_at(link.index()).is_none(), "another link has its index");
            self.insert(link, T::default());
        }
        self.get_mut(link).expect("it was just inserted")
    }

    /// The value of `link`, if it has one.
    #[inline]
    pub fn get(&self, link: LinkId) -> Option<&T> {
        let (id, value) = self.0.get(link.index())?.as_ref()?;
        (*id == link).then_some(value)
    }

    /// The value of `link`, if it has one.
    #[inline]
    pub fn get_mut(&mut self, link: LinkId) -> Option<&mut T> {
        let (id, value) = self.0.get_mut(link.index())?.as_mut()?;
        (*id == link).then_some(value)
    }

    /// Takes the value of `link` out.
    pub fn remove(&mut self, link: LinkId) -> Option<T> {
        Some(*self.0.get_mut(link.index())?.take_if(|(id, _)| *id == link)?.1)
    }

    pub(crate) fn id_at(&self, index: usize) -> Option<LinkId> {
        self.0.get(index)?.as_ref().map(|(link, _)| *link)
    }

    /// Every link that has a value.
    pub fn iter(&self) -> impl Iterator<Item = (LinkId, &T)> {
        self.0.iter().flatten().map(|(link, value)| (*link, &**value))
    }
}
