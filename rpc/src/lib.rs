#![doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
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
mod stream;
mod threads;

pub use caloris_bulk::{
    Buffer, CacheStats, Exposed, Memory, MemoryMut, Number, PoolStats, RemoteBulk, SharedBuffer,
};
pub use caloris_fabric::{Credentials, PeerId, Printable, Traffic, TransportInfo, sim};
pub use caloris_macros::service;

pub use self::bulk::{
    BufferPool, ExposedMut, GetBuffer, MemoryError, PendingTransfer, Registering, Transfer,
};
pub use self::call::{Call, PendingCall};
pub use self::call_set::CallSet;
#[doc(hidden)]
pub use self::codec::twin as __private;
pub use self::codec::{Bytes, EncodesAs, Value};
pub use self::config::{Config, Converted, PoolConfig, Waiting};
pub use self::engine::{Engine, Hook, Shutdown, Sleep};
pub use self::error::{Error, ErrorKind, Result};
pub use self::handler::{Request, Responder};
pub use self::inspect::{
    InFlight, InFlightKind, Info, Percentiles, RpcStatistics, Statistics, ThreadPoolStatistics,
    Usage, survey_transports,
};
pub use self::peer::Peer;
pub use self::rpc::{Provider, Rpc};
pub use self::stream::{PullChunks, PushChunks, Remote, RemoteStream, Streaming};
pub use self::threads::{Group, ThreadBody, ThreadPool};

#[cfg(doctest)]
#[doc = concat!(include_str!("../../docs/bulk.md"), include_str!("../../docs/services.md"), include_str!("../../docs/threads.md"))]
struct ExamplesInTheManual;
