//! What peers share, on a clock that only the test moves. The real transports are in `testing/faults`.

use std::time::Duration;

use caloris::{Bytes, Config, Engine, ErrorKind, Peer, RemoteBulk, Request, Rpc};
use futures::FutureExt;
use futures::future::{join_all, try_join_all};

use crate::support::*;

const WRITE: Rpc<RemoteBulk, ()> = Rpc::new("write");
const MAKE: Rpc<(), Bytes> = Rpc::new("make");
const MEASURE: Rpc<Bytes, usize> = Rpc::new("measure");
const STALL: Duration = Duration::from_secs(10);
const LEN: usize = 100_000;

impl Sim {
    fn another_client(&self) -> (Engine, Peer) {
        let engine = Engine::new_with("sim", Config::default().network(&self.network)).unwrap();
        let peer = engine.peer("sim://server").unwrap();
        let greeting = peer.call(ECHO, &0).start().unwrap();
        settle(&[&engine, &self.server]);
        greeting.wait().map(|_| (engine, peer)).unwrap()
    }

    /// Lets so much time pass, or less if `is_over`, and returns how much that was.
    fn run_for(&self, span: Duration, is_over: impl Fn() -> bool) -> Duration {
        let began = self.network.now();
        self.settle();
        while !is_over() && self.network.now() - began < span {
            self.advance(ms(100));
        }
        self.network.now() - began
    }

    fn serve_writes(&self, buffers: usize) -> caloris::BufferPool {
        let pool = self.server.buffer_pool(&[(buffers, LEN)]).unwrap();
        let own = pool.clone();
        let write = async move |request: Request, data: RemoteBulk| {
            request.pull(&data, own.get(LEN).await?).await?;
            Ok(())
        };
        self.server.handle_async(WRITE, write).map(|()| pool).unwrap()
    }
}

#[test]
fn any_number_of_stopped_clients_delay_a_healthy_one_by_one_stall_timeout() {
    for buffers in [1, 16] {
        let sim = Sim::new();
        let _pool = sim.serve_writes(buffers);
        let stopped = [(); 200].map(|()| sim.another_client());
        let _writes = stopped.each_ref().map(|(engine, peer)| {
            let data = engine.expose(vec![1u8; LEN]).unwrap();
            ([(); 4].map(|()| peer.call(WRITE, &data.remote()).start().unwrap()), data)
        });
        let data = sim.client.expose(vec![1u8; LEN]).unwrap();
        let delays = [(); 3].map(|()| {
            let call = sim.peer.call(WRITE, &data.remote()).start().unwrap();
            let delay = sim.run_for(STALL * 2, || call.has_ended());
            sim.finish(call).map(|()| delay).unwrap()
        });
        // A pool that is large enough to have a reserve keeps that for it from then on.
        let delay =
            if buffers < 8 { delays.into_iter().max().unwrap() } else { delays.iter().sum() };
        assert!(delay <= STALL, "{delays:?}");
    }
}

#[test]
fn a_client_that_computes_for_a_minute_loses_neither_its_arguments_nor_its_reply() {
    let sim = Sim::new();
    let pool = sim.server.buffer_pool(&[(1, LEN)]).unwrap();
    let own = pool.clone();
    let make = move |()| own.try_get(LEN).unwrap().map(|mut it| (it.fill(7), it.into()).1).unwrap();
    sim.server.handle(MAKE, make).unwrap();
    sim.server.handle(MEASURE, |bytes| bytes.len()).unwrap();
    let (engine, peer) = sim.another_client();
    let reply = peer.call(MAKE, &()).timeout(ms(100_000)).start().unwrap();
    let length = peer.call(MEASURE, &noise(LEN)[..]).timeout(ms(100_000)).start().unwrap();
    assert!(sim.run_for(STALL * 2, || pool.statistics()[0].free == 1) <= STALL);
    pool.try_get(LEN).unwrap().unwrap().fill(0);
    sim.run_for(ms(60_000), || false);
    let worst = &sim.server.statistics().peers[0];
    assert_eq!((worst.has_stalled, worst.replaced_buffers, worst.waiting), (true, 1, 1));
    assert_eq!(worst.buffered_bytes, LEN + 8, "the room for its arguments has gone to others");
    settle(&[&engine, &sim.server]);
    assert!(reply.wait().unwrap() == vec![7u8; LEN] && length.wait().unwrap() == LEN);
    assert_eq!((sim.server.statistics().peers.len(), pool.statistics()[0].free), (0, 1));
}

#[test]
fn a_client_that_computes_once_its_fetch_has_begun_still_gets_the_reply() {
    let sim = Sim::with(Config::default().call_timeout(None));
    sim.server.handle(MAKE, |()| noise(LEN).into()).unwrap();
    sim.server.handle(MEASURE, |bytes| bytes.len()).unwrap();
    let reply = sim.peer.call(MAKE, &()).start().unwrap();
    settle(&[&sim.server]);
    // These fill the link, so the pull cannot ask for its bytes before the client stops.
    let _calls = [(); 30].map(|()| sim.peer.call(MEASURE, &noise(60_000)[..]).start().unwrap());
    settle(&[&sim.client]);
    settle(&[&sim.server]);
    sim.network.advance(STALL * 2);
    assert!(sim.finish(reply).unwrap() == noise(LEN));
}

#[test]
fn handlers_that_need_the_whole_pool_get_the_reserve_even_for_silent_clients() {
    let sim = Sim::new();
    let (pool, arrived) = (sim.server.buffer_pool(&[(16, 10)]).unwrap(), Counter::default());
    let barrier = async move |request: Request, value| {
        let _buffer = pool.get(10).await?;
        arrived.bump();
        while arrived.get() < 16 {
            request.sleep(ms(100)).await?;
        }
        Ok(value)
    };
    sim.server.handle_async(GATED, barrier).unwrap();
    let clients = [(); 16].map(|()| sim.another_client());
    let calls = clients.each_ref().map(|(_, peer)| peer.call(GATED, &1).start().unwrap());
    sim.run_for(ms(200), || false);
    assert!(calls.into_iter().all(|call| call.wait().unwrap() == 1));
}

#[test]
fn buffers_that_the_program_keeps_are_never_replaced() {
    const KEEP: Rpc<(), ()> = Rpc::new("keep");
    let sim = Sim::new();
    let (pool, (keep, kept)) =
        (sim.server.buffer_pool(&[(2, LEN)]).unwrap(), std::sync::mpsc::channel());
    let store = async move |request: Request, ()| {
        keep.send(request.engine().expose(pool.get(LEN).await?)?).map_err(caloris::Error::handler)
    };
    sim.server.handle_async(KEEP, store).unwrap();
    let (_engine, peer) = sim.another_client();
    let _calls = [(); 3].map(|()| peer.call(KEEP, &()).start().unwrap());
    sim.run_for(STALL * 3, || false);
    assert_eq!(kept.try_iter().collect::<Vec<_>>().len(), 2);
}

#[test]
fn a_call_that_times_out_says_what_it_waited_for() {
    const HOLD: Rpc<Bytes, ()> = Rpc::new("hold");
    let config = Config::default()
        .window_bytes(512 << 10)
        .max_value_bytes(2 * LEN)
        .max_buffered_bytes(2 * LEN);
    let sim = Sim::with(config);
    let (pool, _gate) = (sim.serve_writes(1), Gate::on(&sim.server));
    sim.server.handle_async(HOLD, async |request, _| request.sleep(STALL * 100).await).unwrap();
    let times_out = |call: caloris::Call<'_, ()>, says: &str| {
        let call = call.timeout(ms(1000)).start().unwrap();
        sim.run_for(ms(900), || false);
        // The server's own timer is not needed.
        sim.network.advance(ms(100));
        sim.client.progress(Duration::ZERO).unwrap();
        fails(call.now_or_never().unwrap(), ErrorKind::TimedOut, &[says]);
    };

    let (_buffer, data) = (pool.try_get(1).unwrap(), sim.client.expose(vec![1u8; LEN]).unwrap());
    times_out(sim.peer.call(WRITE, &data.remote()), "waiting for a buffer from the pool");
    times_out(sim.peer.call(HOLD, &noise(LEN)[..]), "timed out (the handler may have run)");
    let _held = sim.peer.call(HOLD, &noise(LEN)[..]).start().unwrap();
    times_out(
        sim.peer.call(HOLD, &noise(LEN)[..]),
        "waiting for room in the server's `max_buffered_bytes`",
    );
    let _flood = [(); 1100].map(|()| sim.peer.call(GATED, &0).start().unwrap());
    times_out(sim.peer.call(HOLD, &[][..]), "waiting for room in the server's `window_bytes`");
}

#[test]
fn large_calls_that_come_back_wait_for_room_and_never_deadlock() {
    const BOUNCE: Rpc<(u32, Bytes), ()> = Rpc::new("bounce");
    let config = Config::default()
        .window_bytes(128 << 10)
        .max_value_bytes(2 * LEN)
        .max_buffered_bytes(2 * LEN);
    let sim = Sim::with(config);
    let bounce = async |request: Request, (left, bytes): (u32, Bytes)| {
        let (caller, next) = (request.caller(), (left.saturating_sub(1), bytes));
        let calls =
            (0..3).filter(|_| left > 0).map(|_| request.call(&caller, BOUNCE, &next).into_future());
        try_join_all(calls).await.map(drop)
    };
    sim.client.handle_async(BOUNCE, bounce).unwrap();
    sim.server.handle_async(BOUNCE, bounce).unwrap();
    let order = (3, Bytes::from(noise(LEN)));
    let calls = join_all((0..10).map(|_| sim.peer.call(BOUNCE, &order).into_future()));
    sim.finish(calls).into_iter().for_each(Result::unwrap);
}

#[test]
fn a_stopped_server_holds_up_no_other_servers_large_replies() {
    let sim = Sim::with(Config::default().max_value_bytes(2 * LEN).max_buffered_bytes(16 * LEN));
    let stopped =
        Engine::listen_with("sim://stopped", Config::default().network(&sim.network)).unwrap();
    [&sim.server, &stopped].iter().for_each(|it| it.handle(MAKE, |()| noise(LEN).into()).unwrap());
    let peer = sim.client.peer("sim://stopped").unwrap();
    let greeting = peer.call(caloris::builtin::PING, &0).start().unwrap();
    settle(&[&sim.client, &stopped]);
    let start = |()| peer.call(MAKE, &()).timeout(STALL * 5).start().unwrap();
    let (_greeting, calls) = (greeting, [(); 30].map(start));
    settle(&[&stopped]);
    sim.settle();
    assert!(sim.client.statistics().peers[0].waiting > 10);
    assert!(sim.finish(sim.peer.call(MAKE, &())).unwrap() == noise(LEN));
    // The stalled fetches are tried again until their deadline, which these calls outlast.
    for _ in 0..10 {
        let call = sim.peer.call(MAKE, &()).start().unwrap();
        assert!(sim.run_for(STALL * 2, || call.has_ended()) <= STALL);
        assert!(call.wait().unwrap() == noise(LEN));
        sim.run_for(STALL * 7 / 10, || false);
    }
    for call in calls {
        assert_eq!(sim.finish(call).unwrap_err().kind(), ErrorKind::TimedOut);
    }
    assert_eq!(sim.client.statistics().usage.buffered_bytes, 0);
}

#[test]
fn a_flood_before_the_handlers_are_registered_fills_only_its_own_place() {
    const LATE: Rpc<u64, u64> = Rpc::new("late");
    let network = caloris::sim::Network::new(1);
    let config = Config::default().network(&network).max_queued_bytes(10_000);
    let server = Engine::listen_with("sim://server", config).unwrap();
    let clients = [100, 5].map(|count| {
        let engine = Engine::new_with("sim", Config::default().network(&network)).unwrap();
        let peer = engine.peer("sim://server").unwrap();
        let calls = join_all((0..count).map(|value| peer.call(LATE, &value).into_future()));
        for _ in 0..10 {
            // `progress` would say that the server is ready.
            server.sleep(ms(1)).wait().unwrap();
            settle(&[&engine]);
        }
        (engine, calls)
    });
    server.handle(LATE, |value| value).unwrap();
    let answered = clients.map(|(engine, calls)| {
        settle(&[&engine, &server]);
        calls.now_or_never().unwrap().iter().flatten().count()
    });
    assert_eq!(answered, [19, 5]);
}

#[test]
fn a_stopped_clients_waiters_keep_nobody_from_trying_for_a_free_buffer() {
    let sim = Sim::new();
    let (pool, (engine, peer)) = (sim.serve_writes(16), sim.another_client());
    let data = engine.expose(vec![1u8; LEN]).unwrap();
    let _writes = [(); 30].map(|()| peer.call(WRITE, &data.remote()).start().unwrap());
    sim.settle();
    assert_eq!(pool.statistics()[0].free, 2);
    assert!((0..100).all(|_| pool.try_get(LEN).unwrap().is_some()));
}

#[test]
fn leases_close_the_reserve_to_a_stopped_client_and_not_to_one_that_answers() {
    const LEND: Rpc<(), RemoteBulk> = Rpc::new("lend");
    let sim = Sim::new();
    let pool = sim.server.buffer_pool(&[(16, LEN)]).unwrap();
    let own = pool.clone();
    let lend = async move |request: Request, ()| {
        let exposed = request.engine().expose(own.get(LEN).await?)?;
        Ok((exposed.remote(), request.keep(exposed)).0)
    };
    sim.server.handle_async(LEND, lend).unwrap();
    let (engine, peer) = sim.another_client();
    let calls = [(); 16].map(|()| peer.call(LEND, &()).start().unwrap());
    sim.settle();
    assert_eq!(pool.statistics()[0].free, 2);
    sim.finish(sim.peer.call(LEND, &())).unwrap();
    sim.settle();
    settle(&[&engine, &sim.server]);
    assert!(calls.iter().all(|call| call.has_ended()) && pool.statistics()[0].free == 0);
}

#[test]
fn nested_calls_that_fill_their_windows_hold_up_no_plain_call() {
    const FAN_OUT: Rpc<(), ()> = Rpc::new("fan out");
    let sim = Sim::with(Config::default().window_bytes(128 << 10));
    let (gate, peer) = (Gate::on(&sim.server), sim.peer.clone());
    let fan_out = async move |request: Request, ()| {
        try_join_all((0..1000).map(|_| request.call(&peer, GATED, &0).into_future())).await?;
        Ok(())
    };
    sim.server
        .handle_async(FAN_OUT, async |it, ()| it.call(&it.caller(), FAN_OUT, &()).await)
        .unwrap();
    sim.client.handle_async(FAN_OUT, fan_out).unwrap();
    let _call = sim.peer.call(FAN_OUT, &()).start().unwrap();
    sim.settle();
    assert_eq!(gate.len(), (256 << 10) / 520);
    assert_eq!(sim.finish(sim.peer.call(ECHO, &1)).unwrap(), 1);
}

#[test]
fn replies_that_a_stopped_client_leaves_unread_leave_another_its_part() {
    const LATE: Rpc<(), Bytes> = Rpc::new("late");
    const MIB: usize = 1 << 20;
    let sim = Sim::with(Config::default().max_value_bytes(2 * MIB).max_buffered_bytes(32 * MIB));
    let late =
        async |request: Request, ()| request.sleep(ms(1)).await.map(|()| vec![0; MIB].into());
    sim.server.handle_async(LATE, late).unwrap();
    let (_engine, stopped) = sim.another_client();
    let _unread = [(); 40].map(|()| stopped.call(LATE, &()).start().unwrap());
    sim.run_for(ms(100), || false);
    let calls = [(); 15].map(|()| sim.peer.call(LATE, &()).start().unwrap());
    sim.run_for(ms(100), || false);
    sim.finish(try_join_all(calls)).unwrap();
}

#[test]
fn requests_that_outlive_their_callers_do_not_keep_out_the_calls_that_they_wait_for() {
    const RELAY: Rpc<(bool, Bytes), ()> = Rpc::new("relay");
    let sim = Sim::with(Config::default().max_value_bytes(LEN).max_buffered_bytes(8 * LEN));
    let (own, relayed) = (sim.server.peer("sim://server").unwrap(), Counter::default());
    let count = relayed.clone();
    let relay = async move |request: Request, (is_first, bytes)| {
        if is_first {
            request.sleep(ms(50)).await?;
            request.call(&own, RELAY, &(false, bytes)).await?;
            count.bump();
        }
        Ok(())
    };
    sim.server.handle_async(RELAY, relay).unwrap();
    let (engine, peer) = sim.another_client();
    for _ in 0..20 {
        peer.notify(RELAY, &(true, vec![0; 50_000].into())).wait().unwrap();
    }
    settle(&[&engine, &sim.server]);
    drop((peer, engine));
    sim.run_for(ms(500), || false);
    assert_eq!(relayed.get(), 20);
}
