//! The one error type.

use std::ops::Range;
use std::{fmt, io};

use caloris_fabric::{self as fabric, Printable};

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
    /// libfabric is missing, or has no provider that fits.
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
    /// The peer was not admitted, or the exposure does not grant that access.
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
}

impl Error {
    /// An error for a handler to return. Its caller gets the text, as [`ErrorKind::Handler`].
    ///
    /// Failures that callers should match on belong in the reply's type instead.
    pub fn handler(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Handler, message)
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

    /// An error of any kind, as for [`raw::Failure::before_running`](crate::raw::Failure::before_running).
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Box::new(Details {
            kind,
            message: Printable(message).to_string(),
            may_have_run: false,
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
        let verdict = if self.may_have_run() { "may have run" } else { "did not run" };
        let mut error = self.during(format_args!("call of {rpc} on {peer}"));
        if error.kind() != ErrorKind::Handler {
            error.0.message += &format!(" (the handler {verdict})");
        }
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
