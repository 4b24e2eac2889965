//! The name of a remote procedure, without its types.

use std::fmt;

use crate::codec::fingerprint_of;
use crate::wire::{Fingerprints, Name, RpcId, Text};
use crate::{Provider, Value};

/// A remote procedure whose name need not be a constant. A typed one converts with `into`.
#[derive(Clone)]
pub struct Rpc {
    pub(crate) name: Name,
    pub(crate) fingerprints: Fingerprints,
    pub(crate) mode: Mode,
}

/// What registering a handler may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Add,
    Replace,
    /// Add one under a reserved name.
    BuiltIn,
}

impl Rpc {
    /// The procedure of that name, in provider 0 and with no check of types.
    pub fn new(name: &str) -> Self {
        let name = Name { text: Text::Shared(name.into()), id: RpcId::of(name) };
        Self { name, fingerprints: Fingerprints::default(), mode: Mode::Add }
    }

    /// The same procedure in another provider.
    #[must_use]
    pub fn at(mut self, provider: Provider) -> Self {
        self.name.id.provider = provider;
        self
    }

    /// Has a call fail as [`TypeMismatch`](crate::ErrorKind::TypeMismatch), before its handler runs,
    /// if the other side has other fingerprints.
    #[must_use]
    pub fn fingerprints(mut self, fingerprints: Fingerprints) -> Self {
        self.fingerprints = fingerprints;
        self
    }

    /// As [`crate::Rpc::replacing`].
    #[must_use]
    pub fn replacing(mut self) -> Self {
        self.mode = Mode::Replace;
        self
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name.text
    }
}

impl Fingerprints {
    /// Those of an RPC that takes an `A` and returns an `R`.
    ///
    /// The first use of a type in a process runs its `Deserialize`, many times.
    #[inline]
    pub fn of<A: Value, R: Value>() -> Self {
        Self::new(fingerprint_of::<A>(), fingerprint_of::<R>())
    }
}

impl fmt::Debug for Rpc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rpc({})", self.name)
    }
}
