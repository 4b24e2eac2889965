//! A JSON tree from which what is converted is taken out, so that the rest can be listed.

use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::config::invalid;
use crate::{Error, Result};

/// A part of a file.
#[derive(Clone)]
pub(super) struct Node {
    pub value: Value,
    /// Where it is in the file, as `argobots.pools.0`.
    pub path: String,
}

impl Node {
    pub fn path_of(&self, key: impl Display) -> String {
        if self.path.is_empty() { key.to_string() } else { format!("{}.{key}", self.path) }
    }

    /// Takes out what is under `key`, which may have dots. It is null if there is nothing.
    pub fn remove(&mut self, key: &str) -> Self {
        let value = self.value.pointer_mut(&format!("/{}", key.replace('.', "/")));
        Self { value: value.map(Value::take).unwrap_or_default(), path: self.path_of(key) }
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        self.remove(key).parse()
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        serde::Deserialize::deserialize(&self.value).map_err(|cause| self.error(cause))
    }

    pub fn error(&self, why: impl Display) -> Error {
        match self.path.as_str() {
            "" => invalid(why),
            path => invalid(format_args!("`{path}`: {why}")),
        }
    }

    /// The fields of an object, or the items of an array.
    pub fn children(&self) -> Vec<Self> {
        let child = |key: &dyn Display, value: &Value| Self {
            value: value.clone(),
            path: self.path_of(key),
        };
        match &self.value {
            Value::Object(fields) => fields.iter().map(|(key, value)| child(key, value)).collect(),
            Value::Array(items) => {
                items.iter().enumerate().map(|(index, item)| child(&index, item)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// The items of an array. Null has none.
    pub fn items(&self) -> Result<Vec<Self>> {
        self.parse::<Vec<Value>>().map(|_| self.children())
    }

    /// The paths of the values that have not been taken.
    pub fn leaves(&self) -> Vec<String> {
        match self.value {
            Value::Null | Value::Object(_) | Value::Array(_) => {
                self.children().iter().flat_map(Self::leaves).collect()
            }
            _ => vec![self.path.clone()],
        }
    }
}
