//! Where the threads that a user asks for come from.

use std::sync::Arc;
use std::{fmt, io};

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::{Error, Result};

/// What a thread is to do. It returns when its pool or engine has closed.
pub type ThreadBody = Box<dyn FnOnce() + Send>;

type Spawn = dyn Fn(&str, ThreadBody) -> io::Result<()> + Send + Sync;

#[derive(Clone)]
pub(crate) struct Spawner(pub Arc<Spawn>);

impl Default for Spawner {
    fn default() -> Self {
        Self(Arc::new(|name, body| {
            std::thread::Builder::new().name(name.escape_debug().to_string()).spawn(body).map(drop)
        }))
    }
}

impl Spawner {
    /// With no `cpus`, the thread runs wherever the spawner puts it.
    pub fn spawn(
        &self,
        name: &str,
        cpus: &[usize],
        body: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let cpus = cpus.to_vec();
        let run = move || {
            let mut set = CpuSet::new();
            cpus.iter().for_each(|cpu| set.set(*cpu));
            if let Some(Err(cause)) = (!cpus.is_empty()).then(|| sched_setaffinity(None, &set)) {
                tracing::warn!(?cpus, %cause, "a thread cannot be kept on its CPUs");
            }
            body().unwrap_or_else(|error| tracing::error!(%error, "a thread cannot do its work"));
        };
        self.0(name, Box::new(run)).map_err(|cause| {
            Error::from(cause).during(format_args!("starting the thread `{name}`"))
        })
    }
}

pub(crate) fn cpus_exist(cpus: &[usize]) -> bool {
    let exists =
        |cpu: usize| std::path::Path::new(&format!("/sys/devices/system/cpu/cpu{cpu}")).exists();
    cpus.iter().all(|cpu| *cpu < CpuSet::MAX_CPU && (exists(*cpu) || !exists(0)))
}

impl fmt::Debug for Spawner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Spawner")
    }
}
