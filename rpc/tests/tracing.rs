//! The events that `tracing` gets. Its subscriber is global, so this is the only test in its process.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use caloris::builtin::PING;
use caloris::{Engine, Peer, Provider, Request, Rpc};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Flat {
    #[serde(flatten)]
    rest: std::ops::Range<u8>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(u8),
}

#[derive(Serialize, Deserialize)]
struct Aliased {
    #[serde(alias = "m")]
    n: u8,
}

#[derive(Serialize, Deserialize)]
struct Loose(Aliased, serde_json::Value);

/// The outer handler calls the inner one on its own pool, which works only with a second thread.
fn deadlock_a_pool(engine: &Engine, myself: &Peer) {
    for (name, threads) in [("roomy", 2), ("full", 1)] {
        let (pool, provider) =
            (engine.thread_pool(name, threads).unwrap(), Provider(threads as u16));
        while engine.statistics().thread_pools.last().unwrap().threads < threads {
            std::thread::yield_now();
        }
        let [outer, inner] = ["outer", "inner"].map(|name| Rpc::<(), bool>::new(name).at(provider));
        let timeout = Duration::from_millis(if threads == 1 { 500 } else { 30_000 });
        engine.handle_on(&pool, inner, |_, ()| Ok(true)).unwrap();
        let call_inner = move |request: Request, ()| {
            Ok(request.call(&request.caller(), inner, &()).timeout(timeout).wait().is_ok())
        };
        engine.handle_on(&pool, outer, call_inner).unwrap();
        assert_eq!(myself.call(outer, &()).wait().unwrap(), threads == 2);
    }
}

#[test]
fn calls_are_traced_and_what_cannot_work_is_a_warning() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(tracing::Level::TRACE)
        .with_writer(Arc::new(writer))
        .init();
    let engine = Engine::listen("sm").unwrap();
    engine.handle(Rpc::<Flat, ()>::new("flat"), drop).unwrap();
    engine.handle(Rpc::new("untagged").unchecked(), Untagged::Number).unwrap();
    engine.handle(Rpc::<Vec<Loose>, ()>::new("loose"), drop).unwrap();
    engine.handle(Rpc::<Aliased, ()>::new("aliased"), drop).unwrap();
    let myself = engine.peer(engine.address().unwrap()).unwrap();
    myself.notify(Rpc::<(), ()>::new("missing"), &()).wait().unwrap();
    myself.call(PING, &1).wait().unwrap();
    engine.spawn(async { panic!("a task fails") });
    deadlock_a_pool(&engine, &myself);
    let (roomy, engine) = (engine.thread_pool("roomy", 2).unwrap(), &engine);
    let nap = |engine: Engine| {
        roomy.run(move || engine.block_on(engine.sleep(Duration::from_millis(20))))
    };
    engine
        .block_on(futures::future::try_join_all([(); 4].map(|()| nap(engine.clone()))))
        .unwrap()
        .unwrap();
    let mut log = vec![0; 1 << 16];
    let len = reader.read(&mut log).unwrap();
    let log = String::from_utf8_lossy(&log[..len]);
    for (level, says) in [
        ("DEBUG", "connected"),
        ("TRACE", "serving rpc=\"caloris.ping\""),
        ("WARN", "a one-way call failed"),
        ("WARN", "`tracing::Flat` or a field of it needs an encoding that describes itself"),
        ("WARN", "`tracing::Untagged`"),
        ("WARN", "`tracing::Loose`"),
        ("ERROR", "a task panicked: a task fails"),
        ("WARN", "all of a pool's workers wait on calls while requests queue"),
    ] {
        assert!(log.lines().any(|line| line.contains(level) && line.contains(says)), "{log}");
    }
    assert_eq!(log.matches("describes itself").count(), 3, "{log}");
    assert!(log.matches("requests queue").count() == 1 && !log.contains("\"roomy\""), "{log}");
}
