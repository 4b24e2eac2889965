//! Tuples of arguments whose parts are borrowed.

use serde::{Serialize, Serializer};

use super::EncodesAs;
use crate::Bytes;

/// A tuple whose parts may be references, for an RPC whose arguments own theirs. It spares a copy.
///
/// ```
/// # let engine = caloris::Engine::listen("sm")?;
/// # let peer = engine.peer(engine.address().unwrap())?;
/// const WRITE: caloris::Rpc<(u64, Vec<u8>), usize> = caloris::Rpc::new("write");
///
/// engine.handle(WRITE, |(_offset, data)| data.len())?;
/// let data: &[u8] = b"borrowed";
/// assert_eq!(peer.call(WRITE, &caloris::Borrowed((0, data))).wait()?, 8);
/// # Ok::<(), caloris::Error>(())
/// ```
// Were it implemented for bare tuples, `&(0, data.into())` could no longer infer its types.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(transparent)]
pub struct Borrowed<T>(pub T);

/// What can stand for a part `A` of a tuple: itself, a reference to it, or what it derefs to.
pub trait Part<A>: Serialize {
    fn as_part(&self) -> impl Serialize {
        self
    }
}

impl<T: Serialize> Part<T> for T {}
impl<T: Serialize> Part<T> for &T {}
impl Part<String> for &str {}
impl<T: Serialize> Part<Vec<T>> for &[T] {}

impl Part<Bytes> for &[u8] {
    fn as_part(&self) -> impl Serialize {
        encoded_as::<Bytes, [u8]>(self)
    }
}

/// What serializes `value` as an `A`.
pub fn encoded_as<A, T: EncodesAs<A> + ?Sized>(value: &T) -> impl Serialize {
    struct As<'a, A, T: ?Sized>(&'a T, std::marker::PhantomData<A>);
    impl<A, T: EncodesAs<A> + ?Sized> Serialize for As<'_, A, T> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            self.0.serialize_as(serializer)
        }
    }
    As::<A, T>(value, std::marker::PhantomData)
}

macro_rules! tuples {
    ($(($($index:tt $owned:ident $part:ident),*))*) => {$(
        impl<$($owned, $part: Part<$owned>),*> EncodesAs<($($owned),*)> for Borrowed<($($part),*)> {
            fn serialize_as<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                ($(self.0.$index.as_part()),*).serialize(serializer)
            }
        }
    )*};
}

tuples! {
    (0 A P, 1 B Q)
    (0 A P, 1 B Q, 2 C R)
    (0 A P, 1 B Q, 2 C R, 3 D T)
    (0 A P, 1 B Q, 2 C R, 3 D T, 4 E U)
    (0 A P, 1 B Q, 2 C R, 3 D T, 4 E U, 5 F V)
}
