//! Driving an engine from a tokio runtime.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::pin::pin;
use std::time::Duration;

use futures_util::future::select;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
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

/// tokio's own timer rounds up to milliseconds, so shorter naps use the kernel's.
const LONGEST_NAP: Duration = Duration::from_millis(5);

#[allow(deprecated, reason = "it is unsound only for descriptors that can close, unlike these")]
fn watch<T: AsRawFd>(file: T) -> io::Result<AsyncFd<T>> {
    AsyncFd::with_interest(file, Interest::READABLE)
}

async fn nap(timer: &AsyncFd<OwnedFd>, span: Duration) -> io::Result<()> {
    let it_value = Timespec { tv_sec: 0, tv_nsec: span.subsec_nanos().into() };
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    timerfd_settime(timer, TimerfdTimerFlags::empty(), &once)?;
    timer.readable().await.map(|mut ready| ready.clear_ready())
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
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags).map_err(io::Error::from)?;
        let (bell, timer) = (watch(self.as_fd())?, watch(timer)?);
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
            } else if let Some(span) = sleep.filter(|span| *span < LONGEST_NAP) {
                let rung = async { bell.readable().await.map(|mut ready| ready.clear_ready()) };
                select(pin!(rung), pin!(nap(&timer, span))).await.factor_first().0?;
            } else if let Ok(ready) =
                tokio::time::timeout(sleep.unwrap_or(Duration::MAX), bell.readable()).await
            {
                ready?.clear_ready();
            }
        }
    }
}
