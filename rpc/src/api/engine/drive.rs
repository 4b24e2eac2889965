//! The ways in which a thread lends itself to an engine.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use caloris_fabric::{Endpoint, Time, Wait};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::Engine;
use crate::node::{check_may_block, is_worker};
use crate::{Error, ErrorKind, Result, WaitStrategy, shard};

impl Engine {
    /// Drives the engine on this thread until it has shut down. Threads that wait meanwhile sleep.
    ///
    /// If several threads serve, they divide the [shards](crate::Config::shards) among them. Fails as
    /// [`ErrorKind::WouldDeadlock`] inside a handler.
    pub fn serve(&self) -> Result<()> {
        self.check_may_drive()?;
        self.mark_ready();
        match self.node().has_progress_threads() {
            true => self.block_on(self.closed())?,
            false => shard::serve(&self.shard, self.closed())?,
        }
    }

    /// Starts the threads that drive the engine from now on, one for each shard, unless it has them.
    /// They come from the configured spawner, and end with the engine.
    pub fn start_progress_thread(&self) -> Result<()> {
        self.node().check_process()?;
        self.mark_ready();
        self.start_drivers()
    }

    pub(super) fn start_drivers(&self) -> Result<()> {
        let (node, config) = (self.node(), &self.common().config);
        if node.has_progress_threads.swap(true, Relaxed) {
            return Ok(());
        }
        for index in 0..node.shard_count {
            let name = match index {
                0 => "caloris-progress".into(),
                _ => format!("caloris-progress-{index}"),
            };
            let engine = Self::unowned(&self.shard);
            let drive = move || shard::serve(&engine.shard, engine.closed())?;
            // Those that have started serve all the shards.
            let started = config.spawner.spawn(&name, &config.progress_cpus, drive);
            started.inspect_err(|_| node.has_progress_threads.store(index > 0, Relaxed))?;
        }
        Ok(())
    }

    /// Says that the handlers are registered. `serve`, `progress` and `start_progress_thread` do too.
    ///
    /// Until then, or until 5 s after the last registration, a listening engine keeps requests that
    /// have no handler rather than refusing them.
    pub fn mark_ready(&self) {
        if !self.node().is_ready.load(Relaxed) {
            self.shards().for_each(|shard| shard.lock().set_ready());
            self.node().is_ready.store(true, Relaxed);
        }
    }

    /// Runs `future` on this thread, and drives the engine meanwhile unless another thread does.
    ///
    /// The calls that one poll of the future starts are sent together. Fails as
    /// [`ErrorKind::WouldDeadlock`] on a thread that is driving an engine already.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> Result<F::Output> {
        // Making the future may send a call.
        check_may_block()?;
        shard::block_on(&self.shard.for_this_thread(), pin!(future.into_future()))
    }

    /// Does the work that is ready, waiting up to `timeout` for some. Returns whether there was any.
    ///
    /// Handlers run on this thread, inside this call. If another thread is driving, this one only
    /// waits. Fails as [`ErrorKind::WouldDeadlock`] inside a handler.
    pub fn progress(&self, timeout: Duration) -> Result<bool> {
        self.check_may_drive()?;
        self.mark_ready();
        shard::progress(&self.shard.for_this_thread(), timeout)
    }

    /// Flushes, and says how long an event loop may sleep on the engine's file descriptor:
    /// zero for "not at all", and `None` for "until it is readable".
    ///
    /// Always follow it with [`finish_wait`](Self::finish_wait) and then
    /// [`progress`](Self::progress). Between the two, whatever leaves work or an earlier deadline
    /// makes the descriptor readable.
    #[must_use = "sleeping longer loses wake-ups"]
    pub fn prepare_wait(&self) -> Option<Duration> {
        let now = self.node().now();
        let waits = self.shards().map(|shard| shard.lock().prepare_wait(now));
        let settings = &self.node().settings;
        // A virtual clock moves only during sleep.
        let spins = settings.wait_strategy == WaitStrategy::Spin && settings.network.is_none();
        match waits.fold(Wait::Until(Time::NEVER), Wait::min) {
            _ if spins => Some(Duration::ZERO),
            Wait::Busy => Some(Duration::ZERO),
            Wait::Until(deadline) => deadline.left(now),
        }
    }

    /// Ends the wait that [`prepare_wait`](Self::prepare_wait) began.
    pub fn finish_wait(&self) {
        self.shards().for_each(|shard| shard.lock().finish_wait());
    }

    fn check_may_drive(&self) -> Result<()> {
        self.node().check_process()?;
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
        self.common().any_bell.as_ref().map_or(self.shard.bell.as_fd(), AsFd::as_fd)
    }
}

/// One descriptor for several endpoints. A lone one needs none.
pub(super) fn join_bells(endpoints: &[Endpoint]) -> std::io::Result<Option<OwnedFd>> {
    if endpoints.len() == 1 {
        return Ok(None);
    }
    let joined = epoll::create(CreateFlags::CLOEXEC)?;
    for endpoint in endpoints {
        epoll::add(&joined, endpoint.bell(), EventData::new_u64(0), EventFlags::IN)?;
    }
    Ok(Some(joined))
}
