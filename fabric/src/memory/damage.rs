//! Which ranges of an exposure hold a mix of old and new bytes.
//!
//! A push puts its whole range in doubt with its first write. Its success clears that, and mends what
//! others had written there before it began.

use std::ops::Range;
use std::sync::{Arc, Weak};

/// Beyond so many, the ranges of broken pushes are merged into one that covers them.
const MAX_BROKEN: usize = 64;
/// With so many ranges in doubt, a success splits none of them.
const MAX_SPLIT: usize = 4 * MAX_BROKEN;

/// A peer's push. It is *broken* once it has been dropped without success.
pub(crate) struct Push {
    range: Range<u64>,
    began: u64,
    /// Cloned by each device operation that may still write for it. No other push mends it meanwhile.
    pub(super) in_flight: Arc<()>,
}

#[derive(Default)]
pub(super) struct Damage {
    doubts: Vec<Doubt>,
    /// Counts the writes of pushes, to order them.
    writes: u64,
}

struct Doubt {
    push: Weak<Push>,
    range: Range<u64>,
    last_write: u64,
}

impl Damage {
    pub fn begin(&self, range: Range<u64>) -> Arc<Push> {
        Arc::new(Push { range, began: self.writes, in_flight: Arc::default() })
    }

    pub fn on_write(&mut self, push: &Arc<Push>) {
        self.writes += 1;
        self.doubts.retain(|doubt| doubt.push.as_ptr() != Arc::as_ptr(push));
        let (range, last_write) = (push.range.clone(), self.writes);
        self.doubts.push(Doubt { push: Arc::downgrade(push), range, last_write });
        self.limit();
    }

    pub fn on_success(&mut self, push: &Arc<Push>) {
        self.doubts.retain(|doubt| doubt.push.as_ptr() != Arc::as_ptr(push));
        let mut rests = Vec::new();
        let is_at_rest = |push: Arc<Push>| Arc::strong_count(&push.in_flight) == 1;
        let is_over = |it: &&mut Doubt| {
            it.last_write <= push.began && it.push.upgrade().is_none_or(is_at_rest)
        };
        let may_split = self.doubts.len() < MAX_SPLIT;
        for doubt in self.doubts.iter_mut().filter(is_over) {
            let Range { start, end } = doubt.range;
            if !may_split && start < push.range.start && push.range.end < end {
                continue;
            }
            let range = start.max(push.range.end)..end;
            rests.push(Doubt { range, push: doubt.push.clone(), ..*doubt });
            doubt.range.end = end.min(push.range.start);
        }
        self.doubts.append(&mut rests);
        self.doubts.retain(|doubt| !doubt.range.is_empty());
        self.limit();
    }

    fn limit(&mut self) {
        let is_broken = |doubt: &Doubt| doubt.push.strong_count() == 0;
        if self.doubts.iter().filter(|doubt| is_broken(doubt)).count() > MAX_BROKEN {
            let all = self.doubts.extract_if(.., |doubt| is_broken(doubt)).reduce(|a, b| Doubt {
                range: a.range.start.min(b.range.start)..a.range.end.max(b.range.end),
                last_write: a.last_write.max(b.last_write),
                push: a.push,
            });
            self.doubts.extend(all);
        }
    }

    /// In order, and none touches the next.
    #[inline]
    pub fn ranges(&self) -> Vec<Range<u64>> {
        if self.doubts.is_empty() { Vec::new() } else { self.merged() }
    }

    #[cold]
    fn merged(&self) -> Vec<Range<u64>> {
        let mut ranges: Vec<_> = self.doubts.iter().map(|doubt| doubt.range.clone()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, last| {
            let touches = next.start <= last.end;
            last.end = if touches { last.end.max(next.end) } else { last.end };
            touches
        });
        ranges
    }
}

#[test]
fn a_push_mends_only_what_was_written_before_it_began() {
    let mut damage = Damage::default();
    let [early, late] = [0..100, 200..300].map(|range| damage.begin(range));
    damage.on_write(&early);
    let mender = damage.begin(50..250);
    [&mender, &late].into_iter().for_each(|push| damage.on_write(push));
    damage.on_success(&mender);
    assert_eq!(damage.ranges(), [0..50, 200..300]);
    damage.on_write(&early);
    assert_eq!(damage.ranges(), [0..100, 200..300]);
    let (read, mender) = (Arc::clone(&early.in_flight), damage.begin(0..100));
    damage.on_success(&mender);
    assert_eq!(damage.ranges(), [0..100, 200..300]);
    drop(read);
    for start in (1000..3000).step_by(2) {
        damage.on_write(&damage.begin(start..start + 1));
    }
    assert!(damage.doubts.len() <= MAX_BROKEN + 3);
    [&early, &late, &damage.begin(1000..3000)].into_iter().for_each(|push| damage.on_success(push));
    assert_eq!(damage.ranges(), []);
}

#[test]
fn many_pushes_into_the_range_of_a_stalled_one_keep_the_list_short() {
    let mut damage = Damage::default();
    let stalled = damage.begin(0..20_000);
    damage.on_write(&stalled);
    for start in (1..20_000).step_by(2) {
        damage.on_success(&damage.begin(start..start + 1));
    }
    assert_eq!(damage.doubts.len(), MAX_SPLIT);
    damage.on_success(&damage.begin(0..20_000));
    assert_eq!(damage.ranges(), []);
}
