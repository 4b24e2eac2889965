//! Which threads an async runtime that serves the engine may depend on.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::thread_number;

/// One more than the number of the thread that last polled the serving future, or 0.
#[derive(Default)]
pub(crate) struct RuntimeThread(AtomicUsize);

impl RuntimeThread {
    pub fn set_to_this_thread(&self) {
        self.0.store(thread_number() + 1, Relaxed);
    }

    /// A runtime of one thread has no context, and stands still, between its calls of `block_on`.
    pub fn may_depend_on_this_thread(&self) -> bool {
        let last = self.0.load(Relaxed);
        last != 0 && (last == thread_number() + 1 || tokio::runtime::Handle::try_current().is_ok())
    }
}
