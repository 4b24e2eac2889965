//! Everything that an engine divides among its peers, other than its pools of threads.
//!
//! The rules are those of [`Share`]. The budgets follow from `max_buffered_bytes`:
//!
//! | for | how much | beyond it |
//! |---|---|---|
//! | large arguments, all requests of budgeted handlers, and large replies that wait to be fetched | all of it | arguments wait |
//! | large arguments of nested calls that find no room there | an eighth for each level | they wait, or at the last level fail |
//! | large replies that this side fetches | all of it again, or an engine that calls itself could wait for itself | they wait |
//! | the wider windows of channels that callers send through | a quarter | a channel keeps its narrow one |
//! | requests whose callers have gone | half | new requests for the same RPCs wait |
//! | what is written off | all of it again | nothing more is |

use std::cell::LazyCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use caloris_bulk::__private::{
    Account, ExposedMemory, Holding, Loan, Monitor, Review, Semaphore, Share, Stuck, WeakBufferPool,
};
use caloris_bulk::{BufferPool, Bulk};
use caloris_fabric::{Bell, Time};
use parking_lot::Mutex;

use super::Settings;
use super::orphans::Orphans;
use crate::Result;
use crate::protocol::{QueueBudget, ReplyBudget};
use crate::wire::Nesting;

const WARN_EVERY: Duration = Duration::from_secs(60);

pub(crate) struct Shares {
    pub monitor: Arc<Monitor>,
    /// By level of nesting.
    arguments: [Arc<Semaphore>; Nesting::LAST.level() + 1],
    pub fetches: Arc<Semaphore>,
    pub channels: Arc<Semaphore>,
    pub orphans: Arc<Orphans>,
    pub replies: Arc<ReplyBudget>,
    pub queued_calls: Arc<QueueBudget>,
    /// The requests that come before their handlers are registered.
    pub early_requests: Arc<QueueBudget>,
    /// Each with how many were made before it.
    buffer_pools: Mutex<Vec<(u64, WeakBufferPool)>>,
    buffer_pools_made: AtomicU64,
    next_warning: Mutex<Time>,
}

impl Shares {
    /// `bell` is that of any shard.
    pub(super) fn new(settings: &Settings, bell: &Bell) -> Self {
        let budget = settings.max_buffered_bytes;
        let monitor = Arc::new(Monitor::new(settings.stall_timeout, budget, bell.clone()));
        let share = |bytes: usize| Share::new(bytes.max(1), 1, Some(&monitor));
        let semaphore = |share| Arc::new(Semaphore::new(share, ()));
        let arguments: [_; _] = std::array::from_fn(|level| {
            semaphore(share(if level == 0 { budget } else { budget / 8 }))
        });
        Self {
            replies: Arc::new(ReplyBudget::new(budget, Arc::clone(&arguments[0]))),
            arguments,
            // A server holds further requests back, a ping too, until its replies are fetched.
            fetches: semaphore(share(budget).serving_stalled_peers()),
            channels: semaphore(share(budget / 4)),
            orphans: Arc::new(Orphans::new(semaphore(share(budget / 2)), budget / 4)),
            queued_calls: Arc::new(QueueBudget::new(settings.max_queued_bytes)),
            early_requests: Arc::new(QueueBudget::new(settings.max_queued_bytes)),
            buffer_pools: Mutex::default(),
            buffer_pools_made: AtomicU64::new(0),
            next_warning: Mutex::default(),
            monitor,
        }
    }

    pub fn arguments(&self, nesting: Nesting) -> &Arc<Semaphore> {
        &self.arguments[nesting.level()]
    }

    /// A request has begun to wait for a budget.
    pub fn warn_of_wait(&self, now: Time) {
        let mut next = self.next_warning.lock();
        if now >= *next {
            *next = now + WARN_EVERY;
            drop(next);
            let limit = self.replies.limit;
            tracing::warn!(
                "requests wait until others are answered: those that are held have used up \
                 `max_buffered_bytes`, which is {limit}"
            );
        }
    }

    pub fn new_buffer_pool(&self, bulk: &Bulk, classes: &[(usize, usize)]) -> Result<BufferPool> {
        let pool = bulk.buffer_pool_for(classes, Some(&self.monitor))?;
        let _alive = self.buffer_pools();
        let id = || self.buffer_pools_made.fetch_add(1, Relaxed);
        self.buffer_pools.lock().push((id(), pool.downgrade()));
        Ok(pool)
    }

    /// Has the pools looked at, if there are any.
    pub fn watch_buffer_pools(&self) {
        if !self.buffer_pools.lock().is_empty() {
            self.monitor.watch();
        }
    }

    /// Those that are still in use, oldest first.
    pub fn buffer_pools(&self) -> Vec<(u64, BufferPool)> {
        let mut alive = Vec::new();
        self.buffer_pools
            .lock()
            .retain(|(id, pool)| pool.upgrade().map(|it| alive.push((*id, it))).is_some());
        alive
    }

    fn for_transfers(&self) -> impl Iterator<Item = &Arc<Semaphore>> {
        self.arguments.iter().chain([&self.fetches])
    }

    fn budgets(&self) -> impl Iterator<Item = &Arc<Semaphore>> {
        self.for_transfers().chain([&self.orphans.budget, &self.channels])
    }

    pub fn buffered_bytes(&self) -> usize {
        let held = |budget: &Arc<Semaphore>| budget.update(|it, ()| it.lent() + it.written_off());
        self.budgets().map(held).sum::<usize>() + self.replies.used()
    }

    /// Tells what each peer holds of the budgets, or waits for.
    pub fn holdings(&self, mut visit: impl FnMut(&Arc<Account>, Holding)) {
        for budget in self.budgets() {
            budget.update(|share, ()| share.holdings().for_each(|(of, it)| visit(of, it)));
        }
    }

    /// Returns whether it needs another tick. It blocks to register the buffers that it replaces.
    pub fn review(
        &self,
        review: Review,
        bulk: &Bulk,
        exposed: impl FnOnce() -> ExposedMemory,
    ) -> bool {
        let mut needs_tick = false;
        for budget in self.budgets() {
            needs_tick |= budget.update(|share, ()| share.review(review));
        }
        for budget in self.for_transfers().filter(|_| review.is_tick) {
            budget.update(|share, ()| {
                let is_stuck =
                    |loan: &mut Loan| if loan.is_silent { Stuck::ForNow } else { Stuck::No };
                if share.waiting() > 0 {
                    share
                        .overdue(review, is_stuck)
                        .0
                        .into_iter()
                        .for_each(|it| _ = share.write_off(it));
                }
            });
        }
        let exposed = LazyCell::new(exposed);
        let pools = self.buffer_pools();
        pools.iter().fold(needs_tick, |any, (_, pool)| pool.review(review, bulk, || &exposed) | any)
    }
}
