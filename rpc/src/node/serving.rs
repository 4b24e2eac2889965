//! The request whose handler this thread is running. What the handler takes is charged to its caller.

use std::cell::RefCell;
use std::sync::Arc;

use caloris_bulk::__private::Account;
use caloris_fabric::Time;

use crate::wire::Resource;

/// A request, as the things that it can wait for see it.
pub(crate) trait Served: Send + Sync {
    fn account(&self) -> &Arc<Account>;
    fn deadline(&self) -> Time;
    /// Tells its caller what it waits for. No shard's lock may be held.
    fn tell_waiting(&self, resource: Option<Resource>);
}

thread_local!(static CURRENT: RefCell<Option<Arc<dyn Served>>> = const { RefCell::new(None) });

/// While it lives, this thread works for a request.
pub(crate) struct Serving {
    outer: Option<Arc<dyn Served>>,
}

impl Serving {
    #[inline]
    pub fn begin(request: Arc<dyn Served>) -> Self {
        Self { outer: CURRENT.try_with(|current| current.replace(Some(request))).ok().flatten() }
    }

    #[inline]
    pub fn current() -> Option<Arc<dyn Served>> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    pub fn account() -> Option<Arc<Account>> {
        Self::current().map(|request| Arc::clone(request.account()))
    }
}

impl Drop for Serving {
    #[inline]
    fn drop(&mut self) {
        let _ = CURRENT.try_with(|current| current.replace(self.outer.take()));
    }
}
