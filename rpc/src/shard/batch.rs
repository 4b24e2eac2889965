//! Gathering a thread's messages, so that they share one write.

use std::cell::Cell;

use super::Shard;
use crate::node::Node;

thread_local! {
    static CURRENT: Cell<BatchKey> = const { Cell::new(BatchKey(0)) };
    /// Whether a flush has been left to the current batch.
    static NEEDS_FLUSH: Cell<bool> = const { Cell::new(false) };
}

/// A shard in one word: its node's address, plus its index times two to the 52nd.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct BatchKey(usize);

impl BatchKey {
    const INDEX_SHIFT: u32 = 52;

    pub fn new(node: &Node, index: usize) -> Self {
        Self(std::ptr::from_ref(node).addr().wrapping_add(index << Self::INDEX_SHIFT))
    }
}

/// While it lives, this thread's calls go to one shard, and their messages wait for each other.
pub(crate) struct Batch<'a> {
    shard: &'a Shard,
    outer: (BatchKey, bool),
}

impl<'a> Batch<'a> {
    #[inline]
    pub fn begin(shard: &'a Shard) -> Self {
        Self { shard, outer: (CURRENT.replace(shard.batch_key), NEEDS_FLUSH.replace(false)) }
    }

    /// Returns whether the shard has to be flushed.
    #[inline]
    fn end(&self) -> bool {
        CURRENT.set(self.outer.0);
        NEEDS_FLUSH.replace(self.outer.1)
    }

    /// Ends it for a caller that holds the lock, and so will flush.
    #[inline]
    pub(super) fn end_locked(self) {
        std::mem::ManuallyDrop::new(self).end();
    }

    /// The index of the shard of the same engine for which this thread has a batch.
    pub(super) fn current_sibling(shard: &Shard) -> Option<usize> {
        let offset = CURRENT.get().0.wrapping_sub(BatchKey::new(&shard.node, 0).0);
        (offset.trailing_zeros() >= BatchKey::INDEX_SHIFT)
            .then_some(offset >> BatchKey::INDEX_SHIFT)
    }

    pub(super) fn is_open(shard: &Shard) -> bool {
        CURRENT.get() == shard.batch_key
    }

    /// Whether a batch will flush this shard later.
    pub(super) fn defers(shard: &Shard) -> bool {
        let defers = Self::is_open(shard);
        if defers {
            NEEDS_FLUSH.set(true);
        }
        defers
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if self.end() {
            self.shard.lock().io.endpoint.flush();
        }
    }
}
