#![doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
//!
//! ## Reading these pages
//!
//! Unless its page says otherwise, a function can be called on any thread, runs on that thread,
//! does not block, and does not panic. Handlers, hooks and wakers run on the thread that *drives*
//! the engine; see [`Engine`]. Whatever fails returns an [`Error`], whose [`kind`](Error::kind) is
//! for matching and whose text names the cause.
#![forbid(unsafe_code)]

pub mod builtin;
mod bulk;
mod call;
mod call_set;
mod codec;
mod config;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod handler;
mod inspect;
mod peer;
mod protocol;
mod rpc;
#[doc(hidden)]
mod service;
mod stream;
mod threads;

pub use caloris_bulk::{
    Buffer, BufferPoolStatistics, Bytes, CacheStatistics, Exposed, Memory, MemoryMut, Number,
    RemoteBulk, SharedBuffer,
};
pub use caloris_fabric::{Credentials, PeerId, Printable, Traffic, TransportInfo, sim};
pub use caloris_macros::service;

pub use self::bulk::{
    BufferPool, ExposedMut, GetBuffer, MemoryError, PendingTransfer, Registering, Transfer,
};
pub use self::call::{Call, PendingCall};
pub use self::call_set::CallSet;
pub use self::codec::{EncodesAs, Value};
pub use self::config::{Config, MargoConversion, ThreadPoolConfig, WaitStrategy};
pub use self::engine::{Engine, EngineGroup, Hook, Shutdown, Sleep};
pub use self::error::{Error, ErrorKind, Result};
pub use self::handler::{Request, Responder};
pub use self::inspect::{
    InFlight, InFlightKind, Info, Percentiles, RpcStatistics, Statistics, ThreadPoolStatistics,
    Usage, survey_transports,
};
pub use self::peer::Peer;
pub use self::rpc::{Provider, Rpc};
pub use self::stream::{PullChunks, PushChunks, Remote, RemoteStream, Streaming};
pub use self::threads::{ThreadBody, ThreadPool};

/// For `#[service]`, whose version is tied to this one. It is not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::service::{Rollback, Twin, encoded_as};
}

#[cfg(doctest)]
#[doc = concat!(include_str!("../../docs/guide.md"), include_str!("../../docs/bulk.md"), include_str!("../../docs/services.md"), include_str!("../../docs/threads.md"))]
struct ExamplesInTheManual;
