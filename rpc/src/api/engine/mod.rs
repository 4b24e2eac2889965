//! The engine: a node and its shards, as a user holds them.

mod drive;
mod group;
mod hooks;
mod publish;
mod shutdown;
mod simulate;
mod sleep;
#[cfg(feature = "tokio")]
mod tokio;

use std::fmt;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use caloris_fabric::{Address, Endpoint};

pub use self::group::EngineGroup;
pub use self::hooks::Hook;
pub use self::shutdown::Shutdown;
pub use self::simulate::simulate;
pub use self::sleep::Sleep;
use super::stream::Streams;
use crate::node::Node;
use crate::shard::{Batch, Shard, Target};
use crate::{
    Config, Error, ErrorKind, Peer, PeerId, Result, ThreadPool, ThreadPoolConfig, TransportInfo,
};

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
    /// Any one of its shards. That of a request's handle is the request's.
    pub(crate) shard: Arc<Shard>,
    /// Absent from the handles that the engine itself holds, or it could never be dropped.
    owner: Option<Arc<Owner>>,
}

struct Owner(Box<[Arc<Shard>]>);

/// What all handles to an engine share, besides its node.
pub(super) struct Common {
    pub config: Config,
    pub streams: Streams,
    /// With several shards, a descriptor that is readable when any of theirs is.
    any_bell: Option<OwnedFd>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        match self.0[0].node.domain.has_forked() {
            true => self.0.iter().for_each(Shard::disown),
            false => Engine::unowned(&self.0[0]).close(),
        }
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
        let endpoints = endpoint.into_shards(config.shards)?;
        let (settings, budgets) = (config.for_node(), config.for_bulk());
        let any_bell = drive::join_bells(&endpoints)?;
        let common = Box::new(Common { config, streams: Streams::default(), any_bell });
        let shards = Shard::new_set(Node::new(&endpoints, settings, budgets, common), endpoints);
        let engine = Self { shard: Arc::clone(&shards[0]), owner: Some(Arc::new(Owner(shards))) };
        crate::builtin::register(&engine)?;
        engine.node().settings.network.iter().for_each(|it| simulate::join(it, &engine));
        for (name, pool) in &engine.common().config.thread_pools {
            engine.thread_pool(name, pool.clone())?;
        }
        if engine.common().config.progress_thread {
            engine.start_drivers()?;
        }
        Ok(engine)
    }

    /// A handle that does not keep the engine open.
    #[inline]
    pub(super) fn unowned(shard: &Arc<Shard>) -> Self {
        Self { shard: Arc::clone(shard), owner: None }
    }

    pub(super) fn on_shard(&self, index: usize) -> Self {
        Self { shard: self.shard.at(index).into_owned(), owner: self.owner.clone() }
    }

    #[inline]
    pub(crate) fn node(&self) -> &Node {
        &self.shard.node
    }

    pub(super) fn shards(&self) -> impl Iterator<Item = Arc<Shard>> {
        self.shard.all()
    }

    pub(super) fn common(&self) -> &Common {
        self.node().extension.downcast_ref().expect("the engine put it there")
    }

    /// The longest arguments or reply that it sends or takes, for [`raw::Payload`](crate::raw::Payload).
    #[inline]
    pub fn max_value_bytes(&self) -> usize {
        self.node().settings.limits.max_value
    }

    /// The address that peers can use, if it listens.
    pub fn address(&self) -> Option<&str> {
        self.node().address.as_deref()
    }

    /// What its peers know it by, as in [`Request::caller_id`](crate::Request::caller_id).
    pub fn id(&self) -> PeerId {
        self.node().domain.id()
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
        let (node, mut config) = (self.node(), self.common().config.clone());
        config.thread_pools = node.pools.all().iter().filter_map(ThreadPool::config).collect();
        config.progress_thread(node.has_progress_threads()).shards(node.shard_count)
    }

    /// The pool of that name. If the configuration or an earlier call has not made it, it is made
    /// as `config` says, which may be just a number of threads, and those are started.
    pub fn thread_pool(
        &self,
        name: &str,
        config: impl Into<ThreadPoolConfig>,
    ) -> Result<ThreadPool> {
        let Config { spawner, wait_strategy, .. } = &self.common().config;
        let Node { pools, shares, .. } = self.node();
        pools.find_or_start(name, config.into(), spawner, *wait_strategy, &shares.monitor)
    }

    /// The transports that it was created with, and what they do to the process.
    pub fn transports(&self) -> Vec<TransportInfo> {
        self.shard.lock().io.endpoint.transports().to_vec()
    }

    /// The peer at `address`. It is connected on first use, and again after it has restarted.
    ///
    /// Fails if the address is malformed or does not resolve. Blocks only to resolve a host name,
    /// which a blocking call does afresh whenever the peer is not connected.
    pub fn peer(&self, address: &str) -> Result<Peer> {
        let (address, node) = (Address::of_peer(address)?, self.node());
        Ok(Peer::new(self.clone(), Target::at(address, node.shard_count, node.now())?))
    }

    /// Runs `calls`, and sends all the calls that it starts together, when it returns.
    pub fn batch<T>(&self, calls: impl FnOnce() -> T) -> T {
        let shard = self.shard.for_this_thread();
        let _batch = Batch::begin(&shard);
        calls()
    }

    /// Runs `future` on whichever thread drives the engine, until it ends or the engine closes.
    ///
    /// It must not block. A panic ends only that future.
    pub fn spawn(&self, future: impl Future<Output = ()> + Send + 'static) {
        self.shard.for_this_thread().tasks.spawn(future);
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("address", &self.address()).finish_non_exhaustive()
    }
}
