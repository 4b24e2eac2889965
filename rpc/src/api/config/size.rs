//! A number of bytes, for `#[serde(with)]`. People may write it with a unit, as `"4MiB"`.

use std::fmt;

use serde::de::{Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub fn serialize<S: Serializer>(bytes: &usize, to: S) -> Result<S::Ok, S::Error> {
    bytes.serialize(to)
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
    // A binary format cannot tell a number from text.
    if from.is_human_readable() { from.deserialize_any(Size) } else { usize::deserialize(from) }
}

struct Size;

impl Visitor<'_> for Size {
    type Value = usize;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"a size, such as 4096 or "4MiB""#)
    }

    fn visit_u64<E: Error>(self, bytes: u64) -> Result<usize, E> {
        Ok(bytes as usize)
    }

    fn visit_i64<E: Error>(self, bytes: i64) -> Result<usize, E> {
        bytes.try_into().map_err(|_| E::invalid_value(Unexpected::Signed(bytes), &self))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<usize, E> {
        parse_size::parse_size(text)
            .map(|bytes| bytes as usize)
            .map_err(|_| E::invalid_value(Unexpected::Str(text), &self))
    }
}
