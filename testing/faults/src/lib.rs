//! What the fault tests and their puppet processes share.

#![allow(missing_docs, reason = "it serves only the tests")]

pub mod daemon;
pub mod service;

use std::fmt::Debug;
use std::time::{Duration, Instant};

use caloris::{Config, Engine, Error, ErrorKind, Peer};
use serde::{Deserialize, Serialize};

/// A puppet's one argument, as JSON.
#[derive(Debug, Serialize, Deserialize)]
pub struct Script {
    pub role: Role,
    /// Where it listens, or whom it calls.
    pub address: String,
    pub config: Config,
    pub handicaps: Vec<Handicap>,
}

/// A role prints a line when it is ready, and ends with success only if its own checks hold.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Role {
    Serve,
    /// Serves [`daemon`], too.
    Daemon,
    /// Keeps so many calls in flight that make the server pull or push, until it is killed.
    Transfer {
        in_flight: usize,
    },
    /// Makes so many calls to the gate, and waits for them all.
    Flood {
        calls: u64,
    },
    /// Connects so many engines, and shuts them down when its input ends.
    Crowd {
        engines: usize,
    },
    MoveBothWays,
    /// Is refused, and prints the error.
    BeRefused,
    /// Prints how many exposures it could read by guessing, and how many arenas it was given.
    Snoop,
    Fork,
    /// Listens, reads addresses from its input up to an empty line, and calls them all at once.
    CallEveryone,
    CutTheLink,
    VanishBeforeTheReply,
    UseLinkLocalAddresses,
    MoveTheServer,
    /// Checks how much of its server's memory it maps, and that it lets go once that has ended.
    WatchMappings,
    RunOutOfDescriptors,
    RunOutOfLockedMemory,
    RunOutOfAddressSpace,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Handicap {
    AnotherUser,
    NoProcessReads,
    /// Like Linux before 6.4, which does not hand out the auxiliary vector on request.
    NoPrctl,
    OpenFiles(u64),
    FileSize(u64),
    SpareDescriptors(u64),
    SpareAddressSpace(u64),
}

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Bytes that differ with the seed and the position.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|at| (at as u64 * 7 + seed) as u8).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

pub fn connect(address: &str, config: Config) -> (Engine, Peer) {
    let engine = Engine::new_with(address, config).unwrap();
    let peer = engine.peer(address).unwrap();
    assert_eq!(peer.call(service::ECHO, &1).wait().unwrap(), 1);
    (engine, peer)
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(40), "it never happens that {what}");
        std::thread::sleep(ms(2));
    }
}

/// The error must be of that kind and say that.
#[track_caller]
pub fn fails<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind, says: &str) {
    let error = result.map_err(Into::into).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(says), "{error:?}");
}
