//! Several shards behind one address.

use std::collections::BTreeSet;
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use caloris::builtin::PING;
use caloris::{Bytes, Config, Engine, ErrorKind, Peer, RemoteBulk, Request, Rpc};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::backends::Backend;
use crate::support::*;

on_backend!(sm, real("sm"), handlers_run_on_all_shards_at_once);
on_backend!(tcp, real("tcp://127.0.0.1"), handlers_run_on_all_shards_at_once);
on_backend!(ofi_tcp, libfabric("ofi+tcp://127.0.0.1"), handlers_run_on_all_shards_at_once);

mod any_driver {
    use super::*;

    on_real_backends!(
        any_one_driver_serves_all_shards,
        a_client_that_does_not_listen_is_reached_from_every_shard,
        a_peer_is_gone_when_its_last_link_on_any_shard_is,
    );
}

const MEET: Rpc<(), String> = Rpc::new("meet");
const WHO: Rpc<(), String> = Rpc::new("who");

fn listen(backend: &Backend, config: Config) -> Engine {
    let engine = Engine::listen_with(&backend.address, config.shutdown_timeout(ms(200))).unwrap();
    engine.handle(ECHO, |value| value).unwrap();
    engine
}

/// Connected one after another, so that each is dealt to the next shard.
fn clients(server: &Engine, count: usize) -> Vec<(Engine, Peer)> {
    let connect = |_| {
        let engine = Engine::new(server.address().unwrap()).unwrap();
        let peer = engine.peer(server.address().unwrap()).unwrap();
        peer.call(PING, &0).wait().unwrap();
        (engine, peer)
    };
    (0..count).map(connect).collect()
}

/// Each handler blocks its shard until all have begun.
fn meet(server: &Engine, count: usize) -> BTreeSet<String> {
    let barrier = Barrier::new(count);
    let name = || std::thread::current().name().unwrap().to_owned();
    server.handle(MEET, move |()| (barrier.wait(), name()).1).unwrap();
    server.handle(WHO, move |()| name()).unwrap();
    let clients = clients(server, count);
    // Until all the threads have come, one of them serves several shards.
    let who = |(_, peer): &(Engine, Peer)| peer.call(WHO, &()).wait().unwrap();
    eventually(|| BTreeSet::from_iter(clients.iter().map(who)).len() == count);
    std::thread::scope(|scope| {
        let calls = clients.iter().map(|(_, peer)| scope.spawn(|| peer.call(MEET, &()).wait()));
        Vec::from_iter(calls).into_iter().map(|call| call.join().unwrap().unwrap()).collect()
    })
}

fn handlers_run_on_all_shards_at_once(backend: Backend) {
    without_deadlock(move || {
        let spawner = |name: &str, body| {
            std::thread::Builder::new().name(format!("my-{name}")).spawn(body).map(drop)
        };
        let server =
            listen(&backend, Config::default().shards(3).progress_thread(true).spawner(spawner));
        let names = ["", "-1", "-2"].map(|end| format!("my-caloris-progress{end}"));
        assert_eq!(meet(&server, 3), names.into());
        let counted = server.statistics().rpcs.into_iter().find(|rpc| rpc.name == "meet").unwrap();
        assert_eq!(counted.count, 3);
        server.shutdown().wait().unwrap();

        let server = listen(&backend, Config::default().shards(2));
        let own = ["one", "other"].map(|name| {
            let server = server.clone();
            std::thread::Builder::new().name(name.into()).spawn(move || server.serve()).unwrap()
        });
        assert_eq!(meet(&server, 2), ["one", "other"].map(String::from).into());
        server.shutdown();
        own.into_iter().for_each(|thread| thread.join().unwrap().unwrap());
    });
}

fn any_one_driver_serves_all_shards(backend: Backend) {
    let ways: [fn(&Engine); 4] = [
        |engine| engine.serve().unwrap(),
        |engine| drop(engine.sleep(Duration::MAX).wait()),
        |engine| {
            while !engine.is_closed() {
                engine.progress(Duration::MAX).unwrap();
            }
        },
        |engine| {
            while !engine.is_closed() {
                let timeout = engine.prepare_wait().map(|span| Timespec::try_from(span).unwrap());
                if !engine.is_closed() {
                    poll(&mut [PollFd::new(engine, PollFlags::IN)], timeout.as_ref()).unwrap();
                }
                engine.finish_wait();
                engine.progress(Duration::ZERO).unwrap();
            }
        },
    ];
    for drive in ways {
        let server = listen(&backend, Config::default().shards(3));
        let driven = server.clone();
        let driver = std::thread::spawn(move || drive(&driven));
        let clients = clients(&server, 4);
        // The second round finds the driver asleep.
        for pause in [ms(0), ms(20)] {
            for (_, peer) in &clients {
                std::thread::sleep(pause);
                assert_eq!(peer.call(ECHO, &5).wait().unwrap(), 5);
            }
        }
        server.shutdown();
        driver.join().unwrap();
    }
}

fn a_client_that_does_not_listen_is_reached_from_every_shard(backend: Backend) {
    const JOIN: Rpc<RemoteBulk, ()> = Rpc::new("join");
    const ASK_FIRST: Rpc<(), (u64, Bytes)> = Rpc::new("ask_first");
    let server = listen(&backend, Config::default().shards(3).progress_thread(true));
    let first = Arc::new(Mutex::new(None));
    let joined = Arc::clone(&first);
    let join = async move |request: Request, remote| {
        *joined.lock().unwrap() = Some((request.caller(), remote));
        Ok(())
    };
    let ask_first = async move |request: Request, ()| {
        let (peer, remote): (Peer, RemoteBulk) = first.lock().unwrap().clone().unwrap();
        let bytes = request.pull(&remote, request.engine().buffer(100_000)?).await?;
        Ok((request.call(&peer, PING, &9).await?, bytes.into()))
    };
    server.handle_async(JOIN, join).and(server.handle_async(ASK_FIRST, ask_first)).unwrap();
    let clients = clients(&server, 3);
    let (owner, exposed) = (&clients[0], clients[0].0.expose(noise(100_000)).unwrap());
    owner.0.start_progress_thread().unwrap();
    owner.1.call(JOIN, &exposed.remote()).wait().unwrap();
    for (_, peer) in &clients {
        assert!(peer.call(ASK_FIRST, &()).wait().unwrap() == (9, noise(100_000).into()));
    }
    server.shutdown().wait().unwrap();
}

fn a_peer_is_gone_when_its_last_link_on_any_shard_is(backend: Backend) {
    let (server, gone) = (listen(&backend, Config::default().shards(2)), Counter::default());
    let count = gone.clone();
    server.on_peer_gone(move |_| count.bump());
    let server = Server::serving(server);
    let client = Engine::new_with(server.address().unwrap(), Config::default().shards(2)).unwrap();
    let peer = client.peer(server.address().unwrap()).unwrap();
    // Threads take the shards in turn, as far as other tests' threads do not come between.
    eventually(|| {
        std::thread::scope(|scope| drop(scope.spawn(|| peer.call(ECHO, &1).wait().unwrap())));
        client.statistics().usage.connections == shard_count(&client)
    });
    peer.disconnect();
    drive_until(&client, || server.statistics().usage.connections == 0 && gone.get() > 0);
    drop(server);
    assert_eq!(gone.get(), 1);
}

/// A provider may allow fewer than were asked for.
fn shard_count(engine: &Engine) -> usize {
    let config: serde_json::Value = serde_json::from_str(&engine.config().to_json()).unwrap();
    config["shards"].as_u64().unwrap() as usize
}

fn simulated(config: Config) -> (Sim, Engine, Peer) {
    let sim = Sim::with(config.shards(2));
    let other = Engine::new_with("sim", Config::default().network(&sim.network)).unwrap();
    let peer = other.peer("sim://server").unwrap();
    let call = peer.call(ECHO, &0).start().unwrap();
    settle(&[&other, &sim.server]);
    call.wait().unwrap();
    (sim, other, peer)
}

#[test]
fn the_shards_share_one_budget() {
    const HOLD: Rpc<Bytes, ()> = Rpc::new("hold");
    let config = Config::default().max_value_bytes(150_000).max_buffered_bytes(150_000);
    let ((sim, other, peer), held) = (simulated(config), Arc::new(Mutex::new(Vec::new())));
    let holder = Arc::clone(&held);
    sim.server
        .handle_deferred(HOLD, move |_, _, reply| holder.lock().unwrap().push(reply))
        .unwrap();
    let calls = [&sim.peer, &peer].map(|peer| peer.call(HOLD, &[0; 100_000][..]).start().unwrap());
    for _ in 0..2 {
        settle(&[&sim.client, &other, &sim.server]);
        assert_eq!(sim.server.statistics().usage.buffered_bytes, 100_008);
        let [responder] = std::mem::take(&mut *held.lock().unwrap()).try_into().unwrap();
        responder.reply(&());
    }
    calls.into_iter().for_each(|call| call.wait().unwrap());
}

#[test]
fn the_shards_take_turns_at_the_budget() {
    const HOLD: Rpc<(u8, Bytes), ()> = Rpc::new("hold");
    let config = Config::default().max_value_bytes(150_000).max_buffered_bytes(150_000);
    let ((sim, other, peer), order) = (simulated(config), Arc::new(Mutex::new(Vec::new())));
    let seen = Arc::clone(&order);
    let hold = async move |request: Request, (caller, _)| {
        seen.lock().unwrap().push(caller);
        request.sleep(ms(5)).await
    };
    sim.server.handle_async(HOLD, hold).unwrap();
    let calls = [(&sim.peer, 0), (&peer, 1)].map(|(peer, caller)| {
        [(); 4].map(|()| peer.call(HOLD, &(caller, noise(100_000).into())).start().unwrap())
    });
    for _ in 0..10 {
        settle(&[&sim.client, &other, &sim.server]);
        sim.advance(ms(5));
    }
    let order = order.lock().unwrap();
    assert!(order[1..7].windows(2).all(|pair| pair[0] != pair[1]), "{order:?}");
    calls.into_iter().flatten().for_each(|call| call.wait().unwrap());
}

#[test]
fn a_slow_handler_on_one_shard_takes_no_time_from_requests_on_another() {
    const SLOW: Rpc<(), ()> = Rpc::new("slow");
    let (sim, other, peer) = simulated(Config::default());
    let (network, later) = (sim.network.clone(), Arc::new(Mutex::new(Vec::new())));
    for (busy, idle) in [(&sim.peer, &peer), (&peer, &sim.peer)] {
        let (network, calls, idle) = (network.clone(), Arc::clone(&later), idle.clone());
        let slow = move |()| {
            network.advance(ms(2000));
            let call = || idle.call(ECHO, &1).timeout(ms(1000)).start().unwrap();
            calls.lock().unwrap().extend([call(), call()]);
        };
        sim.server.handle(SLOW.replacing(), slow).unwrap();
        let _call = busy.call(SLOW, &()).start().unwrap();
        settle(&[&sim.client, &other, &sim.server]);
        let replies = later.lock().unwrap().drain(..).map(|call| call.wait().unwrap()).sum::<u64>();
        assert_eq!(replies, 2);
    }
}

#[test]
fn a_shutdown_waits_for_an_inline_handler_on_any_shard() {
    const LAST: Rpc<(), bool> = Rpc::new("last");
    for shard in 0..2 {
        let server = Engine::listen_with("sm", Config::default().shards(2)).unwrap();
        let (engine, hooks) = (server.clone(), Counter::default());
        let seen = hooks.clone();
        server.on_shutdown(async move |_| hooks.bump());
        let last = move |()| {
            engine.shutdown();
            std::thread::sleep(ms(100));
            seen.get() == 0
        };
        server.handle(LAST, last).unwrap();
        server.start_progress_thread().unwrap();
        assert!(clients(&server, 2)[shard].1.call(LAST, &()).wait().unwrap());
        server.shutdown().wait().unwrap();
    }
}

#[test]
fn cancelling_a_request_cancels_its_call_on_another_shard() {
    const RELAY: Rpc<(), u64> = Rpc::new("relay");
    let (sim, other, peer) = simulated(Config::default());
    let (own_gate, others_gate) = (Gate::on(&sim.server), Gate::on(&other));
    let _introduction = peer.call(GATED, &0).start().unwrap();
    settle(&[&other, &sim.server]);
    let caller = own_gate.take().pop().unwrap().0.caller();
    let relay = async move |request: Request, ()| request.call(&caller, GATED, &1).await;
    sim.server.handle_async(RELAY, relay).unwrap();
    let call = sim.peer.call(RELAY, &()).start().unwrap();
    settle(&[&sim.client, &other, &sim.server]);
    let (nested, ..) = &others_gate.take()[0];
    assert!(!nested.is_cancelled());
    drop(call);
    settle(&[&sim.client, &other, &sim.server]);
    assert!(nested.is_cancelled());
    sim.server.shutdown().wait().unwrap();
}

#[test]
fn one_shutdown_waits_for_the_requests_of_every_shard() {
    let (sim, other, peer) = simulated(Config::default());
    let gate = Gate::on(&sim.server);
    let call = peer.call(GATED, &4).start().unwrap();
    settle(&[&other, &sim.server]);
    sim.server.shutdown();
    (0..10).for_each(|_| sim.advance(ms(5)));
    fails(sim.finish(sim.peer.call(ECHO, &1)), ErrorKind::ShutDown, &[]);
    assert!(!sim.server.is_closed());
    gate.open();
    (0..10).for_each(|_| sim.advance(ms(5)));
    assert_eq!((call.wait().unwrap(), sim.server.is_closed()), (4, true));
}

#[test]
fn there_is_at_least_one_shard() {
    let result = Engine::new_with("sm", Config::default().shards(0));
    fails(result, ErrorKind::InvalidConfig, &["`shards`"]);
}
