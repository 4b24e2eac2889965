//! Moving any number of bytes through a few buffers, on either side of a transfer or on both.
//!
//! The holder of a descriptor pulls or pushes it in chunks. An owner that cannot expose everything
//! at once lends a few buffers in turn instead: the holder asks for each with a built-in call,
//! which also gives back the oldest one that it has.

mod lender;
mod owner;
mod pipe;
mod pull;
mod push;

use serde::{Deserialize, Serialize};

pub use self::owner::Streaming;
pub(crate) use self::owner::Streams;
pub(crate) use self::pipe::Pipe;
pub use self::pull::PullChunks;
pub use self::push::PushChunks;
use crate::{Bytes, RemoteBulk, Rpc};

/// The reply is the next buffer, which is empty at the end of an upload.
const TURN: Rpc<Turn, RemoteBulk> = Rpc::new(super::builtin::STREAM_TURN);

#[derive(Serialize, Deserialize)]
struct Turn {
    stream: u64,
    /// How many bytes were moved through the oldest buffer, if that is given back.
    returned: Option<u64>,
}

/// Names a stream of any length, from [`Engine::upload`](crate::Engine::upload) or
/// [`Engine::download`](crate::Engine::download). Its holder moves it in chunks, once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RemoteStream {
    owner: u64,
    /// Where the owner listens, or empty.
    address: String,
    stream: u64,
    buffers: u8,
    /// How many nanoseconds the holder waits for the owner to get on.
    patience: u64,
    /// For later versions.
    extra: Bytes,
}

/// A descriptor that can be moved in chunks: a [`RemoteBulk`] or a [`RemoteStream`].
pub trait Remote: sealed::Sealed {}

mod sealed {
    #[derive(Debug)]
    pub enum Kind<'a> {
        Range(&'a crate::RemoteBulk),
        Stream(&'a super::RemoteStream),
    }

    pub trait Sealed {
        fn kind(&self) -> Kind<'_>;
    }
}

impl Remote for RemoteBulk {}
impl sealed::Sealed for RemoteBulk {
    fn kind(&self) -> sealed::Kind<'_> {
        sealed::Kind::Range(self)
    }
}

impl Remote for RemoteStream {}
impl sealed::Sealed for RemoteStream {
    fn kind(&self) -> sealed::Kind<'_> {
        sealed::Kind::Stream(self)
    }
}
