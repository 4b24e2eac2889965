//! Calls that wait, oldest first.

use std::collections::VecDeque;

use crate::protocol::Serial;

/// The calls lie side by side, so that a long queue costs no more for each than a short one.
pub(super) struct CallQueue<T> {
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

    #[inline(always)]
    pub fn insert(&mut self, serial: Serial, call: T) {
        self.len += 1;
        if self.entries.back().is_none_or(|(last, _)| *last < serial) {
            return self.entries.push_back((serial, Some(call)));
        }
        let position = self.entries.partition_point(|(other, _)| *other < serial);
        self.entries.insert(position, (serial, Some(call)));
    }

    /// Offers the calls to `takes`, oldest first, until it leaves one. They are dropped in place.
    #[inline]
    pub fn remove_while(&mut self, mut takes: impl FnMut(&mut T) -> bool) {
        for (_, entry) in &mut self.entries {
            match entry.as_mut().map(&mut takes) {
                Some(true) => (*entry, self.len) = (None, self.len - 1),
                Some(false) => break,
                None => {}
            }
        }
        self.close_gaps();
    }

    pub fn remove(&mut self, serial: Serial) -> Option<T> {
        let position = self.entries.binary_search_by_key(&serial, |(serial, _)| *serial).ok()?;
        let call = self.entries[position].1.take()?;
        self.len -= 1;
        self.close_gaps();
        Some(call)
    }

    fn close_gaps(&mut self) {
        let gaps = self.entries.iter().take_while(|(_, call)| call.is_none()).count();
        self.entries.drain(..gaps);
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
