//! The transfers that wait for room in a link's window, oldest first.

use std::collections::BTreeMap;

use super::{RangeIter, Transfer};

/// By the numbers that their user knows them by. One with ranges stays until the last has started.
#[derive(Default)]
pub(super) struct Waiting(BTreeMap<u64, (Transfer, Option<RangeIter>)>);

impl Waiting {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, number: u64) -> bool {
        self.0.contains_key(&number)
    }

    pub fn insert(&mut self, number: u64, transfer: Transfer, ranges: Option<RangeIter>) {
        self.0.insert(number, (transfer, ranges));
    }

    pub fn remove(&mut self, number: u64) {
        self.0.remove(&number);
    }

    pub fn remove_if(&mut self, goes: impl Fn(&Transfer) -> bool) -> impl Iterator<Item = u64> {
        self.0.extract_if(.., move |_, (transfer, _)| goes(transfer)).map(|(number, _)| number)
    }

    /// The next contiguous transfer, its user's number, and whether it is one range of that.
    pub fn pop(&mut self) -> Option<(Transfer, u64, bool)> {
        let mut first = self.0.first_entry()?;
        let (number, (rest, ranges)) = (*first.key(), first.get_mut());
        let (mut next, is_part) = (*rest, ranges.is_some());
        if let Some(range) = ranges.as_mut().and_then(Iterator::next) {
            next.remote.advance(range.start);
            next.len = next.len.min(range.end - range.start);
        }
        rest.local.advance(next.len);
        rest.len -= next.len;
        if rest.len == 0 {
            first.remove();
        }
        Some((next, number, is_part))
    }
}
