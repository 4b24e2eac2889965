//! The typed name of a remote procedure.

use std::fmt;
use std::marker::PhantomData;

use serde::{Deserialize, Serialize};

use crate::codec::stable_hash;

/// A remote procedure that takes an `A` and returns an `R`. Declare it as a constant that both
/// sides share.
///
/// ```
/// const SUM: caloris::Rpc<(i32, i32), i32> = caloris::Rpc::new("sum");
/// ```
///
/// For an encoding of your own, declare an `Rpc<Bytes, Bytes>`: [`Bytes`](crate::Bytes) travel as
/// they are, behind their length.
#[doc(alias = "raw")]
pub struct Rpc<A, R> {
    pub(crate) name: Name,
    pub(crate) is_checked: bool,
    pub(crate) is_built_in: bool,
    types: PhantomData<fn(A) -> R>,
}

/// One of several instances of a service in an engine. RPCs belong to provider 0 by default.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Provider(pub u16);

/// What an RPC is called, by people and on the wire.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Name {
    pub text: &'static str,
    pub id: RpcId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RpcId {
    pub hash: u64,
    pub provider: Provider,
}

impl<A, R> Rpc<A, R> {
    /// The procedure of that name. Names that begin with `caloris.` are reserved.
    pub const fn new(name: &'static str) -> Self {
        let id = RpcId { hash: stable_hash(name.as_bytes()), provider: Provider(0) };
        Self {
            name: Name { text: name, id },
            is_checked: true,
            is_built_in: false,
            types: PhantomData,
        }
    }

    /// The same procedure in another provider.
    #[must_use]
    pub const fn at(mut self, provider: Provider) -> Self {
        self.name.id.provider = provider;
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

    pub(crate) const fn built_in(mut self) -> Self {
        self.is_built_in = true;
        self
    }

    /// The name that it was declared with.
    pub const fn name(self) -> &'static str {
        self.name.text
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
        write!(f, "Rpc({})", self.name)
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.id.provider {
            Provider(0) => write!(f, "`{}`", self.text),
            provider => write!(f, "`{}` of provider {provider}", self.text),
        }
    }
}
