//! Registering handlers. Each runs in one of three places: inline on the driving thread, as a
//! future polled there, or on a pool of threads.

mod dispatch;
mod request;
mod responder;

use std::any::type_name;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use caloris_fabric::__private::{CatchDrop, catch_panic};

pub(crate) use self::dispatch::perform;
pub use self::request::Request;
pub use self::responder::Responder;

use self::responder::Duty;
use crate::builtin::{STREAM_TURN, is_reserved};
use crate::codec::{self, Depth, Encoded, Fingerprints, Input, Types};
use crate::inspect::Meter;
use crate::protocol::Phase;
use crate::rpc::Name;
use crate::{Engine, Error, ErrorKind, Provider, Result, Rpc, ThreadPool, Value};

pub(crate) struct Handler {
    pub name: Name,
    pub fingerprints: Fingerprints,
    /// Its types, for people.
    pub signature: String,
    pub pool: Option<ThreadPool>,
    pub meter: Arc<Meter>,
    body: CatchDrop<Body>,
}

type InlineBody = dyn Fn(Input<'_>, Depth) -> Result<Encoded> + Send + Sync;
type DeferredBody = dyn Fn(Input<'_>, Duty) + Send + Sync;

/// A handler without its types: it takes encoded arguments.
enum Body {
    Inline(Box<InlineBody>),
    Deferred(Box<DeferredBody>),
}

impl Handler {
    /// Whether its requests only carry on a call that this side has in flight.
    pub fn serves_during_shutdown(&self) -> bool {
        self.name.text == STREAM_TURN
    }

    #[inline]
    pub fn is_inline(&self) -> bool {
        matches!(*self.body, Body::Inline(_))
    }
}

impl Body {
    fn deferred<A: Value, R: Value>(
        handler: impl Fn(Request, A, Responder<R>) + Send + Sync + 'static,
    ) -> Self {
        Self::Deferred(Box::new(move |bytes, duty| {
            match catching(|| bytes.decode(duty.shared().depth())).flatten() {
                Ok(arguments) => handler(duty.request(), arguments, Responder::new(duty)),
                Err(error) => duty.discharge(Err(error)),
            }
        }))
    }
}

/// Turns a panic of the user's code into an error for the caller.
#[inline]
fn catching<T>(run: impl FnOnce() -> T) -> Result<T> {
    catch_panic("the handler", run).map_err(Error::panicked)
}

impl Engine {
    /// Serves `rpc` inline, on the driving thread. For work that is short and never blocks.
    ///
    /// Like all the ways to register, it fails as
    /// [`AlreadyRegistered`](crate::ErrorKind::AlreadyRegistered) if the name has a handler, which
    /// then stays. A handler that panics fails its call, and the engine goes on.
    pub fn handle<A: Value, R: Value>(
        &self,
        rpc: Rpc<A, R>,
        handler: impl Fn(A) -> R + Send + Sync + 'static,
    ) -> Result<()> {
        let limit = self.shared.config.max_value_bytes;
        let body = move |bytes: Input<'_>, depth| {
            let reply = handler(bytes.decode(depth)?);
            codec::encode::<R>(&reply, limit).map_err(|error| error.ran(true))
        };
        self.add_handler(rpc, None, Body::Inline(Box::new(body)))
    }

    /// Serves `rpc` as a future on the driving thread. For work that awaits transfers or calls.
    ///
    /// **The closure is cloned for each call, captures and all.** Capture shared state in an `Arc`:
    /// a change to a plain capture is lost when the call ends.
    ///
    /// ```
    /// # let engine = caloris::Engine::listen("sm")?;
    /// # let peer = engine.peer(engine.address().unwrap())?;
    /// const RELAY: caloris::Rpc<u64, u64> = caloris::Rpc::new("relay");
    ///
    /// engine.handle_async(RELAY, async |request, value| {
    ///     request.call(&request.caller(), caloris::builtin::PING, &value).await
    /// })?;
    /// assert_eq!(peer.call(RELAY, &7).wait()?, 7);
    /// # engine.shutdown().wait()?;
    /// # Ok::<(), caloris::Error>(())
    /// ```
    pub fn handle_async<A: Value, R: Value, F>(
        &self,
        rpc: Rpc<A, R>,
        handler: impl FnOnce(Request, A) -> F + Clone + Send + Sync + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Result<R>> + Send + 'static,
    {
        self.handle_deferred(rpc, move |request, arguments, responder| {
            let (handler, shared) = (handler.clone(), Arc::clone(&request.engine().shared));
            shared.tasks.spawn_and_poll(async move {
                let mut reply = pin!(async { handler(request, arguments).await });
                let outcome = poll_fn(|cx| match catching(|| reply.as_mut().poll(cx)) {
                    Ok(poll) => poll.map(Ok),
                    Err(panic) => Poll::Ready(Err(panic)),
                })
                .await;
                responder.conclude(outcome);
            });
        })
    }

    /// Serves `rpc` on a pool of threads. For work that blocks, such as disk I/O.
    ///
    /// ```
    /// # let engine = caloris::Engine::listen("sm")?;
    /// # let peer = engine.peer(engine.address().unwrap())?;
    /// const READ: caloris::Rpc<String, String> = caloris::Rpc::new("read");
    ///
    /// let disk = engine.thread_pool("disk", 2)?;
    /// engine.handle_on(&disk, READ, |_request, path| Ok(std::fs::read_to_string(path)?))?;
    /// assert_eq!(peer.call(READ, "/dev/null").wait()?, "");
    /// # engine.shutdown().wait()?;
    /// # Ok::<(), caloris::Error>(())
    /// ```
    pub fn handle_on<A: Value, R: Value>(
        &self,
        pool: &ThreadPool,
        rpc: Rpc<A, R>,
        handler: impl Fn(Request, A) -> Result<R> + Send + Sync + 'static,
    ) -> Result<()> {
        let body = Body::deferred(move |request, arguments, responder| {
            responder.conclude(catching(|| handler(request, arguments)));
        });
        self.add_handler(rpc, Some(pool.clone()), body)
    }

    /// Serves `rpc` inline, and leaves the reply to a [`Responder`], which any thread can use later.
    ///
    /// ```
    /// # let engine = caloris::Engine::listen("sm")?;
    /// # let peer = engine.peer(engine.address().unwrap())?;
    /// const LATER: caloris::Rpc<u8, u8> = caloris::Rpc::new("later");
    ///
    /// engine.handle_deferred(LATER, |_request, value, responder| {
    ///     std::thread::spawn(move || responder.reply(&(value + 1)));
    /// })?;
    /// assert_eq!(peer.call(LATER, &1).wait()?, 2);
    /// # engine.shutdown().wait()?;
    /// # Ok::<(), caloris::Error>(())
    /// ```
    pub fn handle_deferred<A: Value, R: Value>(
        &self,
        rpc: Rpc<A, R>,
        handler: impl Fn(Request, A, Responder<R>) + Send + Sync + 'static,
    ) -> Result<()> {
        self.add_handler(rpc, None, Body::deferred(handler))
    }

    /// Removes the handler of `rpc`, and returns whether there was one. Requests that it has
    /// accepted still run.
    pub fn remove_handler<A, R>(&self, rpc: Rpc<A, R>) -> bool {
        let removed =
            (!is_reserved(rpc.name())).then(|| self.shared.lock().registry.remove(rpc.name));
        removed.flatten().is_some()
    }

    /// Removes all the handlers of a provider at once, and returns how many there were. Its own
    /// handlers may do so. Requests that it has accepted still run.
    pub fn remove_provider(&self, provider: Provider) -> usize {
        let mut core = self.shared.lock();
        let names = core.registry.names_in(provider).into_iter();
        let own = names.filter(|name| !is_reserved(name.text));
        let removed: Vec<_> = own.filter_map(|name| core.registry.remove(name)).collect();
        // The handlers are dropped after the lock.
        drop(core);
        removed.len()
    }

    fn add_handler<A: Value, R: Value>(
        &self,
        rpc: Rpc<A, R>,
        pool: Option<ThreadPool>,
        body: Body,
    ) -> Result<()> {
        self.shared.check_process()?;
        if is_reserved(rpc.name()) && !rpc.is_built_in {
            let message =
                format_args!("{}: names that begin with `caloris.` are reserved", rpc.name);
            return Err(Error::new(ErrorKind::AlreadyRegistered, message));
        }
        let fingerprints =
            self.shared.lock_with_fingerprints(rpc.is_checked.then(Types::of::<A, R>)).1;
        codec::warn_if_undecodable::<A>(rpc.name());
        codec::warn_if_undecodable::<R>(rpc.name());
        let signature = format!("{} -> {}", type_name::<A>(), type_name::<R>());
        let (meter, now) =
            (Arc::new(Meter::new(rpc.name(), self.shared.config.statistics)), self.shared.now());
        let handler = Arc::new(Handler {
            name: rpc.name,
            fingerprints,
            signature,
            pool,
            meter,
            body: CatchDrop::new(body),
        });
        let mut core = self.shared.lock();
        core.note_registration(now);
        if core.phase == Phase::Closed {
            Err(Error::shut_down())
        } else {
            core.registry.add(&handler)
        }
    }
}
