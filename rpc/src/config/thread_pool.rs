//! What the user may choose about a pool of threads.

use std::collections::BTreeMap;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::invalid;
use crate::threads::cpus_exist;
use crate::{Printable, Result};

pub(super) const MAX_THREADS: usize = 65536;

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
    /// callers' windows bound the queue, and callers are slowed down instead.
    #[must_use]
    pub fn max_queued(mut self, jobs: usize) -> Self {
        self.max_queued = Some(jobs);
        self
    }

    pub(crate) fn check(&self, name: &str) -> Result<()> {
        self.check_cpus(name).and_then(|()| self.check_threads(name))
    }

    pub(super) fn check_cpus(&self, name: &str) -> Result<()> {
        match cpus_exist(&self.cpus) {
            true => Ok(()),
            false => Err(invalid(format_args!(
                "`thread_pools.{name}.cpus` must name CPUs that this host has"
            ))),
        }
    }

    pub(super) fn check_threads(&self, name: &str) -> Result<()> {
        match self.threads {
            ..=MAX_THREADS => Ok(()),
            _ => Err(invalid(format_args!(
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

type Pools = BTreeMap<String, ThreadPoolConfig>;

/// Reads the pools as any map is read, but warns of a name that is given twice.
pub(super) fn deserialize_all<'de, D: Deserializer<'de>>(from: D) -> Result<Pools, D::Error> {
    from.deserialize_map(PoolsVisitor)
}

struct PoolsVisitor;

impl<'de> Visitor<'de> for PoolsVisitor {
    type Value = Pools;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map from names to pools")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Pools, A::Error> {
        let mut pools = Pools::new();
        while let Some((name, pool)) = entries.next_entry::<String, _>()? {
            if pools.insert(name.clone(), pool).is_some() {
                tracing::warn!(
                    "`thread_pools.{}` is given twice; the last counts",
                    Printable(name)
                );
            }
        }
        Ok(pools)
    }
}
