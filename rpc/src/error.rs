//! The one error type.

use std::ops::Range;
use std::{fmt, io};

use caloris_fabric::{self as fabric, Printable};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A result whose error is caloris's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its text names the operation, the peer and the cause, and is [`Printable`].
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    may_have_run: bool,
    /// A handler that returns it means its caller to get it as it is.
    is_for_caller: bool,
    /// Its text names its call already.
    names_call: bool,
    damaged: Vec<Range<u64>>,
}

/// The causes that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An address is malformed, does not resolve, or cannot serve its purpose.
    InvalidAddress,
    /// The port or name is taken.
    AddressInUse,
    /// libfabric is missing or has no provider that fits, or the peer's release lacks a feature.
    Unsupported,
    /// A setting has a value that cannot work.
    InvalidConfig,
    /// The name, or another with the same hash, is registered already.
    AlreadyRegistered,
    /// No connection to the peer could be opened.
    Unreachable,
    /// The connection broke, or the peer closed it.
    PeerLost,
    /// The peer sent bytes that break the protocol.
    Protocol,
    /// The peer or its request was not admitted, or the exposure does not grant that access.
    Denied,
    /// The deadline passed, or a transfer made no progress for too long.
    TimedOut,
    /// The request that this was done for, or the other side of a transfer, was given up.
    Cancelled,
    /// There is no room just now, here or in the peer. It may work later.
    Overloaded,
    /// This engine or the peer is shutting down, or has done so.
    ShutDown,
    /// The peer has no handler of that name.
    UnknownRpc,
    /// The peer has no provider with that id.
    UnknownProvider,
    /// The two sides disagree on the RPC's types, or a value cannot be encoded or decoded.
    TypeMismatch,
    /// The handler returned an error, panicked, or dropped its responder.
    Handler,
    /// A size is over its limit.
    TooLarge,
    /// The memory was taken back, or its owner has restarted.
    Revoked,
    /// A range reaches past the end of the memory.
    OutOfRange,
    /// A network card still holds the memory.
    Busy,
    /// A push into the memory ended half-way.
    Damaged,
    /// A blocking call was made where it would stall an engine.
    WouldDeadlock,
    /// The process has run out of descriptors, locked memory or address space.
    Exhausted,
    /// Any other failure of the operating system.
    Io,
    /// The engine belongs to the process that this one was forked from.
    Forked,
    /// A cause that only the text tells, such as one that only a later version has a kind for.
    Other,
    /// The service cannot do it just now. It may work later, or on another peer.
    Unavailable,
}

impl ErrorKind {
    const ALL: [Self; 28] = {
        use ErrorKind::*;
        [
            InvalidAddress,
            AddressInUse,
            Unsupported,
            InvalidConfig,
            AlreadyRegistered,
            Unreachable,
            PeerLost,
            Protocol,
            Denied,
            TimedOut,
            Cancelled,
            Overloaded,
            ShutDown,
            UnknownRpc,
            UnknownProvider,
            TypeMismatch,
            Handler,
            TooLarge,
            Revoked,
            OutOfRange,
            Busy,
            Damaged,
            WouldDeadlock,
            Exhausted,
            Io,
            Forked,
            Other,
            Unavailable,
        ]
    };
}

/// It is its name, so that a new kind changes no type that holds one.
impl Serialize for ErrorKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{self:?}"))
    }
}

/// An unknown name is [`ErrorKind::Other`].
impl<'de> Deserialize<'de> for ErrorKind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Ok(Self::ALL.into_iter().find(|kind| format!("{kind:?}") == name).unwrap_or(Self::Other))
    }
}

impl Error {
    /// An error for a handler to return. Its caller gets the text, as [`ErrorKind::Handler`].
    ///
    /// So does any other error that a handler returns, but for those of [`Error::refused`] and
    /// [`Error::failed`]. Failures with details to match on belong in the reply's type instead.
    pub fn handler(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Handler, message)
    }

    /// An error for a handler or an interceptor that has done nothing. Its caller gets the kind and the
    /// text, and learns that the call is safe to repeat.
    ///
    /// `Denied`, `Unavailable`, `Overloaded`, `ShutDown`, `TimedOut`, `Cancelled`, `TooLarge`,
    /// `Exhausted`, `TypeMismatch`, `UnknownRpc`, `UnknownProvider` and `Handler` travel. Any other
    /// kind is about this side alone, and arrives as `Other`.
    pub fn refused(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self::new(kind, message).before_running()
    }

    /// Like [`Error::refused`], for a handler that may have done some of its work.
    pub fn failed(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self::new(kind, message).after_running()
    }

    /// Makes it what [`Error::refused`] gives.
    pub(crate) fn before_running(mut self) -> Self {
        self.0.is_for_caller = true;
        self.ran(false)
    }

    /// Makes it what [`Error::failed`] gives.
    pub(crate) fn after_running(self) -> Self {
        self.before_running().ran(true)
    }

    pub(crate) fn is_for_caller(&self) -> bool {
        self.0.is_for_caller
    }

    /// The cause, for matching.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// For a failed call: false if its handler surely did not run, so that it is safe to repeat.
    pub fn may_have_run(&self) -> bool {
        self.0.may_have_run
    }

    /// For [`ErrorKind::Damaged`] on this side: the ranges of the exposure whose bytes are in doubt.
    pub fn damaged_ranges(&self) -> &[Range<u64>] {
        &self.0.damaged
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            message: Printable(message).to_string(),
            may_have_run: false,
            is_for_caller: false,
            names_call: false,
            damaged: Vec::new(),
        }))
    }

    pub(crate) fn invalid_config(why: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidConfig, why)
    }

    pub(crate) fn shut_down() -> Self {
        Self::new(ErrorKind::ShutDown, "the engine has shut down")
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the caller gave the request up")
    }

    pub(crate) fn timed_out() -> Self {
        Self::new(ErrorKind::TimedOut, "timed out")
    }

    pub(crate) fn timed_out_waiting(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::TimedOut, format_args!("timed out waiting for {what}"))
    }

    pub(crate) fn panicked(report: String) -> Self {
        Self::handler(report).ran(true)
    }

    pub(crate) fn ran(mut self, may_have_run: bool) -> Self {
        self.0.may_have_run = may_have_run;
        self
    }

    /// Says what was being done.
    #[cold]
    pub(crate) fn during(mut self, doing: impl fmt::Display) -> Self {
        self.0.message = format!("{}: {}", Printable(doing), self.0.message);
        self
    }

    #[cold]
    pub(crate) fn in_call(self, rpc: impl fmt::Display, peer: impl fmt::Display) -> Self {
        if self.0.names_call {
            return self;
        }
        let verdict = if self.may_have_run() { "may have run" } else { "did not run" };
        let mut error = self.during(format_args!("call of {rpc} on {peer}"));
        if error.kind() != ErrorKind::Handler {
            error.0.message += &format!(" (the handler {verdict})");
        }
        error.0.names_call = true;
        error
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl From<fabric::Error> for Error {
    fn from(error: fabric::Error) -> Self {
        use fabric::ErrorKind as Below;
        let kind = match error.kind() {
            Below::InvalidAddress => ErrorKind::InvalidAddress,
            Below::AddressInUse => ErrorKind::AddressInUse,
            Below::Unreachable => ErrorKind::Unreachable,
            Below::PeerLost | Below::Forgotten => ErrorKind::PeerLost,
            Below::Unsupported => ErrorKind::Unsupported,
            Below::Protocol => ErrorKind::Protocol,
            Below::Denied => ErrorKind::Denied,
            Below::Revoked => ErrorKind::Revoked,
            Below::OutOfRange => ErrorKind::OutOfRange,
            Below::Stalled => ErrorKind::TimedOut,
            Below::Cancelled => ErrorKind::Cancelled,
            Below::Busy => ErrorKind::Busy,
            Below::Damaged => ErrorKind::Damaged,
            Below::TooLarge => ErrorKind::TooLarge,
            Below::Exhausted => ErrorKind::Exhausted,
            Below::Io => ErrorKind::Io,
            Below::Forked => ErrorKind::Forked,
            _ => ErrorKind::Other,
        };
        let mut converted = Self::new(kind, &error);
        converted.0.damaged = error.damaged_ranges().to_vec();
        converted
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

/// The error stays inside, for `downcast`.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let kind = match error.kind() {
            InvalidAddress | InvalidConfig | OutOfRange | TooLarge => io::ErrorKind::InvalidInput,
            AddressInUse => io::ErrorKind::AddrInUse,
            Unsupported | UnknownRpc | UnknownProvider => io::ErrorKind::Unsupported,
            AlreadyRegistered => io::ErrorKind::AlreadyExists,
            Unreachable => io::ErrorKind::NotConnected,
            PeerLost => io::ErrorKind::ConnectionReset,
            Cancelled | ShutDown => io::ErrorKind::ConnectionAborted,
            Protocol | TypeMismatch | Damaged => io::ErrorKind::InvalidData,
            Denied => io::ErrorKind::PermissionDenied,
            TimedOut => io::ErrorKind::TimedOut,
            Overloaded | Unavailable | Busy => io::ErrorKind::ResourceBusy,
            WouldDeadlock => io::ErrorKind::Deadlock,
            Handler | Revoked | Exhausted | Io | Forked | Other => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
