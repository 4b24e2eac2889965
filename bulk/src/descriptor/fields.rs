//! The fields of a descriptor that are not plain numbers.
//!
//! They travel as `Bytes` and `[u8; 12]` do. Those would cost a third of a small pull to decode.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A short byte string in one shared allocation, or in none if it is empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct Blob(Option<Arc<[u8]>>);

/// An exposure's [`Key`](caloris_fabric::Key).
#[derive(Clone, Copy, Default, Serialize)]
#[serde(transparent)]
pub(super) struct KeyBytes(pub [u8; 12]);

impl From<&[u8]> for Blob {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        Self((!bytes.is_empty()).then(|| bytes.into()))
    }
}

impl From<Arc<[u8]>> for Blob {
    fn from(bytes: Arc<[u8]>) -> Self {
        Self(Some(bytes))
    }
}

impl Deref for Blob {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl Serialize for Blob {
    #[inline(always)]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Blob {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(BlobVisitor)
    }
}

struct BlobVisitor;

impl<'de> Visitor<'de> for BlobVisitor {
    type Value = Blob;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes")
    }

    #[inline]
    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Blob, E> {
        Ok(bytes.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Blob, E> {
        Ok(text.as_bytes().into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, bytes: A) -> Result<Blob, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(bytes)).map(|bytes| Blob::from(&bytes[..]))
    }
}

impl<'de> Deserialize<'de> for KeyBytes {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(size_of::<Self>(), KeyVisitor)
    }
}

struct KeyVisitor;

impl<'de> Visitor<'de> for KeyVisitor {
    type Value = KeyBytes;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("12 bytes")
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, mut bytes: A) -> Result<KeyBytes, A::Error> {
        let mut key = KeyBytes::default();
        for (index, byte) in key.0.iter_mut().enumerate() {
            *byte = bytes.next_element()?.ok_or_else(|| Error::invalid_length(index, &self))?;
        }
        Ok(key)
    }
}
