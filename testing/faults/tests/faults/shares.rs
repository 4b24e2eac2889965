//! One bad client hurts only itself. A client is stopped by not driving its engine.

use caloris::builtin::INFO;
use caloris::{
    Bytes, Config, Engine, ErrorKind, InFlightKind, Info, Peer, PeerStatistics, Statistics,
};
use caloris_faults::daemon::*;
use caloris_faults::service::ECHO;
use caloris_faults::{Role, eventually, ms, pattern};
use futures::stream::{self, StreamExt};

use crate::backends::Backend;
use crate::puppet::{Puppet, count};

on_three_backends!(
    a_write_passes_those_of_a_stopped_client,
    a_call_passes_the_large_arguments_of_a_stopped_client,
    buffers_in_replies_that_are_not_fetched_are_replaced_and_still_arrive,
    a_reply_outlasts_its_servers_stop_and_takes_its_room_once,
    buffers_in_pulls_that_do_not_end_come_back_or_are_replaced,
    a_stalled_client_gets_no_worker_until_it_is_heard_from,
    what_a_reconnecting_client_leaves_behind_levels_off,
    a_full_pool_refuses_the_flooder_and_not_a_quiet_client,
    jobs_from_async_handlers_take_turns,
    a_stopped_watcher_fills_only_its_own_queue,
    forwarded_writes_wait_for_the_replica,
);

const MIB: usize = 1 << 20;

fn daemon(backend: &Backend, config: Config) -> Puppet {
    Puppet::start(Role::Daemon, &backend.address, config, &[])
}

/// Settings under which nothing that a test gets can come from a time-out.
fn patient() -> Config {
    Config::default().stall_timeout(ms(1_000_000)).silence_timeout(ms(1_000_000))
}

fn statistics(server: &Peer) -> Statistics {
    Info::from_json(&server.call(INFO, &()).wait().unwrap()).unwrap().statistics
}

/// The peer that holds most, as soon as `holds` says so of it.
#[track_caller]
fn worst_peer(server: &Peer, holds: impl Fn(&PeerStatistics) -> bool) -> PeerStatistics {
    let mut found = None;
    eventually("the worst peer is as expected", || {
        found = statistics(server).peers.into_iter().next().filter(&holds);
        found.is_some()
    });
    found.unwrap()
}

/// Drives a client until its calls have left, which on libfabric may take a probe first.
fn send_calls(client: &Engine) {
    while client.in_flight().iter().any(|it| it.kind == InFlightKind::QueuedCall) {
        client.progress(ms(1)).unwrap();
    }
}

fn write((engine, server): &(Engine, Peer)) {
    let data = engine.expose(pattern(1, BUFFER_LEN)).unwrap();
    server.call(WRITE, &data.remote()).wait().unwrap();
}

fn a_write_passes_those_of_a_stopped_client(backend: Backend) {
    let server = daemon(&backend, patient());
    let ((engine, stopped), healthy) = (server.connect(), server.connect());
    let data = engine.expose(pattern(1, BUFFER_LEN)).unwrap();
    let calls = [(); 64].map(|()| stopped.call(WRITE, &data.remote()).start().unwrap());
    send_calls(&engine);
    // On `sm`, the server reads the bytes without the client.
    if backend.address != "sm" {
        let worst = worst_peer(&healthy.1, |it| it.buffers + it.waiting == 64);
        assert_eq!((worst.requests, worst.buffers, worst.transfers), (64, 14, 14));
        assert_eq!(statistics(&healthy.1).buffer_pools[1].sizes[0].waiting, 50);
    }
    (0..20).for_each(|_| write(&healthy));
    calls.into_iter().for_each(|call| call.wait().unwrap());
}

fn a_call_passes_the_large_arguments_of_a_stopped_client(backend: Backend) {
    let server = daemon(&backend, patient().max_value_bytes(8 * MIB).max_buffered_bytes(32 * MIB));
    let large = Bytes::from(vec![1; 8 * MIB - 8]);
    for count in [4, 31] {
        let ((engine, stopped), (_other, healthy)) = (server.connect(), server.connect());
        let calls = Vec::from_iter((0..count).map(|_| stopped.call(MEASURE, &large).into_future()));
        send_calls(&engine);
        if backend.address != "sm" {
            assert_eq!(worst_peer(&healthy, |it| it.waiting == count - 3).buffered_bytes, 24 * MIB);
        }
        assert_eq!(healthy.call(MEASURE, &[1; 100_000][..]).wait().unwrap(), 100_000);
        assert!(calls.into_iter().all(|call| call.wait().unwrap() == large.len()));
    }
}

fn buffers_in_replies_that_are_not_fetched_are_replaced_and_still_arrive(backend: Backend) {
    let server = daemon(&backend, patient().stall_timeout(ms(1000)));
    let ((engine, stopped), (_other, healthy)) = (server.connect(), server.connect());
    let calls = Vec::from_iter((0..16).map(|seed| stopped.call(POOLED, &seed).start().unwrap()));
    send_calls(&engine);
    worst_peer(&healthy, |it| it.buffers == 16);
    healthy.call(TAKE_ALL, &()).wait().unwrap();
    let worst = worst_peer(&healthy, |it| it.replaced_buffers == 16);
    assert_eq!((worst.buffers, worst.transfers), (16, 16));
    assert!(
        calls
            .into_iter()
            .zip(0..)
            .all(|(call, seed)| call.wait().unwrap() == pattern(seed, BUFFER_LEN))
    );
    stopped.call(ECHO, &0).wait().unwrap();
    worst_peer(&healthy, |it| it.buffers == 0);
    assert_eq!(statistics(&healthy).buffer_pools[1].sizes[0].free, BUFFERS);
}

fn a_reply_outlasts_its_servers_stop_and_takes_its_room_once(backend: Backend) {
    let server = daemon(&backend, patient());
    let (engine, peer) = caloris_faults::connect(&server.address, patient().stall_timeout(ms(50)));
    let (_other, observer) = server.connect();
    let call = peer.call(POOLED, &7).start().unwrap();
    send_calls(&engine);
    eventually("it has replied", || {
        call.has_ended() || statistics(&observer).peers.iter().any(|it| it.transfers == 1)
    });
    server.stop();
    // Each fetch stalls, except on `sm`, and is begun again.
    for _ in 0..10 {
        engine.sleep(ms(50)).wait().unwrap();
        let usage = engine.statistics().usage;
        assert!(usage.buffered_bytes < 2 * BUFFER_LEN, "{usage:?}");
    }
    server.resume();
    assert!(call.wait().unwrap() == pattern(7, BUFFER_LEN));
    eventually("the room is free", || {
        peer.call(ECHO, &0).wait().unwrap();
        engine.statistics().usage.buffered_bytes == 0
    });
}

fn buffers_in_pulls_that_do_not_end_come_back_or_are_replaced(backend: Backend) {
    let server = daemon(&backend, patient().stall_timeout(ms(1000)));
    let (stopped, (_other, healthy)) = (server.connect(), server.connect());
    // After a first pull, libfabric reads into the buffers at once.
    let data = stopped.0.expose(pattern(1, BUFFER_LEN)).unwrap();
    stopped.1.call(WRITE, &data.remote()).wait().unwrap();
    // Sent one by one, each call would let the provider serve the reads for those before it.
    let start = |()| stopped.1.call(WRITE, &data.remote()).start().unwrap();
    let _calls = stopped.0.batch(|| [(); 16].map(start));
    send_calls(&stopped.0);
    if backend.address != "sm" {
        worst_peer(&healthy, |it| it.buffers >= 14);
    }
    healthy.call(TAKE_ALL, &()).wait().unwrap();
}

fn a_stalled_client_gets_no_worker_until_it_is_heard_from(backend: Backend) {
    let server = daemon(&backend, patient().stall_timeout(ms(2000)));
    let ((engine, stopped), healthy) = (server.connect(), server.connect());
    let into = engine.expose_mut(vec![0u8; 5000]).unwrap();
    let calls = [(); 10].map(|()| stopped.call(READ, &into.remote()).start().unwrap());
    send_calls(&engine);
    worst_peer(&healthy.1, |it| it.has_stalled);
    (0..3).for_each(|_| write(&healthy));
    let worst = worst_peer(&healthy.1, |it| it.has_stalled);
    assert_eq!((worst.workers, worst.queued_jobs), (0, 9));
    assert_eq!(calls.into_iter().filter_map(|call| call.wait().ok()).count(), 9);
}

fn what_a_reconnecting_client_leaves_behind_levels_off(backend: Backend) {
    const BUDGET: usize = 8 * MIB;
    let server = daemon(&backend, patient().max_value_bytes(MIB).max_buffered_bytes(BUDGET));
    let ((engine, flooder), (_other, healthy)) = (server.connect(), server.connect());
    for _ in 0..count(&backend, 100, 20) {
        (0..30).for_each(|_| flooder.notify(SLOW, &[0; 60_000][..]).wait().unwrap());
        flooder.call(ECHO, &0).wait().unwrap();
        flooder.disconnect();
        assert!(statistics(&healthy).usage.buffered_bytes <= BUDGET);
    }
    drop((engine, flooder));
    eventually("no more than the budget is left", || {
        statistics(&healthy).usage.requests * 60_000 <= BUDGET
    });
    assert!(worst_peer(&healthy, |it| !it.is_connected).buffered_bytes >= BUDGET / 4);
    write(&server.connect());
    let waiting = healthy.call(SLOW, &[0; 60_000][..]).start().unwrap();
    healthy.call(START, &()).wait().unwrap();
    waiting.wait().unwrap();
    eventually("all is back", || statistics(&healthy).usage.buffered_bytes == 0);
}

fn a_full_pool_refuses_the_flooder_and_not_a_quiet_client(backend: Backend) {
    let server = daemon(&backend, patient());
    let ((_engine, flooder), (_other, quiet)) = (server.connect(), server.connect());
    let flood = |count| {
        let calls = Vec::from_iter((0..count).map(|_| flooder.call(NARROW, &()).start().unwrap()));
        flooder.call(ECHO, &0).wait().map(|_| calls).unwrap()
    };
    let first = flood(100);
    let calls = [(); 5].map(|()| quiet.call(NARROW, &()).start().unwrap());
    quiet.call(ECHO, &0).wait().unwrap();
    let second = flood(100);
    quiet.call(START, &()).wait().unwrap();
    calls.into_iter().for_each(|call| call.wait().unwrap());
    let refusals = Vec::from_iter(first.into_iter().chain(second).filter_map(|it| it.wait().err()));
    assert_eq!(refusals.len(), 200 - 11);
    assert!(refusals.iter().all(|why| why.kind() == ErrorKind::Overloaded && !why.may_have_run()));
    for _ in 0..25 {
        let _flood = [(); 200].map(|()| flooder.call(NARROW, &()).start().unwrap());
        quiet.call(NARROW, &()).wait().unwrap();
        flooder.call(ECHO, &0).wait().unwrap();
    }
}

fn jobs_from_async_handlers_take_turns(backend: Backend) {
    let server = daemon(&backend, patient());
    let ((_engine, busy), (_other, quiet)) = (server.connect(), server.connect());
    let jobs = Vec::from_iter((0..1000).map(|_| busy.call(JOB, &()).start().unwrap()));
    busy.call(ECHO, &0).wait().unwrap();
    let job = quiet.call(JOB, &()).start().unwrap();
    assert_eq!(worst_peer(&quiet, |_| true).queued_jobs, 1000);
    quiet.call(START, &()).wait().unwrap();
    assert_eq!(job.wait().unwrap(), 1);
    assert!(jobs.into_iter().all(|job| job.wait().is_ok()));
}

fn a_stopped_watcher_fills_only_its_own_queue(backend: Backend) {
    let server = daemon(&backend, patient());
    let ((_engine, stopped), (engine, healthy)) = (server.connect(), server.connect());
    engine.handle(EVENT, drop).unwrap();
    stopped.call(WATCH, &()).wait().unwrap();
    assert!((6000..7500).contains(&healthy.call(PUBLISH, &10_000).wait().unwrap()));
    assert!(worst_peer(&healthy, |_| true).queued_bytes > 63 * MIB);
    healthy.call(WATCH, &()).wait().unwrap();
    // That is five times its window.
    assert_eq!(healthy.call(PUBLISH, &1000).wait().unwrap(), 1000);
}

fn forwarded_writes_wait_for_the_replica(backend: Backend) {
    let [primary, replica] = [(); 2].map(|()| daemon(&backend, patient()));
    let order = (replica.address.clone(), Bytes::from(vec![1; 512 << 10]));
    std::thread::scope(|scope| {
        for (engine, server) in [(); 8].map(|()| primary.connect()) {
            let order = &order;
            scope.spawn(move || {
                let writes =
                    stream::iter(0..128).map(|_| server.call(FORWARD, order).into_future());
                let results = engine.block_on(writes.buffer_unordered(16).collect::<Vec<_>>());
                assert!(results.unwrap().into_iter().all(|len| len.unwrap() == 512 << 10));
            });
        }
    });
}
