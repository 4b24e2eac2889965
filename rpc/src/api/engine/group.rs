//! One thread that drives several engines.

use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::time::Duration;

use caloris_fabric::__private::Deadlines;
use caloris_fabric::Time;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use slab::Slab;

use crate::node::check_may_block;
use crate::{Engine, Result};

/// Engines that one thread drives, sleeping on all at once. Those without work cost nothing.
pub struct EngineGroup {
    epoll: OwnedFd,
    /// Each is between `prepare_wait` and `finish_wait`, except while it has its turn.
    engines: Slab<Engine>,
    deadlines: Deadlines,
    due: Vec<usize>,
}

impl EngineGroup {
    /// A group of these engines. Each stays in it until it has closed.
    pub fn new(engines: impl IntoIterator<Item = Engine>) -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(std::io::Error::from)?;
        let mut group =
            Self { epoll, engines: Slab::new(), deadlines: Deadlines::default(), due: Vec::new() };
        engines.into_iter().try_for_each(|engine| group.add(engine))?;
        Ok(group)
    }

    /// Adds an engine.
    pub fn add(&mut self, engine: Engine) -> Result<()> {
        let key = EventData::new_u64(self.engines.vacant_key() as u64);
        epoll::add(&self.epoll, &engine, key, EventFlags::IN).map_err(std::io::Error::from)?;
        let index = self.engines.insert(engine);
        self.prepare(index);
        Ok(())
    }

    /// Drives the engines until all have shut down.
    pub fn serve(&mut self) -> Result<()> {
        while !self.engines.is_empty() {
            self.progress(Duration::MAX)?;
        }
        Ok(())
    }

    /// Waits up to `timeout` for any engine to have work, and gives each that has some a turn.
    ///
    /// Returns whether there was any. It may return early. Handlers run inside this call.
    pub fn progress(&mut self, timeout: Duration) -> Result<bool> {
        check_may_block()?;
        let now = Time::now();
        let sleep = self
            .deadlines
            .earliest()
            .min(now + timeout)
            .left(now)
            .and_then(|span| Timespec::try_from(span).ok());
        let _ = poll(&mut [PollFd::new(&self.epoll, PollFlags::IN)], sleep.as_ref());
        let mut events = [MaybeUninit::uninit(); 256];
        if let Ok((ready, _)) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())) {
            self.due.extend(ready.iter().map(|event| event.data.u64() as usize));
        }
        let now = Time::now();
        self.due.extend(std::iter::from_fn(|| self.deadlines.pop_expired(now)));
        let mut worked = false;
        while let Some(index) = self.due.pop() {
            let Some(engine) = self.engines.get(index) else { continue };
            engine.finish_wait();
            let result = engine.progress(Duration::ZERO);
            self.prepare(index);
            worked |= result?;
        }
        Ok(worked)
    }

    fn prepare(&mut self, index: usize) {
        let sleep = self.engines[index].prepare_wait();
        self.deadlines.set(index, sleep.map_or(Time::NEVER, |span| Time::now() + span));
        if self.engines[index].is_closed() {
            self.deadlines.set(index, Time::NEVER);
            let engine = self.engines.remove(index);
            engine.finish_wait();
            let _ = epoll::delete(&self.epoll, &engine);
        }
    }
}

impl Drop for EngineGroup {
    fn drop(&mut self) {
        self.engines.iter().for_each(|(_, engine)| engine.finish_wait());
    }
}

impl fmt::Debug for EngineGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EngineGroup").field("engines", &self.engines.len()).finish()
    }
}
