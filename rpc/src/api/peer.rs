//! Another engine, as a caller sees it.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::raw::CallSettings;
use crate::shard::{Shard, Target};
use crate::{Call, EncodesAs, Engine, PeerId, Result, Retry, Rpc, Value};

/// Another engine, or this one. Clones share a connection, as do peers with the same address.
#[derive(Clone)]
pub struct Peer(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    engine: Engine,
    target: Arc<Target>,
    /// For each shard that has called it.
    on_shards: Box<[OnceLock<Arc<PeerOnShard>>]>,
    settings: Option<Arc<CallSettings>>,
}

/// What a call in flight holds of its peer. Each shard has its own, to count references apart.
#[repr(align(128))]
pub(crate) struct PeerOnShard {
    engine: Engine,
    pub target: Arc<Target>,
}

impl PeerOnShard {
    pub fn shard(&self) -> &Arc<Shard> {
        &self.engine.shard
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn resolve_if_unconnected(&self) {
        let (node, target) = (self.engine.node(), &self.target);
        if target.has_host_name()
            && node.check_process().is_ok()
            && let now = node.now()
            && !self.shard().lock().is_connected(target, now)
            && !target.is_fresh(now)
            && let Err(error) = target.resolve_again(now)
        {
            tracing::warn!(%error, "a peer keeps the address that it had");
        }
    }
}

impl Peer {
    pub(super) fn new(engine: Engine, target: Target) -> Self {
        let on_shards = (0..engine.node().shard_count).map(|_| OnceLock::new()).collect();
        Self(Arc::new(Inner { engine, target: Arc::new(target), on_shards, settings: None }))
    }

    /// The same peer, whose calls all have this [metadata](Call::metadata) too.
    #[must_use]
    pub fn with_metadata(&self, key: &str, value: &str) -> Self {
        self.with(|settings| settings.metadata.set(key, value))
    }

    /// The same peer, whose calls are all [repeated](Call::retry) as `policy` says.
    #[must_use]
    pub fn with_retry(&self, policy: Retry) -> Self {
        self.with(|settings| settings.retry = Some(policy))
    }

    fn with(&self, change: impl FnOnce(&mut CallSettings)) -> Self {
        let mut inner = Inner::clone(&self.0);
        change(Arc::make_mut(inner.settings.get_or_insert_default()));
        Self(Arc::new(inner))
    }

    #[inline]
    pub(super) fn settings(&self) -> Option<&Arc<CallSettings>> {
        self.0.settings.as_ref()
    }

    /// Whether a connection to it is open, as far as this side knows. It does not drive the engine.
    pub fn is_connected(&self) -> bool {
        let Inner { engine, target, .. } = &*self.0;
        engine.node().check_process().is_ok()
            && engine.shards().any(|shard| target.connected_id(&shard).is_some())
    }

    /// The engine that its calls go through.
    #[inline]
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// Which life of which engine it is, as in [`Request::caller_id`](crate::Request::caller_id).
    /// For one that was named by its address, that is known only while it is connected.
    pub fn id(&self) -> Option<PeerId> {
        let Inner { engine, target, .. } = &*self.0;
        engine.node().check_process().ok()?;
        target.id.or_else(|| engine.shards().find_map(|shard| target.connected_id(&shard)))
    }

    /// The bytes of messages that wait here until the peer reads those before them. If this process
    /// ends, they are lost; a [`PING`](crate::builtin::PING) is answered only once they have arrived.
    pub fn unsent_bytes(&self) -> usize {
        let PeerOnShard { engine, target } = &**self.for_this_thread();
        engine.shard.unsent_bytes(target.last_link(engine.shard.index))
    }

    /// The peer on the shard that this thread's calls to it go through.
    #[inline]
    pub(super) fn for_this_thread(&self) -> &Arc<PeerOnShard> {
        match &*self.0.on_shards {
            [only] if let Some(peer) = only.get() => peer,
            _ => self.choose_shard(),
        }
    }

    #[inline(never)]
    fn choose_shard(&self) -> &Arc<PeerOnShard> {
        let Inner { engine, target, on_shards, .. } = &*self.0;
        let index = match target.id {
            // It may not listen, so it has to be reached where it is connected.
            Some(id) => engine.shard.index_for_peer(id),
            None => engine.shard.index_for_this_thread(),
        };
        on_shards[index].get_or_init(|| {
            Arc::new(PeerOnShard { engine: engine.on_shard(index), target: Arc::clone(target) })
        })
    }

    /// Encodes a call. Nothing is sent before its `wait`, `.await` or `start`.
    ///
    /// ```
    /// # let engine = caloris::Engine::listen("sm")?;
    /// # let peer = engine.peer(engine.address().unwrap())?;
    /// use caloris::builtin::PING;
    ///
    /// let later = peer.call(PING, &1).timeout(std::time::Duration::from_secs(5)).start()?;
    /// assert_eq!(peer.call(PING, &2).wait()?, 2);
    /// assert_eq!(engine.block_on(async { later.await })??, 1);
    /// # engine.shutdown().wait()?;
    /// # Ok::<(), caloris::Error>(())
    /// ```
    #[inline(always)]
    pub fn call<A: Value, R: Value>(
        &self,
        rpc: Rpc<A, R>,
        arguments: &(impl EncodesAs<A> + ?Sized),
    ) -> Call<'_, R> {
        Call::new(self, rpc, arguments)
    }

    /// Encodes a one-way call, which ends once it is sent and does not wait for the handler.
    ///
    /// If the peer then cannot run it, this side logs a warning. [`Engine::shutdown`] waits until
    /// all one-way calls have run.
    pub fn notify<A: Value>(
        &self,
        rpc: Rpc<A, ()>,
        arguments: &(impl EncodesAs<A> + ?Sized),
    ) -> Call<'_, ()> {
        Call::of(Call::new(self, rpc, arguments).raw.one_way())
    }

    /// Looks its host name up afresh, so that later calls reach a server that has moved.
    ///
    /// [`Call::wait`] does so by itself when the peer is not connected; `.await` and `start` do not,
    /// since this blocks in the resolver. In a handler, run it on a pool. If it fails, the peer keeps
    /// the address that it had. For a peer without a host name it does nothing.
    pub fn resolve_again(&self) -> Result<()> {
        self.engine().node().check_process()?;
        self.0.target.resolve_again(self.engine().node().now())
    }

    /// Closes the connection, and fails the calls on it. The next call connects again.
    pub fn disconnect(&self) {
        self.engine().shards().for_each(|shard| self.0.target.disconnect(&shard));
    }
}

/// Peers are equal if their addresses are, as first resolved; callers that do not listen, if they are
/// the same engine.
impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.0.target.identity() == other.0.target.identity()
    }
}

impl Eq for Peer {}

impl std::hash::Hash for Peer {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.target.identity().hash(state);
    }
}

/// Its address or, for a caller that does not listen, where it connected from.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.target.fmt(f)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({self})")
    }
}
