//! What engines say to each other: names, limits, messages, shapes, and values as bytes.

mod channel;
mod fingerprints;
mod limits;
mod message;
mod metadata;
mod name;
mod payload;
mod shape;
mod shape_bytes;
mod shape_text;

pub(crate) use self::channel::{CHANNEL_WINDOW, ChannelMessage, FIRST_CHANNEL_WINDOW, Side};
pub(crate) use self::fingerprints::Fingerprints;
pub(crate) use self::limits::{Features, Limits};
pub(crate) use self::message::{
    CallId, MAX_INLINE, Message, Nesting, Options, ReplyFlags, RequestHeader, Resource,
    ShapeNumber, TimeLeft, remote_error,
};
pub(crate) use self::metadata::{Metadata, TRACE_ID};
pub use self::name::Provider;
pub(crate) use self::name::{Name, PING, RpcId, Text, stable_hash};
pub use self::payload::Payload;
pub(crate) use self::payload::{Input, Kept, Parts, Received, SmallBytes};
pub(crate) use self::shape::Position;
pub use self::shape::{Member, Shape};
pub(crate) use self::shape_bytes::{PeerShape, publish, published};

/// How values are laid out in bytes, the descriptors of large ones included.
pub(crate) fn encoding() -> impl bincode::Options {
    use bincode::Options as _;
    bincode::DefaultOptions::new().with_fixint_encoding().with_little_endian()
}
