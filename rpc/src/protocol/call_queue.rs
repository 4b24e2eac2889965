//! The calls that wait on one link, oldest first.

use std::collections::VecDeque;

use super::Serial;

/// The calls lie side by side, so that a long queue costs no more for each than a short one.
pub(crate) struct CallQueue<T> {
    /// By rising serial. A removed call leaves a gap, but never at the front.
    entries: VecDeque<(Serial, Option<T>)>,
    len: usize,
}

impl<T> Default for CallQueue<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), len: 0 }
    }
}

impl<T> CallQueue<T> {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn insert(&mut self, serial: Serial, call: T) {
        self.len += 1;
        if self.entries.back().is_none_or(|(last, _)| *last < serial) {
            return self.entries.push_back((serial, Some(call)));
        }
        let position = self.entries.partition_point(|(other, _)| *other < serial);
        self.entries.insert(position, (serial, Some(call)));
    }

    pub fn front(&self) -> Option<&T> {
        self.entries.front()?.1.as_ref()
    }

    pub fn pop_front(&mut self) -> Option<T> {
        let call = self.entries.pop_front()?.1;
        self.after_removal();
        call
    }

    pub fn remove(&mut self, serial: Serial) -> Option<T> {
        let position = self.entries.binary_search_by_key(&serial, |(serial, _)| *serial).ok()?;
        let call = self.entries[position].1.take()?;
        self.after_removal();
        Some(call)
    }

    fn after_removal(&mut self) {
        self.len -= 1;
        while self.entries.pop_front_if(|(_, call)| call.is_none()).is_some() {}
        if self.len == 0 {
            self.entries.shrink_to(64);
        } else if self.entries.len() > 2 * self.len {
            self.entries.retain(|(_, call)| call.is_some());
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().filter_map(|(_, call)| call.as_ref())
    }

    pub fn into_calls(self) -> impl Iterator<Item = T> {
        self.entries.into_iter().filter_map(|(_, call)| call)
    }
}
