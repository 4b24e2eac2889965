//! Bulk transfers through engines and requests.

use std::sync::Arc;

use caloris::{Config, Engine, ErrorKind, RemoteBulk, Rpc};
use futures::FutureExt;

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(
    handlers_pull_and_push_at_offsets,
    a_bad_transfer_names_its_cause_and_everyone_keeps_their_memory,
    a_third_party_transfers_with_the_owner_directly,
    a_reply_lends_memory_until_the_caller_lets_go,
    a_peer_that_stops_keeps_a_pooled_buffer_only_until_the_stall_timeout,
    many_pulls_of_many_segments_all_end,
);

const LEN: usize = 300_000;

fn handlers_pull_and_push_at_offsets(backend: Backend) {
    let [polled, pooled] = ["polled", "pooled"].map(Rpc::<(RemoteBulk, RemoteBulk), ()>::new);
    let server = Server::new(&backend);
    let buffers = server.buffer_pool(&[(1, LEN)]).unwrap();
    let copy = async move |request: caloris::Request, (from, to)| {
        let buffer =
            request.pull(&from, buffers.get(LEN).await?).remote_offset(10).local_offset(3).await?;
        request.push(&to, buffer).local_offset(3).remote_offset(20).len(LEN - 20).await?;
        Ok(())
    };
    server.handle_async(polled, copy.clone()).unwrap();
    let pool = server.thread_pool("pool", 1).unwrap();
    server
        .handle_on(&pool, pooled, move |request, both| {
            request.clone().engine().block_on(copy.clone()(request, both))?
        })
        .unwrap();
    let (engine, peer) = server.client();
    for rpc in [polled, pooled] {
        let (from, to) = (
            engine.expose(noise(LEN)).unwrap(),
            engine.expose_mut(engine.buffer(LEN).unwrap()).unwrap(),
        );
        peer.call(rpc, &(from.remote(), to.remote())).wait().unwrap();
        assert!(*to.take_back().unwrap() == [&[0; 20], &from[10..LEN - 10]].concat());
    }
}

fn a_bad_transfer_names_its_cause_and_everyone_keeps_their_memory(backend: Backend) {
    const PUSH: Rpc<(RemoteBulk, u64), ()> = Rpc::new("push");
    let server = Server::new(&backend);
    let buffers = server.buffer_pool(&[(1, LEN)]).unwrap();
    let push = async move |request: caloris::Request, (to, offset)| {
        request.push(&to, buffers.get(LEN).await?).remote_offset(offset).await?;
        Ok(())
    };
    server.handle_async(PUSH, push).unwrap();
    let (engine, peer) = server.client();
    let (read_only, writable) =
        (engine.expose(noise(LEN)).unwrap(), engine.expose_mut(noise(LEN)).unwrap());
    let revoked = engine.expose_mut(noise(LEN)).unwrap().remote();
    for (arguments, cause) in [
        ((read_only.remote(), 0), "read-only"),
        ((writable.remote(), 1), "past the end"),
        ((revoked, 0), "took it back"),
    ] {
        fails(peer.call(PUSH, &arguments).wait(), ErrorKind::Handler, &["push: ", cause]);
    }
    assert!(read_only.take_back() == noise(LEN) && writable.take_back().unwrap() == noise(LEN));
}

fn a_third_party_transfers_with_the_owner_directly(backend: Backend) {
    const PASS_ON: Rpc<RemoteBulk, bool> = Rpc::new("pass_on");
    let [owner, middle, third] = [(); 3].map(|()| Server::new(&backend));
    let next = middle.peer(third.address().unwrap()).unwrap();
    middle
        .handle_async(PASS_ON, async move |request, remote| {
            request.call(&next, PASS_ON, &remote).await
        })
        .unwrap();
    third
        .handle_async(PASS_ON, async |request, remote| {
            Ok(request.pull(&remote, vec![0u8; LEN]).await? == noise(LEN))
        })
        .unwrap();
    let exposed = owner.expose(noise(LEN)).unwrap();
    assert!(
        owner
            .peer(middle.address().unwrap())
            .unwrap()
            .call(PASS_ON, &exposed.remote())
            .wait()
            .unwrap()
    );

    let (hidden, middle) = middle.client();
    let exposed = hidden.expose(noise(LEN)).unwrap();
    fails(
        middle.call(PASS_ON, &exposed.remote()).wait(),
        ErrorKind::Handler,
        &["does not listen", "`listen`"],
    );
}

fn a_reply_lends_memory_until_the_caller_lets_go(backend: Backend) {
    const LEND: Rpc<usize, (RemoteBulk, caloris::Bytes)> = Rpc::new("lend");
    let (server, bytes) = (Server::new(&backend), Arc::<[u8]>::from(noise(LEN)));
    let weak = Arc::downgrade(&bytes);
    let lend = async move |request: caloris::Request, padding| {
        let exposed = request.engine().expose(weak.upgrade().unwrap())?;
        let remote = exposed.remote();
        request.keep(exposed);
        Ok((remote, vec![0; padding].into()))
    };
    server.handle_async(LEND, lend).unwrap();
    for padding in [0, 1 << 20] {
        let (engine, peer) = server.client();
        let part = peer.call(LEND, &padding).wait().unwrap().0.slice(5..).unwrap();
        peer.call(ECHO, &0).wait().unwrap();
        assert!(engine.pull(&part, vec![0u8; LEN - 5]).wait().unwrap() == bytes[5..]);
        drop(part);
        drive_until(&engine, || Arc::strong_count(&bytes) == 1);

        (0..20).for_each(|_| drop(peer.call(LEND, &padding).start().unwrap()));
        let never_let_go = peer.call(LEND, &padding).wait().unwrap();
        drive_until(&engine, || Arc::strong_count(&bytes) == 2);
        drop((engine, peer));
        eventually(|| Arc::strong_count(&bytes) == 1);
        drop(never_let_go);
    }
}

fn a_peer_that_stops_keeps_a_pooled_buffer_only_until_the_stall_timeout(backend: Backend) {
    let server = Server::with(&backend, Config::default().stall_timeout(ms(100)));
    let (buffers, (stopped, peer)) = (server.buffer_pool(&[(1, LEN)]).unwrap(), server.client());
    peer.call(ECHO, &0).wait().unwrap();
    let exposed = stopped.expose_mut(vec![0u8; LEN]).unwrap();
    let push = server.push(&exposed.remote(), buffers.get(LEN).wait().unwrap()).start().unwrap();
    assert_eq!(server.client().1.call(ECHO, &1).wait().unwrap(), 1);
    fails(buffers.get(LEN).timeout(ms(1)).wait(), ErrorKind::TimedOut, &["buffer"]);
    fails(push.wait(), ErrorKind::TimedOut, &["no progress for 100ms"]);
    assert!(buffers.try_get(LEN).unwrap().is_some());
}

#[test]
fn a_transfer_ends_with_its_request_its_timeout_or_its_cancellation() {
    let sim = Sim::new();
    let (gate, exposed) = (Gate::on(&sim.server), sim.client.expose_mut(vec![0u8; LEN]).unwrap());
    let (remote, call) = (exposed.remote(), sim.peer.call(GATED, &1).start().unwrap());
    sim.settle();
    let (request, _, _responder) = gate.take().remove(0);
    let timed = sim.server.pull(&remote, vec![1u8; LEN]).timeout(ms(5)).wait().unwrap_err();
    assert_eq!(
        (timed.error().kind(), timed.into_memory().unwrap()),
        (ErrorKind::TimedOut, vec![1; LEN])
    );
    let cancelled = sim.server.pull(&remote, vec![1u8; LEN]).start().unwrap().cancel();
    assert_eq!(cancelled.into_memory().unwrap(), vec![1; LEN]);
    let inherits = request.pull(&remote, vec![1u8; LEN]).start().unwrap();
    drop(call);
    fails(inherits.wait(), ErrorKind::Cancelled, &["pull"]);
    fails(request.push(&remote, vec![1u8; LEN]).wait(), ErrorKind::Cancelled, &["push"]);
    sim.settle();
    assert_eq!(exposed.take_back().unwrap(), vec![0; LEN]);
}

#[test]
fn borrowed_slices_can_be_exposed_for_one_call() {
    const DOUBLE: Rpc<RemoteBulk, ()> = Rpc::new("double");
    let engine = Engine::listen("sm").unwrap();
    let double = async |request: caloris::Request, remote| {
        let numbers = request.pull(&remote, vec![0.0f64; 3]).await?;
        request
            .push(&remote, numbers.iter().map(|number| number * 2.0).collect::<Vec<_>>())
            .await?;
        Ok(())
    };
    engine.handle_async(DOUBLE, double).unwrap();
    let (myself, mut numbers) = (engine.peer(engine.address().unwrap()).unwrap(), [1.0, 2.5, -4.0]);
    engine.with_exposed_mut(&mut numbers, |remote| myself.call(DOUBLE, &remote).wait()).unwrap();
    assert_eq!(numbers, [2.0, 5.0, -8.0]);
}

#[test]
fn calls_keep_flowing_while_memory_is_pinned() {
    let sim = Sim::with(Config::default().pin(true));
    let pool = sim.server.thread_pool("pinning", 0).unwrap();
    let cold = || sim.server.buffer(384 << 10).unwrap();
    let (mut in_steps, mut on_pool) =
        (sim.server.expose_mut_async(cold()), sim.server.expose_async(cold()).on(&pool));
    let mut echoes = 0;
    let exposed = loop {
        assert!((&mut on_pool).now_or_never().is_none(), "the pool has no thread yet");
        match (&mut in_steps).now_or_never() {
            Some(exposed) => break exposed.unwrap(),
            None => echoes += sim.finish(sim.peer.call(ECHO, &1)).unwrap(),
        }
    };
    assert_eq!(echoes, 2);
    let hit = sim.server.register_memory(exposed.take_back().unwrap()).on(&pool).now_or_never();
    assert!(hit.expect("a hit needs no pool").is_ok());
    std::thread::spawn(move || pool.work());
    assert_eq!(futures::executor::block_on(on_pool).unwrap().len(), 384 << 10);
    assert_eq!(
        (sim.server.cache_statistics().misses, sim.server.cache_statistics().pinned_bytes),
        (2, 768 << 10)
    );
}

#[test]
fn small_calls_pass_a_long_transfer_on_its_connection() {
    for address in ["sm", "tcp://127.0.0.1"] {
        let (server, client) = (Engine::listen(address).unwrap(), Engine::new(address).unwrap());
        server.handle(ECHO, |value| value).unwrap();
        let (peer, exposed) = (
            client.peer(server.address().unwrap()).unwrap(),
            client.expose(client.buffer(64 << 20).unwrap()).unwrap(),
        );
        let echo = || {
            let call = peer.call(ECHO, &1).start().unwrap();
            eventually(|| {
                [&server, &client].iter().for_each(|engine| _ = engine.progress(ms(0)).unwrap());
                call.has_ended()
            });
        };
        echo();
        let _pull =
            server.pull(&exposed.remote(), server.buffer(64 << 20).unwrap()).start().unwrap();
        (0..4).for_each(|_| echo());
        let traffic = server.statistics().traffic;
        assert!(
            (1..32 << 20).contains(&(traffic.read_bytes + traffic.received_bytes)),
            "{traffic:?}"
        );
    }
}

#[test]
fn a_short_pull_that_fails_leaves_none_of_its_bytes() {
    let sim = Sim::new();
    let exposed = sim.server.expose(vec![7u8; 4096]).unwrap();
    let remote = exposed.remote();
    let pull = || sim.client.pull(&remote, vec![1u8; 4]).local_offset(1).len(2);
    let late = sim.finish(pull().timeout(ms(0))).unwrap_err();
    assert_eq!(late.error().kind(), ErrorKind::TimedOut);
    for failed in [late, pull().start().unwrap().cancel()] {
        assert_eq!(failed.into_memory().unwrap(), [1, 0, 0, 1]);
    }
    assert_eq!(sim.finish(pull()).unwrap(), [1, 7, 7, 1]);
}

#[test]
fn two_threads_can_read_each_others_memory_on_the_simulated_network() {
    without_deadlock(|| {
        let (sim, mut weather) = (Sim::new(), caloris::sim::Weather::default());
        weather.remote_reads = true;
        sim.network.set_weather(weather);
        // Each exposure is read by one thread's device while the other thread pushes to it.
        let exposed = [&sim.server, &sim.client].map(|it| it.expose_mut(vec![7u8; 5000]).unwrap());
        let finished = Counter::default();
        std::thread::scope(|scope| {
            for (engine, theirs) in [&sim.client, &sim.server].into_iter().zip(&exposed) {
                let (remote, finished) = (theirs.remote(), &finished);
                scope.spawn(move || {
                    for _ in 0..3000 {
                        let push = engine.push(&remote, vec![7u8; 5000]).start().unwrap();
                        let pull = engine.pull(&remote, vec![0u8; 5000]).start().unwrap();
                        while !(push.has_ended() && pull.has_ended()) {
                            drive_or_yield(engine);
                        }
                        assert!(pull.wait().unwrap() == push.wait().unwrap());
                    }
                    finished.bump();
                    while finished.get() < 2 {
                        drive_or_yield(engine);
                    }
                });
            }
        });
    });
}

/// A wait would move the virtual clock.
fn drive_or_yield(engine: &Engine) {
    if !engine.progress(ms(0)).unwrap() {
        std::thread::yield_now();
    }
}

fn many_pulls_of_many_segments_all_end(backend: Backend) {
    const SEGMENT: usize = 32 << 10;
    let server = Server::new(&backend);
    let (engine, _) = server.client();
    let segments = || Vec::from_iter((0..12).map(|_| caloris::Buffer::from(noise(SEGMENT))));
    let exposed = [(); 32].map(|()| server.expose(segments()).unwrap());
    let pulls = exposed
        .each_ref()
        .map(|it| engine.pull(&it.remote(), vec![0u8; 12 * SEGMENT]).start().unwrap());
    assert!(pulls.into_iter().all(|pull| pull.wait().unwrap() == noise(SEGMENT).repeat(12)));
}

#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Particle {
    position: [f32; 3],
    id: u32,
}

#[test]
fn plain_structs_are_exposed_where_they_lie_or_as_a_copy_and_one_field_is_pulled() {
    let server = Server::new(&Backend::real("sm").unwrap());
    let (client, _) = server.client();
    let mut particles: Vec<_> = (0..2000).map(|id| Particle { position: [1.5; 3], id }).collect();
    let ids = || caloris::Ranges::stride(12..16, 16, 2000);
    let pull_ids =
        |remote| Ok(client.pull(&remote, vec![0u32; 2000]).remote_ranges(ids()).wait()?);
    let copy = server.expose_copy(&particles).unwrap();
    assert!(
        server.with_exposed_slices(&[&particles[..]], pull_ids).unwrap().into_iter().eq(0..2000)
    );
    let push = |remote| Ok(client.push(&remote, vec![7u32; 2000]).remote_ranges(ids()).wait()?);
    server.with_exposed_slices_mut(&mut [&mut particles[..]], push).unwrap();
    assert_eq!(particles, [Particle { position: [1.5; 3], id: 7 }; 2000]);
    assert!(pull_ids(copy.remote()).unwrap().into_iter().eq(0..2000));
}

#[test]
fn a_pull_that_has_ended_well_stays_in_memory_that_outlives_it() {
    let (sim, mut array) = (Sim::new(), vec![0u8; 10_000]);
    let exposed = sim.server.expose(vec![7u8; array.len()]).unwrap();
    // SAFETY: the array outlives the pull, and is left alone meanwhile.
    let raw = unsafe { caloris::RawMemory::new((&mut array[..]).into(), ()) };
    let pull = sim.client.pull(&exposed.remote(), raw).start().unwrap();
    sim.settle();
    assert!(pull.has_ended());
    drop(pull);
    assert!(array.iter().all(|byte| *byte == 7));
}
