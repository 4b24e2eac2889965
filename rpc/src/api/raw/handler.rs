//! A handler that takes and gives bytes, and where it runs.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, ready};

use caloris_fabric::Time;

use super::responder::checked;
use super::{Arguments, Payload, Receiver, Responder, Sender, serve_channel};
use crate::codec::shape_to_bytes;
use crate::node::Serving;
use crate::shard::{Body, PendingReply, catching, charge, try_charge};
use crate::wire::{Input, Shape};
use crate::{Bytes, Request, Result, ThreadPool};

/// What [`Engine::handle_raw`](crate::Engine::handle_raw) registers. One that panics fails its call,
/// and the engine goes on.
#[must_use = "it serves nothing until it is registered"]
pub struct Handler {
    pub(super) body: Body,
    pub(super) pool: Option<ThreadPool>,
    pub(super) is_channel: bool,
    pub(super) signature: String,
    pub(super) shapes: Result<(Bytes, Bytes), String>,
}

impl Handler {
    fn of(body: Body) -> Self {
        let shapes = Err("its handler takes plain bytes".into());
        Self { body, pool: None, is_channel: false, signature: "bytes -> bytes".into(), shapes }
    }

    /// One that runs on the driving thread. For work that is short and never blocks.
    pub fn inline(
        handler: impl Fn(Arguments<'_>) -> Result<Payload> + Send + Sync + 'static,
    ) -> Self {
        Self::of(Body::Inline(Box::new(move |shard, input| {
            checked(handler(Arguments::new(input, shard)), shard, Time::NEVER)
        })))
    }

    /// One that starts on the driving thread, and leaves the reply to a [`Responder`].
    pub fn deferred(
        handler: impl Fn(Request, Arguments<'_>, Responder) + Send + Sync + 'static,
    ) -> Self {
        Self::of(Body::Deferred(Box::new(move |input, reply| {
            let (request, arguments) = open(input, &reply);
            handler(request, arguments, Responder(reply));
        })))
    }

    /// Like [`Handler::deferred`], for one that may keep its requests for long.
    ///
    /// Even a short request then counts against `max_buffered_bytes` until it is answered, and waits for
    /// room there before the handler gets it. That bounds what is kept, however large the window is.
    /// Only eight requests of up to 1 KiB are exempt, for each RPC and shard.
    pub fn budgeted(
        handler: impl Fn(Request, Arguments<'_>, Responder) + Send + Sync + 'static,
    ) -> Self {
        let run = Arc::new(move |input: Input<'_>, reply: PendingReply| {
            let (request, arguments) = open(input, &reply);
            handler(request, arguments, Responder(reply));
        });
        Self::of(Body::Deferred(Box::new(move |input, reply| {
            if try_charge(&reply.shard, reply.request()) {
                return run(input, reply);
            }
            let (run, arguments) = (Arc::clone(&run), input.keep());
            Arc::clone(&reply.shard).tasks.spawn_and_poll(Box::pin(async move {
                match charge(&reply.shard, reply.request()).await {
                    Ok(()) => run(Input::Kept(&arguments), reply),
                    Err(why) => reply.send(Err(why)),
                }
            }));
        })))
    }

    /// One that makes a future, which the driving thread polls.
    pub fn future<F>(handler: impl Fn(Request, Arguments<'_>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Payload>> + Send + 'static,
    {
        Self::of(Body::Deferred(Box::new(move |input, reply| {
            let (request, arguments) = open(input, &reply);
            // Allocating first lets the future be built where it stays.
            let future = catching(|| Box::write(Box::new_uninit(), handler(request, arguments)));
            let mut future = match future {
                Ok(future) => Box::into_pin(future),
                Err(panic) => return reply.send(Err(panic)),
            };
            let (shard, mut responder) = (Arc::clone(&reply.shard), Some(Responder(reply)));
            let mut is_first = true;
            shard.tasks.spawn_and_poll(poll_fn(move |cx| {
                // The first poll comes while the request is being served anyway.
                let resumed = responder.as_ref().filter(|_| !std::mem::take(&mut is_first));
                let _serving = resumed.map(|it| Serving::begin(Arc::clone(it.0.request()) as _));
                let span = resumed.and_then(|it| it.0.request().context.as_ref()?.span());
                let entered = span.map(tracing::Span::enter);
                let result = match catching(|| future.as_mut().poll(cx)) {
                    Ok(poll) => ready!(poll),
                    Err(panic) => Err(panic),
                };
                drop(entered);
                responder.take().expect("a task ends once").send(result);
                Poll::Ready(())
            }));
        })))
    }

    /// One for a channel. `prepare` reads the arguments, and returns what makes the future that the
    /// driving thread polls. If it fails instead, the channel is not opened.
    pub fn channel<H, F>(
        prepare: impl Fn(Request, Arguments<'_>) -> Result<H> + Send + Sync + 'static,
    ) -> Self
    where
        H: FnOnce(Sender, Receiver) -> F + Send + 'static,
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let handler =
            Self::future(move |request, bytes| serve_channel::serve(request, bytes, &prepare));
        Self { is_channel: true, ..handler }
    }

    /// One that runs on a pool of threads. For work that blocks.
    pub fn on(
        pool: &ThreadPool,
        handler: impl Fn(Request, Arguments<'_>) -> Result<Payload> + Send + Sync + 'static,
    ) -> Self {
        let deferred = Self::deferred(move |request, arguments, responder| {
            responder.send(catching(|| handler(request, arguments)).flatten());
        });
        Self { pool: Some(pool.clone()), ..deferred }
    }

    /// Describes its types for people, in statistics and in errors.
    pub fn signature(mut self, signature: impl Into<String>) -> Self {
        self.signature = signature.into();
        self
    }

    /// Tells callers that [ask](crate::builtin::DESCRIBE) the shapes of its arguments and its reply.
    pub fn shapes(self, arguments: &Shape, reply: &Shape) -> Self {
        self.try_shapes(Ok((arguments, reply)))
    }

    /// An error tells them why it has none.
    pub(crate) fn try_shapes(mut self, shapes: Result<(&Shape, &Shape)>) -> Self {
        let encode = |shape| shape_to_bytes(shape).map(Bytes::from);
        let shapes = shapes.and_then(|(arguments, reply)| Ok((encode(arguments)?, encode(reply)?)));
        self.shapes = shapes.map_err(|why| why.to_string());
        self
    }
}

#[inline]
fn open<'a>(input: Input<'a>, reply: &PendingReply) -> (Request, Arguments<'a>) {
    (Request::new(&reply.shard, reply.request()), Arguments::new(input, &reply.shard))
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handler").field("signature", &self.signature).finish_non_exhaustive()
    }
}
