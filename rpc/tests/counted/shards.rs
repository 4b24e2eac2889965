//! What the threads of two shards have in common while they serve small calls.

use std::collections::BTreeSet;
use std::sync::Mutex;

use caloris::{Config, Engine, Rpc, WaitStrategy};

use crate::atomics::{start_recording, stop_recording};

const START: Rpc<(), ()> = Rpc::new("start");
const STOP: Rpc<(), BTreeSet<u64>> = Rpc::new("stop");
const INLINE: Rpc<u64, u64> = Rpc::new("inline");
const ASYNC: Rpc<u64, u64> = Rpc::new("async");
const LOCKS: Rpc<u64, u64> = Rpc::new("locks");

/// How many cache lines both shards change atomically while they serve each of `rpcs`.
fn common_lines(address: &str, rpcs: &[Rpc<u64, u64>]) -> usize {
    static SUM: Mutex<u64> = Mutex::new(0);
    let config = Config::default().shards(2).wait_strategy(WaitStrategy::Sleep);
    let server = Engine::listen_with(address, config).unwrap();
    server.handle(START, |()| start_recording()).unwrap();
    server.handle(STOP, |()| stop_recording()).unwrap();
    server.handle(INLINE, |value| value).unwrap();
    server.handle_async(ASYNC, async |_, value| Ok(value)).unwrap();
    server.handle(LOCKS, |value| (*SUM.lock().unwrap() += value, value).1).unwrap();
    server.start_progress_thread().unwrap();
    let peers = [(); 2].map(|()| {
        let address = server.address().unwrap();
        let peer = Engine::new(address).unwrap().peer(address).unwrap();
        peer.call(INLINE, &0).wait().map(|_| peer).unwrap()
    });
    let [one, other] = peers.each_ref().map(|peer| {
        let call_all =
            || rpcs.iter().for_each(|rpc| assert_eq!(peer.call(*rpc, &7).wait().unwrap(), 7));
        (0..3).for_each(|_| call_all());
        peer.call(START, &()).wait().unwrap();
        call_all();
        peer.call(STOP, &()).wait().unwrap()
    });
    server.shutdown().wait().unwrap();
    assert!(one.len() > 1 && other.len() > 1, "each takes its own locks");
    one.intersection(&other).count()
}

#[test]
fn calls_on_two_shards_take_no_common_lock() {
    for address in ["sm", "tcp://127.0.0.1"] {
        assert_eq!(common_lines(address, &[INLINE, ASYNC]), 0, "on {address}");
    }
}

#[test]
fn a_lock_that_both_take_is_found() {
    assert_eq!(common_lines("sm", &[LOCKS]), 1);
}
