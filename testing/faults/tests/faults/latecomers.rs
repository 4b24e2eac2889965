//! Replies and transfers that come after their caller has given up.

use caloris::{Bytes, Config, ErrorKind};
use caloris_faults::service::*;
use caloris_faults::{Role, eventually, fails, ms, pattern};

use crate::backends::Backend;
use crate::puppet::{Puppet, state};

mod on_every_provider {
    use super::*;

    on_real_backends!(a_server_that_is_only_busy_is_not_counted_lost);
}

on_three_backends!(
    a_stopped_server_times_out_only_its_own_calls_and_its_late_replies_are_discarded,
    a_stopped_client_holds_up_no_other,
    a_late_transfer_fails_and_the_new_bytes_survive,
    large_replies_to_callers_who_gave_up_leak_nothing,
);

fn a_server_that_is_only_busy_is_not_counted_lost(backend: Backend) {
    let server = Puppet::server(&backend.address, Config::default());
    // Only on libfabric does it take the peer's own work to answer a probe.
    let silence = ms(if backend.address.starts_with("ofi+") { 30_000 } else { 500 });
    let (engine, peer) =
        caloris_faults::connect(&server.address, Config::default().silence_timeout(silence));
    peer.call(OPEN, &()).wait().unwrap();
    server.stop();
    let more_than_a_socket_takes = (Bytes::from(vec![0; 60_000]), 0);
    let calls =
        [(); 30].map(|()| peer.call(GATED_BYTES, &more_than_a_socket_takes).start().unwrap());
    engine.sleep(ms(1300)).wait().unwrap();
    server.resume();
    calls.into_iter().for_each(|call| drop(call.wait().unwrap()));
}

fn a_stopped_server_times_out_only_its_own_calls_and_its_late_replies_are_discarded(
    backend: Backend,
) {
    let [stopped, running] = [(); 2].map(|()| Puppet::server(&backend.address, Config::default()));
    let (engine, peer) = stopped.connect();
    let other = engine.peer(&running.address).unwrap();
    let gated = peer.call(GATED, &7).timeout(ms(100)).start().unwrap();
    stopped.stop();
    let large = (Bytes::from(vec![0; 60_000]), 0);
    let calls: Vec<_> = (0..100)
        .map(|_| peer.call(GATED_BYTES, &large).timeout(ms(100)).start().unwrap())
        .collect();
    (0..100).for_each(|value| assert_eq!(other.call(ECHO, &value).wait().unwrap(), value));
    calls.into_iter().for_each(|call| fails(call.wait(), ErrorKind::TimedOut, &stopped.address));
    fails(gated.wait(), ErrorKind::TimedOut, "");
    stopped.resume();
    let opening = peer.call(OPEN, &()).start().unwrap();
    // It has no room while the calls before it hold the window, so another client opens the gate.
    stopped.connect().1.call(OPEN, &()).wait().unwrap();
    opening.wait().unwrap();
    (100..300).for_each(|value| assert_eq!(peer.call(ECHO, &value).wait().unwrap(), value));
    eventually("everything is back", || {
        state(&peer).is_empty() && engine.statistics().usage.operations == 0
    });
}

fn a_stopped_client_holds_up_no_other(backend: Backend) {
    let server = Puppet::server(&backend.address, Config::default());
    let (engine, peer) = server.connect();
    let stopped = server.client(Role::Transfer { in_flight: POOL / 2 });
    stopped.stop();
    let exposed = engine.expose(pattern(5, CHUNK)).unwrap();
    let order = Move { way: Way::Pull, remote: exposed.remote(), seed: 5, is_gated: false };
    (0..20).for_each(|_| peer.call(MOVE, &order).wait().unwrap());
    let before = state(&peer).traffic;
    stopped.resume();
    eventually("it goes on", || state(&peer).traffic != before);
}

fn a_late_transfer_fails_and_the_new_bytes_survive(backend: Backend) {
    let server = Puppet::server(&backend.address, Config::default());
    let (engine, peer) = server.connect();
    let refilled = [Way::Pull, Way::Push].map(|way| {
        let exposed = engine.expose_mut(engine.buffer(CHUNK).unwrap()).unwrap();
        let (order, waiting) =
            (Move { way, remote: exposed.remote(), seed: 2, is_gated: true }, state(&peer).waiting);
        eventually("a call arrives and times out", || {
            fails(peer.call(MOVE, &order).timeout(ms(50)).wait(), ErrorKind::TimedOut, "");
            state(&peer).waiting > waiting
        });
        let mut buffer = exposed.take_back().unwrap();
        // A pull that got these would succeed.
        buffer.copy_from_slice(&pattern(if way == Way::Pull { 2 } else { 3 }, CHUNK));
        engine.expose_mut(buffer).unwrap()
    });
    let waiting = state(&peer).waiting;
    peer.call(OPEN, &()).wait().unwrap();
    eventually("they end", || state(&peer).late.len() == waiting);
    assert!(
        state(&peer).late.iter().all(|ending| ending == "Err(Revoked)"),
        "{:?}",
        state(&peer).late
    );
    let [pulled, pushed] = refilled.map(|exposed| exposed.take_back().unwrap());
    assert!(*pulled == pattern(2, CHUNK) && *pushed == pattern(3, CHUNK));
}

fn large_replies_to_callers_who_gave_up_leak_nothing(backend: Backend) {
    let server = Puppet::server(&backend.address, Config::default());
    let (engine, peer) = server.connect();
    peer.call(OPEN, &()).wait().unwrap();
    let give_up = |times| {
        for round in 0..times {
            let call = peer.call(GATED_BYTES, &(Bytes::new(), 200_000)).start().unwrap();
            // Some give up before the reply is made, some while it is fetched, and some after.
            (0..round % 3).for_each(|_| drop(peer.call(ECHO, &0).wait()));
            drop(call);
        }
        eventually("everything is back", || {
            let usage = engine.statistics().usage;
            state(&peer).is_empty()
                && usage.operations + usage.exposures + usage.buffered_bytes + usage.credit_bytes
                    == 0
        });
        server.footprint().resident_bytes
    };
    let (before, after) = (give_up(500), give_up(5000));
    assert!(after < before + (8 << 20), "{before} bytes, then {after}");
}
