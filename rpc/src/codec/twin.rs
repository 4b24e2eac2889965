//! What `#[service]` needs in order to pass borrowed arguments as a tuple. Not for direct use.

use std::marker::PhantomData;

use serde::{Serialize, Serializer};

use super::EncodesAs;

/// A value that is declared to encode as an `A`.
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
