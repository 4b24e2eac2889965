//! Driving an engine from a tokio runtime.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::shard::Role;
use crate::{Engine, Result};

/// While it lives, threads outside the runtime do not drive the engine.
struct Serving<'a>(&'a Engine);

impl<'a> Serving<'a> {
    fn begin(engine: &'a Engine) -> Self {
        let serving = Self(engine);
        serving.count(1);
        serving
    }

    fn count(&self, change: isize) {
        self.0.shards().for_each(|shard| shard.lock().count_drivers(Role::InRuntime, change));
    }
}

impl Drop for Serving<'_> {
    fn drop(&mut self) {
        self.count(-1);
    }
}

/// Ends the wait even if the future is dropped in it.
struct Asleep<'a>(&'a Engine);

impl Drop for Asleep<'_> {
    fn drop(&mut self) {
        self.0.finish_wait();
    }
}

impl Engine {
    /// Like [`Engine::serve`], as a future for a tokio runtime that has I/O and time enabled.
    ///
    /// Inline and async handlers run inside its polls, and threads outside the runtime that wait
    /// meanwhile sleep. It never blocks, and spins only with
    /// [`WaitStrategy::Spin`](crate::WaitStrategy::Spin).
    pub async fn serve_on_tokio(&self) -> Result<()> {
        self.node().check_process()?;
        let _serving = Serving::begin(self);
        #[allow(
            deprecated,
            reason = "it is unsound only for descriptors that can close, unlike this"
        )]
        let bell = AsyncFd::with_interest(self.as_fd(), Interest::READABLE)?;
        // tokio reports only changes, so whatever is ready already has to be looked for.
        let is_readable =
            || poll(&mut [PollFd::new(self, PollFlags::IN)], Some(&Timespec::default())) != Ok(0);
        loop {
            self.node().runtime.set_to_this_thread();
            self.progress(Duration::ZERO)?;
            let (sleep, _asleep) = (self.prepare_wait(), Asleep(self));
            if self.is_closed() {
                return Ok(());
            } else if sleep == Some(Duration::ZERO) || is_readable() {
                tokio::task::yield_now().await;
            } else if let Ok(ready) =
                tokio::time::timeout(sleep.unwrap_or(Duration::MAX), bell.readable()).await
            {
                ready?.clear_ready();
            }
        }
    }
}
