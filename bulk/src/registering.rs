//! Registration in small steps, for callers that must not block.

use std::fmt;
use std::sync::Arc;

use caloris_fabric::{Error, Registration};

use crate::cache::Lookup;
use crate::exposure::Registered;
use crate::{Bulk, Exposed, ExposedMut, Memory, MemoryError, MemoryMut};

/// About 40 µs of work on untouched pages.
const STEP: usize = 128 << 10;

/// Memory that is being registered. Call [`Registering::step`] until it returns true.
///
/// The fields are dropped in order, so registrations go before the memory does.
pub struct Registering<M> {
    /// One for each piece that is done.
    done: Vec<Option<Arc<Registration>>>,
    current: Option<Registration>,
    bulk: Bulk,
    memory: M,
}

impl Bulk {
    /// Begins to register `memory`. It does no work yet.
    pub fn register<M: Memory>(&self, memory: M) -> Registering<M> {
        Registering { done: Vec::new(), current: None, bulk: self.clone(), memory }
    }
}

impl<M: Memory> Registering<M> {
    /// Skips what is registered already, and returns whether that was all. Does not block.
    pub fn is_done(&mut self) -> bool {
        self.advance(0).unwrap_or(false)
    }

    /// Blocks for some tens of microseconds, and returns whether all is registered.
    pub fn step(&mut self) -> Result<bool, Error> {
        self.advance(STEP)
    }

    fn advance(&mut self, mut budget: usize) -> Result<bool, Error> {
        let (cache, mut index, mut result) = (&self.bulk.0.cache, 0, Ok(true));
        self.memory.pieces(&mut |piece| {
            index += 1;
            if index <= self.done.len() || !matches!(result, Ok(true)) {
                return;
            }
            let mut registration =
                match self.current.take().map_or_else(|| cache.look_up(piece), Lookup::Miss) {
                    Lookup::Needless => return self.done.push(None),
                    Lookup::Hit(registration) => return self.done.push(Some(registration)),
                    Lookup::Miss(registration) => registration,
                };
            if !registration.is_complete() && budget > 0 {
                result = cache.advance(&mut registration, budget).map(|()| true);
                let len = piece.region.map_or(piece.bytes, |region| region.bytes).len();
                budget = budget.saturating_sub(len.max(STEP / 32));
            }
            if registration.is_complete() {
                self.done.push(Some(cache.store(piece, registration)));
            } else {
                self.current = Some(registration);
                result = std::mem::replace(&mut result, Ok(false)).and(Ok(false));
            }
        });
        result
    }

    /// The memory. If it has an identity, what was registered stays in the cache.
    pub fn into_memory(self) -> M {
        self.memory
    }

    /// Like [`Bulk::expose`], which blocks only for what is left to register.
    pub fn expose(self) -> Result<Exposed<M>, MemoryError<M>> {
        drop(self.current);
        self.bulk.expose_registered(self.memory, Registered::from(self.done))
    }

    /// Like [`Bulk::expose_mut`], which blocks only for what is left to register.
    pub fn expose_mut(self) -> Result<ExposedMut<M>, MemoryError<M>>
    where
        M: MemoryMut,
    {
        drop(self.current);
        self.bulk.expose_registered_mut(self.memory, Registered::from(self.done))
    }
}

impl<M> fmt::Debug for Registering<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registering")
            .field("segments_done", &self.done.len())
            .finish_non_exhaustive()
    }
}
