//! Why a value does not fit, and where in it.

use std::fmt::Display;
use std::io::Write;

use crate::wire::Shape;
use crate::{Error, ErrorKind};

/// A shape in a message is cut after so many bytes.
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

/// It stops printing at the limit, since a peer's shape may take megabytes.
pub(super) fn brief(shape: &Shape) -> String {
    let mut room = [0; LONGEST_SHAPE];
    let mut rest = &mut room[..];
    let end = if write!(rest, "{shape}").is_ok() { "" } else { "…" };
    let len = LONGEST_SHAPE - rest.len();
    room[..len].utf8_chunks().next().map_or("", |text| text.valid()).to_owned() + end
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
