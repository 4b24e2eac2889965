//! What engines say to each other: names, limits, messages, and values as bytes.

mod fingerprints;
mod limits;
mod message;
mod name;
mod payload;

pub use self::fingerprints::Fingerprints;
pub(crate) use self::limits::{Features, Limits};
pub(crate) use self::message::{
    CallId, MAX_INLINE, Message, Nesting, ReplyFlags, RequestHeader, Resource, TimeLeft,
    remote_error,
};
pub use self::name::Provider;
pub(crate) use self::name::{Name, PING, RpcId, Text, stable_hash};
pub use self::payload::Payload;
pub(crate) use self::payload::{Input, Parts, Received, SmallBytes};

/// How values are laid out in bytes, the descriptors of large ones included.
pub(crate) fn encoding() -> impl bincode::Options {
    use bincode::Options;
    bincode::DefaultOptions::new().with_fixint_encoding().with_little_endian()
}
