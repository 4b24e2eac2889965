//! What the current thread is in the middle of.

use std::cell::Cell;

use super::Shared;
use crate::{Error, ErrorKind, Result};

thread_local! {
    /// The engine whose messages this thread is gathering, and whether there are any.
    static BATCH: Cell<(*const Shared, bool)> = const { Cell::new((std::ptr::null(), false)) };
    static IS_DRIVING: Cell<bool> = const { Cell::new(false) };
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

/// While it lives, this thread's messages on one engine wait for each other.
pub(super) struct Batch<'a> {
    shared: &'a Shared,
    outer: (*const Shared, bool),
}

impl<'a> Batch<'a> {
    #[inline]
    pub fn begin(shared: &'a Shared) -> Self {
        Self { shared, outer: BATCH.replace((shared, false)) }
    }

    /// Whether a batch will flush this engine later.
    #[inline]
    pub fn defers(shared: &Shared) -> bool {
        let defers = std::ptr::eq(BATCH.get().0, shared);
        if defers {
            BATCH.set((shared, true));
        }
        defers
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        if BATCH.replace(self.outer).1 {
            self.shared.lock().endpoint.flush();
        }
    }
}

/// While it lives, this thread runs handlers or futures for an engine, and must not block.
pub(super) struct Driving(());

impl Driving {
    #[inline]
    pub fn begin() -> Result<Self> {
        match IS_DRIVING.replace(true) {
            false => Ok(Self(())),
            true => Err(Error::new(
                ErrorKind::WouldDeadlock,
                "a blocking wait would stall the engine that this thread drives: use `.await` \
                 (in a handler, with `handle_async`), or run the handler on a pool with `handle_on`",
            )),
        }
    }
}

impl Drop for Driving {
    #[inline]
    fn drop(&mut self) {
        IS_DRIVING.set(false);
    }
}

/// Fails where a blocking wait would.
#[inline]
pub(crate) fn check_may_block() -> Result<()> {
    Driving::begin().map(drop)
}

/// Runs `work` as a pool's worker: no handler may run beneath the locks that it holds.
pub(crate) fn never_drive_on_this_thread(work: impl FnOnce()) -> Result<()> {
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
