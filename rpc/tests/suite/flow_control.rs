//! Memory is bounded, nothing is dropped, and no peer holds up another.

use caloris::{Bytes, Config, Engine, ErrorKind, RemoteBulk, Rpc};
use futures::FutureExt;
use futures::future::{join_all, try_join_all};

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(
    a_caller_that_reads_no_replies_stops_only_its_own_requests,
    a_flood_at_a_pool_does_not_starve_a_quiet_caller,
    a_descriptor_that_came_in_a_large_reply_holds_up_no_later_call,
);

const WINDOW: usize = 128 << 10;
/// How many small calls that window holds.
const FIT: usize = WINDOW / 520;

fn narrow() -> Config {
    Config::default().window_bytes(WINDOW)
}

#[test]
fn a_fast_caller_is_slowed_down_and_every_call_is_answered() {
    let sim = Sim::with(narrow());
    let gate = Gate::on(&sim.server);
    let calls = try_join_all((0..5000).map(|value| sim.peer.call(GATED, &value).into_future()));
    sim.settle();
    assert_eq!(gate.len(), FIT);
    while gate.len() > 0 {
        assert!(gate.len() <= FIT);
        gate.open();
        sim.settle();
    }
    assert!(futures::executor::block_on(calls).unwrap().into_iter().eq(0..5000));
}

#[test]
fn start_fails_when_the_queue_is_full_and_works_again_later() {
    let sim = Sim::with(narrow().max_queued_bytes(10_000));
    let gate = Gate::on(&sim.server);
    let started: Vec<_> =
        (0..5000).map_while(|value| sim.peer.call(GATED, &value).start().ok()).collect();
    assert!((FIT..FIT + 100).contains(&started.len()));
    assert!(
        !fails(sim.peer.call(GATED, &0).start(), ErrorKind::Overloaded, &["max_queued_bytes"])
            .may_have_run()
    );
    drop(started);
    sim.settle();
    gate.open();
    assert_eq!(sim.finish(sim.peer.call(ECHO, &1).start().unwrap()).unwrap(), 1);
}

#[test]
fn nested_calls_never_deadlock_on_a_full_window() {
    const BOUNCE: Rpc<u32, ()> = Rpc::new("bounce");
    let sim = Sim::with(narrow());
    let bounce = async |request: caloris::Request, left| match left {
        0 => Ok(()),
        _ => request.call(&request.caller(), BOUNCE, &(left - 1)).await,
    };
    sim.client.handle_async(BOUNCE, bounce).unwrap();
    sim.server.handle_async(BOUNCE, bounce).unwrap();
    let flood = |depth| {
        let calls: Vec<_> =
            (0..1000).map(|_| sim.peer.call(BOUNCE, &depth).into_future()).collect();
        sim.settle();
        calls
            .into_iter()
            .map(|call| call.now_or_never().expect("no time has to pass"))
            .filter_map(Result::err)
            .collect::<Vec<_>>()
    };
    assert!(flood(2).is_empty() && flood(5).is_empty());
    let refused = flood(19);
    assert!(
        !refused.is_empty() && refused.iter().all(|error| error.to_string().contains("reserve"))
    );
}

#[test]
fn large_arguments_are_pulled_only_as_the_budget_allows() {
    const STORE: Rpc<Bytes, ()> = Rpc::new("store");
    let sim = Sim::with(Config::default().max_value_bytes(1 << 20).max_buffered_bytes(1 << 20));
    let (sender, held) = std::sync::mpsc::channel();
    sim.server
        .handle_deferred(STORE, move |_, _, responder| sender.send(responder).unwrap())
        .unwrap();
    let calls = join_all((0..9).map(|_| sim.peer.call(STORE, &noise(300_000)[..]).into_future()));
    for _ in 0..3 {
        sim.settle();
        let round: Vec<_> = held.try_iter().collect();
        assert_eq!(round.len(), 3);
        round.into_iter().for_each(|responder| responder.reply(&()));
    }
    assert!(sim.finish(calls).iter().all(Result::is_ok));
}

fn a_caller_that_reads_no_replies_stops_only_its_own_requests(backend: Backend) {
    const MAKE: Rpc<usize, Bytes> = Rpc::new("make");
    for len in [60_000, 1 << 20] {
        let (server, made) = (Server::new(&backend), Counter::default());
        let count = made.clone();
        server.handle(MAKE, move |len| (count.bump(), vec![1; len].into()).1).unwrap();
        let ((_stopped, stopped), (_other, other)) = (server.client(), server.client());
        stopped.call(ECHO, &0).wait().unwrap();
        // An emulated adapter takes longer over these than the default deadline allows.
        let start = || stopped.call(MAKE, &len).timeout(ms(600_000)).start().unwrap();
        let calls: Vec<_> = (0..(120 << 20) / len).map(|_| start()).collect();
        (0..200).for_each(|value| assert_eq!(other.call(ECHO, &value).wait().unwrap(), value));
        assert_eq!(other.call(MAKE, &len).wait().unwrap().len(), len);
        assert!(made.get() * len < 50 << 20, "{} replies were made", made.get());
        assert!(calls.into_iter().rev().all(|call| call.wait().unwrap().len() == len));
    }
}

fn a_flood_at_a_pool_does_not_starve_a_quiet_caller(backend: Backend) {
    const WORK: Rpc<(), usize> = Rpc::new("work");
    let (server, done) = (Server::new(&backend), Counter::default());
    let pool = server.thread_pool("pool", 0).unwrap();
    server.handle_on(&pool, WORK, move |_, ()| Ok((done.bump(), done.get()).1)).unwrap();
    let queue = |(_, peer): &(Engine, caloris::Peer), count| {
        let calls: Vec<_> = (0..count).map(|_| peer.call(WORK, &()).start().unwrap()).collect();
        peer.call(ECHO, &0).wait().unwrap();
        calls
    };
    let (flood, mut quiet) = (queue(&server.client(), 1000), queue(&server.client(), 1));
    std::thread::spawn(move || pool.work());
    assert_eq!(quiet.remove(0).wait().unwrap(), 2);
    assert!(flood.into_iter().all(|call| call.wait().is_ok()));
}

#[test]
fn large_replies_are_fetched_only_as_the_callers_budget_allows() {
    const LARGE: Rpc<(), Bytes> = Rpc::new("large");
    let sim = Sim::new();
    let config = Config::default().max_value_bytes(200_000).max_buffered_bytes(250_000);
    let client = caloris::Engine::new_with("sim", config.network(&sim.network)).unwrap();
    sim.server.handle(LARGE, |()| noise(100_000).into()).unwrap();
    let peer = client.peer("sim://server").unwrap();
    let (calls, mut most) = ([(); 10].map(|()| peer.call(LARGE, &()).start().unwrap()), 0);
    while !calls.iter().all(|call| call.has_ended()) {
        [&client, &sim.server].iter().for_each(|engine| _ = engine.progress(ms(0)).unwrap());
        most = most.max(client.statistics().usage.buffered_bytes);
    }
    assert_eq!(most, 2 * 100_008);
    assert!(calls.into_iter().all(|call| call.wait().unwrap() == noise(100_000)));
}

#[test]
fn replies_that_nobody_reads_share_one_budget() {
    const LATE: Rpc<(), Bytes> = Rpc::new("late");
    const MIB: usize = 1 << 20;
    let sim = Sim::with(Config::default().max_value_bytes(MIB + 8).max_buffered_bytes(30 * MIB));
    sim.server
        .handle_async(LATE, async |request, ()| {
            request.sleep(ms(1)).await.map(|()| vec![0; MIB].into())
        })
        .unwrap();
    let clients = [(); 3].map(|()| {
        caloris::Engine::new_with("sim", Config::default().network(&sim.network)).unwrap()
    });
    let _calls = clients.each_ref().map(|client| {
        let peer = client.peer("sim://server").unwrap();
        let calls = [(); 40].map(|()| peer.call(LATE, &()).start().unwrap());
        settle(&[client, &sim.server]);
        calls
    });
    sim.advance(ms(1));
    assert!(
        (30 * MIB..=(30 + 3 * 9) * MIB).contains(&sim.server.statistics().usage.buffered_bytes)
    );
}

fn a_descriptor_that_came_in_a_large_reply_holds_up_no_later_call(backend: Backend) {
    const LEND: Rpc<(), (Bytes, RemoteBulk)> = Rpc::new("lend");
    let server = Server::new(&backend);
    let lend = async |request: caloris::Request, ()| {
        let exposed = request.engine().expose(noise(10_000))?;
        let remote = exposed.remote();
        request.keep(exposed);
        Ok((noise(5_000_000).into(), remote))
    };
    server.handle_async(LEND, lend).unwrap();
    let (engine, peer) = server.client();
    let (bytes, remote) = peer.call(LEND, &()).wait().unwrap();
    assert!(bytes == noise(5_000_000) && peer.call(ECHO, &1).wait().unwrap() == 1);
    assert_eq!(server.statistics().usage.buffered_bytes, 0);
    assert!(engine.pull(&remote, vec![0u8; 10_000]).wait().unwrap() == noise(10_000));
    drop(remote);
    drive_until(&engine, || server.statistics().usage.exposures == 0);
}

#[test]
fn of_the_calls_that_are_dropped_before_the_server_looks_none_runs() {
    const COUNT: Rpc<(), ()> = Rpc::new("count");
    let (sim, ran) = (Sim::new(), Counter::default());
    let count = ran.clone();
    sim.server.handle(COUNT, move |()| count.bump()).unwrap();
    let mut calls: Vec<_> = (0..100).map(|_| sim.peer.call(COUNT, &()).start().unwrap()).collect();
    calls.truncate(10);
    sim.finish(try_join_all(calls)).unwrap();
    assert_eq!(ran.get(), 10);
}
