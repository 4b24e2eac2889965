//! What a handler knows of its call, and the work that it does on that call's behalf.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::api::stream::Pipe;
use crate::shard::{RequestState, Shard, Target};
use crate::{
    BufferPool, Call, Credentials, EncodesAs, Engine, Memory, MemoryMut, Peer, PeerId, Provider,
    PullChunks, PushChunks, Remote, RemoteBulk, Rpc, Sleep, Transfer, Value,
};

/// The call that a handler is serving.
///
/// Calls, transfers and timers that are made through it inherit its deadline, and fail when it is
/// cancelled; only a one-way call that has begun goes on. Calls pass its metadata on. The handler is never stopped half-way.
#[derive(Clone)]
pub struct Request {
    engine: Engine,
    pub(crate) state: Arc<RequestState>,
}

impl Request {
    #[inline]
    pub(crate) fn new(shard: &Arc<Shard>, state: &Arc<RequestState>) -> Self {
        Self { engine: Engine::unowned(shard), state: Arc::clone(state) }
    }

    /// The engine that serves it.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The caller, which can be called back even if it does not listen.
    pub fn caller(&self) -> Peer {
        Peer::new(
            self.engine.clone(),
            Target::caller(&self.state.caller.peer, self.state.envelope.link, &self.engine.shard),
        )
    }

    /// Which life of which engine the caller is: a key for what a service keeps for it.
    pub fn caller_id(&self) -> PeerId {
        self.state.caller.peer.id
    }

    /// The name of its RPC.
    pub fn rpc(&self) -> &str {
        self.state.name().0
    }

    /// The provider that it is for.
    pub fn provider(&self) -> Provider {
        self.state.name().1
    }

    /// The value that its [metadata](Call::metadata) has for `key`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.state.context.as_ref()?.metadata.get(key)
    }

    /// All its metadata, as keys and values.
    pub fn all_metadata(&self) -> impl Iterator<Item = (&str, &str)> {
        self.state.context.iter().flat_map(|context| context.metadata.iter())
    }

    /// The `T` that an [interceptor](Engine::intercept) has returned for it.
    pub fn attachment<T: Any>(&self) -> Option<&T> {
        self.state.context.as_ref()?.attachment()
    }

    /// The caller's process and user, as the kernel says. Only on `sm`.
    pub fn credentials(&self) -> Option<Credentials> {
        self.state.caller.peer.credentials
    }

    /// Whether it is a [one-way call](Peer::notify), whose reply is dropped.
    pub fn is_one_way(&self) -> bool {
        self.state.envelope.is_one_way
    }

    /// Like [`Peer::unsent_bytes`], on the connection that the reply takes.
    pub fn unsent_bytes(&self) -> usize {
        self.engine.shard.unsent_bytes(self.state.envelope.link)
    }

    /// The time until the caller's deadline, or `None` if it has none.
    ///
    /// Give calls to others a little less, and there is time left to report which of them failed.
    #[doc(alias = "deadline")]
    pub fn time_left(&self) -> Option<Duration> {
        self.state.envelope.deadline.left(self.engine.node().now())
    }

    /// Whether the caller has given up, timed out or gone.
    pub fn is_cancelled(&self) -> bool {
        self.state.is_cancelled() || self.time_left() == Some(Duration::ZERO)
    }

    /// Ready once the request [is cancelled](Self::is_cancelled).
    pub async fn cancelled(&self) {
        let _ =
            Sleep::until(&self.engine.shard, self.state.envelope.deadline, Some(&self.state)).await;
    }

    /// Like [`Engine::sleep`], but it fails at the deadline, or as soon as the caller gives up.
    pub fn sleep(&self, span: Duration) -> Sleep {
        Sleep::until(&self.engine.shard, self.engine.node().now() + span, Some(&self.state))
    }

    /// Like [`Peer::call`]. With a peer of another engine, it inherits only the deadline.
    ///
    /// It waits for room only among calls that are nested as deeply, so it cannot deadlock on that.
    /// From the fourth level on, and towards a peer of release 0.1.0, it draws on a reserve instead,
    /// and fails as [`Overloaded`](crate::ErrorKind::Overloaded) if that is used up.
    pub fn call<'a, A: Value, R: Value>(
        &'a self,
        peer: &'a Peer,
        rpc: Rpc<A, R>,
        arguments: &(impl EncodesAs<A> + ?Sized),
    ) -> Call<'a, R> {
        peer.call(rpc, arguments).within(self)
    }

    /// Like [`Engine::pull`].
    pub fn pull<'a, M: MemoryMut>(&'a self, from: &'a RemoteBulk, into: M) -> Transfer<'a, M> {
        self.engine.pull(from, into).within(self)
    }

    /// Like [`Engine::push`].
    pub fn push<'a, M: Memory>(&'a self, to: &'a RemoteBulk, from: M) -> Transfer<'a, M> {
        self.engine.push(to, from).within(self)
    }

    /// Like [`Engine::pull_chunks`].
    pub fn pull_chunks(&self, from: &impl Remote, pool: &BufferPool) -> PullChunks {
        PullChunks::new(Pipe::new(&self.engine, Some(self), from, pool))
    }

    /// Like [`Engine::push_chunks`].
    pub fn push_chunks(&self, to: &impl Remote, pool: &BufferPool) -> PushChunks {
        PushChunks::new(Pipe::new(&self.engine, Some(self), to, pool))
    }

    /// Keeps an exposure, or anything else, until the caller has dropped every descriptor in the
    /// reply, or has gone. That is how a reply lends memory.
    pub fn keep(&self, exposure: impl Send + 'static) {
        self.state.lend(Box::new(exposure));
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut request = f.debug_struct("Request");
        request
            .field("caller", &self.state.caller.peer.label)
            .field("time_left", &self.time_left())
            .finish()
    }
}
