//! A call, before it is sent and while it is in flight.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::attempts::{Attempts, Candidate};
use super::{Opening, Payload, Reply, Rpc};
use crate::api::builtin::STREAM_TURN;
use crate::api::peer::PeerOnShard;
use crate::node::{begin_waiting_for_call, check_may_block, end_waiting_for_call, is_worker};
use crate::protocol::Admission;
use crate::shard::{self, CallRequest, Operation, RequestState};
use crate::wire::{Metadata, Name, Options};
use crate::{Error, ErrorKind, Peer, Request, Result, Retry};

/// A call that has not been sent. Its methods are those of the typed [`crate::Call`].
#[must_use = "nothing is sent before `wait`, `.await` or `start`"]
pub struct Call<'a> {
    peer: &'a Peer,
    rpc: Rpc,
    arguments: Result<Payload>,
    /// `None` is the default: the request's deadline, or else the engine's setting.
    timeout: Option<Option<Duration>>,
    parent: Option<&'a Arc<RequestState>>,
    is_one_way: bool,
    /// They start as its peer's.
    settings: Option<Arc<CallSettings>>,
}

/// What few calls have.
#[derive(Clone, Default)]
pub(crate) struct CallSettings {
    pub metadata: Metadata,
    pub retry: Option<Retry>,
}

/// A call in flight. Dropping it cancels the call, unless it is a one-way call that was started.
#[must_use = "dropping it cancels the call"]
pub struct PendingCall {
    operation: Operation<Callee>,
    name: Name,
}

struct Callee(Arc<PeerOnShard>);

impl AsRef<shard::Shard> for Callee {
    fn as_ref(&self) -> &shard::Shard {
        self.0.shard()
    }
}

impl Peer {
    /// Like [`Peer::call`], with a name and bytes; see [`raw`](crate::raw).
    pub fn call_raw(&self, rpc: &Rpc, arguments: impl Into<Payload>) -> Call<'_> {
        Call::new(self, rpc.clone(), Ok(arguments.into()))
    }
}

impl<'a> Call<'a> {
    /// Like [`Peer::call_raw`]. If there are no `arguments`, the call fails with that error.
    #[inline]
    pub fn new(peer: &'a Peer, rpc: Rpc, arguments: Result<Payload>) -> Self {
        let settings = peer.settings().cloned();
        Self { peer, rpc, arguments, timeout: None, parent: None, is_one_way: false, settings }
    }

    fn settings(&mut self) -> &mut CallSettings {
        Arc::make_mut(self.settings.get_or_insert_default())
    }

    /// As [`crate::Call::metadata`].
    pub fn metadata(mut self, key: &str, value: &str) -> Self {
        self.settings().metadata.set(key, value);
        self
    }

    /// As [`crate::Call::retry`].
    pub fn retry(mut self, policy: Retry) -> Self {
        self.settings().retry = Some(policy);
        self
    }

    /// As [`crate::Call::open`].
    pub fn open(mut self) -> Opening {
        (self.rpc.options, self.is_one_way) = (self.rpc.options.with(Options::CHANNEL), false);
        self.settings();
        Opening(self.send(Admission::Wait))
    }

    /// Makes it a one-way call, as [`Peer::notify`] does. Its reply is empty.
    pub fn one_way(mut self) -> Self {
        self.is_one_way = true;
        self
    }

    /// Makes it on behalf of a request, as [`Request::call`] does.
    pub fn within(mut self, request: &'a Request) -> Self {
        self.parent = Some(&request.state);
        if let Some(context) = request.state.context.as_ref().filter(|it| !it.metadata.is_empty()) {
            self.settings().metadata.fill_from(&context.metadata);
        }
        self
    }

    /// Sets the time that the call has, connecting and waiting for room included. `None` is no limit.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout = Some(timeout.into());
        self
    }

    /// Sends the call and blocks until it ends, driving the engine unless another thread does.
    pub fn wait(self) -> Result<Reply> {
        self.wait_and(Ok)
    }

    /// Like `wait`. An error of `read`, such as [`Reply::decode`]'s, names the call as others do.
    #[inline]
    pub fn wait_and<T>(mut self, read: impl FnOnce(Reply) -> Result<T>) -> Result<T> {
        let reply = self.send_and_wait().and_then(read);
        reply.map_err(|error| error.in_call(&self.rpc.name, self.peer))
    }

    fn send_and_wait(&mut self) -> Result<Reply> {
        let callee = self.peer.for_this_thread();
        if callee.target.has_host_name() {
            check_may_block()?;
            callee.resolve_if_unconnected();
        }
        if (self.settings.is_some() || callee.shard().watches_calls()) && !self.make_plain(callee) {
            return self.wait_for_task(callee);
        }
        let request = self.request(callee, Admission::Wait)?;
        let _waiting = WorkerWaits::begin(request.name);
        Reply::new(shard::call_and_wait(callee.shard(), request)?, callee.shard())
    }

    /// Sends the call, to be waited for or awaited later.
    ///
    /// Fails as [`Overloaded`](crate::ErrorKind::Overloaded) if the peer has no room for it and the
    /// engine's queue is full.
    #[inline]
    pub fn start(self) -> Result<PendingCall> {
        let pending = self.send(Admission::IfRoom);
        match pending.operation.refusal() {
            Some(error) => Err(pending.blame(error)),
            None => Ok(pending),
        }
    }

    /// Inlined around a borrow, since moving a call costs a tenth of sending it.
    #[inline(always)]
    fn send(mut self, admission: Admission) -> PendingCall {
        PendingCall { operation: self.begin(admission), name: self.rpc.name }
    }

    fn begin(&mut self, admission: Admission) -> Operation<Callee> {
        let callee = self.peer.for_this_thread();
        let holder = Callee(Arc::clone(callee));
        if (self.settings.is_some() || callee.shard().watches_calls()) && !self.make_plain(callee) {
            return self.attempts(callee).begin(holder, admission);
        }
        match self.request(callee, admission) {
            Ok(request) => Operation::call(holder, request),
            Err(error) => Operation::new(holder, Err(error)),
        }
    }

    /// Puts its metadata behind its arguments, unless it needs a task. Returns whether it did.
    #[inline(never)]
    fn make_plain(&mut self, callee: &PeerOnShard) -> bool {
        // A stream's turns are the engine's own business.
        let is_channel = self.rpc.options.has(Options::CHANNEL);
        if self.rpc.name() == STREAM_TURN && !is_channel {
            return true;
        }
        let is_plain = |it: &&CallSettings| it.retry.is_none() && !it.metadata.has_only_trace_id();
        let needs_task = callee.shard().watches_calls() || is_channel;
        let Some(settings) = self.settings.as_deref().filter(is_plain).filter(|_| !needs_task)
        else {
            return false;
        };
        if let Ok(arguments) = &mut self.arguments {
            let fits = check_len(arguments, callee.shard().node.settings.limits.max_value);
            match fits.and_then(|()| settings.metadata.append_to(arguments.tail_mut())) {
                Ok(()) => self.rpc.options = self.rpc.options.with(Options::METADATA),
                Err(why) => self.arguments = Err(why),
            }
        }
        true
    }

    #[inline(never)]
    fn wait_for_task(&mut self, callee: &Arc<PeerOnShard>) -> Result<Reply> {
        check_may_block()?;
        let operation = self.attempts(callee).begin(Callee(Arc::clone(callee)), Admission::Wait);
        PendingCall { operation, name: self.rpc.name.clone() }.block()
    }

    #[inline(never)]
    fn attempts(&mut self, callee: &PeerOnShard) -> Attempts {
        let (node, parent) = (&callee.shard().node, self.parent.map(|it| &**it));
        let CallSettings { metadata, retry } =
            self.settings.take().map(Arc::unwrap_or_clone).unwrap_or_default();
        let mut retry = retry.unwrap_or(Retry::new(1));
        let others = std::mem::take(&mut retry.others);
        let others = others.iter().filter(|it| *it != self.peer);
        let others = others.map(|it| (&**it.for_this_thread(), it.settings()));
        let peers = [(callee, None)].into_iter().chain(others).map(|(it, own)| Candidate {
            shard: Arc::clone(it.shard()),
            target: Arc::clone(&it.target),
            metadata: own.map(|own| own.metadata.clone()).unwrap_or_default(),
        });
        let arguments = std::mem::replace(&mut self.arguments, Ok(Payload::default()));
        let (began, limit) = (node.now(), node.settings.limits.max_value);
        let timeout =
            self.timeout.unwrap_or(node.settings.call_timeout.filter(|_| parent.is_none()));
        Attempts {
            rpc: self.rpc.clone(),
            arguments: arguments.and_then(|it| check_len(&it, limit).map(|()| it)),
            metadata,
            parent: self.parent.cloned(),
            is_one_way: self.is_one_way,
            peers: peers.collect(),
            retry,
            began,
            deadline: RequestState::deadline_within(parent, timeout, began),
        }
    }

    #[inline(always)]
    fn request<'b>(
        &'b mut self,
        callee: &'b PeerOnShard,
        admission: Admission,
    ) -> Result<CallRequest<'b>> {
        tracing::trace!(rpc = self.rpc.name(), peer = %self.peer, "calling");
        let (settings, parent) = (&callee.shard().node.settings, self.parent.map(|it| &**it));
        let arguments = self.arguments.as_mut().map_err(|error| error.clone())?;
        // Metadata does not count, so a call that has some was checked before it got that.
        if !self.rpc.options.has(Options::METADATA) {
            check_len(arguments, settings.limits.max_value)?;
        }
        Ok(CallRequest {
            name: &self.rpc.name,
            fingerprints: self.rpc.fingerprints,
            options: self.rpc.options,
            target: &callee.target,
            arguments,
            timeout: self.timeout.unwrap_or(settings.call_timeout.filter(|_| parent.is_none())),
            parent,
            is_one_way: self.is_one_way,
            admission,
        })
    }

    /// Turns it into something that borrows nothing, and sends it when it is called.
    pub(crate) fn postpone(self) -> impl FnOnce() -> PendingCall + Send + use<> {
        let Self { peer, rpc, arguments, timeout, parent, is_one_way, settings } = self;
        let (peer, parent) = (peer.clone(), parent.cloned());
        move || {
            let (peer, parent) = (&peer, parent.as_ref());
            Call { peer, rpc, arguments, timeout, parent, is_one_way, settings }.into_future()
        }
    }

    pub(crate) fn peer(&self) -> &Peer {
        self.peer
    }
}

#[inline]
pub(super) fn check_len(value: &Payload, limit: usize) -> Result<()> {
    if value.len() > limit { Err(too_large(value.len(), limit)) } else { Ok(()) }
}

#[cold]
pub(super) fn too_large(size: usize, limit: usize) -> Error {
    let why = format!("a value of {size} bytes is over the sender's `max_value_bytes`, {limit}");
    Error::new(ErrorKind::TooLarge, why)
}

/// While it lives, a pool's worker counts as waiting for a call.
struct WorkerWaits;

impl WorkerWaits {
    #[inline]
    fn begin(rpc: &Name) -> Option<Self> {
        count_if_worker(rpc).then(|| Self)
    }
}

impl Drop for WorkerWaits {
    fn drop(&mut self) {
        end_waiting_for_call();
    }
}

#[inline]
fn count_if_worker(rpc: &Name) -> bool {
    // A stream's turns need no worker.
    let counts = is_worker() && &*rpc.text != STREAM_TURN;
    if counts {
        begin_waiting_for_call();
    }
    counts
}

impl IntoFuture for Call<'_> {
    type Output = Result<Reply>;
    type IntoFuture = PendingCall;

    #[inline(always)]
    fn into_future(self) -> PendingCall {
        self.send(Admission::Wait)
    }
}

impl PendingCall {
    /// Blocks until the call ends, driving the engine unless another thread does.
    pub fn wait(self) -> Result<Reply> {
        self.wait_and(Ok)
    }

    /// Like `wait`; see [`Call::wait_and`].
    pub fn wait_and<T>(mut self, read: impl FnOnce(Reply) -> Result<T>) -> Result<T> {
        let reply = self.block().and_then(read);
        reply.map_err(|error| {
            // Starting a call never blocks, so this is where the next one gets a new address.
            if check_may_block().is_ok() {
                self.callee().resolve_if_unconnected();
            }
            self.blame(error)
        })
    }

    fn block(&mut self) -> Result<Reply> {
        let _waiting = WorkerWaits::begin(&self.name);
        let outcome = self.operation.wait(|callee| callee.0.shard());
        Reply::new(outcome.map_err(|error| error.ran(true))?, self.callee().shard())
    }

    /// Polls it as a future; see [`Call::wait_and`].
    #[inline]
    pub fn poll_and<T>(
        &mut self,
        cx: &mut Context<'_>,
        read: impl FnOnce(Reply) -> Result<T>,
    ) -> Poll<Result<T>> {
        self.poll_reply(cx).map(|reply| reply.and_then(read).map_err(|error| self.blame(error)))
    }

    fn poll_reply(&mut self, cx: &mut Context<'_>) -> Poll<Result<Reply>> {
        let Poll::Ready(outcome) = self.operation.poll(cx) else {
            count_if_worker(&self.name);
            return Poll::Pending;
        };
        Poll::Ready(Reply::new(outcome, self.callee().shard()))
    }

    /// Whether waiting for it would return at once. It does not drive the engine.
    pub fn has_ended(&self) -> bool {
        self.operation.has_ended()
    }

    pub(crate) fn callee(&self) -> &Arc<PeerOnShard> {
        &self.operation.holder.0
    }

    /// Names this call in an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.in_call(&self.name, &self.callee().target)
    }
}

impl Future for PendingCall {
    type Output = Result<Reply>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Reply>> {
        self.get_mut().poll_and(cx, Ok)
    }
}

impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Call({} on {})", self.rpc.name, self.peer)
    }
}

impl fmt::Debug for PendingCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PendingCall({} on {})", self.name, self.callee().target)
    }
}
