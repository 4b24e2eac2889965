//! The engine: the protocol behind one lock, and the threads that take turns to drive it.

mod blocking;
mod driver;
mod group;
mod hooks;
mod operation;
mod patience;
mod publish;
mod seat;
mod shared;
mod shutdown;
mod signal;
mod sleep;
mod tasks;
#[cfg(feature = "tokio")]
mod tokio;
mod turn;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use caloris_fabric::{Address, Endpoint};

pub use self::group::EngineGroup;
pub use self::hooks::Hook;
pub(crate) use self::operation::Operation;
pub(crate) use self::shared::Shared;
pub use self::shutdown::Shutdown;
pub use self::sleep::Sleep;
pub(crate) use self::turn::{check_may_block, is_worker, never_drive_on_this_thread};
use crate::protocol::Target;
use crate::{Config, Error, ErrorKind, Peer, PeerId, Result, ThreadPool, TransportInfo};

/// What `signal` is built on, in one place so that loom can stand in for it.
mod sync {
    pub use std::sync::atomic::AtomicU8;

    pub use caloris_fabric::Bell;
    pub use crossbeam::sync::{Parker, Unparker};
    pub use parking_lot::Mutex;
}

/// One party in a system of RPCs: it calls peers, serves their calls, and transfers bulk data.
///
/// It starts no thread. Work happens while some thread is in [`serve`](Self::serve),
/// [`progress`](Self::progress), [`block_on`](Self::block_on) or a `wait`. Clones refer to the
/// same engine. Dropping the last clone and the last [`Peer`] closes it at once, and
/// [`shutdown`](Self::shutdown) is the gentle way. A handler that captures either keeps the engine
/// open until a shutdown; what comes from a [`Request`](crate::Request) does not.
///
/// ```
/// const SUM: caloris::Rpc<(i32, i32), i32> = caloris::Rpc::new("sum");
///
/// let engine = caloris::Engine::listen("tcp://127.0.0.1")?;
/// engine.handle(SUM, |(a, b)| a + b)?;
/// let myself = engine.peer(engine.address().unwrap())?;
/// assert_eq!(myself.call(SUM, &(2, 3)).wait()?, 5);
/// # engine.shutdown().wait()?;
/// # Ok::<(), caloris::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine {
    pub(crate) shared: Arc<Shared>,
    /// Absent from the handles that the engine itself holds, or it could never be dropped.
    owner: Option<Arc<Owner>>,
}

struct Owner(Arc<Shared>);

impl Drop for Owner {
    fn drop(&mut self) {
        if self.0.domain.has_forked() { self.0.disown() } else { self.0.close() }
    }
}

impl Engine {
    /// An engine that does not listen, for a transport such as `"sm"` or `"tcp"`.
    ///
    /// A peer's whole address will do too. Its peers can call it back over the connections that it
    /// opens. Blocks only to read `key_file` and to open libfabric, and fails if that does.
    pub fn new(transport: &str) -> Result<Self> {
        Self::new_with(transport, Config::default())
    }

    /// An engine that listens at `address`: `sm`, `sm://NAME`, `tcp://HOST[:PORT]`,
    /// `ofi+PROVIDER://…`, or several of them joined by `#`.
    ///
    /// Fails if the address is malformed or taken. Blocks as [`Engine::new`] does, to resolve a
    /// host name, and for at most 5 s while a child process holds the `sm` name of a closed engine.
    pub fn listen(address: &str) -> Result<Self> {
        Self::listen_with(address, Config::default())
    }

    /// Like [`Engine::new`], with other settings.
    pub fn new_with(transport: &str, config: Config) -> Result<Self> {
        config.check()?;
        Self::around(Endpoint::new(&Address::of_peer(transport)?, config.for_fabric()?)?, config)
    }

    /// Like [`Engine::listen`], with other settings.
    pub fn listen_with(address: &str, config: Config) -> Result<Self> {
        config.check()?;
        let address: Address = address.parse()?;
        let address = if config.auto_sm { address.with_sm() } else { address };
        Self::around(Endpoint::listen(&address, config.for_fabric()?)?, config)
    }

    fn around(endpoint: Endpoint, config: Config) -> Result<Self> {
        let shared = Arc::new(Shared::new(endpoint, config));
        let engine = Self { owner: Some(Arc::new(Owner(Arc::clone(&shared)))), shared };
        crate::builtin::register(&engine)?;
        for (name, pool) in &engine.shared.config.thread_pools {
            engine.thread_pool(name, pool.clone())?;
        }
        if engine.shared.config.progress_thread {
            engine.start_driver()?;
        }
        Ok(engine)
    }

    /// A handle that does not keep the engine open.
    #[inline]
    pub(crate) fn unowned(shared: &Arc<Shared>) -> Self {
        Self { shared: Arc::clone(shared), owner: None }
    }

    /// The address that peers can use, if it listens.
    pub fn address(&self) -> Option<&str> {
        self.shared.address.as_deref()
    }

    /// What its peers know it by, as in [`Request::caller_id`](crate::Request::caller_id).
    pub fn id(&self) -> PeerId {
        self.shared.domain.id()
    }

    /// Writes the address to a file, so that a reader finds all of it or no file. Blocks.
    ///
    /// [`Engine::peer`] takes the file's text as it is. The file stays when the engine ends. A
    /// symbolic link is followed, and a pipe, a device or `/dev/stdout` gets one more line.
    pub fn publish_address(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, address) = (path.as_ref(), self.address());
        let address = address
            .ok_or_else(|| Error::new(ErrorKind::InvalidAddress, "the engine does not listen"))?;
        let draft_name = format!(".caloris-{:?}", self.id());
        publish::write_whole(path, &draft_name, &format!("{address}\n")).map_err(|cause| {
            Error::from(cause).during(format_args!("writing the address to {}", path.display()))
        })
    }

    /// The settings in effect, with the pools and the progress thread that were added later.
    pub fn config(&self) -> Config {
        let mut config =
            self.shared.config.clone().progress_thread(self.shared.has_progress_thread());
        config.thread_pools =
            self.shared.pools.lock().iter().filter_map(ThreadPool::config).collect();
        config
    }

    /// The transports that it was created with, and what they do to the process.
    pub fn transports(&self) -> Vec<TransportInfo> {
        self.shared.lock().endpoint.transports().to_vec()
    }

    /// The peer at `address`. It is connected on first use, and again after it has restarted.
    ///
    /// Fails if the address is malformed or does not resolve. Blocks only to resolve a host name,
    /// which a blocking call does afresh whenever the peer is not connected.
    pub fn peer(&self, address: &str) -> Result<Peer> {
        Ok(Peer::new(self.clone(), Target::at(Address::of_peer(address)?, self.shared.now())?))
    }

    /// Runs `calls`, and sends all the calls that it starts together, when it returns.
    pub fn batch<T>(&self, calls: impl FnOnce() -> T) -> T {
        let _batch = turn::Batch::begin(&self.shared);
        calls()
    }

    /// Runs `future` on whichever thread drives the engine, until it ends or the engine closes.
    ///
    /// It must not block. A panic ends only that future.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.shared.tasks.spawn(future);
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("address", &self.address()).finish_non_exhaustive()
    }
}
