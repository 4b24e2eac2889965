//! Why a value does not fit, and where in it.

use std::fmt::Display;

use crate::wire::Shape;
use crate::{Error, ErrorKind};

/// A shape in a message is cut after so many characters.
const LONGEST_SHAPE: usize = 300;

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub(super) struct Mismatch(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// From the whole value to the place, as in `.entries[2].size`.
    path: String,
    has_types: bool,
}

pub(super) fn brief(shape: &Shape) -> String {
    let text = shape.to_string();
    match text.char_indices().nth(LONGEST_SHAPE) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

impl Mismatch {
    #[cold]
    pub fn new(message: impl Display) -> Self {
        let (kind, message) = (ErrorKind::TypeMismatch, message.to_string());
        Self(Box::new(Details { kind, message, path: String::new(), has_types: false }))
    }

    #[cold]
    pub fn in_member(mut self, name: &str) -> Self {
        self.0.path.insert_str(0, &format!(".{name}"));
        self
    }

    #[cold]
    pub fn in_element(mut self, index: usize) -> Self {
        self.0.path.insert_str(0, &format!("[{index}]"));
        self
    }

    /// Names the two types, unless those of a place further in have been named.
    #[cold]
    pub fn between(mut self, written: &Shape, read: &str) -> Self {
        if !std::mem::replace(&mut self.0.has_types, true) {
            self.0.message +=
                &format!("; its sender has `{}`, its receiver `{read}`", brief(written));
        }
        self
    }

    #[cold]
    pub fn into_error(self, failure: impl Display) -> Error {
        let Details { kind, message, path, .. } = *self.0;
        match path.strip_prefix('.').unwrap_or(&path) {
            "" => Error::new(kind, format_args!("{failure}: {message}")),
            path => Error::new(kind, format_args!("{failure}: at `{path}`: {message}")),
        }
    }
}

impl From<Error> for Mismatch {
    fn from(error: Error) -> Self {
        let mut mismatch = Self::new(&error);
        mismatch.0.kind = error.kind();
        mismatch
    }
}

impl serde::de::Error for Mismatch {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message)
    }
}
