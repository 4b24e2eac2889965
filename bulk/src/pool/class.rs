//! The buffers of one size in a pool.
//!
//! Invariant: there is a free region for each unit of the share that is not lent, and for each loan
//! whose waiter has yet to come. So a loan is written off only together with a new region, and its own
//! is freed when it comes back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use caloris_fabric::Error;

use super::BufferPoolStatistics;
use crate::memory::{Pages, Recycle, Region};
use crate::share::{
    Account, Claim, Holding, Loan, LoanId, Monitor, Review, Semaphore, Share, Stuck, Ticket,
};
use crate::{Buffer, Bulk};

/// A buffer takes its region's box, to need no allocation.
type FreeRegions = Vec<Box<Region>>;

#[derive(Debug)]
pub(super) struct SizeClass {
    pub size: usize,
    pub count: usize,
    semaphore: Semaphore<FreeRegions>,
}

/// The memory that peers can reach or that devices hold, by the address of each piece.
#[derive(Debug)]
pub struct ExposedMemory(BTreeMap<usize, Use>);

#[derive(Debug)]
enum Use {
    Exposed,
    /// In a reply that this peer has yet to fetch.
    Reply(Arc<Account>),
    /// Revoked, but a device has not let go.
    Busy,
}

impl ExposedMemory {
    /// `replies` are the pieces of the large replies that are held, with their callers.
    pub fn new(bulk: &Bulk, replies: Vec<(usize, Arc<Account>)>) -> Self {
        let mut pieces = BTreeMap::new();
        bulk.0.domain.visit_exposed(|address, is_revoked| {
            pieces.insert(address, if is_revoked { Use::Busy } else { Use::Exposed });
        });
        pieces.extend(replies.into_iter().map(|(address, account)| (address, Use::Reply(account))));
        Self(pieces)
    }

    /// A buffer in a reply is charged to its caller from now on, whoever took it from the pool.
    fn judge(&self, loan: &mut Loan, size: usize) -> Stuck {
        let mut stuck = Stuck::No;
        for (_, usage) in self.0.range(loan.address..loan.address + size) {
            match usage {
                Use::Busy => return Stuck::ForGood,
                Use::Reply(account) => {
                    (loan.account, stuck) = (Some(Arc::clone(account)), Stuck::ForNow)
                }
                Use::Exposed if loan.awaits_peer() => stuck = Stuck::ForNow,
                Use::Exposed => {}
            }
        }
        stuck
    }
}

impl SizeClass {
    pub fn new(
        bulk: &Bulk,
        size: usize,
        count: usize,
        monitor: Option<&Arc<Monitor>>,
    ) -> Result<Arc<Self>, Error> {
        let free = (0..count).map(|_| registered_region(bulk, size)).collect::<Result<_, _>>()?;
        let semaphore = Semaphore::new(Share::new(count, size, monitor), free);
        Ok(Arc::new(Self { size, count, semaphore }))
    }

    /// Takes one only if more than `keep` are free.
    pub fn try_take(self: &Arc<Self>, len: usize, claim: Claim, keep: usize) -> Option<Buffer> {
        let region = self.semaphore.update(|share, free| {
            let loan = (share.lent() + keep < self.count).then(|| share.try_take(claim).ok())??;
            Some(hand_out(loan, share, free))
        });
        region.map(|region| self.buffer(region, len))
    }

    #[inline]
    pub fn poll_take(
        self: &Arc<Self>,
        len: usize,
        ticket: &mut Option<Ticket>,
        claim: impl Fn() -> Claim,
        cx: &mut Context<'_>,
    ) -> Poll<Buffer> {
        self.semaphore.poll_take(ticket, claim, cx, hand_out).map(|region| self.buffer(region, len))
    }

    pub fn cancel(&self, ticket: Ticket) {
        self.semaphore.cancel(ticket);
    }

    #[inline]
    fn buffer(self: &Arc<Self>, region: Box<Region>, len: usize) -> Buffer {
        Buffer::new(region, len, Some(Arc::clone(self) as Arc<dyn Recycle>))
    }

    pub fn statistics(&self) -> BufferPoolStatistics {
        let Self { size, count, .. } = *self;
        let (lent, waiting) = self.semaphore.update(|share, _| (share.lent(), share.waiting()));
        BufferPoolStatistics { size, count, free: count - lent, waiting }
    }

    pub fn holdings(&self, mut visit: impl FnMut(&Arc<Account>, Holding, usize)) {
        self.semaphore
            .update(|share, _| share.holdings().for_each(|(of, it)| visit(of, it, self.size)));
    }

    pub fn review<'a>(
        &self,
        review: Review,
        bulk: &Bulk,
        exposed: impl Fn() -> &'a ExposedMemory,
    ) -> bool {
        let (needs_tick, is_scarce) =
            self.semaphore.update(|share, _| (share.review(review), share.is_scarce()));
        if !review.is_tick || !is_scarce {
            return needs_tick;
        }
        let exposed = exposed();
        let (overdue, has_pending) = self
            .semaphore
            .update(|share, _| share.overdue(review, |loan| exposed.judge(loan, self.size)));
        for loan in overdue {
            // Without the memory for it, the pool stays as it is until the next tick.
            let Ok(region) = registered_region(bulk, self.size) else { break };
            let mut region = Some(region);
            self.semaphore
                .update(|share, free| free.extend(region.take_if(|_| share.write_off(loan))));
        }
        needs_tick || has_pending
    }
}

impl Recycle for SizeClass {
    fn recycle(&self, region: Box<Region>) {
        let _replaced = self.semaphore.update(|share, free| match share.give_back(region.loan) {
            true => (free.push(region), None).1,
            false => Some(region),
        });
    }
}

#[inline]
fn hand_out(loan: LoanId, share: &mut Share<Waker>, free: &mut FreeRegions) -> Box<Region> {
    let mut region = free.pop().expect("each loan has a region");
    (region.loan, share.loan(loan).address) = (loan, region.bytes.addr().get());
    region
}

fn registered_region(bulk: &Bulk, size: usize) -> Result<Box<Region>, Error> {
    let mut region = bulk.0.allocator.region(size, Pages::Ordinary)?;
    // SAFETY: the region keeps the registration, and drops it before its memory.
    let registration = unsafe { bulk.0.domain.register(region.bytes, region.arena()) };
    region.pool_registration =
        Some((bulk.0.domain.id(), Arc::new(bulk.0.cache.complete(registration)?)));
    Ok(region)
}
