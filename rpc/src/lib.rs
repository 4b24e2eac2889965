#![doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
//!
//! ## Reading these pages
//!
//! Unless its page says otherwise, a function can be called on any thread, runs on that thread,
//! does not block, and does not panic. Handlers, hooks and wakers run on the thread that *drives*
//! the engine; see [`Engine`]. Whatever fails returns an [`Error`], whose [`kind`](Error::kind) is
//! for matching and whose text names the cause.
#![forbid(unsafe_code)]

// Each imports only from those before it in this order: error, wire, protocol, node, shard, codec, api.
mod api;
mod codec;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod node;
mod protocol;
mod shard;
mod wire;

pub use caloris_bulk::{
    Buffer, BufferPoolStatistics, Bytes, CacheStatistics, Exposed, Memory, MemoryMut, Number,
    Ranges, RawMemory, RemoteBulk, Selected, SharedBuffer,
};
pub use caloris_fabric::{Credentials, PeerId, Printable, Traffic, TransportInfo, sim};
pub use caloris_macros::service;

pub use self::api::bulk::{
    BufferPool, ExposedMut, GetBuffer, MemoryError, PendingTransfer, Registering, Transfer,
};
pub use self::api::call::{Call, PendingCall};
pub use self::api::call_set::CallSet;
pub use self::api::channel::{Channel, Opening, Receiver, Sender};
pub use self::api::config::{Config, MargoConversion};
pub use self::api::engine::{Engine, EngineGroup, Hook, Shutdown, Sleep, simulate};
pub use self::api::handler::{Request, Responder};
pub use self::api::inspect::{
    BufferPoolSummary, CallStatistics, Histogram, InFlight, InFlightKind, Info, PeerStatistics,
    Percentiles, RpcStatistics, Statistics, Usage, survey_transports,
};
pub use self::api::peer::Peer;
pub use self::api::retry::Retry;
pub use self::api::rpc::Rpc;
pub use self::api::service::Defaulted;
pub use self::api::stream::{PullChunks, PushChunks, Remote, RemoteStream, Streaming};
pub use self::api::{builtin, margo, raw};
pub use self::codec::{Borrowed, EncodesAs, Value};
pub use self::error::{Error, ErrorKind, Result};
pub use self::node::{
    ThreadBody, ThreadPool, ThreadPoolConfig, ThreadPoolStatistics, WaitStrategy,
};
pub use self::shard::CallEnd;
pub use self::wire::Provider;

/// For `#[service]`, whose version is tied to this one. It is not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use crate::api::service::{Rollback, Twin};
    pub use crate::codec::encoded_as;
}

#[cfg(doctest)]
#[doc = concat!(include_str!("../../docs/guide.md"), include_str!("../../docs/bulk.md"), include_str!("../../docs/services.md"), include_str!("../../docs/threads.md"), include_str!("../../docs/channels.md"), include_str!("../../docs/production.md"), include_str!("../../docs/testing.md"))]
struct ExamplesInTheManual;
