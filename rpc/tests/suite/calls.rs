//! Calls that succeed.

use caloris::{Bytes, Config, Engine, ErrorKind, Provider, Rpc};
use futures::future::try_join_all;

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(
    a_handler_can_run_in_each_of_its_places,
    one_thread_keeps_thousands_of_calls_in_flight,
    a_client_serves_calls_over_the_connection_that_it_opened,
    an_engine_can_call_itself,
    values_of_every_size_around_each_threshold_arrive_whole,
    the_same_peer_works_again_after_a_restart,
    a_server_that_starts_late_is_reached,
    one_way_calls_end_before_their_handlers_do,
);

fn a_handler_can_run_in_each_of_its_places(backend: Backend) {
    let [inline, polled, pooled, later] =
        ["inline", "polled", "pooled", "later"].map(Rpc::<String, (String, Option<String>)>::new);
    let greet = |name| (format!("hello {name}"), std::thread::current().name().map(str::to_owned));
    let server = Server::new(&backend);
    server.handle(inline, greet).unwrap();
    server
        .handle_async(polled, async move |request, name| {
            request.sleep(ms(1)).await.map(|()| greet(name))
        })
        .unwrap();
    server
        .handle_on(&server.thread_pool("disk", 1).unwrap(), pooled, move |_, name| Ok(greet(name)))
        .unwrap();
    let reply_later = move |_, name, responder: caloris::Responder<_>| {
        std::thread::Builder::new()
            .name("own".into())
            .spawn(move || responder.reply(&greet(name)))
            .unwrap();
    };
    server.handle_deferred(later, reply_later).unwrap();
    let (_engine, peer) = server.client();
    for (rpc, thread) in
        [(inline, None), (polled, None), (pooled, Some("disk-0")), (later, Some("own"))]
    {
        assert_eq!(
            peer.call(rpc, "you").wait().unwrap(),
            ("hello you".into(), thread.map(str::to_owned))
        );
    }
}

fn one_thread_keeps_thousands_of_calls_in_flight(backend: Backend) {
    let server = Server::new(&backend);
    let (gate, (engine, peer)) = (Gate::on(&server), server.client());
    let calls: Vec<_> =
        engine.batch(|| (0..3000).map(|value| peer.call(GATED, &value).start().unwrap()).collect());
    drive_until(&engine, || gate.len() == 3000);
    gate.take().into_iter().rev().for_each(|(_, value, responder)| responder.reply(&value));
    assert!(engine.block_on(try_join_all(calls)).unwrap().unwrap().into_iter().eq(0..3000));
}

fn a_client_serves_calls_over_the_connection_that_it_opened(backend: Backend) {
    const ASK_BACK: Rpc<u64, u64> = Rpc::new("ask_back");
    let server = Server::new(&backend);
    server
        .handle_async(ASK_BACK, async |request, value| {
            request.call(&request.caller(), ECHO, &value).await
        })
        .unwrap();
    let (engine, peer) = server.client();
    engine.handle(ECHO, |value| value + 1).unwrap();
    assert_eq!((engine.address(), peer.call(ASK_BACK, &41).wait().unwrap()), (None, 42));
}

fn an_engine_can_call_itself(backend: Backend) {
    let engine = Engine::listen(&backend.address).unwrap();
    let (gate, myself) = (Gate::on(&engine), engine.peer(engine.address().unwrap()).unwrap());
    engine.handle(ECHO, |value| value).unwrap();
    assert_eq!(myself.call(ECHO, &7).wait().unwrap(), 7);
    fails(myself.call(GATED, &7).timeout(ms(20)).wait(), ErrorKind::TimedOut, &[]);
    drop(gate);
}

fn values_of_every_size_around_each_threshold_arrive_whole(backend: Backend) {
    let [inline, pooled] = ["inline", "pooled"].map(Rpc::<Bytes, Bytes>::new);
    let server = Server::new(&backend);
    server.handle(inline, |bytes| bytes).unwrap();
    server
        .handle_on(&server.thread_pool("pool", 1).unwrap(), pooled, |_, bytes| Ok(bytes))
        .unwrap();
    let (_engine, peer) = server.client();
    let around = |threshold: usize| threshold.saturating_sub(128)..threshold + 128;
    for len in [0, 256, 1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10]
        .into_iter()
        .flat_map(around)
        .chain([20 << 20])
    {
        let bytes = noise(len);
        assert!(
            peer.call([inline, pooled][len % 2], &bytes[..]).wait().unwrap() == bytes,
            "{len} bytes"
        );
    }
}

/// Where an address cannot be used twice, the engine at least reaches the successor.
fn assert_successor_is_reached(backend: &Backend) {
    let (engine, _) = Server::new(backend).client();
    let successor = Server::new(backend);
    assert_eq!(
        engine.peer(successor.address().unwrap()).unwrap().call(ECHO, &1).wait().unwrap(),
        1
    );
}

fn the_same_peer_works_again_after_a_restart(backend: Backend) {
    if !backend.can_choose_address() {
        return assert_successor_is_reached(&backend);
    }
    let mut server = Server::new(&backend);
    let ((_engine, peer), address) = (server.client(), server.address().unwrap().to_owned());
    for round in 0..3 {
        assert_eq!(peer.call(ECHO, &round).wait().unwrap(), round);
        drop(server);
        server = Server::new(&Backend { address: address.clone(), ..backend.clone() });
    }
}

fn a_server_that_starts_late_is_reached(backend: Backend) {
    if !backend.can_choose_address() {
        return assert_successor_is_reached(&backend);
    }
    let (_engine, peer) =
        Server::new(&backend).client_with(Config::default().greeting_timeout(ms(2000)));
    let error = fails(
        peer.call(ECHO, &1).wait(),
        ErrorKind::Unreachable,
        &["`echo`", &peer.to_string(), "did not run"],
    );
    assert!(!error.may_have_run());
    let _server = Server::new(&Backend { address: peer.to_string(), ..backend });
    assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1);
}

fn one_way_calls_end_before_their_handlers_do(backend: Backend) {
    const NOTE: Rpc<Bytes, ()> = Rpc::new("note");
    let (server, (sender, receiver)) = (Server::new(&backend), std::sync::mpsc::channel());
    server
        .handle_deferred(NOTE, move |_, bytes, responder| sender.send((bytes, responder)).unwrap())
        .unwrap();
    let (engine, peer) = server.client();
    peer.notify(NOTE, &b"small"[..]).wait().unwrap();
    peer.notify(NOTE, &noise(1 << 20)[..]).wait().unwrap();
    drop(peer.notify(NOTE, &b"dropped, not cancelled"[..]).start().unwrap());
    let mut notes = Vec::new();
    drive_until(&engine, || {
        notes.extend(receiver.try_iter());
        notes.len() == 3
    });
    assert!(notes[0].0 == b"small"[..] && notes.iter().any(|(bytes, _)| *bytes == noise(1 << 20)));
}

#[test]
fn the_first_handler_of_a_name_stays() {
    let sim = Sim::new();
    fails(
        sim.server.handle(ECHO, |_| 0),
        ErrorKind::AlreadyRegistered,
        &["`echo` has a handler already"],
    );
    assert_eq!(sim.finish(sim.peer.call(ECHO, &5)).unwrap(), 5);
}

#[test]
fn two_names_with_one_hash_are_an_error() {
    let [first, second] = ["8yn0iYCKYHlIj4-BwPqk", "GReLUrM4wMqfg9yzV3KQ"].map(Rpc::<(), u8>::new);
    let sim = Sim::new();
    sim.server.handle(first, |()| 1).unwrap();
    fails(
        sim.server.handle(second, |()| 2),
        ErrorKind::AlreadyRegistered,
        &["same hash", first.name(), second.name()],
    );
    assert!(!sim.server.remove_handler(second));
    assert_eq!(sim.finish(sim.peer.call(first, &())).unwrap(), 1);
}

#[test]
fn each_provider_has_its_own_handlers() {
    let sim = Sim::new();
    sim.server.handle(ECHO.at(Provider(7)), |value| value + 700).unwrap();
    assert_eq!(sim.finish(sim.peer.call(ECHO.at(Provider(7)), &1)).unwrap(), 701);
    fails(
        sim.finish(sim.peer.call(GATED.at(Provider(7)), &1)),
        ErrorKind::UnknownRpc,
        &["`gated` of provider 7"],
    );
    assert!(sim.server.remove_handler(ECHO.at(Provider(7))));
    fails(
        sim.finish(sim.peer.call(ECHO.at(Provider(7)), &1)),
        ErrorKind::UnknownProvider,
        &["no provider 7"],
    );
}

#[test]
fn a_call_leaves_at_once_unless_it_is_in_a_batch() {
    let sim = Sim::new();
    let gate = Gate::on(&sim.server);
    let arrived = || {
        settle(&[&sim.server]);
        gate.len()
    };
    let unsent = sim.peer.call(GATED, &0);
    assert_eq!(arrived(), 0);
    let _alone = unsent.start().unwrap();
    assert_eq!(arrived(), 1);
    let _together = sim.client.batch(|| {
        let calls = [1, 2].map(|value| sim.peer.call(GATED, &value).start().unwrap());
        assert_eq!(arrived(), 1);
        calls
    });
    assert_eq!(arrived(), 3);
}

#[test]
fn the_names_of_built_in_rpcs_can_be_neither_taken_nor_removed() {
    let engine = Engine::new("sm").unwrap();
    fails(
        engine.handle(Rpc::<(), ()>::new("caloris.later"), drop),
        ErrorKind::AlreadyRegistered,
        &["reserved"],
    );
    assert!(!engine.remove_handler(caloris::builtin::PING));
}
