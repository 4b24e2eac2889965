//! A call, before it is sent and while it is in flight.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use caloris_bulk::__private::decode_with_lease;

use crate::builtin::STREAM_TURN;
use crate::bulk::Parcel;
use crate::codec::{self, Encoded, Types};
use crate::engine::{Operation, Shared, check_may_block, is_worker};
use crate::protocol::{Admission, CallId, NewCall, OpId, RequestHeader, Ticket};
use crate::rpc::Name;
use crate::threads::begin_waiting_for_call;
use crate::{EncodesAs, Error, Peer, Request, Result, Rpc, Value};

/// A call that has not been sent. End it with [`wait`](Self::wait), `.await` or [`start`](Self::start).
///
/// It ends exactly once, with its reply or an error, and its handler runs at most once.
#[must_use = "nothing is sent before `wait`, `.await` or `start`"]
pub struct Call<'a, R> {
    draft: Draft<'a>,
    reply: PhantomData<fn() -> R>,
}

struct Draft<'a> {
    peer: &'a Peer,
    name: Name,
    types: Option<Types>,
    arguments: Result<Encoded>,
    /// `None` is the default: the request's deadline, or else the engine's setting.
    timeout: Option<Option<Duration>>,
    parent: Option<&'a Arc<Ticket>>,
    is_one_way: bool,
}

/// A call in flight. Dropping it cancels the call, unless it is a one-way call that was started.
#[must_use = "dropping it cancels the call"]
pub struct PendingCall<R> {
    operation: Operation<Callee>,
    name: Name,
    reply: PhantomData<fn() -> R>,
}

struct Callee(Peer);

impl Callee {
    #[inline]
    fn shared(&self) -> &Arc<Shared> {
        &self.0.0.engine.shared
    }
}

impl AsRef<Shared> for Callee {
    #[inline]
    fn as_ref(&self) -> &Shared {
        self.shared()
    }
}

impl<'a, R: Value> Call<'a, R> {
    #[inline]
    pub(crate) fn new<A: Value>(
        peer: &'a Peer,
        rpc: Rpc<A, R>,
        arguments: &(impl EncodesAs<A> + ?Sized),
    ) -> Self {
        let draft = Draft {
            peer,
            name: rpc.name,
            types: rpc.is_checked.then(Types::of::<A, R>),
            arguments: codec::encode(arguments, peer.0.engine.shared.config.max_value_bytes),
            timeout: None,
            parent: None,
            is_one_way: false,
        };
        Self { draft, reply: PhantomData }
    }

    pub(crate) fn one_way(mut self) -> Self {
        self.draft.is_one_way = true;
        self
    }

    /// Makes it on behalf of a request, as [`Request::call`] does. It is for generated clients and
    /// one-way calls.
    pub fn within(self, request: &'a Request) -> Self {
        self.on_behalf_of(&request.ticket)
    }

    pub(crate) fn park(self) -> Parked<R> {
        let Draft { peer, name, types, arguments, timeout, parent, is_one_way } = self.draft;
        let (peer, parent) = (peer.clone(), parent.cloned());
        Parked(Box::new(move || {
            let draft = Draft {
                peer: &peer,
                name,
                types,
                arguments,
                timeout,
                parent: parent.as_ref(),
                is_one_way,
            };
            Call { draft, reply: PhantomData }.into_future()
        }))
    }

    pub(crate) fn on_behalf_of(mut self, parent: &'a Arc<Ticket>) -> Self {
        self.draft.parent = Some(parent);
        self
    }

    /// Sets the time that the call has, connecting and waiting for room included. `None` is no limit.
    ///
    /// A call made through a request never outlasts that request's deadline.
    pub fn timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.draft.timeout = Some(timeout.into());
        self
    }

    /// Sends the call and blocks until it ends, driving the engine unless another thread does.
    ///
    /// If the peer has a host name and is not connected, it first blocks to resolve that afresh.
    /// In a handler that runs on a driving thread, it sends nothing and fails as
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock).
    #[inline]
    pub fn wait(self) -> Result<R> {
        check_may_block().map_err(|error| error.in_call(self.draft.name, self.draft.peer))?;
        self.resolve_if_unconnected();
        let (shared, mut pending) = (&self.draft.peer.0.engine.shared, self.send(Admission::Wait));
        pending.wait_on(shared)
    }

    #[inline]
    pub(crate) fn resolve_if_unconnected(&self) {
        self.draft.peer.resolve_if_unconnected();
    }

    /// Sends the call, to be waited for or awaited later. Like `.await`, it blocks only to register
    /// arguments over 64 KiB, with `pin` or on an RDMA card.
    ///
    /// Fails as [`Overloaded`](crate::ErrorKind::Overloaded) if the peer has no room for it and the
    /// engine's queue is full.
    #[inline]
    pub fn start(self) -> Result<PendingCall<R>> {
        let pending = self.send(Admission::IfRoom);
        match pending.operation.refusal() {
            Some(error) => Err(pending.blame(error)),
            None => Ok(pending),
        }
    }

    #[inline(always)]
    fn send(mut self, admission: Admission) -> PendingCall<R> {
        let begun = self.draft.begin(admission);
        let operation = Operation::new(Callee(self.draft.peer.clone()), begun.map(Some));
        PendingCall { operation, name: self.draft.name, reply: PhantomData }
    }
}

/// A call that borrows nothing, and has yet to be sent.
pub(crate) struct Parked<R>(Box<dyn FnOnce() -> PendingCall<R> + Send>);

impl<R> Parked<R> {
    pub fn send(self) -> PendingCall<R> {
        self.0()
    }
}

impl Draft<'_> {
    fn begin(&mut self, admission: Admission) -> Result<OpId> {
        let Self { peer, name, types, timeout, parent, is_one_way, .. } = *self;
        let (shared, parent) = (&*peer.0.engine.shared, parent.map(|parent| &**parent));
        shared.check_process()?;
        tracing::trace!(rpc = self.name.text, peer = %self.peer, "calling");
        let arguments = self.arguments.as_mut().map_err(|error| error.clone())?;
        let (mut size, mut exposure) = (arguments.len(), None);
        if let Some(parcel) = Parcel::if_large(shared, arguments)? {
            (*arguments, size, exposure) = (parcel.descriptor, parcel.size, Some(parcel.exposure));
        }
        let (now, timeout) = (
            shared.now(),
            timeout.unwrap_or(shared.config.call_timeout.filter(|_| parent.is_none())),
        );
        let deadline = Ticket::deadline_within(parent, timeout, now);
        let (mut core, fingerprints) = shared.lock_with_fingerprints(types);
        let header = RequestHeader {
            call: CallId(0),
            rpc: name.id,
            fingerprints,
            time_left: None,
            is_one_way,
            is_nested: parent.is_some(),
            is_large: exposure.is_some(),
        };
        let call = NewCall {
            rpc: name.text,
            target: &peer.0.target,
            header,
            payload: arguments.tail(),
            size,
            deadline,
            parent,
            admission,
        };
        core.begin_call(call, &mut exposure, now)
    }
}

impl<R: Value> IntoFuture for Call<'_, R> {
    type Output = Result<R>;
    type IntoFuture = PendingCall<R>;

    #[inline]
    fn into_future(self) -> PendingCall<R> {
        self.send(Admission::Wait)
    }
}

impl<R: Value> PendingCall<R> {
    /// Blocks until the call ends, driving the engine unless another thread does.
    ///
    /// After a failure it also blocks to resolve the host name of a peer that is not connected.
    #[inline]
    pub fn wait(mut self) -> Result<R> {
        let reply = self.wait_on(&Arc::clone(self.operation.holder.shared()));
        // Starting a call never blocks, so this is where the next one gets a new address.
        if reply.is_err() && check_may_block().is_ok() {
            self.peer().resolve_if_unconnected();
        }
        reply
    }

    #[inline]
    fn wait_on(&mut self, shared: &Arc<Shared>) -> Result<R> {
        shared.wait(Pin::new(&mut *self)).unwrap_or_else(|error| Err(self.blame(error.ran(true))))
    }

    /// Whether waiting for it would return at once. It does not drive the engine.
    pub fn has_ended(&self) -> bool {
        self.operation.has_ended()
    }

    pub(crate) fn peer(&self) -> &Peer {
        &self.operation.holder.0
    }

    /// Names this call in an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.in_call(self.name, &self.operation.holder.0)
    }
}

impl<R: Value> Future for PendingCall<R> {
    type Output = Result<R>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let this = self.get_mut();
        let Poll::Ready(reply) = this.operation.poll(cx) else {
            // A stream's turns need no worker.
            if is_worker() && this.name.text != STREAM_TURN {
                begin_waiting_for_call();
            }
            return Poll::Pending;
        };
        let reply = reply.and_then(|reply| {
            let depth = this.operation.holder.shared().depth();
            let decode = || reply.as_input().decode(depth).map_err(|error| error.ran(true));
            match this.operation.take_lease(Callee::shared) {
                Some(lease) => decode_with_lease(Arc::new(lease), decode),
                None => decode(),
            }
        });
        Poll::Ready(reply.map_err(|error| this.blame(error)))
    }
}

impl<R> fmt::Debug for Call<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Call({} on {})", self.draft.name, self.draft.peer)
    }
}

impl<R> fmt::Debug for PendingCall<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PendingCall({} on {})", self.name, self.operation.holder.0)
    }
}
