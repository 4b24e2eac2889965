//! Ending an engine: gently through [`Engine::shutdown`], or at once when it is dropped.

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use caloris_fabric::Time;
use parking_lot::Mutex;
use slab::Slab;

use super::{Engine, Shared, Sleep};
use crate::protocol::{Core, Phase};
use crate::{Error, ErrorKind, Result};

/// The kernel does not tell when a socket has drained, so shutdown has to look.
const LOOK_EVERY: Duration = Duration::from_millis(1);

/// Those who wait for the engine to close; `None` once it has.
pub(super) struct Ending(Mutex<Option<Slab<Waker>>>);

impl Default for Ending {
    fn default() -> Self {
        Self(Mutex::new(Some(Slab::new())))
    }
}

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
        let core = self.shared.check_process().map(|()| self.shared.lock());
        if let Ok(mut core) = core
            && core.phase == Phase::Running
        {
            core.phase = Phase::Draining;
            let (shared, mark) = (Arc::clone(&self.shared), core.mark());
            drop(core);
            let deadline = shared.now() + shared.config.shutdown_timeout;
            self.spawn(async move {
                let has_drained = shared.drain(deadline, |core| core.is_drained(mark)).await;
                let deadline = shared.now() + shared.config.shutdown_timeout;
                let before_hooks = shared.lock().mark();
                if shared.run_shutdown_hooks(deadline).await {
                    // What has had its time already does not get it twice.
                    let is_done = |core: &mut Core| match has_drained {
                        true => core.is_drained(mark),
                        false => !core.has_one_way_calls_since(before_hooks),
                    };
                    shared.drain(deadline, is_done).await;
                }
                shared.close();
            });
        }
        Shutdown { engine: self.clone(), key: None, is_from_within: self.owner.is_none() }
    }

    /// Whether the engine has finished shutting down.
    pub fn is_closed(&self) -> bool {
        self.shared.ending.0.lock().is_none()
    }
}

impl Shared {
    /// Returns false if the deadline comes first.
    async fn drain(self: &Arc<Self>, deadline: Time, is_done: impl Fn(&mut Core) -> bool) -> bool {
        loop {
            // The first pause also lets the handler that asked for the shutdown send its reply.
            let pause = Sleep::until(self, self.now() + LOOK_EVERY, None).await;
            if pause.is_err() || is_done(&mut self.lock()) {
                return true;
            }
            if self.now() >= deadline {
                tracing::warn!("`shutdown_timeout` is over, and work under way is cut short");
                return false;
            }
        }
    }

    pub(super) fn close(&self) {
        let mut core = self.lock();
        if core.phase == Phase::Closed {
            return;
        }
        core.close();
        drop(core);
        self.tasks.close();
        let pools = std::mem::take(&mut *self.pools.lock());
        pools.iter().for_each(|pool| pool.close());
        self.run_close_hooks();
        let waiters = self.ending.0.lock().take();
        // An event loop may have gone back to sleep since the protocol closed.
        let mut core = self.lock();
        core.wake_sleepers();
        core.later.wakers.extend(waiters.into_iter().flatten().map(|(_, waker)| waker));
    }

    pub(super) fn closed(self: &Arc<Self>) -> Shutdown {
        Shutdown { engine: Engine::unowned(self), key: None, is_from_within: false }
    }
}

impl Shutdown {
    /// Blocks until the engine has closed, driving it unless another thread does.
    ///
    /// A handler must neither wait nor await, since shutdown waits for the handler. Through
    /// [`Request::engine`](crate::Request::engine), that fails as [`ErrorKind::WouldDeadlock`].
    pub fn wait(self) -> Result<()> {
        Arc::clone(&self.engine.shared).wait(pin!(self))?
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
        engine.shared.check_process()?;
        let mut waker = cx.waker().clone();
        let Some(waiters) = &mut *engine.shared.ending.0.lock() else { return Poll::Ready(Ok(())) };
        match key {
            Some(key) => std::mem::swap(&mut waiters[*key], &mut waker),
            None => *key = Some(waiters.insert(waker)),
        }
        Poll::Pending
    }
}

impl Drop for Shutdown {
    fn drop(&mut self) {
        let _waker = self
            .key
            .and_then(|key| self.engine.shared.ending.0.lock().as_mut().map(|all| all.remove(key)));
    }
}

impl fmt::Debug for Shutdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shutdown").field("is_closed", &self.engine.is_closed()).finish()
    }
}
