//! Registering handlers. Each runs in one of three places: inline on the driving thread, as a
//! future polled there, or on a pool of threads.

mod request;
mod responder;

use std::any::type_name;

pub use self::request::Request;
pub use self::responder::Responder;
use super::raw::{self, Handler, Payload, Shape};
use crate::shard::catching;
use crate::{Channel, Engine, Error, Receiver, Result, Rpc, Sender, ThreadPool, Value, codec};

#[inline]
fn decode<A: Value>(arguments: raw::Arguments<'_>) -> Result<A> {
    arguments.decode().map_err(Error::before_running)
}

#[inline]
fn encode<R: Value>(reply: &R, max_value_bytes: usize) -> Result<Payload> {
    Payload::encode::<R>(reply, max_value_bytes).map_err(Error::after_running)
}

impl Engine {
    /// Serves `rpc` inline, on the driving thread. For work that is short and never blocks.
    ///
    /// Like all the ways to register, it fails as
    /// [`AlreadyRegistered`](crate::ErrorKind::AlreadyRegistered) if the name has a handler, which
    /// then stays, unless `rpc` is [`replacing`](Rpc::replacing).
    /// A handler that panics fails its call, and the engine goes on.
    pub fn handle<A: Value, R: Value>(
        &self,
        rpc: Rpc<A, R>,
        handler: impl Fn(A) -> R + Send + Sync + 'static,
    ) -> Result<()> {
        let limit = self.max_value_bytes();
        self.add(rpc, Handler::inline(move |bytes| encode(&handler(decode(bytes)?), limit)))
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
        let limit = self.max_value_bytes();
        let handler = Handler::future(move |request, bytes| {
            let (handler, arguments) = (handler.clone(), decode(bytes));
            async move {
                let reply = handler(request, arguments?).await?;
                encode(&reply, limit)
            }
        });
        self.add(rpc, handler)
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
        let limit = self.max_value_bytes();
        let handler = Handler::on(pool, move |request, bytes| {
            encode(&handler(request, decode(bytes)?)?, limit)
        });
        self.add(rpc, handler)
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
        let handler =
            Handler::deferred(move |request, bytes, responder| match catching(|| decode(bytes)) {
                Ok(Ok(arguments)) => handler(request, arguments, Responder::new(responder)),
                Ok(Err(failure)) => responder.send(Err(failure)),
                Err(panic) => responder.send(Err(panic)),
            });
        self.add(rpc, handler)
    }

    /// Serves a [`Channel`] as a future on the driving thread. The closure is cloned for each call, as in
    /// [`handle_async`](Self::handle_async).
    ///
    /// The call ends when the handler fails, or when it has returned and both halves are dropped. So it
    /// may hand them on, as to a list of watchers. Such a channel is ended when a shutdown begins.
    pub fn handle_channel<A: Value, Up: Value, Down: Value, F>(
        &self,
        rpc: Rpc<A, Channel<Up, Down>>,
        handler: impl FnOnce(Request, A, Sender<Down>, Receiver<Up>) -> F
        + Clone
        + Send
        + Sync
        + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let handler = Handler::channel(move |request, bytes| {
            let (handler, arguments) = (handler.clone(), decode(bytes)?);
            Ok(move |sender, receiver| {
                let (sender, receiver) = super::channel::typed((sender, receiver));
                handler(request, arguments, sender, receiver)
            })
        });
        self.add(rpc, handler)
    }

    /// Removes the handler of `rpc`, and returns whether there was one. Requests that it has
    /// accepted still run.
    pub fn remove_handler<A, R>(&self, rpc: Rpc<A, R>) -> bool {
        self.remove_raw_handler(&rpc.untyped())
    }

    fn add<A: Value, R: Value>(&self, rpc: Rpc<A, R>, handler: Handler) -> Result<()> {
        codec::warn_if_undecodable::<A>(rpc.name());
        codec::warn_if_undecodable::<R>(rpc.name());
        let signature = format!("{} -> {}", type_name::<A>(), type_name::<R>());
        let shapes = Shape::of::<A>().and_then(|arguments| Ok((arguments, Shape::of::<R>()?)));
        let evolving = |why: Error| why.during(format_args!("`{}` cannot evolve", rpc.name()));
        self.handle_raw(
            &rpc.to_raw().map_err(evolving)?,
            handler.signature(signature).try_shapes(shapes),
        )
    }
}
