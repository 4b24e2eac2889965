//! Why a value cannot be encoded, and where in it.

use std::fmt::Display;

use crate::{Error, ErrorKind};

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub(super) struct Failure(Box<Details>);

#[derive(Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    has_place: bool,
}

impl Failure {
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string(), has_place: false }))
    }

    pub fn mismatch(message: impl Display) -> Self {
        Self::new(ErrorKind::TypeMismatch, message)
    }

    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Names the place, unless one further in has been named, or the cause is the value's size.
    #[cold]
    pub fn at(mut self, place: impl Display) -> Self {
        if self.0.kind == ErrorKind::TypeMismatch && !self.0.has_place {
            (self.0.message, self.0.has_place) = (format!("{place}: {self}"), true);
        }
        self
    }

    #[cold]
    pub fn into_error(self, type_name: &str) -> Error {
        Error::new(self.0.kind, format_args!("cannot encode a `{type_name}`: {self}"))
    }
}

impl serde::ser::Error for Failure {
    fn custom<T: Display>(message: T) -> Self {
        Self::mismatch(message)
    }
}
