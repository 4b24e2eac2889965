//! Keys and values that travel with a request, behind its arguments.

use smallvec::SmallVec;

use crate::{Error, ErrorKind, Result};

/// The key of the id that ties the spans of a call and its nested calls together.
pub(crate) const TRACE_ID: &str = "trace-id";
const MAX_BYTES: usize = 4096;
const LENGTH: usize = size_of::<u32>();

/// As it travels: keys and values in turn, each as its length and its text. No key comes twice.
#[derive(Clone, Default)]
pub(crate) struct Metadata(Vec<u8>);

fn take_text<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (text, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    *bytes = rest;
    Some(text)
}

fn take_entry<'a>(bytes: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    Some((take_text(bytes)?, take_text(bytes)?))
}

impl Metadata {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || take_entry(&mut rest))
    }

    /// An entry of a peer's that is not UTF-8 counts as absent.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.entries().filter_map(|(key, it)| str::from_utf8(key).ok().zip(str::from_utf8(it).ok()))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        str::from_utf8(self.entries().find(|(own, _)| *own == key.as_bytes())?.1).ok()
    }

    pub fn has_only_trace_id(&self) -> bool {
        !self.is_empty() && self.entries().all(|(key, _)| key == TRACE_ID.as_bytes())
    }

    pub fn set(&mut self, key: &str, value: &str) {
        let old = std::mem::take(self);
        old.iter().filter(|(own, _)| *own != key).for_each(|entry| self.push(entry));
        self.push((key, value));
    }

    /// Adds the entries of `other` whose keys it lacks.
    pub fn fill_from(&mut self, other: &Self) {
        for entry in other.iter() {
            if self.get(entry.0).is_none() {
                self.push(entry);
            }
        }
    }

    fn push(&mut self, (key, value): (&str, &str)) {
        for text in [key, value] {
            self.0.extend((text.len() as u32).to_le_bytes());
            self.0.extend(text.as_bytes());
        }
    }

    /// Puts it behind a request's arguments, and its length last.
    pub fn append_to(&self, payload: &mut Vec<u8>) -> Result<()> {
        if self.0.len() > MAX_BYTES {
            let why = format!("metadata of {} bytes is over its limit, {MAX_BYTES}", self.0.len());
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        payload.extend(&self.0);
        payload.extend((self.0.len() as u32).to_le_bytes());
        Ok(())
    }

    /// Where it begins in a payload that ends in it.
    pub fn start_in(payload: &[u8]) -> Option<usize> {
        let len = u32::from_le_bytes(*payload.last_chunk()?) as usize;
        payload.len().checked_sub(len + LENGTH).filter(|_| len <= MAX_BYTES)
    }

    /// Undoes [`Metadata::append_to`].
    pub fn split_off(payload: &[u8]) -> Option<(&[u8], Self)> {
        let (arguments, trailer) = payload.split_at(Self::start_in(payload)?);
        let entries = &trailer[..trailer.len() - LENGTH];
        let (mut rest, mut keys) = (entries, SmallVec::<[_; 8]>::new());
        while !rest.is_empty() {
            keys.push(take_entry(&mut rest)?.0);
        }
        // An interceptor and a handler must not see different values.
        keys.sort_unstable();
        if keys.windows(2).any(|pair| pair[0] == pair[1]) {
            return None;
        }
        Some((arguments, Self(entries.into())))
    }
}

#[test]
fn a_key_that_comes_twice_is_malformed() {
    let (mut metadata, mut payload) = (Metadata::default(), Vec::new());
    [("user", "a"), ("x", ""), ("user", "b")].into_iter().for_each(|entry| metadata.push(entry));
    metadata.append_to(&mut payload).unwrap();
    assert!(Metadata::split_off(&payload).is_none());
}
