//! An engine starts no thread and installs no signal handler. This is the only test in its process.

use caloris::{Bytes, Engine, RemoteBulk, Rpc};
use caloris_testing::backends::Backend;

fn threads_and_signals() -> (usize, Vec<String>) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let signals =
        status.lines().filter(|line| line.starts_with("SigCgt") || line.starts_with("SigIgn"));
    (std::fs::read_dir("/proc/self/task").unwrap().count(), signals.map(str::to_owned).collect())
}

#[test]
fn threads_start_only_when_they_are_asked_for() {
    const PULL: Rpc<RemoteBulk, Bytes> = Rpc::new("pull");
    let before = threads_and_signals();
    let providers = ["ofi+tcp://127.0.0.1", "ofi+shm", "ofi+udp://127.0.0.1"]
        .into_iter()
        .filter_map(Backend::libfabric);
    for address in ["sm".into(), "tcp://localhost".into()]
        .into_iter()
        .chain(providers.map(|backend| backend.address))
    {
        let engine = Engine::listen(&address).unwrap();
        let (buffers, _lent_pool) =
            (engine.buffer_pool(&[(1, 1 << 20)]).unwrap(), engine.thread_pool("lent", 0).unwrap());
        let pull = async move |request: caloris::Request, remote| {
            Ok(Bytes::from(request.pull(&remote, buffers.get(1 << 20).await?).await?))
        };
        engine.handle_async(PULL, pull).unwrap();
        let exposed = engine.expose(vec![7u8; 1 << 20]).unwrap();
        let myself = engine.peer(engine.address().unwrap()).unwrap();
        assert!(myself.call(PULL, &exposed.remote()).wait().unwrap() == *exposed);
        assert_eq!(threads_and_signals(), before);
        engine.shutdown().wait().unwrap();
    }
    let engine = Engine::new("sm").unwrap();
    engine.thread_pool("asked-for", 3).unwrap();
    assert_eq!(threads_and_signals().0, before.0 + 3);
}
