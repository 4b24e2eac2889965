//! An engine's pools, by name.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use caloris_bulk::__private::Monitor;
use parking_lot::Mutex;

use super::{ThreadPool, ThreadPoolConfig};
use crate::node::{Spawner, WaitStrategy};
use crate::{Error, Result};

pub(crate) struct Pools {
    /// `None` once the engine has closed.
    list: Mutex<Option<Vec<ThreadPool>>>,
    exist: AtomicBool,
}

impl Default for Pools {
    fn default() -> Self {
        Self { list: Mutex::new(Some(Vec::new())), exist: AtomicBool::new(false) }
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
        pool.add_threads(threads).inspect_err(|_| pool.close()).map(|()| pool)
    }

    /// Whether it has ever had one.
    pub fn exist(&self) -> bool {
        self.exist.load(Relaxed)
    }

    pub fn all(&self) -> Vec<ThreadPool> {
        self.list.lock().clone().unwrap_or_default()
    }

    pub fn close(&self) {
        let pools = self.list.lock().take();
        pools.iter().flatten().for_each(ThreadPool::close);
    }
}
