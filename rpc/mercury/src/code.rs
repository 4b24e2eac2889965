//! `hg_return_t`, and what caloris's errors become.

use std::ffi::{CStr, c_int};
use std::fmt;

use caloris::{Error, ErrorKind};

pub type Result<T = (), E = Code> = std::result::Result<T, E>;

/// It is not an enum, since C may return any number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Code(c_int);

macro_rules! codes {
    ($($name:ident)*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Number { $($name),* }

        #[allow(dead_code, reason = "the list gives each its number")]
        impl Code { $(pub const $name: Self = Self(Number::$name as c_int);)* }

        const NAMES: &[&str] = &[$(concat!("HG_", stringify!($name), "\0")),*];
    };
}

codes! {
    SUCCESS PERMISSION NOENTRY INTERRUPT AGAIN NOMEM ACCESS FAULT BUSY EXIST NODEV INVALID_ARG
    PROTOCOL_ERROR OVERFLOW MSGSIZE PROTONOSUPPORT OPNOTSUPPORTED ADDRINUSE ADDRNOTAVAIL HOSTUNREACH
    TIMEOUT CANCELED IO_ERROR HOSTFIREWALL CHECKSUM_ERROR NA_ERROR OTHER_ERROR RETURN_MAX
}

impl Code {
    pub fn name(self) -> &'static CStr {
        let name = NAMES.get(self.0 as usize).unwrap_or(&"an unknown code\0");
        CStr::from_bytes_with_nul(name.as_bytes()).expect("each ends with a NUL")
    }

    /// Logs the reason, which the code cannot carry.
    #[cold]
    #[inline(never)]
    pub fn because(self, why: impl fmt::Display) -> Self {
        tracing::error!(target: "caloris", "{}: {why}", self.name().to_string_lossy());
        self
    }

    pub fn of(result: Result) -> Self {
        result.err().unwrap_or(Self::SUCCESS)
    }

    pub fn into_result(self) -> Result {
        if self == Self::SUCCESS { Ok(()) } else { Err(self) }
    }
}

impl From<Error> for Code {
    #[cold]
    fn from(error: Error) -> Self {
        use ErrorKind::*;
        let code = match error.kind() {
            Unreachable | PeerLost | ShutDown => Self::HOSTUNREACH,
            UnknownRpc | UnknownProvider => Self::NOENTRY,
            InvalidAddress | InvalidConfig | OutOfRange | TypeMismatch => Self::INVALID_ARG,
            // The id is registered without a handler.
            Handler if !error.may_have_run() => Self::INVALID_ARG,
            AddressInUse => Self::ADDRINUSE,
            AlreadyRegistered => Self::EXIST,
            Busy => Self::BUSY,
            Cancelled => Self::CANCELED,
            Denied => Self::PERMISSION,
            Exhausted => Self::NOMEM,
            Io => Self::IO_ERROR,
            Overloaded => Self::AGAIN,
            Protocol => Self::PROTOCOL_ERROR,
            Revoked | Damaged => Self::FAULT,
            TimedOut => Self::TIMEOUT,
            TooLarge => Self::MSGSIZE,
            Unsupported => Self::PROTONOSUPPORT,
            _ => Self::OTHER_ERROR,
        };
        code.because(error)
    }
}
