#![doc = include_str!("../../README.md")]
#![forbid(unsafe_code)]

mod bulk;
mod call;
mod codec;
mod config;
mod engine;
mod error;
mod handler;
mod peer;
mod protocol;
mod rpc;
mod stream;
mod threads;

pub use bytes::Bytes;
pub use caloris_bulk::{
    Buffer, CacheStats, Exposed, Memory, MemoryMut, Number, PoolStats, RemoteBulk, SharedBuffer,
};
pub use caloris_fabric::{Credentials, TransportInfo, sim};

pub use self::bulk::{
    BufferPool, ExposedMut, GetBuffer, MemoryError, PendingTransfer, Registering, Transfer,
};
pub use self::call::{Call, PendingCall};
pub use self::codec::{EncodesAs, Value};
pub use self::config::{Config, Waiting};
pub use self::engine::{Engine, Shutdown, Sleep};
pub use self::error::{Error, ErrorKind, Result};
pub use self::handler::{Request, Responder};
pub use self::peer::Peer;
pub use self::rpc::{Provider, Rpc};
pub use self::stream::{PullChunks, PushChunks, Remote, RemoteStream, Streaming};
pub use self::threads::ThreadPool;
