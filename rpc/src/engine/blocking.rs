//! The ways in which a thread lends itself to an engine.

use std::os::fd::{AsFd, BorrowedFd};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use caloris_fabric::{Time, Wait};

use super::driver::Visit;
use super::seat::Role;
use super::signal::Signal;
use super::turn::{Batch, Driving, is_worker};
use super::{Engine, Shared};
use crate::threads::end_waiting_for_call;
use crate::{Error, ErrorKind, Result, WaitStrategy};

impl Engine {
    /// Drives the engine on this thread until it has shut down. Threads that wait meanwhile sleep.
    ///
    /// Fails as [`ErrorKind::WouldDeadlock`] inside a handler.
    pub fn serve(&self) -> Result<()> {
        self.check_may_drive()?;
        self.mark_ready();
        self.shared.run_until(self.shared.role(Role::Server), pin!(self.shared.closed()))?
    }

    /// Starts the one thread that drives the engine from now on, unless it has one. The thread comes
    /// from the configured spawner, and ends with the engine.
    pub fn start_progress_thread(&self) -> Result<()> {
        self.shared.check_process()?;
        self.mark_ready();
        self.start_driver()
    }

    pub(super) fn start_driver(&self) -> Result<()> {
        let (shared, config) = (Arc::clone(&self.shared), &self.shared.config);
        if shared.has_progress_thread.swap(true, Relaxed) {
            return Ok(());
        }
        let drive = move || shared.run_until(Role::Server, pin!(shared.closed()))?;
        let started = config.spawner.spawn("caloris-progress", &config.progress_cpus, drive);
        started.inspect_err(|_| self.shared.has_progress_thread.store(false, Relaxed))
    }

    /// Says that the handlers are registered. `serve`, `progress` and `start_progress_thread` do too.
    ///
    /// Until then, or until 5 s after the last registration, a listening engine keeps requests that
    /// have no handler rather than refusing them.
    #[inline]
    pub fn mark_ready(&self) {
        if !self.shared.is_ready.load(Relaxed) {
            self.shared.lock().set_ready();
            self.shared.is_ready.store(true, Relaxed);
        }
    }

    /// Runs `future` on this thread, and drives the engine meanwhile unless another thread does.
    ///
    /// The calls that one poll of the future starts are sent together. Fails as
    /// [`ErrorKind::WouldDeadlock`] on a thread that is driving an engine already.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> Result<F::Output> {
        self.shared.wait(pin!(future.into_future()))
    }

    /// Does the work that is ready, waiting up to `timeout` for some. Returns whether there was any.
    ///
    /// Handlers run on this thread, inside this call. If another thread is driving, this one only
    /// waits. Fails as [`ErrorKind::WouldDeadlock`] inside a handler.
    pub fn progress(&self, timeout: Duration) -> Result<bool> {
        self.check_may_drive()?;
        let _driving = Driving::begin()?;
        self.mark_ready();
        let until = if timeout.is_zero() { Time::ZERO } else { self.shared.now() + timeout };
        Ok(Signal::with(|signal| {
            let mut visit = Visit::new(&self.shared, signal, self.shared.role(Role::Waiter));
            loop {
                signal.lower();
                let worked = visit.attend(until);
                if worked || timeout.is_zero() || self.is_closed() || self.shared.now() >= until {
                    return worked;
                }
            }
        }))
    }

    /// Flushes, and says how long an event loop may sleep on the engine's file descriptor:
    /// zero for "not at all", and `None` for "until it is readable".
    ///
    /// Always follow it with [`finish_wait`](Self::finish_wait) and then
    /// [`progress`](Self::progress). Between the two, whatever leaves work or an earlier deadline
    /// makes the descriptor readable.
    #[must_use = "sleeping longer loses wake-ups"]
    pub fn prepare_wait(&self) -> Option<Duration> {
        let now = self.shared.now();
        match self.shared.prepare_wait(now) {
            _ if self.shared.config.wait_strategy == WaitStrategy::Spin => Some(Duration::ZERO),
            Wait::Busy => Some(Duration::ZERO),
            Wait::Until(deadline) => deadline.left(now),
        }
    }

    /// Ends the wait that [`prepare_wait`](Self::prepare_wait) began.
    pub fn finish_wait(&self) {
        self.shared.finish_wait();
    }

    fn check_may_drive(&self) -> Result<()> {
        self.shared.check_process()?;
        match is_worker() {
            true => Err(Error::new(
                ErrorKind::WouldDeadlock,
                "a pool's worker cannot drive an engine; use another thread",
            )),
            false => Ok(()),
        }
    }
}

/// The descriptor to wait on after [`Engine::prepare_wait`].
impl AsFd for Engine {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.bell.as_fd()
    }
}

impl Shared {
    /// Blocks until `future` is ready. If that is not allowed, it has not been polled.
    #[inline]
    pub fn wait<F: Future>(self: &Arc<Self>, future: Pin<&mut F>) -> Result<F::Output> {
        self.run_until(self.role(Role::Waiter), future)
    }

    #[inline]
    fn role(&self, wanted: Role) -> Role {
        match wanted {
            _ if is_worker() || self.has_progress_thread() => Role::Bystander,
            #[cfg(feature = "tokio")]
            Role::Waiter if self.tokio_thread.may_depend_on_caller() => Role::InRuntime,
            _ => wanted,
        }
    }

    #[inline]
    fn run_until<F: Future>(
        self: &Arc<Self>,
        role: Role,
        mut future: Pin<&mut F>,
    ) -> Result<F::Output> {
        self.check_process()?;
        let _driving = Driving::begin()?;
        Ok(Signal::with(|signal| {
            let mut visit = Visit::new(self, signal, role);
            loop {
                signal.lower();
                let batch = Batch::begin(self);
                if let Poll::Ready(output) =
                    future.as_mut().poll(&mut Context::from_waker(signal.waker()))
                {
                    if role == Role::Bystander {
                        end_waiting_for_call();
                    }
                    return output;
                }
                drop(batch);
                visit.attend(Time::NEVER);
                while !signal.is_raised() {
                    visit.attend(Time::NEVER);
                }
            }
        }))
    }
}
