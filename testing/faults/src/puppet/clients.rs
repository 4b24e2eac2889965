//! Clients, well-behaved and otherwise.

use caloris::{Config, Engine, Peer, RemoteBulk};
use caloris_faults::service::*;
use caloris_faults::{connect, eventually, ms, pattern};
use futures::future::join_all;

use crate::handicaps::address_space;

pub fn transfer(address: &str, config: Config, in_flight: usize) {
    let (engine, server) = connect(address, config);
    let readable = engine.expose(pattern(1, CHUNK)).unwrap();
    let writable = engine.expose_mut(engine.buffer(CHUNK).unwrap()).unwrap();
    let order = |number: usize| {
        let (way, remote) = if number.is_multiple_of(2) {
            (Way::Pull, readable.remote())
        } else {
            (Way::Push, writable.remote())
        };
        server.call(MOVE, &Move { way, remote, seed: 1, is_gated: false }).start().unwrap()
    };
    let mut calls: std::collections::VecDeque<_> = (0..in_flight).map(order).collect();
    for done in 0.. {
        calls.pop_front().unwrap().wait().unwrap();
        calls.push_back(order(done));
        if done == 1 {
            println!("moving");
        }
    }
}

pub fn flood(address: &str, config: Config, calls: u64) {
    let (engine, server) = connect(address, config);
    println!("flooding");
    let replies =
        engine.block_on(join_all((0..calls).map(|value| server.call(GATED, &value).into_future())));
    assert!(replies.unwrap().into_iter().map(Result::unwrap).eq(0..calls));
}

pub fn crowd(address: &str, config: &Config, engines: usize) {
    let join = |_| {
        let (engine, server) = connect(address, config.clone());
        // So that the server maps this engine's table and arena.
        let exposed = engine.expose_mut(engine.buffer(40_000).unwrap()).unwrap();
        server
            .call(
                MOVE,
                &Move { way: Way::Push, remote: exposed.remote(), seed: 0, is_gated: false },
            )
            .wait()
            .unwrap();
        engine
    };
    let engines: Vec<_> = (0..engines).map(join).collect();
    println!("connected");
    std::io::stdin().lines().for_each(drop);
    engines.iter().for_each(|engine| drop(engine.shutdown()));
    engines.iter().for_each(|engine| engine.shutdown().wait().unwrap());
}

/// Has the server pull and push ordinary memory.
pub fn check_transfers(engine: &Engine, server: &Peer) {
    let exposed = engine.expose_mut(pattern(1, CHUNK)).unwrap();
    for (way, seed) in [(Way::Pull, 1), (Way::Push, 2)] {
        server
            .call(MOVE, &Move { way, remote: exposed.remote(), seed, is_gated: false })
            .wait()
            .unwrap();
    }
    assert!(exposed.take_back().unwrap() == pattern(2, CHUNK));
}

pub fn move_both_ways(address: &str, config: Config) {
    let (engine, server) = connect(address, config);
    check_transfers(&engine, &server);
}

pub fn call_everyone(address: &str, config: Config) {
    let engine = Engine::listen_with(address, config.progress_thread(true)).unwrap();
    register(&engine).unwrap();
    // So that a table and an arena are passed on each connection too.
    let _exposed = engine.expose(engine.buffer(CHUNK).unwrap()).unwrap();
    println!("{}", engine.address().unwrap());
    let mut lines = std::io::stdin().lines().map(Result::unwrap);
    let addresses = lines.by_ref().take_while(|line| !line.is_empty());
    let peers: Vec<_> = addresses.map(|address| engine.peer(&address).unwrap()).collect();
    let calls: Vec<_> = peers.iter().map(|peer| peer.call(ECHO, &1).into_future()).collect();
    println!("called");
    calls.into_iter().for_each(|call| assert_eq!(call.wait().unwrap(), 1));
    println!("answered");
    lines.for_each(drop);
}

pub fn watch_mappings(address: &str, config: Config) {
    let (mut into, before) = (vec![0u8; CHUNK], address_space());
    let (engine, server) = connect(address, config);
    let remote = server.call(EXPOSE, &1).wait().unwrap();
    assert!(address_space() < before + (4 << 20), "it maps what it has not read");
    into = engine.pull(&remote, into).wait().unwrap();
    assert!(into == pattern(1, CHUNK) && engine.statistics().traffic.read_bytes == CHUNK as u64);
    let given = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines()
            .filter(|line| line.contains(" r--s ") && line.contains("caloris-arena"))
            .count()
    };
    let files = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let files = files.filter_map(|file| std::fs::read_link(file.path()).ok());
    let held = files.filter(|file| file.to_string_lossy().contains("caloris-arena")).count();
    assert_eq!(
        (given(), held),
        (2, 1),
        "it maps a table and an arena, and holds only its own table"
    );
    println!("read");
    eventually("the dead server's memory goes", || engine.progress(ms(1)).is_ok() && given() == 0);
}

pub fn be_refused(address: &str, config: Config) {
    let server = Engine::new_with(address, config).unwrap().peer(address).unwrap();
    println!("{:?}", server.call(ECHO, &1).wait().unwrap_err());
}

/// The descriptor of the exposure that was made `steps` before, if keys are simply counted up.
fn guess(own: &RemoteBulk, steps: u32) -> RemoteBulk {
    let mut forged = serde_json::to_value(own).unwrap();
    let key: [u8; 12] = serde_json::from_value(forged["key"].clone()).unwrap();
    let (slot, generation) = (key.first_chunk().unwrap(), key.last_chunk().unwrap());
    let slot = u32::from_le_bytes(*slot).wrapping_sub(steps).to_le_bytes();
    let generation = u64::from_le_bytes(*generation).wrapping_sub(steps.into()).to_le_bytes();
    forged["key"] = [&slot[..], &generation].concat().into();
    serde_json::from_value(forged).unwrap()
}

pub fn snoop(address: &str, config: Config) {
    let (engine, server) = connect(address, config);
    let own = server.call(EXPOSE, &9).wait().unwrap();
    let maps = || std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(engine.pull(&own, vec![0u8; CHUNK]).wait().unwrap() == pattern(9, CHUNK));
    let stolen = (1..8)
        .filter(|steps| engine.pull(&guess(&own, *steps), vec![0u8; CHUNK]).wait().is_ok())
        .count();
    let given = maps()
        .lines()
        .filter(|line| line.contains(" r--s ") && line.contains("caloris-arena"))
        .count();
    println!("{stolen} guessed, {given} mapped, {} read", engine.statistics().traffic.read_bytes);
}
