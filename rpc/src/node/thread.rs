//! What the current thread does for engines, and so what it must not do.

use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Error, ErrorKind, Result};

thread_local! {
    static IS_DRIVING: Cell<bool> = const { Cell::new(false) };
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

/// While it lives, this thread runs handlers or futures for an engine, and must not block.
pub(crate) struct Driving(());

impl Driving {
    #[inline]
    pub fn begin() -> Result<Self> {
        if IS_DRIVING.replace(true) { Err(would_deadlock()) } else { Ok(Self(())) }
    }
}

impl Drop for Driving {
    #[inline]
    fn drop(&mut self) {
        IS_DRIVING.set(false);
    }
}

#[cold]
fn would_deadlock() -> Error {
    Error::new(
        ErrorKind::WouldDeadlock,
        "a blocking wait would stall the engine that this thread drives: use `.await` \
         (in a handler, with `handle_async`), or run the handler on a pool with `handle_on`",
    )
}

/// Fails where a blocking wait would.
pub(crate) fn check_may_block() -> Result<()> {
    Driving::begin().map(drop)
}

/// Runs `work` as a pool's worker, which never drives: no handler may run beneath its locks.
pub(super) fn as_worker(work: impl FnOnce()) -> Result<()> {
    check_may_block()?;
    let was_worker = IS_WORKER.replace(true);
    work();
    IS_WORKER.set(was_worker);
    Ok(())
}

#[inline]
pub(crate) fn is_worker() -> bool {
    IS_WORKER.get()
}

/// Threads are numbered in the order in which they first ask.
pub(crate) fn thread_number() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: usize = NEXT.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number)
}
