//! A call, before it is sent and while it is in flight.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use caloris_fabric::Time;

use crate::bulk::Parcel;
use crate::codec::{self, Encoded, Input, Scratch, Types};
use crate::engine::{Operation, check_may_block};
use crate::protocol::{Admission, CallId, NewCall, OpId, RequestHeader, Ticket};
use crate::rpc::Name;
use crate::{EncodesAs, Error, Peer, RemoteBulk, Request, Result, Rpc, Value};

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
    operation: Operation,
    peer: Peer,
    name: Name,
    reply: PhantomData<fn() -> R>,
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
            arguments: codec::encode(arguments),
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
    /// In a handler that runs on a driving thread, it sends nothing and fails as
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock).
    #[inline]
    pub fn wait(self) -> Result<R> {
        check_may_block().map_err(|error| error.in_call(self.draft.name, self.draft.peer))?;
        self.send(Admission::Wait).wait()
    }

    /// Sends the call without blocking, to be waited for or awaited later.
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

    #[inline]
    fn send(self, admission: Admission) -> PendingCall<R> {
        let (peer, name) = (self.draft.peer, self.draft.name);
        let operation =
            Operation::new(&peer.0.engine.shared, self.draft.begin(admission).map(Some));
        PendingCall { operation, peer: peer.clone(), name, reply: PhantomData }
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
    fn begin(self, admission: Admission) -> Result<OpId> {
        let Self { peer, name, types, arguments, timeout, parent, is_one_way } = self;
        let (shared, parent) = (&peer.0.engine.shared, parent.map(|parent| &**parent));
        shared.check_process()?;
        tracing::trace!(rpc = name.text, %peer, "calling");
        let Parcel { payload, size, mut exposure } = Parcel::pack(shared, arguments?)?;
        let now = shared.now();
        let inherited = parent.map_or(Time::NEVER, |parent| parent.envelope.deadline);
        let timeout = timeout.unwrap_or(shared.config.call_timeout.filter(|_| parent.is_none()));
        let deadline = timeout.map_or(Time::NEVER, |timeout| now + timeout).min(inherited);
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
            payload: &payload,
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
    #[inline]
    pub fn wait(mut self) -> Result<R> {
        let shared = Arc::clone(&self.operation.shared);
        shared.wait(Pin::new(&mut self)).unwrap_or_else(|error| Err(self.blame(error.ran(true))))
    }

    /// Whether waiting for it would return at once. It does not drive the engine.
    pub fn has_ended(&self) -> bool {
        self.operation.has_ended()
    }

    /// Names this call in an error.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.in_call(self.name, &self.peer)
    }
}

impl<R: Value> Future for PendingCall<R> {
    type Output = Result<R>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let Self { operation, peer, name, .. } = self.get_mut();
        // The reply's vector is traded for this thread's, so that neither side runs out.
        let mut bytes = None;
        let answer = ready!(operation.poll(cx, |core, answer| {
            let bytes = bytes.insert(Scratch::take());
            core.keep_spare(std::mem::replace(bytes, std::mem::take(&mut answer.bytes)));
        }));
        let depth = operation.shared.depth();
        let reply = answer.and_then(|answer| {
            let small = Input::Borrowed(bytes.as_ref().map_or(&[], |bytes| bytes));
            let input = answer.large.as_deref().map_or(small, Input::Shared);
            let decode = || input.decode(depth).map_err(|error| error.ran(true));
            if answer.is_lease {
                RemoteBulk::decode_with_lease(Arc::new(operation.take_lease()), decode)
            } else {
                decode()
            }
        });
        Poll::Ready(reply.map_err(|error| error.in_call(name, peer)))
    }
}

impl<R> fmt::Debug for Call<'_, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Call({} on {})", self.draft.name, self.draft.peer)
    }
}

impl<R> fmt::Debug for PendingCall<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PendingCall({} on {})", self.name, self.peer)
    }
}
