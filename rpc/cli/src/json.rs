//! Values of any shape, as JSON. They look as serde_json would write their Rust types.

use caloris::Printable;
use caloris::raw::{Dynamic, Shape};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::Value;

pub fn to_dynamic(value: Value) -> Dynamic {
    match value {
        Value::Null => Dynamic::Null,
        Value::Bool(value) => Dynamic::Bool(value),
        Value::Number(number) => match number.as_i128() {
            Some(integer) => Dynamic::Int(integer),
            None => Dynamic::F64(number.as_f64().unwrap_or(f64::NAN)),
        },
        Value::String(text) => Dynamic::Str(text),
        Value::Array(all) => Dynamic::Seq(all.into_iter().map(to_dynamic).collect()),
        Value::Object(fields) => {
            Dynamic::Struct(fields.into_iter().map(|(name, it)| (name, to_dynamic(it))).collect())
        }
    }
}

/// Reads the forms that stand for what JSON lacks: a number in a string, and a map as its pairs.
pub fn fit(shape: &Shape, value: Dynamic) -> Dynamic {
    use Shape::*;
    let pair = |entry: &Dynamic| match entry {
        Dynamic::Seq(both) if let [key, value] = &both[..] => Some((key.clone(), value.clone())),
        _ => None,
    };
    let fitted = match (shape, &value) {
        (U8 | U16 | U32 | U64 | U128 | I8 | I16 | I32 | I64 | I128, Dynamic::Str(text)) => {
            text.parse().map(Dynamic::Int).or_else(|_| text.parse().map(Dynamic::U128)).ok()
        }
        (F32 | F64, Dynamic::Str(text)) => text.parse().map(Dynamic::F64).ok(),
        (Map(..), Dynamic::Seq(all)) => {
            all.iter().map(pair).collect::<std::option::Option<_>>().map(Dynamic::Map)
        }
        _ => None,
    };
    fitted.unwrap_or(value)
}

/// One line. What a peer could use to fool a terminal is escaped.
pub fn line(value: &impl Serialize) -> serde_json::Result<String> {
    let mut line = String::new();
    for letter in serde_json::to_string(value)?.chars() {
        if letter < '\x7f' || Printable(letter).to_string().starts_with(letter) {
            line.push(letter);
        } else {
            line.extend(letter.encode_utf16(&mut [0; 2]).iter().map(|it| format!("\\u{it:04x}")));
        }
    }
    Ok(line + "\n")
}

pub struct AsJson<'a>(pub &'a Dynamic);

fn is_key(value: &Dynamic) -> bool {
    matches!(
        value,
        Dynamic::Str(_) | Dynamic::Int(_) | Dynamic::U128(_) | Dynamic::Variant(_, None)
    )
}

impl Serialize for AsJson<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Dynamic::Null => out.serialize_unit(),
            Dynamic::Some(inside) => AsJson(inside).serialize(out),
            Dynamic::Bool(value) => out.serialize_bool(*value),
            Dynamic::Int(value) => out.serialize_i128(*value),
            Dynamic::U128(value) => out.serialize_u128(*value),
            Dynamic::F32(value) if value.is_finite() => out.serialize_f32(*value),
            Dynamic::F64(value) if value.is_finite() => out.serialize_f64(*value),
            Dynamic::F32(value) => out.collect_str(value),
            Dynamic::F64(value) => out.collect_str(value),
            Dynamic::Str(text) | Dynamic::Variant(text, None) => out.serialize_str(text),
            Dynamic::Numbers(shape, bytes) => {
                out.collect_seq(Dynamic::numbers(shape, bytes).map(Number))
            }
            Dynamic::Seq(all) | Dynamic::Tuple(all) => out.collect_seq(all.iter().map(AsJson)),
            Dynamic::Map(entries) => {
                let pairs = entries.iter().map(|(key, value)| (AsJson(key), AsJson(value)));
                match entries.iter().all(|(key, _)| is_key(key)) {
                    true => out.collect_map(pairs),
                    false => out.collect_seq(pairs),
                }
            }
            Dynamic::Struct(fields) => {
                out.collect_map(fields.iter().map(|(name, value)| (name, AsJson(value))))
            }
            Dynamic::Variant(name, Some(contents)) => out.collect_map([(name, AsJson(contents))]),
            Dynamic::RemoteBulk(remote) => {
                let mut map = out.serialize_map(Some(1))?;
                map.serialize_entry("len", &remote.len())?;
                map.end()
            }
            other => out.collect_str(&format_args!("{other:?}")),
        }
    }
}

struct Number(Dynamic);

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        AsJson(&self.0).serialize(out)
    }
}
