//! Repeating calls, and trying other peers.

use std::sync::{Arc, Mutex};

use caloris::ErrorKind::*;
use caloris::{Bytes, Config, Engine, Error, RemoteBulk, Request, Result, Retry, Rpc, simulate};

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(a_call_fails_over_with_its_large_arguments_and_keeps_its_lease);

fn run<F: IntoFuture>(sim: &Sim, future: F) -> F::Output {
    simulate(&sim.network, future).unwrap()
}

/// Has [`GATED`] fail so many times, and returns the milliseconds at which it ran.
fn flaky(sim: &Sim, failures: usize, why: Error) -> Arc<Mutex<Vec<u128>>> {
    let (times, network) = (Arc::new(Mutex::new(Vec::new())), sim.network.clone());
    let (log, began) = (Arc::clone(&times), network.now());
    let handler = async move |_, value| {
        let mut log = log.lock().unwrap();
        log.push((network.now() - began).as_millis());
        if log.len() > failures { Ok(value) } else { Err(why) }
    };
    sim.server.handle_async(GATED.replacing(), handler).map(|()| times).unwrap()
}

#[test]
fn pauses_grow_and_all_attempts_keep_to_one_deadline() {
    let sim = Sim::new();
    let peer = sim.peer.with_retry(Retry::new(u32::MAX).backoff(ms(100), ms(400)));
    let times = flaky(&sim, 5, Error::refused(Unavailable, "not yet"));
    assert_eq!(run(&sim, peer.call(GATED, &7)).unwrap(), 7);
    let gaps = Vec::from_iter(times.lock().unwrap().windows(2).map(|pair| pair[1] - pair[0]));
    let most = [100, 200, 400, 400, 400];
    assert!(gaps.iter().zip(most).all(|(gap, most)| (most / 2..=most).contains(gap)), "{gaps:?}");
    assert!(gaps.len() == 5 && gaps != most);

    let (_, began) = (flaky(&sim, 999, Error::refused(Overloaded, "full")), sim.network.now());
    let late = run(&sim, peer.call(GATED, &7).timeout(ms(1000)));
    assert!(!fails(late, Overloaded, &["`gated`", "attempt ", "full"]).may_have_run());
    assert!((ms(600)..=ms(1000)).contains(&(sim.network.now() - began)));
    let times = flaky(&sim, 999, Error::refused(Overloaded, "full"));
    fails(run(&sim, peer.call(GATED, &7).retry(Retry::new(3))), Overloaded, &["attempt 3"]);
    assert_eq!(times.lock().unwrap().len(), 3);
}

#[test]
fn what_may_have_run_is_repeated_only_if_it_is_idempotent() {
    let sim = Sim::new();
    let peer = sim.peer.with_retry(Retry::new(5));
    let cases = [
        (Error::failed(Unavailable, "half done"), GATED, 1),
        (Error::failed(Unavailable, "half done"), GATED.idempotent(), 2),
        (Error::refused(Denied, "never"), GATED.idempotent(), 1),
        (Error::handler("a bug"), GATED.idempotent(), 1),
    ];
    for (why, rpc, runs) in cases {
        let times = flaky(&sim, 1, why);
        assert_eq!(run(&sim, peer.call(rpc, &1)).is_ok(), runs == 2);
        assert_eq!(times.lock().unwrap().len(), runs);
    }
}

#[test]
fn an_error_says_that_an_earlier_attempt_may_have_run() {
    let sim = Sim::new();
    let _gate = Gate::on(&sim.server);
    let nobody = sim.client.peer("sim://nobody").unwrap();
    let policy = Retry::new(2).others([nobody]).attempt_timeout(ms(50));
    let call = sim.peer.call(GATED.idempotent(), &1).retry(policy);
    assert!(fails(run(&sim, call), Unreachable, &["sim://nobody"]).may_have_run());
}

#[test]
fn a_dead_backup_does_not_hide_what_the_primary_has_answered() {
    let sim = Sim::new();
    flaky(&sim, 9, Error::refused(Unavailable, "no quorum"));
    let policy = Retry::new(4).others([sim.client.peer("sim://nobody").unwrap()]);
    let call = sim.peer.call(GATED, &1).retry(policy);
    fails(run(&sim, call), Unreachable, &["attempt 4", "sim://nobody", "no quorum"]);
}

#[test]
fn another_peer_keeps_its_own_metadata() {
    const SEEN: Rpc<(), [String; 2]> = Rpc::new("seen");
    let sim = Sim::new();
    let seen = |it: Request| ["token", "job"].map(|key| it.metadata(key).unwrap().to_owned());
    sim.server.handle_async(SEEN, async move |request, ()| Ok(seen(request))).unwrap();
    let primary = sim.client.peer("sim://nobody").unwrap().with_metadata("token", "A");
    let policy = Retry::new(2).others([sim.peer.with_metadata("token", "B")]);
    let call = primary.call(SEEN, &()).metadata("job", "7").retry(policy);
    assert_eq!(run(&sim, call).unwrap(), ["B", "7"]);
}

#[test]
fn a_call_outlives_a_crash_and_a_restart_and_a_peer_tells_its_state() {
    let sim = Sim::new();
    assert!(sim.peer.is_connected() && sim.peer.id() == Some(sim.server.id()));
    sim.server.crash();
    sim.settle();
    assert!(!sim.peer.is_connected() && sim.peer.id().is_none());
    let call = sim.peer.call(ECHO, &5).retry(Retry::new(100)).start().unwrap();
    run(&sim, sim.client.sleep(ms(3000))).unwrap();
    assert!(!call.has_ended());
    let again =
        Engine::listen_with("sim://server", Config::default().network(&sim.network)).unwrap();
    again.handle(ECHO, |value| value).unwrap();
    assert_eq!(run(&sim, call).unwrap(), 5);
    assert_eq!(sim.peer.id(), Some(again.id()));
}

#[test]
fn retries_stop_when_the_call_is_dropped_its_request_is_cancelled_or_the_engine_ends() {
    const OUTER: Rpc<(), u64> = Rpc::new("outer");
    let sim = Sim::new();
    let times = flaky(&sim, usize::MAX, Error::refused(Unavailable, "not yet"));
    let outer = async |request: Request, ()| {
        let myself = request.engine().peer("sim://server")?.with_retry(Retry::new(u32::MAX));
        request.call(&myself, GATED, &1).await
    };
    sim.server.handle_async(OUTER, outer).unwrap();
    let own = || sim.peer.call(GATED, &1).retry(Retry::new(u32::MAX)).start().unwrap();
    let calls = (own(), sim.peer.call(OUTER, &()).start().unwrap());
    run(&sim, sim.client.sleep(ms(100))).unwrap();
    drop(calls);
    sim.settle();
    let before = times.lock().unwrap().len();
    run(&sim, sim.client.sleep(ms(9000))).unwrap();
    assert!(before > 4 && times.lock().unwrap().len() == before);
    assert_eq!([&sim.client, &sim.server].map(|it| it.statistics().usage.operations), [0, 0]);

    let (closed, call) = (Counter::default(), own());
    let counter = closed.clone();
    sim.client.on_close(move || counter.bump());
    drop((call, sim));
    assert_eq!(closed.get(), 1);
}

#[test]
fn a_one_way_call_that_was_started_goes_on_without_its_handle() {
    const NOTE: Rpc<(), ()> = Rpc::new("note");
    let (sim, notes) = (Sim::new(), Counter::default());
    let counter = notes.clone();
    sim.server.handle(NOTE, move |()| counter.bump()).unwrap();
    let nobody = sim.client.peer("sim://nobody").unwrap();
    drop(nobody.notify(NOTE, &()).retry(Retry::new(2).others([sim.peer.clone()])).start());
    run(&sim, sim.client.shutdown()).unwrap();
    assert_eq!(notes.get(), 1);
}

fn a_call_fails_over_with_its_large_arguments_and_keeps_its_lease(backend: Backend) {
    const LEND: Rpc<Vec<u8>, RemoteBulk> = Rpc::new("lend");
    let (busy, idle) = (Server::new(&backend), Server::new(&backend));
    let refuse = async |_, _| Result::<RemoteBulk>::Err(Error::refused(Unavailable, "a backup"));
    busy.handle_async(LEND, refuse).unwrap();
    let lend = async |request: Request, bytes| {
        assert_eq!(request.metadata("token"), Some("t"));
        let exposed = request.engine().expose(Bytes::from(bytes))?;
        let remote = exposed.remote();
        request.keep(exposed);
        Ok(remote)
    };
    idle.handle_async(LEND, lend).unwrap();
    let (client, peer) = busy.client();
    let policy =
        Retry::new(2).others([peer.clone(), client.peer(idle.address().unwrap()).unwrap()]);
    let peer = peer.with_metadata("token", "t").with_retry(policy);
    let remote = peer.call(LEND, &noise(200_000)).wait().unwrap();
    assert!(client.pull(&remote, vec![0u8; 200_000]).wait().unwrap() == noise(200_000));
    drop(remote);
    drive_until(&client, || idle.statistics().usage.requests == 0);
}

#[test]
fn start_keeps_its_bound_and_its_errors_with_a_policy() {
    let sim = Sim::with(Config::default().max_queued_bytes(1 << 20).max_value_bytes(100_000));
    let (peer, rpc) = (sim.peer.with_retry(Retry::new(3)), Rpc::<Vec<u8>, ()>::new("unserved"));
    fails(peer.notify(rpc, &vec![0; 100_001]).start(), TooLarge, &["max_value_bytes"]);
    let refusal = (0..10_000).find_map(|_| peer.notify(rpc, &vec![0; 50_000]).start().err());
    assert_eq!(refusal.unwrap().kind(), Overloaded);
}

#[test]
fn metadata_does_not_count_against_a_values_limit() {
    let sim = Sim::with(Config::default().max_value_bytes(100_000));
    let (rpc, value) = (Rpc::<Vec<u8>, usize>::new("length"), vec![0; 100_000 - 8]);
    sim.server.handle(rpc, |bytes| bytes.len()).unwrap();
    for peer in [sim.peer.clone(), sim.peer.with_retry(Retry::new(2))] {
        let call = peer.call(rpc, &value).metadata("key", "value");
        assert_eq!(run(&sim, call).unwrap(), value.len());
    }
}
