//! Several ranges of bytes that count as one.

use std::ops::Range;
use std::sync::Arc;

/// Ranges of bytes in some memory or descriptor: a list, or a stride. It is cheap to clone.
///
/// A transfer takes them one after another, as if they were one range.
#[derive(Clone, Debug)]
pub struct Ranges(Form);

#[derive(Clone, Debug)]
enum Form {
    List(Arc<[Range<u64>]>),
    Stride { first: Range<u64>, step: u64, count: u64 },
}

impl Ranges {
    /// `count` ranges as long as `first`, each of which starts `step` bytes after the one before.
    pub fn stride(first: Range<u64>, step: u64, count: u64) -> Self {
        let count = if first.is_empty() { 0 } else { count };
        Self(Form::Stride { first, step, count })
    }

    /// Their bytes together, and where the furthest ends. Both saturate.
    pub(crate) fn len_and_end(&self) -> (u64, u64) {
        match &self.0 {
            Form::Stride { count: 0, .. } => (0, 0),
            Form::Stride { first, step, count } => (
                (first.end - first.start).saturating_mul(*count),
                first.end.saturating_add(step.saturating_mul(count - 1)),
            ),
            Form::List(list) => list.iter().fold((0, 0), |(len, end), range| {
                (len.saturating_add(range.end - range.start), end.max(range.end))
            }),
        }
    }

    /// Whether each starts where the one before has ended, or later.
    pub(crate) fn is_ascending(&self) -> bool {
        match &self.0 {
            Form::Stride { first, step, count } => *count < 2 || *step >= first.end - first.start,
            Form::List(list) => list.is_sorted_by(|before, after| before.end <= after.start),
        }
    }

    /// None is empty. Call it only once their end is known to be in range.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Range<u64>> + Send + Sync + use<> {
        let form = self.0.clone();
        (0..).map_while(move |index: u64| match &form {
            Form::List(list) => list.get(index as usize).cloned(),
            Form::Stride { first, step, count } => {
                (index < *count).then(|| first.start + index * step..first.end + index * step)
            }
        })
    }
}

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        Self(Form::List(ranges.into_iter().filter(|range| !range.is_empty()).collect()))
    }
}
