//! The events that `tracing` gets. Its subscriber is global, so this is the only test in its process.

use std::io::Read;
use std::sync::Arc;

use caloris::builtin::PING;
use caloris::{Engine, Rpc};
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
    ] {
        assert!(log.lines().any(|line| line.contains(level) && line.contains(says)), "{log}");
    }
    assert_eq!(log.matches("describes itself").count(), 3, "{log}");
}
