//! Deadlines and cancellation, on a virtual clock.

use std::time::Duration;

use caloris::{Config, Engine, ErrorKind, Rpc};
use futures::FutureExt;

use crate::support::*;

#[test]
fn a_call_times_out_at_its_deadline_and_not_before() {
    let sim = Sim::new();
    let _gate = Gate::on(&sim.server);
    let mut short = sim.peer.call(GATED, &1).timeout(ms(50)).start().unwrap();
    let mut default = sim.peer.call(GATED, &1).start().unwrap();
    let mut lifted = sim.peer.call(GATED, &1).timeout(None).start().unwrap();
    sim.advance(ms(49));
    assert!((&mut short).now_or_never().is_none());
    sim.advance(ms(1));
    assert!(
        fails(sim.finish(short), ErrorKind::TimedOut, &["`gated`", "sim://server", "may have run"])
            .may_have_run()
    );
    sim.advance(ms(59_949));
    assert!((&mut default).now_or_never().is_none());
    sim.advance(ms(1));
    fails(sim.finish(default), ErrorKind::TimedOut, &[]);
    sim.advance(Duration::from_secs(1 << 30));
    assert!((&mut lifted).now_or_never().is_none());
}

#[test]
fn a_late_reply_reaches_no_other_call() {
    let sim = Sim::new();
    let gate = Gate::on(&sim.server);
    let early = sim.peer.call(GATED, &1).timeout(ms(1)).start().unwrap();
    sim.settle();
    sim.advance(ms(1));
    assert!(sim.finish(early).is_err());
    let (late, mut next) = (gate.take(), sim.peer.call(GATED, &2).start().unwrap());
    late.into_iter().for_each(|(_, value, responder)| responder.reply(&value));
    sim.settle();
    assert!((&mut next).now_or_never().is_none());
    gate.open();
    assert_eq!(sim.finish(next).unwrap(), 2);
}

#[test]
fn a_restarted_caller_does_not_get_its_predecessors_reply() {
    let Sim { network, client, server, peer } = Sim::new();
    let gate = Gate::on(&server);
    let unanswered = peer.call(GATED, &1).start().unwrap();
    settle(&[&client, &server]);
    drop((client, peer, unanswered));
    let (old, client) = (
        gate.take(),
        Engine::listen_with("sim://client", Config::default().network(&network)).unwrap(),
    );
    let mut call = client.peer("sim://server").unwrap().call(GATED, &2).start().unwrap();
    settle(&[&client, &server]);
    old.into_iter().for_each(|(_, value, responder)| responder.reply(&value));
    settle(&[&client, &server]);
    assert!((&mut call).now_or_never().is_none());
    gate.open();
    assert_eq!(call.wait().unwrap(), 2);
}

#[test]
fn losing_the_peer_ends_calls_without_a_deadline_and_nothing_is_sent_again() {
    let Sim { network, client, server, peer } = Sim::new();
    let gate = Gate::on(&server);
    let call = peer.call(GATED, &1).timeout(None).start().unwrap();
    settle(&[&client, &server]);
    drop((server, gate));
    let server = Engine::listen_with("sim://server", Config::default().network(&network)).unwrap();
    let gate = Gate::on(&server);
    settle(&[&client, &server]);
    assert!(fails(call.now_or_never().unwrap(), ErrorKind::PeerLost, &[]).may_have_run());
    assert_eq!(gate.len(), 0);
}

#[test]
fn a_handler_sees_the_deadline_and_is_told_of_a_dropped_call() {
    let sim = Sim::new();
    let gate = Gate::on(&sim.server);
    let call = sim.peer.call(GATED, &1).timeout(ms(500)).start().unwrap();
    sim.settle();
    sim.advance(ms(100));
    let (request, _, _responder) = gate.take().remove(0);
    assert_eq!((request.time_left(), request.is_cancelled()), (Some(ms(400)), false));
    let mut cancelled = Box::pin(request.cancelled());
    assert!((&mut cancelled).now_or_never().is_none());
    drop(call);
    sim.finish(cancelled);
    assert!(request.is_cancelled());
}

#[test]
fn nested_calls_inherit_the_deadline_and_the_cancellation() {
    const OUTER: Rpc<(), u64> = Rpc::new("outer");
    let (sim, finished) = (Sim::new(), Counter::default());
    let (gate, count) = (Gate::on(&sim.client), finished.clone());
    let outer = async move |request: caloris::Request, ()| {
        let inner = request.call(&request.caller(), GATED, &1).timeout(Duration::MAX).await;
        count.bump();
        inner
    };
    sim.server.handle_async(OUTER, outer).unwrap();
    let call = sim.peer.call(OUTER, &()).timeout(ms(700)).start().unwrap();
    sim.settle();
    let (inner, _, _responder) = gate.take().remove(0);
    assert_eq!(inner.time_left(), Some(ms(700)));
    drop(call);
    sim.settle();
    assert!(inner.is_cancelled());
    assert_eq!(finished.get(), 1, "the handler runs to its end");
}

#[test]
fn a_request_that_expires_or_is_dropped_in_a_queue_does_not_run() {
    let [inline, pooled] = ["inline", "pooled"].map(Rpc::<(), ()>::new);
    let (sim, runs) = (Sim::new(), Counter::default());
    let (pool, count, count_too) =
        (sim.server.thread_pool("pool", 0).unwrap(), runs.clone(), runs.clone());
    sim.server.handle(inline, move |()| count.bump()).unwrap();
    sim.server
        .handle_on(&pool, pooled, move |_, ()| {
            count_too.bump();
            Ok(())
        })
        .unwrap();
    drop(sim.peer.call(inline, &()).start().unwrap());
    let expires = sim.peer.call(pooled, &()).timeout(ms(10)).start().unwrap();
    let stays = sim.peer.call(pooled, &()).start().unwrap();
    sim.settle();
    sim.network.advance(ms(10));
    let worker = std::thread::spawn(move || pool.work());
    eventually(|| runs.get() > 0);
    let mut stays = stays;
    drive_until_ready(&sim, &mut stays).unwrap();
    assert!(sim.finish(expires).is_err());
    drop(sim);
    worker.join().unwrap().unwrap();
    assert_eq!(runs.get(), 1);
}

fn drive_until_ready<F: Future + Unpin>(sim: &Sim, future: &mut F) -> F::Output {
    let mut output = None;
    eventually(|| {
        sim.settle();
        output = future.now_or_never();
        output.is_some()
    });
    output.unwrap()
}

#[test]
fn a_call_that_times_out_while_connecting_surely_did_not_run() {
    let sim = Sim::new();
    let _silent =
        Engine::listen_with("sim://silent", Config::default().network(&sim.network)).unwrap();
    let result = sim.client.peer("sim://silent").unwrap().call(ECHO, &1).timeout(ms(5)).wait();
    assert!(!fails(result, ErrorKind::TimedOut, &["did not run"]).may_have_run());
}

#[test]
fn a_requests_timer_ends_at_the_deadline_though_the_caller_says_nothing() {
    let sim = Sim::new();
    let gate = Gate::on(&sim.server);
    let _call = sim.peer.call(GATED, &1).timeout(ms(50)).start().unwrap();
    sim.settle();
    let (request, _, _responder) = gate.take().remove(0);
    let (short, long) = (request.sleep(ms(50)), request.sleep(ms(51)));
    sim.network.advance(ms(50));
    settle(&[&sim.server]);
    short.now_or_never().unwrap().unwrap();
    fails(long.now_or_never().unwrap(), ErrorKind::TimedOut, &[]);
}

#[test]
fn a_failure_past_the_deadline_is_a_timeout_even_if_it_comes_before_the_callers_timer() {
    let sim = Sim::new();
    let gate = Gate::on(&sim.server);
    let call = sim.peer.call(GATED, &1).timeout(ms(50)).start().unwrap();
    sim.settle();
    sim.network.advance(ms(50));
    gate.take().remove(0).2.fail("too late");
    assert!(fails(sim.finish(call), ErrorKind::TimedOut, &["too late"]).may_have_run());
}
