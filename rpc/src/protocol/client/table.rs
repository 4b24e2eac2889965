//! The calls of one link, by their ids.

use crate::wire::CallId;

/// A table that has held more can give its memory back when it is empty.
const KEPT: usize = 1024;

/// The id that was freed last is used next, so the ids stay small.
pub(super) struct Table<T> {
    values: Vec<Option<T>>,
    vacant: Vec<CallId>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { values: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Table<T> {
    pub fn len(&self) -> usize {
        self.values.len() - self.vacant.len()
    }

    /// Returns the value's id.
    #[inline(always)]
    pub fn insert(&mut self, value: T) -> CallId {
        let id = self.vacant.pop().unwrap_or_else(|| self.grow());
        // There was none, and saying so spares the code to drop it.
        std::mem::forget(self.values[id.0 as usize].replace(value));
        id
    }

    #[cold]
    fn grow(&mut self) -> CallId {
        self.values.push(None);
        CallId(self.values.len() as u32 - 1)
    }

    pub fn get(&self, id: CallId) -> Option<&T> {
        self.values.get(id.0 as usize)?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, id: CallId) -> Option<&mut T> {
        self.values.get_mut(id.0 as usize)?.as_mut()
    }

    /// For an id that has a value.
    #[inline(always)]
    pub fn remove(&mut self, id: CallId) {
        drop(self.values[id.0 as usize].take());
        self.vacant.push(id);
    }

    #[inline]
    pub fn shrink_if_empty(&mut self) {
        if self.vacant.len() > KEPT && self.len() == 0 {
            self.shrink();
        }
    }

    #[cold]
    fn shrink(&mut self) {
        *self = Self::default();
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.values.iter().flatten()
    }

    pub fn into_values(self) -> impl Iterator<Item = T> {
        self.values.into_iter().flatten()
    }
}
