//! Who drives an engine, and that nobody's wake-up is lost.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake};
use std::thread;
use std::time::Duration;

use caloris::{Config, Engine, ErrorKind, Rpc, WaitStrategy};
use futures::FutureExt;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(
    nothing_happens_until_somebody_drives,
    waiters_hand_the_engine_over,
    while_a_thread_serves_only_it_runs_handlers,
    a_plain_poll_loop_can_drive_an_engine,
    futures_work_on_any_executor,
);

fn nothing_happens_until_somebody_drives(backend: Backend) {
    let server = Engine::listen(&backend.address).unwrap();
    let gate = Gate::on(&server);
    let peer = Engine::new(&backend.address).unwrap().peer(server.address().unwrap()).unwrap();
    fails(peer.call(GATED, &1).timeout(ms(30)).wait(), ErrorKind::TimedOut, &["did not run"]);
    assert_eq!(gate.len(), 0);
}

fn waiters_hand_the_engine_over(backend: Backend) {
    for waiting in [WaitStrategy::Adaptive, WaitStrategy::Sleep] {
        let server = Server::with(&backend, Config::default().wait_strategy(waiting));
        let (_engine, peer) = server.client_with(Config::default().wait_strategy(waiting));
        thread::scope(|scope| {
            for thread in 0..6 {
                let peer = &peer;
                let values = (0..100 * (thread + 1)).map(move |call| call * 10 + thread);
                scope.spawn(move || {
                    values.for_each(|value| {
                        assert_eq!(peer.call(ECHO, &value).wait().unwrap(), value)
                    })
                });
            }
        });
    }
}

fn while_a_thread_serves_only_it_runs_handlers(backend: Backend) {
    const WHERE: Rpc<(), String> = Rpc::new("where");
    let here = || format!("{:?}", thread::current().id());
    let engine = Engine::listen(&backend.address).unwrap();
    engine.handle(WHERE, move |()| here()).unwrap();
    let myself = engine.peer(engine.address().unwrap()).unwrap();
    assert_eq!(myself.call(WHERE, &()).wait().unwrap(), here());
    let _server = Server::serving(engine);
    eventually(|| myself.call(WHERE, &()).wait().unwrap() != here());
    assert!((0..300).all(|_| myself.call(WHERE, &()).wait().unwrap() != here()));
}

fn is_readable(engine: &Engine, timeout: Option<Duration>) -> bool {
    let timeout = timeout.map(|timeout| Timespec::try_from(timeout).unwrap());
    poll(&mut [PollFd::new(&engine.as_fd(), PollFlags::IN)], timeout.as_ref()).unwrap() > 0
}

fn a_plain_poll_loop_can_drive_an_engine(backend: Backend) {
    const SLOW: Rpc<u64, u64> = Rpc::new("slow");
    let engine = Engine::listen(&backend.address).unwrap();
    let pool = engine.thread_pool("pool", 1).unwrap();
    let slow = async move |request: caloris::Request, value| {
        request.sleep(ms(1)).await?;
        pool.run(move || value).await
    };
    engine.handle_async(SLOW, slow).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !engine.is_closed() {
                is_readable(&engine, engine.prepare_wait());
                engine.finish_wait();
                engine.progress(Duration::ZERO).unwrap();
            }
        });
        let peer = Engine::new(&backend.address).unwrap().peer(engine.address().unwrap()).unwrap();
        let replies: Vec<_> = (0..50).map(|value| peer.call(SLOW, &value).wait()).collect();
        engine.shutdown();
        assert!(replies.into_iter().map(Result::unwrap).eq(0..50));
    });
}

fn futures_work_on_any_executor(backend: Backend) {
    let server = Server::new(&backend);
    let myself = server.peer(server.address().unwrap()).unwrap();
    assert_eq!(futures::executor::block_on(myself.call(ECHO, &3).into_future()).unwrap(), 3);
}

#[test]
fn between_the_wait_hooks_new_work_and_earlier_deadlines_ring() {
    let engine = Engine::listen("sm").unwrap();
    let _later = engine.sleep(Duration::from_secs(100));
    let rings = |action: &dyn Fn() -> Box<dyn std::any::Any>| {
        settle(&[&engine]);
        assert!(
            engine.prepare_wait().unwrap() > Duration::from_secs(1)
                && !is_readable(&engine, Some(Duration::ZERO))
        );
        let _kept = action();
        let is_readable = is_readable(&engine, Some(Duration::ZERO));
        engine.finish_wait();
        is_readable
    };
    assert!(!rings(&|| Box::new(engine.sleep(Duration::from_secs(200)))));
    assert!(rings(&|| Box::new(engine.sleep(Duration::from_secs(50)))));
    assert!(rings(&|| (engine.spawn(async {}), Box::new(())).1));
    assert!(rings(&|| Box::new(
        engine.peer(engine.address().unwrap()).unwrap().call(ECHO, &1).timeout(None).start()
    )));
}

#[test]
fn an_engine_whose_calls_have_ended_has_no_deadline() {
    let sim = Sim::new();
    assert_eq!([&sim.client, &sim.server].map(Engine::prepare_wait), [None, None]);
}

#[test]
fn a_blocking_wait_on_a_driving_thread_is_an_error_that_names_the_remedy() {
    const BLOCKS: Rpc<(), Vec<String>> = Rpc::new("blocks");
    let (sim, other) = (Sim::new(), Engine::listen("sm").unwrap());
    let (gate, back) = (Gate::on(&sim.client), sim.server.peer("sim://client").unwrap());
    let blocks = move |()| {
        let errors = [
            back.call(GATED, &1).wait().err(),
            other.block_on(async {}).err(),
            other.progress(ms(1)).err(),
            other.serve().err(),
        ];
        errors
            .into_iter()
            .flatten()
            .filter(|error| error.kind() == ErrorKind::WouldDeadlock)
            .map(|error| error.to_string())
            .collect()
    };
    sim.server.handle(BLOCKS, blocks).unwrap();
    let errors = sim.finish(sim.peer.call(BLOCKS, &())).unwrap();
    assert!(
        errors.len() == 4 && errors.iter().all(|error| error.contains("handle_async")),
        "{errors:?}"
    );
    assert_eq!(gate.len(), 0, "the refused call was not sent");
}

#[test]
fn a_worker_never_drives_and_its_calls_still_time_out() {
    let (engine, runs) = (Engine::listen("sm").unwrap(), Counter::default());
    let (count, myself) = (runs.clone(), engine.peer(engine.address().unwrap()).unwrap());
    engine.handle(ECHO, move |value| (count.bump(), value).1).unwrap();
    let job = engine
        .thread_pool("pool", 1)
        .unwrap()
        .run(move || myself.call(ECHO, &1).timeout(ms(50)).wait());
    fails(futures::executor::block_on(job).unwrap(), ErrorKind::TimedOut, &[]);
    assert_eq!(runs.get(), 0);
}

/// Takes the engine's lock in every kind of user code. If one ran under it, the test would hang.
#[derive(Default)]
struct Meddler;

static MEDDLED: Mutex<Option<(Engine, Counter)>> = Mutex::new(None);

fn meddle() {
    let target = MEDDLED.lock().unwrap().clone();
    if let Some((engine, count)) = target {
        drop(engine.sleep(ms(1)));
        count.bump();
    }
}

impl Drop for Meddler {
    fn drop(&mut self) {
        meddle();
    }
}

impl Wake for Meddler {
    fn wake(self: Arc<Self>) {
        meddle();
    }
}

impl Serialize for Meddler {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        meddle();
        serializer.serialize_unit()
    }
}

impl<'de> Deserialize<'de> for Meddler {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        meddle();
        <()>::deserialize(deserializer).map(|()| Self)
    }
}

#[test]
fn user_code_never_runs_under_the_engines_lock() {
    const MEDDLE: Rpc<Meddler, Meddler> = Rpc::new("meddle");
    let (engine, count) = (Engine::listen("sm").unwrap(), Counter::default());
    *MEDDLED.lock().unwrap() = Some((engine.clone(), count.clone()));
    let myself = engine.peer(engine.address().unwrap()).unwrap();
    for _refused_the_second_time in 0..2 {
        let captured = Arc::new(Meddler);
        let _ = engine.handle_async(MEDDLE, async move |request, argument| {
            request.keep(captured);
            Ok(argument)
        });
    }
    for is_dropped in [false, true] {
        let mut call = myself.call(MEDDLE, &Meddler).start().unwrap();
        for _replaced in 0..2 {
            assert!(
                call.poll_unpin(&mut Context::from_waker(&Arc::new(Meddler).into())).is_pending()
            );
        }
        let call = (!is_dropped).then_some(call);
        settle(&[&engine]);
        assert!(call.is_none_or(|call| call.wait().is_ok()));
    }
    engine.shutdown().wait().unwrap();
    assert!(count.get() > 15);
}

#[test]
fn a_refused_block_on_sends_nothing() {
    let (sim, ran) = (Sim::new(), Counter::default());
    let (counter, client, peer) = (ran.clone(), sim.client.clone(), sim.peer.clone());
    let rpc = Rpc::new("count");
    sim.server.handle(rpc, move |()| counter.bump()).unwrap();
    let (refusal, refused) = std::sync::mpsc::channel();
    sim.client.spawn(async move { _ = refusal.send(client.block_on(peer.notify(rpc, &())).err()) });
    sim.settle();
    assert!(refused.try_recv().unwrap().is_some() && ran.get() == 0);
}
