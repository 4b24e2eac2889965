//! The typed name of a remote procedure.

use std::fmt;
use std::marker::PhantomData;

use super::raw::{self, Fingerprints, Mode};
use crate::wire::{Name, RpcId, Text};
use crate::{Provider, Value};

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
    is_checked: bool,
    mode: Mode,
    types: PhantomData<fn(A) -> R>,
}

impl<A, R> Rpc<A, R> {
    /// The procedure of that name. Names that begin with `caloris.` are reserved.
    pub const fn new(name: &'static str) -> Self {
        Self { name, id: RpcId::of(name), is_checked: true, mode: Mode::Add, types: PhantomData }
    }

    /// The same procedure in another provider.
    #[must_use]
    pub const fn at(mut self, provider: Provider) -> Self {
        self.id.provider = provider;
        self
    }

    /// Leaves out the check that both sides agree on the types, for a rolling upgrade.
    ///
    /// It is enough that one side opts out. Values must still decode.
    #[must_use]
    pub const fn unchecked(mut self) -> Self {
        self.is_checked = false;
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
        raw::Rpc { name, fingerprints: Fingerprints::default(), mode: self.mode }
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

impl<A: Value, R: Value> From<Rpc<A, R>> for raw::Rpc {
    #[inline]
    fn from(rpc: Rpc<A, R>) -> Self {
        let fingerprints = rpc.is_checked.then(Fingerprints::of::<A, R>).unwrap_or_default();
        rpc.untyped().fingerprints(fingerprints)
    }
}
