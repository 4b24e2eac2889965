//! What can go wrong below the RPC layer.

use std::ops::Range;
use std::{fmt, io};

/// A failure, with a message that names its cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// The system's refusal passes by itself, as soon as other processes have had a turn.
    is_transient: bool,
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
    /// No link to the peer could be opened.
    Unreachable,
    /// An open link broke or was closed.
    PeerLost,
    /// The peer does not know the link: it has restarted, or gave the link up while it was idle.
    Forgotten,
    /// libfabric is missing, or has no provider that fits.
    Unsupported,
    /// The peer sent bytes that break the protocol.
    Protocol,
    /// The peer was not admitted, or the exposure does not grant that access.
    Denied,
    /// The memory was taken back, or its owner has restarted.
    Revoked,
    /// A range reaches past the end of the memory.
    OutOfRange,
    /// A transfer made no progress for too long.
    Stalled,
    /// The other side gave the transfer up.
    Cancelled,
    /// A device still holds the memory.
    Busy,
    /// A push into the memory ended half-way.
    Damaged,
    /// A size is over its limit.
    TooLarge,
    /// The process has run out of descriptors, locked memory or address space.
    Exhausted,
    /// Any other failure of the operating system.
    Io,
    /// The endpoint belongs to the process that this one was forked from.
    Forked,
}

impl Error {
    /// Makes an error whose text is `message`, made [`Printable`].
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = Printable(message).to_string();
        Self(Box::new(Details { kind, message, is_transient: false, damaged: Vec::new() }))
    }

    #[doc(hidden)]
    #[cold]
    pub fn damaged(ranges: Vec<Range<u64>>) -> Self {
        let (shown, more) = ranges.split_at(ranges.len().min(4));
        let more = if more.is_empty() { "" } else { " and more" };
        let message = format_args!(
            "a push ended half-way, so the memory holds a mix of old and new bytes in {shown:?}{more}"
        );
        let mut error = Self::new(ErrorKind::Damaged, message);
        error.0.damaged = ranges;
        error
    }

    /// For [`ErrorKind::Damaged`]: the ranges of the exposure whose bytes are in doubt, in order.
    pub fn damaged_ranges(&self) -> &[Range<u64>] {
        &self.0.damaged
    }

    /// The cause, for matching.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub(crate) fn is_transient(&self) -> bool {
        self.0.is_transient
    }

    /// Describes a failed system call, naming the limit if one was reached.
    #[cold]
    pub(crate) fn os(
        kind: ErrorKind,
        doing: impl fmt::Display,
        cause: impl Into<io::Error>,
    ) -> Self {
        let cause = cause.into();
        let (kind, hint) = match cause.raw_os_error() {
            Some(libc::EADDRINUSE) => (ErrorKind::AddressInUse, ""),
            Some(libc::EMFILE | libc::ENFILE | libc::ETOOMANYREFS) => {
                (ErrorKind::Exhausted, "; raise the limit on open files (`ulimit -n`)")
            }
            Some(libc::ENOMEM) => (
                ErrorKind::Exhausted,
                "; check the limits on address space (`ulimit -v`) and mappings (vm.max_map_count)",
            ),
            Some(libc::EFBIG) => {
                (ErrorKind::Exhausted, "; raise the limit on the size of files (`ulimit -f`)")
            }
            _ => (kind, ""),
        };
        // The descriptors that a user's processes have sent and not yet received count against
        // one process's limit on open files.
        let is_transient = cause.kind() == io::ErrorKind::WouldBlock
            || matches!(cause.raw_os_error(), Some(libc::ETOOMANYREFS | libc::ENOBUFS));
        let mut error = Self::new(kind, format_args!("{doing}: {cause}{hint}"));
        error.0.is_transient = is_transient;
        error
    }

    #[cold]
    pub(crate) fn protocol(what: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Protocol, format_args!("the peer broke the protocol: {what}"))
    }

    #[cold]
    pub(crate) fn hung_up() -> Self {
        Self::new(ErrorKind::PeerLost, "the peer closed the connection")
    }

    #[cold]
    pub(crate) fn recast(self, kind: ErrorKind, context: impl fmt::Display) -> Self {
        Self::new(kind, format_args!("{context}: {self}"))
    }
}

/// Prints text that may have come from a peer on one line. It escapes control characters, and
/// those that reorder or hide text.
#[derive(Clone, Copy, Debug)]
pub struct Printable<T>(pub T);

impl<T: fmt::Display> fmt::Display for Printable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|c| match needs_escape(c) {
            true => write!(f, "{}", c.escape_default()),
            false => write!(f, "{c}"),
        })
    }
}

/// Joiners and combining marks stay, since many scripts need them.
fn needs_escape(c: char) -> bool {
    match c {
        // The marks, embeddings, overrides and isolates that set the direction of text.
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{206f}' => {
            true
        }
        // The separators of lines and paragraphs.
        '\u{2028}' | '\u{2029}' => true,
        // What has no width: the soft hyphen, spaces, operators, annotations and tags.
        '\u{ad}' | '\u{180e}' | '\u{200b}' | '\u{feff}' | '\u{2060}'..='\u{2064}' => true,
        '\u{fff9}'..='\u{fffb}' | '\u{e0000}'..='\u{e007f}' => true,
        _ => c.is_control(),
    }
}

/// Why a transfer failed, as one byte on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Revoked = 1,
    OutOfRange = 2,
    NotReadable = 3,
    NotWritable = 4,
    Cancelled = 5,
    Truncated = 6,
}

impl Fault {
    /// A later version may know more.
    pub fn from_wire(byte: u8) -> Self {
        use Fault::*;
        [Revoked, OutOfRange, NotReadable, NotWritable, Cancelled, Truncated]
            .into_iter()
            .find(|fault| *fault as u8 == byte)
            .unwrap_or(Cancelled)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let (kind, message) = match fault {
            Fault::Revoked => {
                (ErrorKind::Revoked, "the memory was revoked: its owner dropped it or took it back")
            }
            Fault::OutOfRange => {
                (ErrorKind::OutOfRange, "the range reaches past the end of the exposed memory")
            }
            Fault::NotReadable => (ErrorKind::Denied, "the memory is not exposed for reading"),
            Fault::NotWritable => (ErrorKind::Denied, "the memory is exposed read-only"),
            Fault::Cancelled => (ErrorKind::Cancelled, "the peer gave the transfer up"),
            Fault::Truncated => (
                ErrorKind::OutOfRange,
                "the memory maps a file that has been truncated or cannot be read",
            ),
        };
        Self::new(kind, message)
    }
}
