//! An engine's pools, by name.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use caloris_bulk::__private::Monitor;
use parking_lot::Mutex;

use super::{ThreadPool, ThreadPoolConfig, simulated};
use crate::node::{Spawner, WaitStrategy};
use crate::{Error, Result};

pub(crate) struct Pools {
    /// `None` once the engine has closed.
    list: Mutex<Option<Vec<ThreadPool>>>,
    exist: AtomicBool,
    is_simulated: AtomicBool,
}

impl Default for Pools {
    fn default() -> Self {
        Self { list: Mutex::new(Some(Vec::new())), exist: false.into(), is_simulated: false.into() }
    }
}

impl Pools {
    pub fn find_or_start(
        &self,
        name: &str,
        config: ThreadPoolConfig,
        spawner: &Spawner,
        waiting: WaitStrategy,
        monitor: &Arc<Monitor>,
    ) -> Result<ThreadPool> {
        config.check(name)?;
        let mut locked = self.list.lock();
        let pools = locked.as_mut().ok_or_else(Error::shut_down)?;
        pools.retain(|pool| pool.config().is_some());
        if let Some(pool) = pools.iter().find(|pool| pool.name() == name) {
            return Ok(pool.clone());
        }
        let threads = config.threads;
        let pool = pools
            .push_mut(ThreadPool::new(name, config, spawner.clone(), waiting, monitor))
            .clone();
        drop(locked);
        self.exist.store(true, Relaxed);
        simulated::set(&pool, self.is_simulated.load(Relaxed));
        pool.add_threads(threads).inspect_err(|_| pool.close()).map(|()| pool)
    }

    /// Whether it has ever had one.
    pub fn exist(&self) -> bool {
        self.exist.load(Relaxed)
    }

    /// While that is on, a job runs only in [`Pools::simulate`].
    pub fn set_simulated(&self, is_on: bool) {
        self.is_simulated.store(is_on, Relaxed);
        self.all().iter().for_each(|pool| simulated::set(pool, is_on));
    }

    /// Runs each job that can run until it ends or blocks. Returns whether any got on.
    pub fn simulate(&self) -> bool {
        self.all().iter().fold(false, |any, pool| simulated::step(pool) | any)
    }

    pub fn all(&self) -> Vec<ThreadPool> {
        self.list.lock().clone().unwrap_or_default()
    }

    pub fn close(&self) {
        let pools = self.list.lock().take();
        pools.iter().flatten().for_each(ThreadPool::close);
    }
}
