//! An owner and a holder on one thread, stepped by hand so that a test can act half-way.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use caloris_bulk::{
    Budgets, Buffer, Bulk, Error, Extent, Memory, MemoryError, MemoryMut, RemoteBulk, Transfer,
};
use caloris_fabric::{Endpoint, Event, Events, Settings, TransferId};

use crate::backends::Backend;

pub fn extent(local_offset: u64, remote_offset: u64, len: Option<u64>) -> Extent {
    let mut extent = Extent::default();
    (extent.local_offset, extent.remote_offset, extent.len) = (local_offset, remote_offset, len);
    extent
}

pub struct Node {
    pub endpoint: Endpoint,
    pub bulk: Bulk,
    events: Events,
}

pub struct World {
    pub backend: Backend,
    pub owner: Node,
    pub holder: Node,
    pub results: HashMap<TransferId, Result<(), Error>>,
}

pub struct Running<M: Memory> {
    pub transfer: Transfer<M>,
    pub id: Option<TransferId>,
}

impl Node {
    pub fn new(backend: &Backend, settings: Settings, budgets: Budgets) -> Self {
        let endpoint = backend.listen(settings);
        Self { bulk: Bulk::new(&endpoint, budgets), endpoint, events: Events::new() }
    }

    pub fn library_buffer(&self, bytes: &[u8]) -> Buffer {
        let mut buffer = self.bulk.buffer(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }
}

impl World {
    pub fn new(backend: Backend) -> Self {
        Self::with(backend.settings(), Budgets::default(), backend)
    }

    pub fn with(settings: Settings, budgets: Budgets, backend: Backend) -> Self {
        let [owner, holder] = [(); 2].map(|()| Node::new(&backend, settings.clone(), budgets));
        Self { backend, owner, holder, results: HashMap::new() }
    }

    pub fn step(&mut self) {
        self.owner.endpoint.poll(self.backend.tick(), &mut self.owner.events);
        self.holder.endpoint.poll(self.backend.tick(), &mut self.holder.events);
        for event in self.holder.events.iter() {
            if let Event::Transferred(id, result) = event {
                self.results.insert(id, result.clone());
            }
        }
    }

    pub fn until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let (mut traffic, mut since) = (self.holder.endpoint.traffic(), Instant::now());
        while !is_done(self) {
            // On a busy machine a long transfer takes any time, so only standing still counts.
            if std::mem::replace(&mut traffic, self.holder.endpoint.traffic()) != traffic {
                since = Instant::now();
            }
            assert!(since.elapsed() < Duration::from_secs(60), "it never happened");
            self.step();
        }
    }

    pub fn start<M: Memory>(&mut self, transfer: Transfer<M>) -> Running<M> {
        Running {
            id: transfer.start(&mut self.holder.endpoint, self.backend.tick()).unwrap(),
            transfer,
        }
    }

    pub fn start_pull<M: MemoryMut>(&mut self, remote: &RemoteBulk, into: M) -> Running<M> {
        self.start(self.holder.bulk.pull(remote, into, Extent::default()).unwrap())
    }

    pub fn start_push<M: Memory>(&mut self, remote: &RemoteBulk, from: M) -> Running<M> {
        self.start(self.holder.bulk.push(remote, from, Extent::default()).unwrap())
    }

    pub fn has_ended<M: Memory>(&self, running: &Running<M>) -> bool {
        running.id.is_none_or(|id| self.results.contains_key(&id))
    }

    pub fn finish<M: Memory>(&mut self, running: Running<M>) -> Result<M, MemoryError<M>> {
        self.until(|world| world.has_ended(&running));
        running
            .transfer
            .finish(running.id.and_then(|id| self.results.remove(&id)).unwrap_or(Ok(())))
    }

    pub fn pull<M: MemoryMut>(
        &mut self,
        remote: &RemoteBulk,
        into: M,
        extent: Extent,
    ) -> Result<M, MemoryError<M>> {
        let running = self.start(self.holder.bulk.pull(remote, into, extent)?);
        self.finish(running)
    }

    pub fn push<M: Memory>(
        &mut self,
        remote: &RemoteBulk,
        from: M,
        extent: Extent,
    ) -> Result<M, MemoryError<M>> {
        let running = self.start(self.holder.bulk.push(remote, from, extent)?);
        self.finish(running)
    }

    /// The memory in an error, once no device holds it.
    pub fn recover<M: Memory>(&mut self, error: MemoryError<M>) -> M {
        let mut state = Some(Err(error));
        self.until(|_| {
            state = state.take().map(|state| state.or_else(MemoryError::into_memory));
            matches!(state, Some(Ok(_)))
        });
        state.unwrap().unwrap()
    }
}

/// Bytes that differ with `seed`, and of which none is zero.
pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.iter_mut().for_each(|byte| *byte |= 1);
    bytes
}
