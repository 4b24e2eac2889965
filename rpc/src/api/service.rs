//! What the code that `#[service]` writes relies on.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::codec::DEFAULTED;
use crate::{EncodesAs, Engine, Rpc, raw};

/// Removes the handlers that it has been told of, unless it is dismissed.
#[derive(Debug)]
#[doc(hidden)]
pub struct Rollback<'a> {
    engine: &'a Engine,
    added: Vec<raw::Rpc>,
}

impl<'a> Rollback<'a> {
    pub fn new(engine: &'a Engine) -> Self {
        Self { engine, added: Vec::new() }
    }

    pub fn note<A, R>(&mut self, rpc: Rpc<A, R>) {
        self.added.push(rpc.untyped());
    }

    pub fn dismiss(&mut self) {
        self.added.clear();
    }
}

impl Drop for Rollback<'_> {
    fn drop(&mut self) {
        for rpc in &self.added {
            self.engine.remove_raw_handler(rpc);
        }
    }
}

/// A value that is declared to encode as an `A`, so that borrowed arguments can pass as a tuple.
#[derive(Debug, Serialize)]
#[doc(hidden)]
#[serde(transparent, bound = "T: Serialize")]
pub struct Twin<A, T>(T, #[serde(skip)] PhantomData<A>);

impl<A, T> Twin<A, T> {
    pub fn new(value: T) -> Self {
        Self(value, PhantomData)
    }
}

impl<A, T: Serialize> EncodesAs<A> for Twin<A, T> {}

/// A parameter that takes its default if the caller does not have it. It is encoded as a `T`.
///
/// [`service`](crate::service) gives this type to a parameter with `#[serde(default)]`, in the method's
/// [`Rpc`].
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(transparent)]
pub struct Defaulted<T>(pub T);

impl<'de, T: Default + Deserialize<'de>> Deserialize<'de> for Defaulted<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_newtype_struct(DEFAULTED, OrDefault(PhantomData)).map(Self)
    }
}

struct OrDefault<T>(PhantomData<T>);

impl<'de, T: Default + Deserialize<'de>> Visitor<'de> for OrDefault<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a parameter")
    }

    fn visit_none<E: Error>(self) -> Result<T, E> {
        Ok(T::default())
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, value: D) -> Result<T, D::Error> {
        T::deserialize(value)
    }
}
