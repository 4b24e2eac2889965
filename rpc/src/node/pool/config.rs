//! What the user may choose about a pool of threads.

use serde::{Deserialize, Serialize};

use crate::node::cpus_exist;
use crate::{Error, Result};

pub(crate) const MAX_THREADS: usize = 65536;

/// The settings of one pool of threads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ThreadPoolConfig {
    pub(crate) threads: usize,
    #[serde(default)]
    pub(crate) cpus: Vec<usize>,
    pub(crate) max_queued: Option<usize>,
}

impl Default for ThreadPoolConfig {
    fn default() -> Self {
        Self::new(1)
    }
}

impl ThreadPoolConfig {
    /// A pool that starts so many threads. With none, it works only with threads that are lent.
    pub fn new(threads: usize) -> Self {
        Self { threads, cpus: Vec::new(), max_queued: None }
    }

    /// Keeps the threads that it starts on these CPUs.
    #[must_use]
    pub fn cpus(mut self, cpus: impl IntoIterator<Item = usize>) -> Self {
        self.cpus = cpus.into_iter().collect();
        self
    }

    /// Refuses jobs as [`Overloaded`](crate::ErrorKind::Overloaded) while so many wait for a thread. Without it, the
    /// callers' windows bound the queue, and callers are slowed down instead. The job that is refused
    /// is the newest of the peer that has most there.
    #[must_use]
    pub fn max_queued(mut self, jobs: usize) -> Self {
        self.max_queued = Some(jobs);
        self
    }

    pub(crate) fn check(&self, name: &str) -> Result<()> {
        self.check_cpus(name).and_then(|()| self.check_threads(name))
    }

    pub(crate) fn check_cpus(&self, name: &str) -> Result<()> {
        match cpus_exist(&self.cpus) {
            true => Ok(()),
            false => Err(Error::invalid_config(format_args!(
                "`thread_pools.{name}.cpus` must name CPUs that this host has"
            ))),
        }
    }

    pub(crate) fn check_threads(&self, name: &str) -> Result<()> {
        match self.threads {
            ..=MAX_THREADS => Ok(()),
            _ => Err(Error::invalid_config(format_args!(
                "`thread_pools.{name}.threads` must be at most {MAX_THREADS}"
            ))),
        }
    }
}

/// The size of a pool that needs no other setting.
impl From<usize> for ThreadPoolConfig {
    fn from(threads: usize) -> Self {
        Self::new(threads)
    }
}
