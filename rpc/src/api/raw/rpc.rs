//! The name of a remote procedure, without its types.

use std::fmt;

use crate::codec::{fingerprint_of, publish, shape_of};
use crate::wire::{Fingerprints, Name, Options, RpcId, Shape, Text};
use crate::{Provider, Result, Value};

/// A remote procedure whose name need not be a constant. A typed one converts with `into`.
#[derive(Clone)]
pub struct Rpc {
    pub(crate) name: Name,
    pub(crate) fingerprints: Fingerprints,
    pub(crate) options: Options,
    pub(crate) mode: Mode,
    pub(crate) is_idempotent: bool,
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
        Self {
            name,
            fingerprints: Fingerprints::default(),
            options: Options::NONE,
            mode: Mode::Add,
            is_idempotent: false,
        }
    }

    /// The same procedure in another provider.
    #[must_use]
    pub fn at(mut self, provider: Provider) -> Self {
        self.name.id.provider = provider;
        self
    }

    /// Has a call fail as [`TypeMismatch`](crate::ErrorKind::TypeMismatch), before its handler runs,
    /// if the other side checks types too and has other shapes.
    #[must_use]
    pub fn checked(self, arguments: &Shape, reply: &Shape) -> Self {
        self.with_fingerprints(Fingerprints::new(arguments.fingerprint(), reply.fingerprint()))
    }

    pub(crate) fn with_fingerprints(mut self, fingerprints: Fingerprints) -> Self {
        (self.fingerprints, self.options) = (fingerprints, Options::NONE);
        self
    }

    /// As [`crate::Rpc::evolving`], with the shapes that this side has. The process keeps those.
    ///
    /// Fails as [`TypeMismatch`](crate::ErrorKind::TypeMismatch) if one is too large to send.
    pub fn evolving(mut self, arguments: &Shape, reply: &Shape) -> Result<Self> {
        self = self.checked(arguments, reply);
        publish(self.fingerprints.arguments, arguments)?;
        publish(self.fingerprints.reply, reply)?;
        Ok(Self { options: Options::EVOLVING, ..self })
    }

    /// As [`crate::Rpc::idempotent`].
    #[must_use]
    pub fn idempotent(mut self) -> Self {
        self.is_idempotent = true;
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
    pub(crate) fn of<A: Value, R: Value>() -> Self {
        Self::new(fingerprint_of::<A>(), fingerprint_of::<R>())
    }
}

impl Shape {
    /// The shape of `T`, which its `Deserialize` shows when it is run on made-up values.
    ///
    /// Fails as [`TypeMismatch`](crate::ErrorKind::TypeMismatch) if it refuses those, and says what
    /// to change. Only the first call for a type does the work.
    pub fn of<T: Value>() -> Result<&'static Self> {
        shape_of::<T>()
    }
}

impl fmt::Debug for Rpc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rpc({})", self.name)
    }
}
