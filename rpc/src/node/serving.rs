//! The request whose handler this thread is running. What the handler takes is charged to its caller.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use caloris_bulk::__private::Account;
use caloris_fabric::Time;

use crate::wire::Resource;

/// A request, as the things that it can wait for see it.
pub(crate) trait Served: Send + Sync {
    fn account(&self) -> &Arc<Account>;
    fn deadline(&self) -> Time;
    fn span(&self) -> Option<&tracing::Span>;
    /// Tells its caller what it waits for. No shard's lock may be held.
    fn tell_waiting(&self, resource: Option<Resource>);
}

/// A [`Serving`] always takes it out again, so the thread need not drop it.
type Current = Option<ManuallyDrop<Arc<dyn Served>>>;

thread_local!(static CURRENT: Cell<Current> = const { Cell::new(None) });

/// While it lives, this thread works for a request.
pub(crate) struct Serving {
    outer: Current,
}

impl Serving {
    #[inline(always)]
    pub fn begin(request: Arc<dyn Served>) -> Self {
        Self { outer: CURRENT.replace(Some(ManuallyDrop::new(request))) }
    }

    #[inline]
    pub fn current() -> Option<Arc<dyn Served>> {
        let current = CURRENT.take();
        let request = current.as_deref().cloned();
        CURRENT.set(current);
        request
    }

    pub fn account() -> Option<Arc<Account>> {
        Self::current().map(|request| Arc::clone(request.account()))
    }
}

impl Drop for Serving {
    #[inline(always)]
    fn drop(&mut self) {
        drop(CURRENT.replace(self.outer.take()).map(ManuallyDrop::into_inner));
    }
}
