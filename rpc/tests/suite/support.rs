//! What the tests share.

use std::fmt::Debug;
use std::ops::Deref;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use caloris::sim::Network;
use caloris::{Config, Engine, Error, ErrorKind, Peer, Request, Responder, Rpc};
use futures::FutureExt;

use crate::backends::Backend;

pub const ECHO: Rpc<u64, u64> = Rpc::new("echo");
pub const GATED: Rpc<u64, u64> = Rpc::new("gated");

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// With `CALORIS_TEST_SHARDS`, the servers and clients of all tests get so many.
fn sharded(config: Config) -> Config {
    match std::env::var("CALORIS_TEST_SHARDS") {
        Ok(count) => config.shards(count.parse().unwrap()),
        Err(_) => config,
    }
}

/// An engine that echoes, served by a thread until this is dropped.
pub struct Server {
    engine: Engine,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn new(backend: &Backend) -> Self {
        Self::with(backend, Config::default())
    }

    pub fn with(backend: &Backend, config: Config) -> Self {
        let config = sharded(config).shutdown_timeout(ms(200));
        let engine = Engine::listen_with(&backend.address, config).unwrap();
        engine.handle(ECHO, |value| value).unwrap();
        Self::serving(engine)
    }

    pub fn serving(engine: Engine) -> Self {
        let served = engine.clone();
        Self { engine, thread: Some(std::thread::spawn(move || served.serve().unwrap())) }
    }

    /// A new engine, and this server as its peer.
    pub fn client(&self) -> (Engine, Peer) {
        self.client_with(Config::default())
    }

    pub fn client_with(&self, config: Config) -> (Engine, Peer) {
        let engine = Engine::new_with(self.address().unwrap(), sharded(config)).unwrap();
        let peer = engine.peer(self.address().unwrap()).unwrap();
        (engine, peer)
    }
}

impl Deref for Server {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.engine.shutdown();
        if !std::thread::panicking() {
            self.thread.take().unwrap().join().unwrap();
        }
    }
}

type Held = (Request, u64, Responder<u64>);

/// Holds the requests for [`GATED`] until the test answers them.
#[derive(Clone)]
pub struct Gate(Arc<Mutex<Vec<Held>>>);

impl Gate {
    pub fn on(engine: &Engine) -> Self {
        let gate = Self(Arc::default());
        let held = Arc::clone(&gate.0);
        engine
            .handle_deferred(GATED, move |request, value, responder| {
                held.lock().unwrap().push((request, value, responder))
            })
            .unwrap();
        gate
    }

    pub fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn take(&self) -> Vec<Held> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    pub fn open(&self) {
        self.take().into_iter().for_each(|(_, value, responder)| responder.reply(&value));
    }
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    pub fn bump(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// Two engines on a flawless simulated network, and a clock that only the test moves.
pub struct Sim {
    pub network: Network,
    pub client: Engine,
    pub server: Engine,
    pub peer: Peer,
}

impl Sim {
    pub fn new() -> Self {
        Self::with(Config::default())
    }

    pub fn with(config: Config) -> Self {
        let network = Network::new(1);
        let listen =
            |address| Engine::listen_with(address, config.clone().network(&network)).unwrap();
        let (client, server) = (listen("sim://client"), listen("sim://server"));
        server.handle(ECHO, |value| value).unwrap();
        let sim = Self { peer: client.peer("sim://server").unwrap(), network, client, server };
        sim.finish(sim.peer.call(ECHO, &0)).unwrap();
        sim
    }

    pub fn settle(&self) {
        settle(&[&self.client, &self.server]);
    }

    pub fn advance(&self, span: Duration) {
        self.network.advance(span);
        self.settle();
    }

    /// The result of something that needs no time.
    pub fn finish<F: IntoFuture>(&self, future: F) -> F::Output {
        self.finish_if_ready(future).expect("it has ended")
    }

    pub fn finish_if_ready<F: IntoFuture>(&self, future: F) -> Option<F::Output> {
        let future = future.into_future();
        self.settle();
        future.now_or_never()
    }
}

/// Drives the engines until none has anything to do.
pub fn settle(engines: &[&Engine]) {
    let round = || engines.iter().filter(|engine| engine.progress(Duration::ZERO).unwrap()).count();
    while round() + round() > 0 {}
}

/// Drives `engine` until the condition holds.
pub fn drive_until(engine: &Engine, mut holds: impl FnMut() -> bool) {
    eventually(|| {
        engine.progress(ms(1)).unwrap();
        holds()
    });
}

pub fn eventually(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::yield_now();
    }
}

/// Runs `test` on another thread, so that a deadlock fails it instead of hanging the suite.
pub fn without_deadlock(test: impl FnOnce() + Send + 'static) {
    let (running, ended) = std::sync::mpsc::channel::<()>();
    let thread = std::thread::spawn(move || (test(), running).0);
    let outcome = ended.recv_timeout(Duration::from_secs(120));
    assert_eq!(outcome, Err(std::sync::mpsc::RecvTimeoutError::Disconnected), "it hangs");
    thread.join().unwrap();
}

/// The error, which must be of that kind and say all those things.
#[track_caller]
pub fn fails<T: Debug>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    says: &[&str],
) -> Error {
    let error = result.map_err(Into::into).unwrap_err();
    assert!(
        error.kind() == kind && says.iter().all(|part| error.to_string().contains(part)),
        "{error:?}"
    );
    error
}

pub fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
