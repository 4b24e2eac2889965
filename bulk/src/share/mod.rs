//! Sharing something scarce among peers, so that a bad one hurts only itself.
//!
//! Budgeted bytes, a pool's buffers and a pool's workers each are a [`Share`]. What is taken is a
//! *loan*, charged to a peer's [`Account`] until it is given back, even after the peer has gone.
//!
//! - Peers that wait take turns. Those that have gone share one turn.
//! - The last eighth is a reserve, closed to a peer while it has a transfer outstanding. A transfer ends
//!   or stalls whatever the handlers do, so the reserve causes no deadlock. A *patient* one, such as a
//!   lease or a stream, has no such end, so it closes the reserve only while its peer answers no ping.
//! - A share is *held up* while a holder's transfers do not end from one tick to the next. Waiters are
//!   then pinged. Those that answer go first, and only they can take the reserve.
//! - A peer whose transfer has stalled gets no more until it answers.
//! - A loan that a peer has kept stuck for half of `stall_timeout` can be *written off*: it stays
//!   charged, but no longer takes room. Its peer gets more only while it answers pings, and none
//!   once it has a whole share's worth written off. Towards the reserve, the loan still counts.

mod account;
mod loan;
mod monitor;
mod rules;
mod semaphore;
#[cfg(test)]
mod tests;
mod turns;

use std::sync::Arc;

use caloris_fabric::Time;
use slab::Slab;

pub use self::account::{Account, Outstanding};
pub use self::loan::{Loan, Stuck};
pub use self::monitor::{Monitor, Review};
use self::rules::Rules;
pub use self::semaphore::{Charge, Semaphore};
pub use self::turns::Ticket;
use self::turns::{Rank, Turns, Verdict};

/// After a holder was last seen stuck, the share is held up for so many ticks. That spans the moment in
/// which one stopped peer's loans pass to the next.
const HELD_UP_TICKS: u32 = 3;
const OVERDUE_TICKS: u32 = 5;

/// What someone asks of a share.
#[derive(Clone, Debug)]
pub struct Claim {
    /// `None` is the engine's own user.
    pub account: Option<Arc<Account>>,
    pub amount: usize,
    /// It holds something else that is scarce while it waits, so it only has to take its turn.
    pub is_exempt: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LoanId(usize);

/// Something that is charged to a peer, or that the peer waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holding {
    Lent(usize),
    WrittenOff(usize),
    Awaited,
}

/// It does not lock, and wakes nobody: after each change, its owner asks for the [next](Self::lend_next)
/// waiter. `T` stands for one.
#[derive(Debug)]
pub struct Share<T> {
    rules: Rules,
    loans: Slab<Loan>,
    turns: Turns<T>,
    /// What has gone to claims that passed a larger one. After a capacity's worth, that has its turn.
    passed: usize,
    /// The bytes of one unit.
    unit: usize,
    written_off: usize,
    monitor: Option<Arc<Monitor>>,
}

impl Claim {
    pub fn new(account: Option<&Arc<Account>>, amount: usize) -> Self {
        Self { account: account.cloned(), amount, is_exempt: false }
    }

    /// Its account, if the rules apply to it. Transfers with a peer that has gone fail at once.
    fn restricted_account(&self) -> Option<&Arc<Account>> {
        self.account.as_ref().filter(|account| !self.is_exempt && !account.is_gone())
    }
}

impl<T> Share<T> {
    /// `capacity` units of `unit` bytes. Only accounts of `monitor` count as peers.
    pub fn new(capacity: usize, unit: usize, monitor: Option<&Arc<Monitor>>) -> Self {
        let (rules, monitor) = (Rules { capacity, ..Rules::default() }, monitor.cloned());
        Self {
            rules,
            loans: Slab::new(),
            turns: Turns::new(),
            passed: 0,
            unit,
            written_off: 0,
            monitor,
        }
    }

    /// For what a peer may need before it can answer a ping.
    pub fn serving_stalled_peers(mut self) -> Self {
        self.rules.serves_stalled = true;
        self
    }

    pub fn set_capacity(&mut self, capacity: usize) {
        self.rules.capacity = capacity;
    }

    /// Room that is taken without a loan. It never counts against the reserve.
    pub fn background(&mut self) -> &mut usize {
        &mut self.rules.background
    }

    pub fn lent(&self) -> usize {
        self.rules.lent
    }

    pub fn written_off(&self) -> usize {
        self.written_off
    }

    #[inline]
    pub fn waiting(&self) -> usize {
        self.turns.len()
    }

    /// Whether only the reserve is left, or someone waits.
    pub fn is_scarce(&self) -> bool {
        self.rules.lent >= self.rules.open_part() || self.waiting() > 0
    }

    #[inline]
    fn own(&self, mut claim: Claim) -> Claim {
        let monitor = self.monitor.as_ref();
        claim.account.take_if(|it| !monitor.is_some_and(|own| Arc::ptr_eq(own, &it.monitor)));
        claim
    }

    /// Lends at once if that jumps no queue, or else gives the claim back.
    #[inline]
    pub fn try_take(&mut self, claim: Claim) -> Result<LoanId, Claim> {
        let claim = self.own(claim);
        if self.waiting() == 0 && self.rules.is_plenty(&claim) || self.grants_newcomer(&claim) {
            return Ok(self.lend(claim));
        }
        Err(claim)
    }

    #[cold]
    fn grants_newcomer(&mut self, claim: &Claim) -> bool {
        let rank = self.rules.rank(claim);
        let may_pass = rank == Rank::First && self.turns.len_of(claim) == 0;
        if self.waiting() > 0 && !may_pass || self.rules.judge(claim, rank) != Verdict::Granted {
            return false;
        }
        // A waiter that is held back loses nothing by being passed.
        if self.turns.next_in_line().any(|it| self.rules.lacks_only_room(it)) {
            if self.passed >= self.rules.capacity {
                return false;
            }
            self.passed += claim.amount;
        }
        true
    }

    /// Lends whether or not there is room.
    #[inline]
    pub fn lend(&mut self, Claim { account, amount, .. }: Claim) -> LoanId {
        self.rules.lent += amount;
        if self.rules.lent >= self.rules.open_part() && self.unit > 0 {
            self.watch();
        }
        LoanId(self.loans.insert(Loan::new(account, amount)))
    }

    fn watch(&self) {
        self.monitor.iter().for_each(|monitor| monitor.watch());
    }

    #[inline]
    pub fn loan(&mut self, id: LoanId) -> &mut Loan {
        &mut self.loans[id.0]
    }

    /// Returns false if the loan had been written off.
    #[inline]
    pub fn give_back(&mut self, id: LoanId) -> bool {
        let Loan { account, amount, is_written_off, .. } = self.loans.remove(id.0);
        match is_written_off {
            true => self.recover(account.as_ref(), amount),
            false => self.rules.lent -= amount,
        }
        !is_written_off
    }

    #[cold]
    fn recover(&mut self, account: Option<&Arc<Account>>, amount: usize) {
        self.written_off -= amount;
        self.monitor.iter().for_each(|monitor| monitor.recover(amount * self.unit));
        if let Some(account) = account {
            let (key, left) = (Arc::as_ptr(account).addr(), self.rules.debt(account) - amount);
            if left == 0 {
                self.rules.debts.remove(&key)
            } else {
                self.rules.debts.insert(key, left)
            };
            self.turns.rerank(|claim| self.rules.rank(claim));
        }
    }

    pub fn wait(&mut self, claim: Claim, waiter: T) -> Ticket {
        let claim = self.own(claim);
        let rank = self.rules.rank(&claim);
        let total = self.rules.lent + self.rules.background + self.waiting() + claim.amount;
        if total > self.rules.open_part() || rank != Rank::First {
            self.watch();
        }
        self.turns.push(claim, rank, waiter)
    }

    pub fn waiter(&mut self, ticket: Ticket) -> Option<&mut T> {
        self.turns.get_mut(ticket)
    }

    pub fn cancel(&mut self, ticket: Ticket) -> Option<T> {
        self.turns.remove(ticket)
    }

    /// Makes a place for `claim` in a full queue, at the cost of a peer that has more places.
    pub fn displace_for(&mut self, claim: &Claim) -> Option<T> {
        let own = self.turns.len_of(claim);
        (2 * own + 1 < self.waiting()).then(|| self.turns.remove_from_longest(own + 1))?
    }

    /// Whether anyone but `account` waits.
    pub fn has_waiter_besides(&self, account: &Arc<Account>) -> bool {
        self.turns.fronts().any(|it| it.account.as_ref().is_none_or(|it| !Arc::ptr_eq(it, account)))
    }

    /// Lends to the waiter whose turn it is, if there is room for one.
    pub fn lend_next(&mut self) -> Option<(Ticket, LoanId, T)> {
        let rules = &self.rules;
        if self.waiting() == 0 || rules.lent >= rules.capacity {
            return None;
        }
        let (judge, may_pass) =
            (|claim: &_, rank| rules.judge(claim, rank), self.passed < rules.capacity);
        let (ticket, claim, waiter, has_passed) =
            self.turns.pop(|it| rules.rank(it), judge, may_pass)?;
        self.passed = if has_passed { self.passed + claim.amount } else { 0 };
        Some((ticket, self.lend(claim), waiter))
    }

    /// Returns whether it needs another tick.
    pub fn review(&mut self, review: Review) -> bool {
        self.rules.now = self.rules.now.max(review.now);
        if review.is_tick && self.is_scarce() {
            self.look_at_holders(review.now);
        }
        if review.is_tick {
            let is_in_doubt =
                |it: &&Claim| self.rules.is_held_up() || self.rules.rank(it) != Rank::First;
            let claims = self.turns.fronts().filter(is_in_doubt);
            claims.filter_map(Claim::restricted_account).for_each(|account| account.ping(true));
        }
        if review.is_tick || review.has_news {
            self.turns.rerank(|claim| self.rules.rank(claim));
        }
        self.waiting() > 0 || self.rules.is_held_up()
    }

    fn look_at_holders(&mut self, now: Time) {
        let Some(monitor) = &self.monitor else { return };
        for (_, loan) in self.loans.iter_mut().filter(|(_, loan)| !loan.is_written_off) {
            loan.note_progress();
            if loan.is_silent && self.turns.len() > 0 {
                self.rules.held_up_until = now + monitor.tick * HELD_UP_TICKS;
            }
        }
    }

    /// For a tick. Returns the loans that may be written off, and whether others are on their way there.
    pub fn overdue(
        &mut self,
        review: Review,
        mut is_stuck: impl FnMut(&mut Loan) -> Stuck,
    ) -> (Vec<(LoanId, usize)>, bool) {
        let (mut overdue, mut has_pending, mut bytes) = (Vec::new(), false, 0);
        let Some(monitor) = &self.monitor else { return (overdue, false) };
        for (key, loan) in self.loans.iter_mut().filter(|(_, loan)| !loan.is_written_off) {
            let stuck = is_stuck(loan);
            loan.stuck_since =
                if stuck == Stuck::No { Time::NEVER } else { loan.stuck_since.min(review.now) };
            if stuck != Stuck::ForGood
                && review.now - loan.stuck_since < monitor.tick * OVERDUE_TICKS
            {
                has_pending |= stuck == Stuck::ForNow;
            } else if monitor.allows(bytes + loan.amount * self.unit) {
                bytes += loan.amount * self.unit;
                overdue.push((LoanId(key), loan.address));
            }
        }
        (overdue, has_pending)
    }

    /// Returns whether it did. The loan may have come back since it was found [overdue](Self::overdue).
    pub fn write_off(&mut self, (id, address): (LoanId, usize)) -> bool {
        let is_same = |loan: &&mut Loan| loan.address == address && loan.stuck_since != Time::NEVER;
        let (Some(loan), Some(monitor)) = (self.loans.get_mut(id.0).filter(is_same), &self.monitor)
        else {
            return false;
        };
        if loan.is_written_off || !monitor.try_write_off(loan.amount * self.unit) {
            return false;
        }
        loan.is_written_off = true;
        self.rules.lent -= loan.amount;
        self.written_off += loan.amount;
        if let Some(account) = &loan.account {
            *self.rules.debts.entry(Arc::as_ptr(account).addr()).or_default() += loan.amount;
        }
        true
    }

    pub fn holdings(&self) -> impl Iterator<Item = (&Arc<Account>, Holding)> {
        let loans = self.loans.iter().filter_map(|(_, loan)| {
            let holding = if loan.is_written_off { Holding::WrittenOff } else { Holding::Lent };
            Some((loan.account.as_ref()?, holding(loan.amount)))
        });
        let waiters = self.turns.claims().filter_map(|claim| claim.account.as_ref());
        loans.chain(waiters.map(|account| (account, Holding::Awaited)))
    }
}
