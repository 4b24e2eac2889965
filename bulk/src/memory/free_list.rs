//! The free ranges of an arena.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Both trees hold the same ranges. None is empty, and no two touch.
#[derive(Debug, Default)]
pub(super) struct FreeList {
    end_by_start: BTreeMap<usize, usize>,
    /// The length and the start of each.
    by_len: BTreeSet<(usize, usize)>,
}

impl FreeList {
    /// Cuts `len` bytes off the shortest range that has them.
    pub fn take(&mut self, len: usize) -> Option<Range<usize>> {
        let &(available, start) = self.by_len.range((len, 0)..).next()?;
        self.remove(start);
        self.insert(start + len..start + available);
        Some(start..start + len)
    }

    /// Adds a range that is not free, and joins it with its neighbours.
    pub fn add(&mut self, Range { mut start, end }: Range<usize>) {
        let before = self.end_by_start.range(..start).next_back();
        if let Some((&earlier, _)) = before.filter(|(_, end)| **end == start) {
            self.remove(earlier);
            start = earlier;
        }
        let end = self.remove(end).unwrap_or(end);
        self.insert(start..end);
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.end_by_start.insert(range.start, range.end);
            self.by_len.insert((range.len(), range.start));
        }
    }

    /// Removes the range that begins at `start`, and returns its end.
    fn remove(&mut self, start: usize) -> Option<usize> {
        let end = self.end_by_start.remove(&start)?;
        self.by_len.remove(&(end - start, start));
        Some(end)
    }
}

#[test]
fn ranges_never_overlap_are_found_if_they_exist_and_join_again() {
    let (mut random, mut free) = (fastrand::Rng::with_seed(1), FreeList::default());
    let (mut is_taken, mut taken) = ([false; 200], Vec::new());
    free.add(0..200);
    for _ in 0..20_000 {
        let len = random.usize(1..20);
        if random.bool() && !taken.is_empty() {
            let range: Range<usize> = taken.swap_remove(random.usize(..taken.len()));
            is_taken[range.clone()].fill(false);
            free.add(range);
        } else if let Some(range) = free.take(len) {
            assert!(range.len() == len && !is_taken[range.clone()].contains(&true));
            is_taken[range.clone()].fill(true);
            taken.push(range);
        } else {
            assert!(is_taken.windows(len).all(|window| window.contains(&true)));
        }
    }
    taken.into_iter().for_each(|range| free.add(range));
    assert_eq!(free.take(200), Some(0..200));
}
