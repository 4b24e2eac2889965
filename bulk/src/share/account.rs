//! What an engine knows of how one peer behaves.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use caloris_fabric::{PeerInfo, Time};

use super::Monitor;

/// It covers all the peer's links, and lives on while anything is charged to it.
#[derive(Debug)]
pub struct Account {
    pub peer: Arc<PeerInfo>,
    pub(super) monitor: Arc<Monitor>,
    /// Those that can stall, and the patient ones.
    transfers: [AtomicUsize; 2],
    /// How many transfers have succeeded.
    progress: AtomicU64,
    /// Until then its last answer counts.
    answered_until: AtomicU64,
    is_pinged: AtomicBool,
    has_stalled: AtomicBool,
    is_gone: AtomicBool,
    /// It waits for a reserve, which opens to it when its transfers have ended.
    is_held_back: AtomicBool,
}

/// A transfer that may be waiting for the peer, or a large reply that the peer has yet to fetch.
/// Dropping it counts as success.
#[derive(Debug)]
pub struct Outstanding {
    account: Arc<Account>,
    is_patient: bool,
    has_failed: bool,
}

impl Account {
    pub fn new(peer: &Arc<PeerInfo>, monitor: &Arc<Monitor>) -> Arc<Self> {
        let (transfers, progress, answered_until) = Default::default();
        let (is_pinged, has_stalled, is_gone, is_held_back) = Default::default();
        Arc::new(Self {
            peer: Arc::clone(peer),
            monitor: Arc::clone(monitor),
            transfers,
            progress,
            answered_until,
            is_pinged,
            has_stalled,
            is_gone,
            is_held_back,
        })
    }

    /// A patient one may take any time without stalling, as a lease or a stream does.
    pub fn begin_transfer(self: &Arc<Self>, is_patient: bool) -> Outstanding {
        self.transfers[usize::from(is_patient)].fetch_add(1, SeqCst);
        Outstanding { account: Arc::clone(self), is_patient, has_failed: false }
    }

    /// The peer has answered a ping. That counts until the next has had over a tick's time.
    pub fn on_answer(&self, now: Time) {
        self.answered_until.store((now + self.monitor.tick * 5 / 2).as_nanos(), Relaxed);
        self.has_stalled.store(false, Relaxed);
        self.is_pinged.store(false, Relaxed);
        self.monitor.announce();
    }

    /// Its last link has closed.
    pub fn on_gone(&self) {
        self.is_gone.store(true, SeqCst);
        // For any other, the next tick is soon enough.
        if self.is_pinged.load(SeqCst) {
            self.monitor.announce();
        }
    }

    pub fn is_gone(&self) -> bool {
        self.is_gone.load(SeqCst)
    }

    /// Whether a transfer of its own has stalled, and it has not answered since.
    #[inline]
    pub fn has_stalled(&self) -> bool {
        self.has_stalled.load(Relaxed)
    }

    pub fn transfers(&self) -> usize {
        self.transfers.iter().map(|count| count.load(SeqCst)).sum()
    }

    pub(super) fn progress(&self) -> u64 {
        self.progress.load(Relaxed)
    }

    pub(super) fn has_answered(&self, now: Time) -> bool {
        now.as_nanos() < self.answered_until.load(Relaxed)
    }

    /// Whether its transfers close the reserve to it. If so, their end or its answer brings a review.
    pub(super) fn hold_back(&self, now: Time) -> bool {
        if self.transfers() == 0 {
            return false;
        }
        self.is_held_back.store(true, SeqCst);
        match self.transfers.each_ref().map(|count| count.load(SeqCst)) {
            [0, patient] if patient > 0 && !self.has_answered(now) => (self.ping(false), true).1,
            [stalling, _] => stalling > 0,
        }
    }

    /// Does nothing if a ping has been asked for and not answered, unless it is to be tried `again`.
    pub(super) fn ping(&self, again: bool) {
        if !self.is_pinged.swap(true, SeqCst) || again {
            self.monitor.ping(self.peer.id);
        }
    }
}

impl Outstanding {
    pub fn fail(mut self, has_stalled: bool) {
        self.has_failed = true;
        if has_stalled {
            self.account.has_stalled.store(true, Relaxed);
            self.account.ping(false);
        }
    }
}

impl Drop for Outstanding {
    fn drop(&mut self) {
        let account = &self.account;
        account.progress.fetch_add((!self.has_failed).into(), Relaxed);
        let before = account.transfers[usize::from(self.is_patient)].fetch_sub(1, SeqCst);
        if before == 1 && account.is_held_back.swap(false, SeqCst) {
            account.monitor.ask_for_review();
        }
    }
}
