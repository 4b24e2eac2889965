//! The events that `tracing` gets. Its subscriber is global, so this is the only test in its process.

use std::io::Read;
use std::sync::Arc;

use caloris::builtin::PING;
use caloris::{Engine, Rpc};

#[test]
fn calls_are_traced_and_a_lost_one_way_call_is_a_warning() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(tracing::Level::TRACE)
        .with_writer(Arc::new(writer))
        .init();
    let engine = Engine::listen("sm").unwrap();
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
    ] {
        assert!(log.lines().any(|line| line.contains(level) && line.contains(says)), "{log}");
    }
}
