//! Testing a service with `simulate`.

use std::sync::{Arc, Mutex};

use caloris::sim::{Network, Weather};
use caloris::{Config, Engine, ErrorKind, Request, Rpc, simulate};
use futures::future::{pending, try_join_all};

use crate::support::*;

const WORK: Rpc<u64, ()> = Rpc::new("work");

/// What the jobs of two pools did, in order, with the times.
fn history(seed: u64) -> Vec<String> {
    let (network, log) = (Network::new(seed), Arc::new(Mutex::new(Vec::new())));
    let mut weather = Weather::default();
    (weather.max_delay, weather.choppy) = (ms(20), true);
    network.set_weather(weather);
    let start = |name: &'static str| {
        let engine = Engine::listen_with(name, Config::default().network(&network)).unwrap();
        let (log, network) = (Arc::clone(&log), network.clone());
        let work = move |request: Request, number| {
            let note = |what| {
                log.lock().unwrap().push(format!("{name} {what} {number} {:?}", network.now()))
            };
            note("begins");
            request.call(&request.engine().peer("sim://a")?, ECHO, &number).wait()?;
            request.sleep(ms(number % 7)).wait().map(|()| note("ends"))
        };
        engine.handle(ECHO, |value| value).unwrap();
        engine.handle_on(&engine.thread_pool("disk", 3).unwrap(), WORK, work).unwrap();
        engine
    };
    let first = start("sim://a");
    let all = async {
        let second = start("sim://b");
        let peers = [second.peer("sim://a")?, first.peer("sim://b")?];
        try_join_all((0..40).map(|it| peers[it as usize % 2].call(WORK, &it).into_future())).await
    };
    simulate(&network, all).unwrap().unwrap();
    log.lock().unwrap().clone()
}

#[test]
fn a_seed_replays_even_with_pools_whose_jobs_block() {
    let first = history(1);
    assert!(first.len() == 80 && first != history(2));
    (0..10).for_each(|_| assert_eq!(history(1), first));
}

#[test]
fn a_future_that_blocks_or_waits_in_vain_fails() {
    let sim = Sim::new();
    let blocks = async { sim.peer.call(ECHO, &1).wait() };
    fails(simulate(&sim.network, blocks).unwrap(), ErrorKind::WouldDeadlock, &["`.await`"]);
    fails(simulate(&sim.network, pending::<()>()), ErrorKind::WouldDeadlock, &["nothing is left"]);
}

#[test]
fn a_job_goes_on_in_the_next_simulation_and_pools_work_between_two() {
    let sim = Sim::new();
    let disk = sim.server.thread_pool("disk", 2).unwrap();
    sim.server.handle_on(&disk, WORK, |request, span| request.sleep(ms(span)).wait()).unwrap();
    let call = sim.peer.call(WORK, &100).start().unwrap();
    simulate(&sim.network, sim.client.sleep(ms(50))).unwrap().unwrap();
    assert_eq!(futures::executor::block_on(disk.run(|| 3)).unwrap(), 3);
    simulate(&sim.network, call).unwrap().unwrap();
}

#[test]
fn a_crash_runs_no_hook_and_loses_what_is_on_its_way() {
    let (sim, hooks) = (Sim::new(), Counter::default());
    let counter = hooks.clone();
    sim.server.on_close(move || counter.bump());
    let call = sim.peer.call(ECHO, &1).start().unwrap();
    settle(&[&sim.server]);
    sim.server.crash();
    assert!(fails(sim.finish(call), ErrorKind::PeerLost, &[]).may_have_run());
    assert!(sim.server.is_closed() && hooks.get() == 0);
}

#[test]
fn an_engine_that_spins_lets_the_clock_move() {
    without_deadlock(|| {
        let sim = Sim::with(Config::default().wait_strategy(caloris::WaitStrategy::Spin));
        simulate(&sim.network, sim.client.sleep(ms(5000))).unwrap().unwrap();
    });
}
