//! How an engine ends.

use std::sync::Arc;

use caloris::builtin::PING;
use caloris::{Bytes, Config, Engine, ErrorKind, Rpc};
use futures::StreamExt;
use futures::channel::oneshot;

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(
    a_handler_can_shut_its_engine_down_and_still_reply,
    one_way_calls_all_arrive_before_a_clean_shutdown_ends,
    callers_that_keep_being_refused_do_not_hold_a_shutdown_up,
);

fn callers_that_keep_being_refused_do_not_hold_a_shutdown_up(backend: Backend) {
    let config = Config::default().shutdown_timeout(ms(3_600_000));
    let server = Server::serving(Engine::listen_with(&backend.address, config).unwrap());
    let clients = [(); 4].map(|()| server.client());
    let round =
        || clients.iter().filter(|(_, it)| it.call(PING, &1).timeout(ms(100)).wait().is_ok());
    eventually(|| round().count() == clients.len());
    server.shutdown();
    eventually(|| round().count() == 0 && server.is_closed());
}

fn a_handler_can_shut_its_engine_down_and_still_reply(backend: Backend) {
    const STOP: Rpc<(), Bytes> = Rpc::new("stop");
    let server = Server::serving(Engine::listen(&backend.address).unwrap());
    let engine = server.clone();
    server.handle(STOP, move |()| (engine.shutdown(), noise(3 << 20).into()).1).unwrap();
    assert!(server.client().1.call(STOP, &()).wait().unwrap() == noise(3 << 20));
    eventually(|| server.is_closed());
    assert!(!backend.can_choose_address() || Engine::listen(server.address().unwrap()).is_ok());
}

fn one_way_calls_all_arrive_before_a_clean_shutdown_ends(backend: Backend) {
    const NOTE: Rpc<Bytes, ()> = Rpc::new("note");
    let (server, arrived, bytes) = (Server::new(&backend), Counter::default(), noise(1 << 20));
    let (count, expected) = (arrived.clone(), bytes.clone());
    server.handle(NOTE, move |bytes| (bytes == expected).then(|| count.bump()).unwrap()).unwrap();
    let (engine, peer) = server.client_with(Config::default().shutdown_timeout(ms(60_000)));
    (0..50).for_each(|_| peer.notify(NOTE, &bytes[..]).wait().unwrap());
    (0..50).for_each(|_| drop(peer.notify(NOTE, &bytes[..]).start().unwrap()));
    engine.shutdown().wait().unwrap();
    assert_eq!(arrived.get(), 100);
}

#[test]
fn shutdown_refuses_new_requests_and_lets_running_ones_finish() {
    let sim = Sim::new();
    let (gate, running) = (Gate::on(&sim.server), sim.peer.call(GATED, &1).start().unwrap());
    sim.settle();
    sim.server.shutdown();
    assert!(
        !fails(sim.finish(sim.peer.call(ECHO, &1)), ErrorKind::ShutDown, &["shutting down"])
            .may_have_run()
    );
    sim.advance(ms(5000));
    assert!(!sim.server.is_closed());
    gate.open();
    sim.advance(ms(1));
    assert!(sim.server.is_closed());
    assert_eq!(sim.finish(running).unwrap(), 1);
}

#[test]
fn at_its_deadline_shutdown_fails_what_remains_and_drops_the_handlers() {
    const STUCK: Rpc<(), ()> = Rpc::new("stuck");
    let (sim, state) = (Sim::new(), Arc::new(()));
    let (held, _gate) = ((Arc::clone(&state), sim.server.clone()), Gate::on(&sim.client));
    sim.server
        .handle_async(STUCK, async move |_, ()| (std::future::pending().await, held).0)
        .unwrap();
    let incoming = sim.peer.call(STUCK, &()).start().unwrap();
    let outgoing = sim.server.peer("sim://client").unwrap().call(GATED, &1).start().unwrap();
    let exposed = sim.server.expose(noise(10_000)).unwrap();
    sim.settle();
    sim.server.shutdown();
    sim.advance(ms(10_000));
    sim.advance(ms(1));
    fails(sim.finish(incoming), ErrorKind::PeerLost, &[]);
    fails(sim.finish(outgoing), ErrorKind::ShutDown, &["may have run"]);
    assert!(sim.finish(sim.client.pull(&exposed.remote(), vec![0u8; 10_000])).is_err());
    assert_eq!(Arc::strong_count(&state), 1);
    fails(
        sim.server.peer("sim://client").unwrap().call(ECHO, &1).wait(),
        ErrorKind::ShutDown,
        &["did not run"],
    );
}

#[test]
fn dropping_the_last_handle_frees_the_address_and_ends_the_pools() {
    let engine = Engine::listen("sm").unwrap();
    let (address, pool) =
        (engine.address().unwrap().to_owned(), engine.thread_pool("pool", 0).unwrap());
    let (never_run, sleep) = (pool.run(|| ()), engine.sleep(ms(100_000)));
    drop(engine);
    pool.work().unwrap();
    fails(futures::executor::block_on(never_run), ErrorKind::ShutDown, &[]);
    fails(futures::executor::block_on(sleep), ErrorKind::ShutDown, &[]);
    assert!(Engine::listen(&address).is_ok());
}

#[test]
fn hooks_run_once_and_newest_first_and_the_early_ones_can_call_out() {
    let (sim, (log, entries)) = (Sim::new(), std::sync::mpsc::channel());
    for name in ["old", "new"] {
        let (early, late) = (log.clone(), log.clone());
        sim.client.on_close(move || late.send(format!("close {name}")).unwrap());
        sim.client.on_shutdown(async move |engine| {
            let echoed = engine.peer("sim://server").unwrap().call(ECHO, &7).await.unwrap();
            early.send(format!("shutdown {name} {echoed}")).unwrap();
        });
    }
    sim.client.on_shutdown(async |_| panic!("a hook fails"));
    sim.client.on_close(move || log.send("withdrawn".into()).unwrap()).withdraw();
    for _ in 0..4 {
        sim.client.shutdown();
        sim.advance(ms(1));
    }
    assert!(sim.client.is_closed());
    assert_eq!(
        entries.try_iter().collect::<Vec<_>>(),
        ["shutdown new 7", "shutdown old 7", "close new", "close old"]
    );
}

#[test]
fn a_hook_that_hangs_does_not_stop_the_shutdown() {
    let sim = Sim::new();
    sim.server.on_shutdown(|_| std::future::pending());
    sim.server.shutdown().wait().unwrap();
    assert!(sim.server.is_closed());
}

#[test]
fn a_handler_that_awaits_the_shutdown_is_told_not_to() {
    const STOP: Rpc<(), ()> = Rpc::new("stop");
    let sim = Sim::new();
    sim.server.handle_async(STOP, async |request, ()| request.engine().shutdown().await).unwrap();
    fails(sim.finish(sim.peer.call(STOP, &())), ErrorKind::Handler, &["without waiting for it"]);
}

#[test]
fn handlers_that_contend_for_a_lock_are_all_dropped() {
    const CONTEND: Rpc<(), ()> = Rpc::new("contend");
    without_deadlock(|| {
        let (sim, lock) = (Sim::new(), Arc::new(futures::lock::Mutex::new(())));
        let contested = Arc::clone(&lock);
        let contend = async move |_, ()| {
            let _guard = contested.lock().await;
            std::future::pending().await
        };
        sim.server.handle_async(CONTEND, contend).unwrap();
        let _calls = [(); 3].map(|()| sim.peer.call(CONTEND, &()).start().unwrap());
        sim.settle();
        sim.server.shutdown().wait().unwrap();
        assert_eq!(Arc::strong_count(&lock), 1);
    });
}

#[test]
fn a_long_chain_of_tasks_that_wake_each_other_is_dropped_without_recursion() {
    let (engine, state) = (Engine::new("sm").unwrap(), Arc::new(()));
    let (_first, mut previous) = oneshot::channel::<()>();
    for _ in 0..20_000 {
        let (sender, next) = oneshot::channel();
        let (receiver, held) = (std::mem::replace(&mut previous, next), Arc::clone(&state));
        engine.spawn(async move { drop((receiver.await, sender, held)) });
    }
    settle(&[&engine]);
    drop(engine);
    assert_eq!(Arc::strong_count(&state), 1);
}

#[test]
fn tasks_that_other_threads_poll_or_wake_during_the_close_are_dropped_too() {
    for _ in 0..200 {
        let (server, state) = (Server::serving(Engine::new("sm").unwrap()), Arc::new(()));
        let (sender, receiver) = futures::channel::mpsc::unbounded::<()>();
        let held = Arc::clone(&state);
        server.spawn(async move { (receiver.collect::<()>().await, held).0 });
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while sender.unbounded_send(()).is_ok() {
                    std::thread::yield_now()
                }
            });
            drop(server);
            assert_eq!(Arc::strong_count(&state), 1);
        });
    }
}

#[test]
fn a_hook_gives_a_handler_that_still_waits_no_second_timeout_but_its_own_calls_arrive() {
    const NOTE: Rpc<(), ()> = Rpc::new("note");
    let (sim, notes) = (Sim::new(), Counter::default());
    let (_gate, count) = (Gate::on(&sim.server), notes.clone());
    sim.client.handle(NOTE, move |()| count.bump()).unwrap();
    let _waiting = sim.peer.call(GATED, &1).timeout(None).start().unwrap();
    sim.server.on_shutdown(async |engine| {
        drop(engine.peer("sim://client").unwrap().notify(NOTE, &()).start().unwrap());
    });
    sim.settle();
    sim.server.shutdown();
    for span in [10_000, 1, 1] {
        sim.network.advance(ms(span));
        settle(&[&sim.server]);
    }
    assert!(!sim.server.is_closed(), "the hook's call has yet to run");
    sim.settle();
    sim.advance(ms(1));
    assert!(sim.server.is_closed() && notes.get() == 1);
}
