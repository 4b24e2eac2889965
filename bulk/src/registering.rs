//! Registration in small steps, for callers that must not block.

use std::fmt;
use std::sync::Arc;

use caloris_fabric::{Error, Registration};

use crate::cache::{Cache, Lookup};
use crate::exposure::Registered;
use crate::memory::Piece;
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
    /// Where in a list the next step goes on.
    element: usize,
    done_before_element: usize,
    bulk: Bulk,
    memory: M,
}

impl Bulk {
    /// Begins to register `memory`. It does no work yet.
    pub fn register<M: Memory>(&self, memory: M) -> Registering<M> {
        Registering {
            done: Vec::new(),
            current: None,
            element: 0,
            done_before_element: 0,
            bulk: self.clone(),
            memory,
        }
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
        loop {
            let (mut index, mut result) = (self.done_before_element, Ok(true));
            let exists = self.memory.element_pieces(self.element, &mut |piece| {
                index += 1;
                if index > self.done.len() && matches!(result, Ok(true)) {
                    let (cache, current) = (&self.bulk.0.cache, &mut self.current);
                    result = register(cache, piece, current, &mut self.done, &mut budget);
                }
            });
            if !exists || !matches!(result, Ok(true)) {
                return result;
            }
            (self.element, self.done_before_element) = (self.element + 1, self.done.len());
        }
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

/// Goes on with the piece's registration, and returns whether that has moved from `current` to `done`.
fn register(
    cache: &Arc<Cache>,
    piece: Piece<'_>,
    current: &mut Option<Registration>,
    done: &mut Vec<Option<Arc<Registration>>>,
    budget: &mut usize,
) -> Result<bool, Error> {
    let finished = match current.take().map_or_else(|| cache.look_up(piece), Lookup::Miss) {
        Lookup::NotNeeded => None,
        Lookup::Hit(registration) => Some(registration),
        Lookup::Miss(registration) => {
            let registration = current.insert(registration);
            if !registration.is_complete() && *budget > 0 {
                cache.advance(registration, *budget)?;
                let len = piece.region.map_or(piece.bytes, |region| region.bytes).len();
                *budget = budget.saturating_sub(len.max(STEP / 32));
            }
            let Some(complete) = current.take_if(|it| it.is_complete()) else { return Ok(false) };
            Some(cache.store(piece, complete))
        }
    };
    done.push(finished);
    Ok(true)
}

impl<M> fmt::Debug for Registering<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registering")
            .field("segments_done", &self.done.len())
            .finish_non_exhaustive()
    }
}
