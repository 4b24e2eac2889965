//! Requests that are still to run, or running, although their callers have gone.
//!
//! No window bounds them, so they are charged to a budget. While they take over half of it, new requests
//! for the RPCs that they belong to have to get their room from it too. Other RPCs are not held up.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use caloris_bulk::__private::{Account, Charge, Claim, Semaphore};
use parking_lot::Mutex;

use crate::wire::RpcId;

pub(crate) struct Orphans {
    pub budget: Arc<Semaphore>,
    threshold: usize,
    bytes: AtomicUsize,
    /// How many each RPC has, if any.
    counts: Mutex<foldhash::HashMap<RpcId, usize>>,
}

/// Held until the request ends.
pub(crate) struct Orphan {
    orphans: Arc<Orphans>,
    rpc: RpcId,
    bytes: usize,
    _charge: Charge,
}

impl Orphans {
    pub(super) fn new(budget: Arc<Semaphore>, threshold: usize) -> Self {
        Self { budget, threshold, bytes: AtomicUsize::new(0), counts: Mutex::default() }
    }

    pub fn add(self: &Arc<Self>, rpc: RpcId, account: &Arc<Account>, bytes: usize) -> Orphan {
        self.bytes.fetch_add(bytes, Relaxed);
        *self.counts.lock().entry(rpc).or_default() += 1;
        let _charge = self.budget.force(Claim::new(Some(account), bytes));
        Orphan { orphans: Arc::clone(self), rpc, bytes, _charge }
    }

    /// Whether a new request for `rpc` has to get its room from the budget.
    #[inline]
    pub fn crowd(&self, rpc: RpcId) -> bool {
        self.bytes.load(Relaxed) > self.threshold && self.has_any_for(rpc)
    }

    #[cold]
    fn has_any_for(&self, rpc: RpcId) -> bool {
        self.counts.lock().contains_key(&rpc)
    }
}

impl Drop for Orphan {
    fn drop(&mut self) {
        self.orphans.bytes.fetch_sub(self.bytes, Relaxed);
        let mut counts = self.orphans.counts.lock();
        match counts.get_mut(&self.rpc) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(counts.remove(&self.rpc)),
        }
    }
}
