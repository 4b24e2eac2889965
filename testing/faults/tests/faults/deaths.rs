//! Peers that are killed, restarted or shut down.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use caloris::builtin::SHUTDOWN;
use caloris::{Config, Engine, ErrorKind};
use caloris_faults::service::*;
use caloris_faults::{Role, connect, eventually, fails, ms, pattern};

use crate::backends::Backend;
use crate::puppet::{Puppet, count, state, watchful};

mod on_every_provider {
    use super::*;

    on_real_backends!(
        calls_without_a_deadline_fail_when_their_server_is_killed,
        the_same_peer_works_after_a_restart_and_old_descriptors_do_not,
    );
}

on_three_backends!(
    clients_that_are_killed_in_mid_transfer_leave_nothing_behind,
    a_client_that_is_killed_with_2000_transfers_queued_leaves_nothing_behind,
    a_restarted_client_gets_none_of_its_predecessors_replies,
    a_server_that_starts_late_is_reached,
    death_is_told_from_silence_without_waiting_for_the_timeout,
    thousands_of_clients_come_and_go_and_leave_nothing_behind,
    one_way_calls_all_arrive_before_a_clean_shutdown_ends,
    two_threads_and_a_handler_can_all_shut_down_under_load,
);

fn calls_without_a_deadline_fail_when_their_server_is_killed(backend: Backend) {
    let server = Puppet::server(&backend.address, Config::default());
    let (_engine, peer) = connect(&server.address, watchful());
    let calls: Vec<_> =
        (0..10).map(|value| peer.call(GATED, &value).timeout(None).start().unwrap()).collect();
    eventually("they arrive", || state(&peer).waiting == 10);
    drop(server);
    calls.into_iter().for_each(|call| fails(call.wait(), ErrorKind::PeerLost, "may have run"));
}

fn death_is_told_from_silence_without_waiting_for_the_timeout(backend: Backend) {
    let server = Puppet::server(&backend.address, Config::default());
    // Nothing here can end by a time limit but the calls' own.
    let hour = ms(3_600_000);
    let config =
        Config::default().silence_timeout(hour).greeting_timeout(hour).call_timeout(ms(20_000));
    let (engine, peer) = connect(&server.address, config.clone());
    let call = peer.call(GATED, &1).start().unwrap();
    eventually("it arrives", || state(&peer).waiting == 1);
    server.stop();
    engine.block_on(engine.sleep(ms(4000))).unwrap().unwrap();
    assert!(!call.has_ended());
    let address = server.address.clone();
    drop(server);
    fails(call.wait(), ErrorKind::PeerLost, "may have run");
    let late = Engine::new_with(&address, config).unwrap().peer(&address).unwrap();
    fails(late.call(ECHO, &1).wait(), ErrorKind::Unreachable, "cannot connect");
}

fn the_same_peer_works_after_a_restart_and_old_descriptors_do_not(backend: Backend) {
    let mut server = Puppet::server(&backend.address, Config::default());
    let (engine, mut peer) = server.connect();
    for _ in 0..2 {
        let old = peer.call(EXPOSE, &1).wait().unwrap();
        drop(server);
        // libfabric tells of no death, so caloris doubts a peer only after 50 ms of silence.
        std::thread::sleep(ms(50));
        if backend.address.starts_with("ofi+udp") {
            // That provider crashes on its predecessor's packets.
            server = Puppet::server(&backend.address, Config::default());
            peer = engine.peer(&server.address).unwrap();
            assert_eq!(peer.call(ECHO, &2).wait().unwrap(), 2);
            continue;
        }
        server = Puppet::server(&peer.to_string(), Config::default());
        let new = peer.call(EXPOSE, &2).wait().unwrap();
        fails(engine.pull(&old, vec![0u8; CHUNK]).wait(), ErrorKind::Revoked, "restarted");
        assert!(engine.pull(&new, vec![0u8; CHUNK]).wait().unwrap() == pattern(2, CHUNK));
    }
}

fn kill_clients(backend: &Backend, times: usize, in_flight: usize) {
    let server = Puppet::server(&backend.address, watchful());
    let (engine, peer) = server.connect();
    for round in 0..times as u64 {
        let victim = server.client(Role::Transfer { in_flight });
        let exposed = engine.expose_mut(vec![0u8; CHUNK]).unwrap();
        let order = Move { way: Way::Push, remote: exposed.remote(), seed: round, is_gated: false };
        let bystanders_call = peer.call(MOVE, &order).start().unwrap();
        drop(victim);
        bystanders_call.wait().unwrap();
        assert!(exposed.take_back().unwrap() == pattern(round, CHUNK));
    }
    eventually("everything is back", || state(&peer).is_empty());
    server.goes_idle();
}

fn clients_that_are_killed_in_mid_transfer_leave_nothing_behind(backend: Backend) {
    kill_clients(&backend, count(&backend, 50, 6), 4);
}

fn a_client_that_is_killed_with_2000_transfers_queued_leaves_nothing_behind(backend: Backend) {
    kill_clients(&backend, 1, 2000);
}

fn a_restarted_client_gets_none_of_its_predecessors_replies(backend: Backend) {
    let server = Puppet::server(&backend.address, Config::default());
    let first = Engine::listen(&backend.address).unwrap();
    let (address, peer) =
        (first.address().unwrap().to_owned(), first.peer(&server.address).unwrap());
    let (call, exposed) =
        (peer.call(GATED, &1).start().unwrap(), first.expose_mut(vec![0u8; CHUNK]).unwrap());
    let order = Move { way: Way::Push, remote: exposed.remote(), seed: 1, is_gated: true };
    let push = peer.call(MOVE, &order).start().unwrap();
    eventually("they arrive", || state(&peer).waiting == 2);
    drop((call, push, exposed, peer, first));

    let second = Engine::listen(&address).unwrap();
    let (peer, exposed) =
        (second.peer(&server.address).unwrap(), second.expose_mut(vec![0u8; CHUNK]).unwrap());
    let call = peer.call(GATED, &2).start().unwrap();
    peer.call(OPEN, &()).wait().unwrap();
    assert_eq!(call.wait().unwrap(), 2);
    eventually("the push ends", || !state(&peer).late.is_empty());
    assert_eq!(state(&peer).late, ["Err(Revoked)"]);
    assert!(exposed.take_back().unwrap() == vec![0; CHUNK]);
}

fn a_server_that_starts_late_is_reached(backend: Backend) {
    let address = Puppet::server(&backend.address, Config::default()).address.clone();
    let engine = Engine::new_with(&address, Config::default().greeting_timeout(ms(1000))).unwrap();
    let peer = engine.peer(&address).unwrap();
    fails(peer.call(ECHO, &1).wait(), ErrorKind::Unreachable, "did not run");
    let _server = Puppet::server(&address, Config::default());
    assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1);
}

fn thousands_of_clients_come_and_go_and_leave_nothing_behind(backend: Backend) {
    let is_libfabric = backend.address.starts_with("ofi+");
    let (clients, engines) = (count(&backend, 5000, 24), if is_libfabric { 4 } else { 100 });
    let server = Puppet::server(&backend.address, watchful());
    let (_engine, peer) = server.connect();
    if is_libfabric {
        // The provider's ring of 262,144 completions and the receive buffers become resident only as
        // messages pass through them, which would look like a leak.
        let calls = count(&backend, 300_000, 0);
        (0..calls).for_each(|_| assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1));
    }
    let come_and_go = |clients: usize| {
        for _ in 0..clients / engines / 2 {
            let [killed, polite] = [(); 2].map(|()| server.client(Role::Crowd { engines }));
            drop(killed);
            polite.succeeds();
        }
        // On libfabric only newcomers make the server look for the dead.
        eventually("they have all gone", || {
            drop(server.connect());
            state(&peer).usage.connections <= 2
        });
        server.goes_idle();
        server.footprint()
    };
    let (before, after) = (come_and_go(2 * engines), come_and_go(clients));
    assert!(
        after.descriptors <= before.descriptors && after.mappings <= before.mappings + 4,
        "{before:?} {after:?}"
    );
    assert!(after.resident_bytes < before.resident_bytes + (4 << 20), "{before:?} {after:?}");
    for folder in [std::env::temp_dir(), "/dev/shm".into()] {
        let name = server.address.rsplit('/').next().unwrap();
        let mut files = std::fs::read_dir(folder).unwrap().flatten();
        assert!(!files.any(|file| file.file_name().to_string_lossy().contains(name)));
    }
}

fn one_way_calls_all_arrive_before_a_clean_shutdown_ends(backend: Backend) {
    let server = Puppet::server(&backend.address, Config::default());
    let (engine, peer) = connect(&server.address, Config::default().max_queued_bytes(200 << 20));
    (0..100).for_each(|seed| {
        drop(peer.notify(NOTE, &(seed, pattern(seed, CHUNK).into())).start().unwrap())
    });
    engine.shutdown().wait().unwrap();
    let mut notes = state(&server.connect().1).notes;
    notes.sort_unstable();
    assert!(notes.into_iter().eq(0..100));
}

fn two_threads_and_a_handler_can_all_shut_down_under_load(backend: Backend) {
    // Several at once, since on `tcp` each waits for a delayed acknowledgement.
    std::thread::scope(|scope| {
        (0..5).for_each(|_| drop(scope.spawn(|| shut_down_under_load(&backend))))
    });
}

fn shut_down_under_load(backend: &Backend) {
    let client = Engine::new_with(&backend.address, watchful().greeting_timeout(ms(1000))).unwrap();
    for round in 0..count(backend, 100, 2) as u64 {
        let server =
            Engine::listen_with(&backend.address, Config::default().allow_shutdown(true)).unwrap();
        let [accepted, finished, hooks] = [(); 3].map(|()| Arc::new(AtomicU64::new(0)));
        let (counts, early, late) =
            ((accepted.clone(), finished.clone()), hooks.clone(), hooks.clone());
        let slow_echo = async move |request: caloris::Request, value| {
            counts.0.fetch_add(1, SeqCst);
            request.sleep(std::time::Duration::from_micros(value * 100)).await?;
            counts.1.fetch_add(1, SeqCst);
            Ok(value)
        };
        server.handle_async(ECHO, slow_echo).unwrap();
        server.on_shutdown(async move |_| _ = early.fetch_add(1, SeqCst));
        server.on_close(move || _ = late.fetch_add(100, SeqCst));
        let peer = client.peer(server.address().unwrap()).unwrap();
        let answered: u64 = std::thread::scope(|scope| {
            let (peer, server) = (&peer, &server);
            scope.spawn(|| server.serve().unwrap());
            let load = [0, 5].map(|value| {
                scope.spawn(move || {
                    (0..).take_while(|_| peer.call(ECHO, &value).wait().is_ok()).count() as u64
                })
            });
            eventually("there is load", || accepted.load(SeqCst) > round % 8);
            scope.spawn(|| peer.call(SHUTDOWN, &()).wait());
            (0..2).for_each(|_| drop(scope.spawn(|| server.shutdown().wait().unwrap())));
            load.into_iter().map(|caller| caller.join().unwrap()).sum()
        });
        assert_eq!(
            [accepted, finished, hooks].map(|count| count.load(SeqCst)),
            [answered, answered, 101]
        );
    }
}

#[test]
fn a_server_does_not_spin_while_it_drains() {
    let config = Config::default().allow_shutdown(true).shutdown_timeout(ms(60_000));
    let server = Puppet::server("sm", config);
    let (_engine, peer) = server.connect();
    let _held = peer.call(GATED, &1).start().unwrap();
    peer.call(SHUTDOWN, &()).wait().unwrap();
    eventually("it rests", || server.mostly_sleeps());
}
