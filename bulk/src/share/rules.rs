//! Who may take how much of a share.

use std::sync::Arc;

use caloris_fabric::Time;

use super::turns::{Rank, Verdict};
use super::{Account, Claim};

#[derive(Debug, Default)]
pub(super) struct Rules {
    pub capacity: usize,
    /// What is lent, and not written off.
    pub lent: usize,
    /// What takes room without a loan, and never from the reserve.
    pub background: usize,
    /// What is written off for each account that has any, by its address.
    pub debts: foldhash::HashMap<usize, usize>,
    /// A stalled peer is only put last, since it may be unable to answer before it is served.
    pub serves_stalled: bool,
    /// The time of the last review.
    pub now: Time,
    /// Until then, the share counts as held up by a peer whose transfers do not end.
    pub held_up_until: Time,
}

impl Rules {
    /// All but the reserve.
    #[inline]
    pub fn open_part(&self) -> usize {
        self.capacity - self.capacity / 8
    }

    pub fn is_held_up(&self) -> bool {
        self.now < self.held_up_until
    }

    pub fn debt(&self, account: &Arc<Account>) -> usize {
        self.debts.get(&Arc::as_ptr(account).addr()).copied().unwrap_or(0)
    }

    /// The common case, in which no rule matters.
    #[inline]
    pub fn is_plenty(&self, claim: &Claim) -> bool {
        self.lent + self.background + claim.amount <= self.open_part()
            && self.debts.is_empty()
            && claim.account.as_ref().is_none_or(|account| !account.has_stalled())
    }

    /// A peer that would rank higher if it answered is pinged.
    pub fn rank(&self, claim: &Claim) -> Rank {
        let Some(account) = claim.restricted_account() else { return Rank::First };
        let (debt, has_answered) = (self.debt(account), account.has_answered(self.now));
        let is_suspect = account.has_stalled() || debt > 0 && !has_answered;
        let is_silent = self.is_held_up() && !has_answered;
        if is_suspect || is_silent {
            account.ping(false);
        }
        match is_suspect || debt >= self.capacity.max(1) {
            true if !self.serves_stalled => Rank::Barred,
            is_bad if is_bad || is_silent => Rank::Second,
            _ => Rank::First,
        }
    }

    pub fn lacks_only_room(&self, claim: &Claim) -> bool {
        self.rank(claim) == Rank::First && self.judge(claim, Rank::First) == Verdict::NoRoom
    }

    pub fn judge(&self, claim: &Claim, rank: Rank) -> Verdict {
        let total = self.lent + self.background.min(self.open_part()) + claim.amount;
        let is_in_debt = |account| total + self.debt(account) > self.capacity;
        let is_held_back =
            |account| rank != Rank::First || is_in_debt(account) || account.hold_back(self.now);
        match claim.restricted_account() {
            _ if rank == Rank::Barred => Verdict::HeldBack,
            _ if total <= self.open_part() => Verdict::Granted,
            // One claim always gets through, however large it is.
            _ if self.lent == 0 && self.capacity > 0 => Verdict::Granted,
            _ if total > self.capacity => Verdict::NoRoom,
            Some(account) if is_held_back(account) => Verdict::HeldBack,
            _ => Verdict::Granted,
        }
    }
}
