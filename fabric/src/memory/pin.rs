//! Locked pages, counted.
//!
//! `mlock` does not count: one `munlock` undoes any number of locks on a page. Buffers share
//! pages, and engines share buffers, so the count has to span the process.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};

use crate::sys::page_size;
use crate::{Error, ErrorKind};

/// Each key is an address from which the count holds, up to the next key.
static COUNTS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// The most that is unlocked while the counts are held.
const UNLOCK_STEP: usize = 1 << 20;

/// A claim on the pages under a range. They are locked in steps, and unlocked with the last claim.
#[derive(Debug)]
pub(super) struct Pin {
    pages: Range<usize>,
    locked_up_to: usize,
}

impl Pin {
    pub fn claim(bytes: Range<usize>) -> Self {
        let page = page_size();
        let pages = bytes.start / page * page..bytes.end.next_multiple_of(page);
        recount(pages.clone(), |_, count| count + 1);
        Self { locked_up_to: pages.start, pages }
    }

    pub fn len(&self) -> usize {
        self.pages.len()
    }

    pub fn is_complete(&self) -> bool {
        self.locked_up_to == self.pages.end
    }

    /// Faults in and locks about `bytes` more.
    pub fn lock_more(&mut self, bytes: usize) -> Result<(), Error> {
        let len = bytes.min(self.pages.end - self.locked_up_to).next_multiple_of(page_size());
        // SAFETY: locking changes no byte, and the kernel checks the range.
        if unsafe { libc::mlock(self.locked_up_to as *const _, len) } != 0 {
            return Err(cannot_lock(self.len(), std::io::Error::last_os_error()));
        }
        self.locked_up_to += len;
        Ok(())
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        for start in self.pages.clone().step_by(UNLOCK_STEP) {
            recount(start..self.pages.end.min(start + UNLOCK_STEP), |pages, count| {
                if count == 1 {
                    // SAFETY: unlocking changes no byte, and the kernel checks the range.
                    unsafe { libc::munlock(pages.start as *const _, pages.len()) };
                }
                count - 1
            });
        }
    }
}

/// Replaces the count of each stretch within `pages`.
fn recount(pages: Range<usize>, mut change: impl FnMut(Range<usize>, usize) -> usize) {
    let mut counts = COUNTS.lock();
    let before =
        |counts: &BTreeMap<_, _>, at| counts.range(..at).next_back().map_or(0, |(_, n)| *n);
    for edge in [pages.start, pages.end] {
        let count = before(&counts, edge);
        counts.entry(edge).or_insert(count);
    }
    let mut end = pages.end;
    for (&start, count) in counts.range_mut(pages.clone()).rev() {
        *count = change(start..end, *count);
        end = start;
    }
    for edge in [pages.start, pages.end] {
        if counts.get(&edge) == Some(&before(&counts, edge)) {
            counts.remove(&edge);
        }
    }
}

pub(super) fn cannot_lock(len: usize, cause: std::io::Error) -> Error {
    let limit =
        getrlimit(Resource::Memlock).current.map_or("unlimited".into(), |n| format!("{n} bytes"));
    let message = format!(
        "cannot pin {len} bytes: {cause}; the limit on locked memory (RLIMIT_MEMLOCK) is {limit}: \
         raise it with `ulimit -l` or `memlock` in /etc/security/limits.conf"
    );
    Error::new(ErrorKind::Exhausted, message)
}
