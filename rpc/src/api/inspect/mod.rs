//! Seeing inside an engine: statistics, and what is in flight.

mod peers;
mod prometheus;
mod snapshot;
mod times;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::peers::PeerStatistics;
pub use self::times::{Histogram, Percentiles};
use crate::{
    BufferPoolStatistics, CacheStatistics, Provider, Result, ThreadPoolStatistics, Traffic,
    TransportInfo,
};

/// What an engine has served, and the state of its pools and its cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    /// Each registered RPC, by provider and name.
    pub rpcs: Vec<RpcStatistics>,
    /// Each pool of threads.
    pub thread_pools: Vec<ThreadPoolStatistics>,
    /// The registration cache.
    pub cache: CacheStatistics,
    /// The bytes that its transfers have moved.
    pub traffic: Traffic,
    /// What it holds now.
    pub usage: Usage,
    /// Each pool of buffers, oldest first.
    #[serde(default)]
    pub buffer_pools: Vec<BufferPoolSummary>,
    /// The 16 peers that hold most, most first. One that holds nothing is listed only if it has stalled.
    #[serde(default)]
    pub peers: Vec<PeerStatistics>,
    /// Each RPC that it has called, if [`call_statistics`](crate::Config::call_statistics) is on.
    #[serde(default)]
    pub calls: Vec<CallStatistics>,
}

/// One pool of buffers.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BufferPoolSummary {
    /// How many pools its engine had made before it.
    pub id: u64,
    /// Its sizes, and their waiters.
    pub sizes: Vec<BufferPoolStatistics>,
}

/// What an engine holds at one moment. When it is idle, all but `connections` are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Those that are open, and those that calls wait for.
    pub connections: usize,
    /// Its own calls, transfers and timers.
    pub operations: usize,
    /// Peers' requests that it has yet to answer, or keeps something for.
    pub requests: usize,
    /// The pieces of memory that are exposed or being transferred.
    pub exposures: usize,
    /// What its calls take of its peers' windows.
    pub credit_bytes: usize,
    /// What counts against `max_queued_bytes`.
    pub queued_bytes: usize,
    /// What counts against `max_buffered_bytes`.
    pub buffered_bytes: usize,
}

/// One RPC of one provider, as its server sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RpcStatistics {
    /// Its name.
    pub name: String,
    /// Its provider.
    pub provider: Provider,
    /// Its types, for people.
    pub signature: String,
    /// False if it has opted out of the check of types, or one of them has no fingerprint.
    pub is_checked: bool,
    /// The pool that runs it, if any.
    pub thread_pool: Option<String>,
    /// The requests that have been answered.
    pub count: u64,
    /// Those of them that failed, or were cancelled or expired before they ran.
    pub errors: u64,
    /// The bytes of their arguments.
    pub bytes_in: u64,
    /// The bytes of their replies.
    pub bytes_out: u64,
    /// From a request's arrival to the start of its handler.
    pub queue_time: Percentiles,
    /// From there to its reply.
    pub run_time: Percentiles,
    /// The queue times of all requests.
    #[serde(default)]
    pub queue_histogram: Histogram,
    /// Their run times.
    #[serde(default)]
    pub run_histogram: Histogram,
}

/// One RPC of one provider, as its caller sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallStatistics {
    /// Its name.
    pub name: String,
    /// Its provider.
    pub provider: Provider,
    /// The calls that have ended. One with retries counts once.
    pub count: u64,
    /// Those of them that failed.
    pub errors: u64,
    /// The bytes of their arguments.
    pub bytes_out: u64,
    /// The bytes of their replies.
    pub bytes_in: u64,
    /// From a call's start to its end.
    pub time: Percentiles,
    /// The same, of all calls.
    pub histogram: Histogram,
}

/// Something that has begun and not ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InFlight {
    /// What it is.
    pub kind: InFlightKind,
    /// Its RPC, unless it is a transfer.
    pub rpc: Option<String>,
    /// The other side.
    pub peer: String,
    /// How long ago it began. In JSON it is `age_us`, a number like the other times.
    #[serde(rename = "age_us", with = "microseconds")]
    pub age: Duration,
}

mod microseconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(span: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u64(span.as_micros().try_into().unwrap_or(u64::MAX))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        u64::deserialize(from).map(Duration::from_micros)
    }
}

/// The kinds of things that can be in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum InFlightKind {
    /// A call that waits for a connection, or for room in its peer's window.
    QueuedCall,
    /// A call that waits for its reply.
    Call,
    /// A call that nobody waits for, whose server is not done with it or keeps memory for it.
    EndedCall,
    /// A peer's call that is being served.
    Request,
    /// A pull or a push.
    Transfer,
    /// Something that only the peer's later version knows.
    #[serde(other)]
    Other,
}

/// Everything that `caloris info` shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Info {
    /// The version of caloris.
    pub version: String,
    /// Where the engine listens.
    pub address: Option<String>,
    /// Its transports, with the threads that they started.
    pub transports: Vec<TransportInfo>,
    /// Whether it has progress threads.
    pub progress_thread: bool,
    /// The providers that have a handler.
    pub providers: Vec<Provider>,
    /// Its RPCs, pools and cache.
    pub statistics: Statistics,
    /// What is in flight, oldest first.
    pub in_flight: Vec<InFlight>,
}

impl Info {
    /// As [`builtin::INFO`](crate::builtin::INFO) returns it. It is ASCII, and so safe to print
    /// whatever a peer has put into it.
    pub fn to_json(&self) -> String {
        let json = serde_json::to_string_pretty(self).expect("it has only strings for keys");
        let mut ascii = String::with_capacity(json.len());
        for unit in json.encode_utf16() {
            match unit {
                // serde_json has escaped the control characters among these.
                ..0x7f => ascii.push(char::from(unit as u8)),
                _ => ascii += &format!("\\u{unit:04x}"),
            }
        }
        ascii
    }

    /// Undoes [`Info::to_json`].
    pub fn from_json(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|cause| {
            crate::Error::new(crate::ErrorKind::Protocol, format_args!("unreadable info: {cause}"))
        })
    }
}

/// Opens each transport and libfabric provider on this host in turn, and tells how that went. Blocks.
pub fn survey_transports(config: &crate::Config) -> Result<Vec<(String, Result<TransportInfo>)>> {
    let all = caloris_fabric::survey(&config.for_fabric()?);
    Ok(all.into_iter().map(|(name, result)| (name, result.map_err(Into::into))).collect())
}
