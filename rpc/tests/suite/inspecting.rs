//! Statistics, the dump of what is in flight, and tracing.

use caloris::builtin::{INFO, SHUTDOWN};
use caloris::{Config, ErrorKind, InFlightKind, Info};

use crate::support::*;

#[test]
fn statistics_count_requests_errors_bytes_and_times() {
    let sim = Sim::new();
    let gate = Gate::on(&sim.server);
    let _calls = [1, 2, 3].map(|value| sim.peer.call(GATED, &value).start().unwrap());
    sim.settle();
    sim.advance(ms(8));
    let mut held = gate.take();
    held.pop().unwrap().2.fail("no");
    held.into_iter().for_each(|(_, value, responder)| responder.reply(&value));
    let statistics =
        Info::from_json(&sim.finish(sim.peer.call(INFO, &())).unwrap()).unwrap().statistics;
    let gated = statistics.rpcs.iter().find(|rpc| rpc.name == "gated").unwrap();
    assert_eq!([gated.count, gated.errors, gated.bytes_in, gated.bytes_out], [3, 1, 24, 16]);
    assert!(
        (8000.0..8500.0).contains(&gated.run_time.p50_us) && gated.queue_time.max_us == 0.0,
        "{gated:?}"
    );
    let text = statistics.to_prometheus();
    for line in [
        "# TYPE caloris_requests_total counter",
        "caloris_request_errors_total{rpc=\"gated\",provider=\"0\"} 1",
        "caloris_cache_hits_total 0",
    ] {
        assert!(text.lines().any(|found| found == line), "{text}");
    }
}

#[test]
fn slow_calls_show_after_any_number_of_fast_ones() {
    let sim = Sim::with(Config::default().call_statistics(true));
    let nap = async |request: caloris::Request, span| request.sleep(ms(span)).await.map(|()| 0);
    sim.server.handle_async(GATED, nap).unwrap();
    let calls = async {
        for span in std::iter::repeat_n(0, 30_000).chain([20; 200]) {
            sim.peer.call(GATED, &span).await.unwrap();
        }
    };
    caloris::simulate(&sim.network, calls).unwrap();
    let (served, made) = (sim.server.statistics(), sim.client.statistics());
    let served = served.rpcs.iter().find(|rpc| rpc.name == "gated").unwrap();
    let made = made.calls.iter().find(|rpc| rpc.name == "gated").unwrap();
    assert_eq!([made.count, made.errors, made.bytes_out], [30_200, 0, 8 * 30_200]);
    for (times, all) in [(served.run_time, &served.run_histogram), (made.time, &made.histogram)] {
        let up_to = |bound| all.buckets.iter().find(|bucket| bucket.0 == bound as f64).unwrap().1;
        assert!(times.p99_us == 20_000.0 && all.count == 30_200, "{times:?} {all:?}");
        assert!((200..264).contains(&(up_to(30_000) - up_to(10_000))), "{all:?}");
        assert!((4e6..5.3e6).contains(&all.sum_us), "{all:?}");
    }
}

#[test]
fn the_dump_names_what_is_stuck_with_its_peer_and_age() {
    let sim = Sim::new();
    let (_gate, exposed) = (Gate::on(&sim.server), sim.client.expose(noise(10_000)).unwrap());
    let _call = sim.peer.call(GATED, &1).start().unwrap();
    sim.settle();
    sim.advance(ms(500));
    let _pull = sim.server.pull(&exposed.remote(), vec![0u8; 10_000]).start().unwrap();
    let dump = [sim.client.in_flight(), sim.server.in_flight()].concat();
    let dump: Vec<_> = dump
        .iter()
        .map(|entry| (entry.kind, entry.rpc.as_deref(), &entry.peer[..], entry.age))
        .collect();
    let expected = [
        (InFlightKind::Call, Some("gated"), "sim://server", ms(500)),
        (InFlightKind::Request, Some("gated"), "sim://client", ms(500)),
        (InFlightKind::Transfer, None, "sim://client", ms(0)),
    ];
    assert_eq!(dump, expected);
    assert!(sim.client.info().to_json().contains(r#""age_us": 500000"#));
}

#[test]
fn remote_shutdown_is_off_and_info_can_be_turned_off() {
    let sim = Sim::with(Config::default().allow_info(false));
    fails(sim.finish(sim.peer.call(SHUTDOWN, &())), ErrorKind::Denied, &["allow_shutdown"]);
    fails(sim.finish(sim.peer.call(INFO, &())), ErrorKind::Denied, &["allow_info"]);
    assert_eq!(sim.finish(sim.peer.call(ECHO, &1)).unwrap(), 1);
}

#[test]
fn a_pool_keeps_its_id_when_an_older_one_goes() {
    let engine = Sim::new().server;
    let [first, _second] = [(); 2].map(|()| engine.buffer_pool(&[(1, 4096)]).unwrap());
    drop(first);
    assert_eq!(Vec::from_iter(engine.statistics().buffer_pools.iter().map(|it| it.id)), [1]);
}
