//! Allocating memory, exposing it and taking it back.

use std::fmt;

use super::lift;
use crate::{
    Buffer, CacheStatistics, Engine, Exposed, Memory, MemoryError, MemoryMut, RemoteBulk, Result,
};

/// Memory that peers may pull from and push to. Dropping it revokes that.
#[must_use = "dropping it revokes the exposure"]
pub struct ExposedMut<M: MemoryMut>(pub(super) caloris_bulk::ExposedMut<M>);

impl Engine {
    /// A zeroed, page-aligned library buffer: the kind that peers on `sm` read fastest.
    ///
    /// A freed one is used again, still registered; it blocks only to zero that. Fails if the process
    /// is out of address space or descriptors.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Ok(self.node().bulk.buffer(len)?)
    }

    /// Like [`Engine::buffer`], on transparent huge pages if the host grants them.
    pub fn huge_buffer(&self, len: usize) -> Result<Buffer> {
        Ok(self.node().bulk.huge_buffer(len)?)
    }

    /// Lets peers pull from `memory` until it is taken back or dropped.
    ///
    /// Blocks only if the memory has to be pinned. If that fails, the error holds the memory.
    pub fn expose<M: Memory>(&self, memory: M) -> Result<Exposed<M>, MemoryError<M>> {
        self.node().bulk.expose(memory).map_err(lift)
    }

    /// Like [`Engine::expose`], and peers may push to it as well. A push needs this engine to be driven.
    ///
    /// ```
    /// # let engine = caloris::Engine::listen("sm")?;
    /// # let peer = engine.peer(engine.address().unwrap())?;
    /// let exposed = engine.expose_mut(vec![0u8; 3])?;
    /// engine.push(&exposed.remote(), vec![1u8, 2, 3]).wait()?; // It is usually a peer that does.
    /// assert_eq!(exposed.take_back()?, [1, 2, 3]);
    /// # engine.shutdown().wait()?;
    /// # Ok::<(), caloris::Error>(())
    /// ```
    pub fn expose_mut<M: MemoryMut>(&self, memory: M) -> Result<ExposedMut<M>, MemoryError<M>> {
        self.node().bulk.expose_mut(memory).map(ExposedMut).map_err(lift)
    }

    /// The counters of the registration cache.
    pub fn cache_statistics(&self) -> CacheStatistics {
        self.node().bulk.cache_statistics()
    }
}

impl<M: MemoryMut> ExposedMut<M> {
    /// The descriptor to send to peers.
    pub fn remote(&self) -> RemoteBulk {
        self.0.remote()
    }

    /// Revokes the exposure and returns the memory, still registered. Never waits for a peer, and
    /// no transfer writes to the memory afterwards.
    ///
    /// Fails as [`Damaged`](crate::ErrorKind::Damaged) if a push ended half-way, and as
    /// [`Busy`](crate::ErrorKind::Busy) if a network card is still writing one. The error holds the
    /// memory.
    pub fn take_back(self) -> Result<M, MemoryError<M>> {
        self.0.take_back().map_err(lift)
    }
}

impl<M: MemoryMut> fmt::Debug for ExposedMut<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
