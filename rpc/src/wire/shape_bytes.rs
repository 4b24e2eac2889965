//! Shapes as they travel: those that this process hands out, and those that a peer has sent.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::Shape;
use crate::{Error, ErrorKind, Result};

/// The types of this process's evolving RPCs by fingerprint, each as its canonical text and encoded.
/// They stay, since a peer may ask at any time.
static PUBLISHED: Mutex<BTreeMap<u32, (String, &[u8])>> = Mutex::new(BTreeMap::new());

/// The shape in which a peer writes a value. It is untrusted.
#[derive(Default)]
pub(crate) struct PeerShape {
    /// Empty while it has only been asked for.
    pub encoded: OnceLock<Box<[u8]>>,
    /// Its first user decodes it, outside the shard's lock.
    pub decoded: OnceLock<Result<Shape>>,
}

/// Lets peers have `shape` under that fingerprint.
pub(crate) fn publish(fingerprint: u32, shape: &Shape, encoded: &[u8]) -> Result<()> {
    let (text, mut published) = (shape.canonical(), PUBLISHED.lock());
    let new = || (text.clone(), &*encoded.to_vec().leak());
    if published.entry(fingerprint).or_insert_with(new).0 == text {
        return Ok(());
    }
    let why = "another type in this program has the same fingerprint; rename a field of either";
    Err(Error::new(ErrorKind::TypeMismatch, why))
}

pub(crate) fn published(fingerprint: u32) -> Option<&'static [u8]> {
    PUBLISHED.lock().get(&fingerprint).map(|(_, encoded)| *encoded)
}
