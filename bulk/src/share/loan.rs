//! What has been taken from a share, and what the ticks have seen of it.

use std::sync::Arc;

use caloris_fabric::Time;

use super::Account;

#[derive(Debug)]
pub struct Loan {
    pub account: Option<Arc<Account>>,
    pub(super) amount: usize,
    pub(super) is_written_off: bool,
    /// Where its memory starts, if the owner of the share has said so.
    pub address: usize,
    /// Its account's progress at the last tick, if that had a transfer outstanding or had stalled.
    progress: Option<u64>,
    /// There was none since the tick before.
    pub is_silent: bool,
    /// [`Time::NEVER`] unless the last tick found it stuck.
    pub(super) stuck_since: Time,
}

/// Whether a peer keeps a loan from coming back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stuck {
    No,
    /// It is written off if it stays so.
    ForNow,
    ForGood,
}

impl Loan {
    #[inline]
    pub(super) fn new(account: Option<Arc<Account>>, amount: usize) -> Self {
        let (is_written_off, address, progress, is_silent) = Default::default();
        Self {
            account,
            amount,
            is_written_off,
            address,
            progress,
            is_silent,
            stuck_since: Time::NEVER,
        }
    }

    /// Whether the engine waits for its peer to end a transfer or a lease.
    pub fn awaits_peer(&self) -> bool {
        self.account.as_ref().is_some_and(|it| it.transfers() > 0)
    }

    /// Call it at each tick.
    pub(super) fn note_progress(&mut self) {
        let account = self.account.as_ref().filter(|it| it.transfers() > 0 || it.has_stalled());
        let before = std::mem::replace(&mut self.progress, account.map(|it| it.progress()));
        self.is_silent = before.is_some() && before == self.progress;
    }
}
