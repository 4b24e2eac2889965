//! What the code that `#[service]` writes relies on. Not for direct use.

use std::marker::PhantomData;

use serde::{Serialize, Serializer};

use crate::{EncodesAs, Engine, Rpc, raw};

/// Removes the handlers that it has been told of, unless it is dismissed.
#[derive(Debug)]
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
#[serde(transparent, bound = "T: Serialize")]
pub struct Twin<A, T>(T, #[serde(skip)] PhantomData<A>);

impl<A, T> Twin<A, T> {
    pub fn new(value: T) -> Self {
        Self(value, PhantomData)
    }
}

impl<A, T: Serialize> EncodesAs<A> for Twin<A, T> {}

pub fn encoded_as<A, T: EncodesAs<A> + ?Sized>(value: &T) -> impl Serialize {
    struct As<'a, A, T: ?Sized>(&'a T, PhantomData<A>);
    impl<A, T: EncodesAs<A> + ?Sized> Serialize for As<'_, A, T> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            self.0.serialize_as(serializer)
        }
    }
    As::<A, T>(value, PhantomData)
}
