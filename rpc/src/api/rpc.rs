//! The typed name of a remote procedure.

use std::fmt;
use std::marker::PhantomData;

use super::raw::{self, Mode};
use crate::codec::publish_type;
use crate::wire::Fingerprints;
use crate::wire::{Name, Options, RpcId, Text};
use crate::{Provider, Result, Value};

/// A remote procedure that takes an `A` and returns an `R`. Declare it as a constant that both
/// sides share.
///
/// ```
/// const SUM: caloris::Rpc<(i32, i32), i32> = caloris::Rpc::new("sum");
/// ```
///
/// For an encoding of your own, or a name that is known only at run time, see [`raw`].
pub struct Rpc<A, R> {
    name: &'static str,
    id: RpcId,
    check: Check,
    mode: Mode,
    is_idempotent: bool,
    types: PhantomData<fn(A) -> R>,
}

/// What happens if the two sides differ in their types.
#[derive(Clone, Copy)]
enum Check {
    Equal,
    None,
    Evolving,
}

impl<A, R> Rpc<A, R> {
    /// The procedure of that name. Names that begin with `caloris.` are reserved.
    pub const fn new(name: &'static str) -> Self {
        Self {
            name,
            id: RpcId::of(name),
            check: Check::Equal,
            mode: Mode::Add,
            is_idempotent: false,
            types: PhantomData,
        }
    }

    /// The same procedure in another provider.
    #[must_use]
    pub const fn at(mut self, provider: Provider) -> Self {
        self.id.provider = provider;
        self
    }

    /// Lets the types differ between versions of a program, if both have marked the RPC so.
    ///
    /// Fields and variants then match by name, under serde's usual rules: an unknown field is skipped,
    /// and a missing one takes its default. A type that has no [shape](raw::Shape::of) fails when a
    /// handler is registered, or the RPC is called. Peers with equal types pay nothing for it.
    #[must_use]
    pub const fn evolving(mut self) -> Self {
        self.check = Check::Evolving;
        self
    }

    /// Leaves out the check that both sides agree on the types.
    ///
    /// It is enough that one side opts out. Values must still decode, field by field in their order.
    /// For types that change, use [`evolving`](Self::evolving) instead.
    #[must_use]
    pub const fn unchecked(mut self) -> Self {
        self.check = Check::None;
        self
    }

    /// Says that running its handler twice does no harm, so that a [`Retry`](crate::Retry) may repeat a
    /// call that may have run. Only the caller's mark counts.
    #[must_use]
    pub const fn idempotent(mut self) -> Self {
        self.is_idempotent = true;
        self
    }

    /// Lets a handler that is registered for it take the place of one that is there, in one step,
    /// so that no call finds the RPC missing. Requests that the old one has accepted still run.
    #[must_use]
    pub const fn replacing(mut self) -> Self {
        self.mode = Mode::Replace;
        self
    }

    pub(crate) const fn built_in(mut self) -> Self {
        self.mode = Mode::BuiltIn;
        self
    }

    /// The name that it was declared with.
    pub const fn name(self) -> &'static str {
        self.name
    }

    /// Without fingerprints.
    pub(crate) fn untyped(self) -> raw::Rpc {
        let name = Name { text: Text::Static(self.name), id: self.id };
        raw::Rpc {
            name,
            fingerprints: Fingerprints::default(),
            options: Options::NONE,
            mode: self.mode,
            is_idempotent: self.is_idempotent,
        }
    }
}

impl<A, R> Clone for Rpc<A, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R> Copy for Rpc<A, R> {}

impl<A, R> fmt::Debug for Rpc<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.untyped().fmt(f)
    }
}

impl<A: Value, R: Value> Rpc<A, R> {
    /// Fails if it is evolving, and a type has no shape.
    #[inline(always)]
    pub(crate) fn to_raw(self) -> Result<raw::Rpc> {
        let (fingerprints, options) = match self.check {
            Check::None => (Fingerprints::default(), Options::NONE),
            Check::Equal => (Fingerprints::of::<A, R>(), Options::NONE),
            Check::Evolving => {
                (Fingerprints::new(publish_type::<A>()?, publish_type::<R>()?), Options::EVOLVING)
            }
        };
        Ok(raw::Rpc { fingerprints, options, ..self.untyped() })
    }
}

/// One that is evolving and lacks a shape becomes one whose types have to be equal.
impl<A: Value, R: Value> From<Rpc<A, R>> for raw::Rpc {
    #[inline]
    fn from(rpc: Rpc<A, R>) -> Self {
        rpc.to_raw().unwrap_or_else(|_| rpc.untyped().with_fingerprints(Fingerprints::of::<A, R>()))
    }
}
