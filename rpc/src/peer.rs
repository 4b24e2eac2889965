//! Another engine, as a caller sees it.

use std::fmt;
use std::sync::Arc;

use crate::protocol::Target;
use crate::{Call, EncodesAs, Engine, Result, Rpc, Value};

/// Another engine, or this one. Clones share a connection, as do peers with the same address.
#[derive(Clone)]
pub struct Peer(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub engine: Engine,
    pub target: Target,
}

impl Peer {
    pub(crate) fn new(engine: Engine, target: Target) -> Self {
        Self(Arc::new(Inner { engine, target }))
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
    #[inline]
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
    #[inline]
    pub fn notify<A: Value>(
        &self,
        rpc: Rpc<A, ()>,
        arguments: &(impl EncodesAs<A> + ?Sized),
    ) -> Call<'_, ()> {
        Call::new(self, rpc, arguments).one_way()
    }

    /// Looks its host name up afresh, so that later calls reach a server that has moved.
    ///
    /// [`Call::wait`] does so by itself when the peer is not connected; `.await` and `start` do not,
    /// since this blocks in the resolver. In a handler, run it on a pool. If it fails, the peer keeps
    /// the address that it had. For a peer without a host name it does nothing.
    pub fn resolve_again(&self) -> Result<()> {
        self.0.engine.shared.check_process()?;
        self.0.target.resolve_again(self.0.engine.shared.now())
    }

    #[inline]
    pub(crate) fn resolve_if_unconnected(&self) {
        if self.0.target.has_host_name() {
            self.resolve_if_stale();
        }
    }

    #[inline(never)]
    fn resolve_if_stale(&self) {
        let Inner { engine: Engine { shared, .. }, target } = &*self.0;
        let now = shared.now();
        if shared.check_process().is_ok()
            && !shared.lock().is_connected(target, now)
            && !target.is_fresh(now)
            && let Err(error) = target.resolve_again(now)
        {
            tracing::warn!(%error, "a peer keeps the address that it had");
        }
    }

    /// Closes the connection, and fails the calls on it. The next call connects again.
    pub fn disconnect(&self) {
        let now = self.0.engine.shared.now();
        self.0.engine.shared.lock().disconnect(&self.0.target, now);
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
        caloris_fabric::Printable(self.0.target.label()).fmt(f)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Peer({self})")
    }
}
