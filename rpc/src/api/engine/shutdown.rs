//! Ending an engine: gently through [`Engine::shutdown`], or at once when it is dropped.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use caloris_fabric::Time;
use futures_channel::oneshot;
use futures_util::future::select;

use super::simulate::engines_on;
use super::{Engine, Sleep};
use crate::protocol::Serial;
use crate::shard::State;
use crate::{Error, ErrorKind, Result};

/// The kernel does not tell when a socket has drained, so shutdown has to look.
const LOOK_EVERY: Duration = Duration::from_millis(1);

/// A shutdown that is under way. Wait for it, await it, or drop it and leave it to whoever drives.
pub struct Shutdown {
    engine: Engine,
    key: Option<usize>,
    /// It was asked for through a request or a hook, which the shutdown itself waits for.
    is_from_within: bool,
}

impl Engine {
    /// Begins to shut down, and returns at once. Any thread or handler may ask, any number of times.
    ///
    /// New requests are refused. Running handlers, calls in flight and unsent messages get until
    /// [`shutdown_timeout`](crate::Config::shutdown_timeout). Then the
    /// [`on_shutdown`](Self::on_shutdown) hooks run, what remains fails, exposures are
    /// revoked, the handlers are dropped, and the address is free again.
    pub fn shutdown(&self) -> Shutdown {
        let node = self.node();
        if node.check_process().is_ok() && node.lifecycle.begin_draining() {
            self.shards().for_each(|shard| shard.lock().begin_draining());
            let (marks, deadline) = (self.marks(), self.shutdown_deadline());
            self.spawn(Self::unowned(&self.shard).drain_and_close(marks, deadline));
            node.lifecycle.ending.set();
        }
        Shutdown { engine: self.clone(), key: None, is_from_within: self.owner.is_none() }
    }

    /// Whether a shutdown has begun, or the engine has closed.
    pub fn is_shutting_down(&self) -> bool {
        !self.node().lifecycle.is_running()
    }

    /// Ready once the engine [is shutting down](Self::is_shutting_down): for a handler that would go on
    /// for ever, such as a watch.
    pub async fn shutting_down(&self) {
        self.node().lifecycle.ending.wait().await
    }

    /// Ends the engine at once, as if its process were killed: for testing a service. Its clones stay,
    /// but fail. No hook runs but those of [`on_call_end`](Self::on_call_end), and on a simulated network all
    /// that is on its way from or to it is lost.
    ///
    /// Its peers see their connections reset. For a host that falls silent instead,
    /// [partition](crate::sim::Network::partition) it first.
    pub fn crash(&self) {
        if self.node().check_process().is_err() {
            return;
        }
        self.node().hooks.discard();
        self.close();
        if let Some(network) = &self.node().settings.network {
            engines_on(network).iter().for_each(|other| network.reset(self.id(), other.id()));
        }
    }

    /// Whether the engine has finished shutting down.
    pub fn is_closed(&self) -> bool {
        self.node().lifecycle.is_closed()
    }

    /// For each shard, what sets the operations begun so far apart from later ones.
    fn marks(&self) -> Vec<Serial> {
        self.shards().map(|shard| shard.lock().mark()).collect()
    }

    fn shutdown_deadline(&self) -> Time {
        self.node().now() + self.common().config.shutdown_timeout
    }

    async fn drain_and_close(self, marks: Vec<Serial>, deadline: Time) {
        let has_drained = self.drain(deadline, &marks, State::is_drained).await;
        let (before_hooks, deadline) = (self.marks(), self.shutdown_deadline());
        if self.run_shutdown_hooks(deadline).await {
            // What has had its time already does not get it twice.
            if has_drained {
                self.drain(deadline, &marks, State::is_drained).await;
            } else {
                let has_run = |state: &mut State, mark| !state.has_one_way_calls_since(mark);
                self.drain(deadline, &before_hooks, has_run).await;
            }
        }
        self.close();
    }

    /// Waits until `is_done` holds of each shard and its mark. Returns false if it is too late.
    async fn drain(
        &self,
        deadline: Time,
        marks: &[Serial],
        is_done: fn(&mut State, Serial) -> bool,
    ) -> bool {
        self.shards().for_each(|shard| shard.lock().undelivered = None);
        loop {
            // The first pause also lets the handler that asked for the shutdown send its reply.
            if self.sleep(LOOK_EVERY).await.is_err()
                || self.shards().zip(marks).all(|(it, mark)| is_done(&mut it.lock(), *mark))
            {
                return true;
            }
            if self.node().now() >= deadline {
                tracing::warn!("`shutdown_timeout` is over, and work under way is cut short");
                return false;
            }
        }
    }

    /// Returns whether there were any.
    async fn run_shutdown_hooks(&self, deadline: Time) -> bool {
        let mut has_run = false;
        while let Some(hook) = self.node().hooks.take_newest_shutdown_hook() {
            // A task of its own, so that a hook that panics or hangs cannot stop the shutdown.
            let (running, ended) = oneshot::channel::<()>();
            self.spawn(async move {
                hook.await;
                drop(running);
            });
            select(ended, Sleep::until(&self.shard, deadline, None)).await;
            has_run = true;
        }
        has_run
    }

    pub(super) fn close(&self) {
        let node = self.node();
        if !node.lifecycle.begin_closing() {
            return;
        }
        // A registration that is under way ends first, and no other begins.
        *node.registry.lock() = Default::default();
        self.shards().for_each(|shard| shard.lock().close());
        self.shards().for_each(|shard| shard.tasks.close());
        node.pools.close();
        node.hooks.close();
        node.lifecycle.finish_closing();
        // An event loop may have gone back to sleep since its shard closed.
        self.shards().for_each(|shard| shard.lock().io.wake_sleepers());
    }

    pub(super) fn closed(&self) -> Shutdown {
        Shutdown { engine: Self::unowned(&self.shard), key: None, is_from_within: false }
    }
}

impl Shutdown {
    /// Blocks until the engine has closed, driving it unless another thread does.
    ///
    /// A handler must neither wait nor await, since shutdown waits for the handler. Through
    /// [`Request::engine`](crate::Request::engine), that fails as [`ErrorKind::WouldDeadlock`].
    pub fn wait(self) -> Result<()> {
        self.engine.clone().block_on(self)?
    }
}

impl Future for Shutdown {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { engine, key, is_from_within } = self.get_mut();
        if *is_from_within {
            let why = "shutdown waits for this handler: call `shutdown()` without waiting for it, and return";
            return Poll::Ready(Err(Error::new(ErrorKind::WouldDeadlock, why)));
        }
        engine.node().check_process()?;
        engine.node().lifecycle.closed.poll(key, cx.waker()).map(Ok)
    }
}

impl Drop for Shutdown {
    fn drop(&mut self) {
        self.key.inspect(|key| self.engine.node().lifecycle.closed.stop_waiting(*key));
    }
}

impl fmt::Debug for Shutdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shutdown").field("is_closed", &self.engine.is_closed()).finish()
    }
}
