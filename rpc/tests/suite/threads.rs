//! Every thread is the user's to decide.

use std::sync::mpsc;
use std::thread;

use caloris::{Config, Engine, EngineGroup, ErrorKind, Rpc, ThreadPoolConfig};

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(one_thread_drives_many_engines);

const WHERE: Rpc<(), String> = Rpc::new("where");
const ON_POOL: Rpc<(), String> = Rpc::new("on_pool");

fn here() -> String {
    thread::current().name().unwrap_or_default().into()
}

#[test]
fn a_foreign_spawner_that_starts_later_hosts_every_thread() {
    let (sender, bodies) = mpsc::channel();
    let config = Config::default().progress_thread(true).thread_pool("disk", 2);
    let config = config.spawner(move |name, body| {
        sender.send((name.to_owned(), body)).map_err(|_| std::io::ErrorKind::BrokenPipe.into())
    });
    let engine = Engine::listen_with("sm", config).unwrap();
    engine.handle(WHERE, |()| here()).unwrap();
    engine
        .handle_on(&engine.thread_pool("disk", 99).unwrap(), ON_POOL, |_, ()| Ok(here()))
        .unwrap();
    let myself = engine.peer(engine.address().unwrap()).unwrap();
    fails(myself.call(WHERE, &()).timeout(ms(20)).wait(), ErrorKind::TimedOut, &["did not run"]);

    let (names, hosted): (Vec<_>, Vec<_>) = bodies
        .try_iter()
        .map(|(name, body)| {
            (
                name.clone(),
                thread::Builder::new().name(format!("foreign {name}")).spawn(body).unwrap(),
            )
        })
        .unzip();
    assert_eq!(names, ["disk-0", "disk-1", "caloris-progress"]);
    assert_eq!(myself.call(WHERE, &()).wait().unwrap(), "foreign caloris-progress");
    assert!(myself.call(ON_POOL, &()).wait().unwrap().starts_with("foreign disk-"));
    drop((engine, myself));
    hosted.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn a_busy_pool_holds_up_no_other_and_refuses_beyond_its_queue() {
    let server = Server::new(&Backend::real("sm").unwrap());
    let (disk, meta) = (
        server.thread_pool("disk", ThreadPoolConfig::new(1).max_queued(2)).unwrap(),
        server.thread_pool("meta", 1).unwrap(),
    );
    server.handle_on(&disk, ON_POOL, |_, ()| Ok(here())).unwrap();
    server.handle_on(&meta, WHERE, |_, ()| Ok(here())).unwrap();
    let (release, held) = mpsc::channel::<()>();
    let _blocker = disk.run(move || held.recv());
    eventually(|| server.statistics().thread_pools[0].busy == 1);
    let (_engine, peer) = server.client();
    let queued = [(); 2].map(|()| peer.call(ON_POOL, &()).start().unwrap());
    assert!(
        !fails(peer.call(ON_POOL, &()).wait(), ErrorKind::Overloaded, &["`disk` has a full queue"])
            .may_have_run()
    );
    assert_eq!(peer.call(WHERE, &()).wait().unwrap(), "meta-0");
    drop(release);
    assert_eq!(queued.map(|call| call.wait().unwrap()), ["disk-0"; 2]);
    disk.close();
    fails(peer.call(ON_POOL, &()).wait(), ErrorKind::ShutDown, &["`disk`"]);
}

#[test]
fn a_pools_threads_stay_on_its_cpus() {
    let allowed = || {
        let set = rustix::thread::sched_getaffinity(None).unwrap();
        (0..rustix::thread::CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).collect::<Vec<_>>()
    };
    let (engine, last) = (Engine::new("sm").unwrap(), allowed().pop().unwrap());
    let pool = engine.thread_pool("bound", ThreadPoolConfig::new(1).cpus([last])).unwrap();
    assert_eq!(engine.block_on(pool.run(allowed)).unwrap().unwrap(), [last]);
    fails(
        engine.thread_pool("nowhere", ThreadPoolConfig::new(1).cpus([1 << 20])),
        ErrorKind::InvalidConfig,
        &["`thread_pools.nowhere.cpus`"],
    );
}

fn one_thread_drives_many_engines(backend: Backend) {
    let engines = [(); 4].map(|()| Engine::listen(&backend.address).unwrap());
    for engine in &engines {
        engine
            .handle_async(WHERE, async |request, ()| request.sleep(ms(2)).await.map(|()| here()))
            .unwrap();
    }
    let mut group = EngineGroup::new(engines.clone()).unwrap();
    let driver = thread::Builder::new().name("group".into()).spawn(move || group.serve()).unwrap();
    let client = Engine::new(&backend.address).unwrap();
    let mut calls = client.call_set(3);
    engines.iter().for_each(|engine| {
        calls.push((), client.peer(engine.address().unwrap()).unwrap().call(WHERE, &()))
    });
    let answers: Vec<_> = std::iter::from_fn(|| calls.wait_next().unwrap())
        .map(|((), answer)| answer.unwrap())
        .collect();
    assert_eq!(answers, ["group"; 4]);
    engines.iter().for_each(|engine| drop(engine.shutdown()));
    driver.join().unwrap().unwrap();
}

#[test]
fn on_sm_a_worker_copies_what_it_pulls_while_the_driver_is_stuck() {
    const PULL: caloris::Rpc<caloris::RemoteBulk, ()> = caloris::Rpc::new("pull");
    const STALL: caloris::Rpc<(), ()> = caloris::Rpc::new("stall");
    const LEN: usize = 4 << 20;
    without_deadlock(|| {
        let server = Server::new(&Backend::real("sm").unwrap());
        let barrier = std::sync::Arc::new(std::sync::Barrier::new(2));
        let (stalled, has_begun) = (barrier.clone(), Counter::default());
        let begun = has_begun.clone();
        let pull = move |request: caloris::Request, remote| {
            begun.bump();
            barrier.wait();
            let pulled = request.pull(&remote, vec![0u8; LEN]).wait();
            barrier.wait();
            assert!(pulled? == noise(LEN));
            Ok(())
        };
        server.handle_on(&server.thread_pool("pool", 1).unwrap(), PULL, pull).unwrap();
        server.handle(STALL, move |()| (0..2).for_each(|_| _ = stalled.wait())).unwrap();
        let (engine, peer) = server.client();
        let mut buffer = engine.buffer(LEN).unwrap();
        buffer.copy_from_slice(&noise(LEN));
        let exposed = engine.expose(buffer).unwrap();
        let call = peer.call(PULL, &exposed.remote()).start().unwrap();
        drive_until(&engine, || has_begun.get() == 1);
        peer.call(STALL, &()).wait().and(call.wait()).unwrap();
    });
}

#[test]
fn a_task_that_pulls_in_a_loop_lets_other_requests_in() {
    const LOOP: caloris::Rpc<caloris::RemoteBulk, ()> = caloris::Rpc::new("loop");
    let (server, stop) = (Server::new(&Backend::real("sm").unwrap()), Counter::default());
    let (stopped, pulls) = (stop.clone(), Counter::default());
    let pulled = pulls.clone();
    let pull_on = async move |request: caloris::Request, remote| {
        while stopped.get() == 0 {
            request.pull(&remote, vec![0u8; 5000]).await?;
            pulled.bump();
        }
        Ok(())
    };
    server.handle_async(LOOP, pull_on).unwrap();
    let (engine, peer) = server.client();
    let exposed = engine.expose(noise(5000)).unwrap();
    let call = peer.call(LOOP, &exposed.remote()).start().unwrap();
    drive_until(&engine, || pulls.get() > 0);
    let echo = peer.call(ECHO, &1).wait();
    stop.bump();
    assert_eq!((echo.unwrap(), call.wait().unwrap()), (1, ()));
}

#[test]
fn a_driver_that_only_copies_lets_other_threads_in() {
    const LEN: u64 = 256 << 20;
    let owner = Server::new(&Backend::real("sm").unwrap());
    let exposed = owner.expose(vec![1u8; LEN as usize]).unwrap();
    let (engine, mut memory) = (Engine::new("sm").unwrap(), Some(vec![0u8; LEN as usize]));
    engine.start_progress_thread().unwrap();
    let copied = || {
        let traffic = engine.statistics().traffic;
        traffic.read_bytes + traffic.received_bytes
    };
    // On a busy machine this thread gets few turns, so one in the middle of a transfer has to do.
    eventually(|| {
        let (remote, before, mut got_in) = (exposed.remote(), copied(), false);
        let pull = engine.pull(&remote, memory.take().unwrap()).start().unwrap();
        while !pull.has_ended() {
            got_in |= (LEN / 4..LEN * 3 / 4).contains(&(copied() - before));
        }
        memory = Some(pull.wait().unwrap());
        got_in
    });
    engine.shutdown().wait().unwrap();
}
