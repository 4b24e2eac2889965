//! Which shards have a link to which peer, and each peer's account.

use std::collections::BTreeMap;
use std::sync::Arc;

use caloris_bulk::__private::Account;
use caloris_fabric::PeerId;
use parking_lot::Mutex;
use smallvec::SmallVec;

#[derive(Default)]
pub(crate) struct Directory(Mutex<BTreeMap<PeerId, Links>>);

#[derive(Default)]
struct Links {
    /// The shard of each open link, oldest first.
    open: SmallVec<[usize; 2]>,
    /// Closed links whose shards may still be starting their last requests.
    closing: usize,
    /// The peer has been without a link since it was last reported.
    was_gone: bool,
    /// Present while it has an open link.
    account: Option<Arc<Account>>,
}

impl Directory {
    pub fn add(&self, peer: PeerId, shard: usize) {
        self.0.lock().entry(peer).or_default().open.push(shard);
    }

    /// The account of a peer that has been added. `new` makes it for its first link.
    pub fn account(&self, peer: PeerId, new: impl FnOnce() -> Arc<Account>) -> Arc<Account> {
        Arc::clone(self.0.lock().entry(peer).or_default().account.get_or_insert_with(new))
    }

    /// Follow it with [`Directory::confirm_removal`], once the link's last requests have started.
    pub fn remove(&self, peer: PeerId, shard: usize) {
        if let Some(links) = self.0.lock().get_mut(&peer)
            && let Some(position) = links.open.iter().position(|known| *known == shard)
        {
            links.open.remove(position);
            links.closing += 1;
            links.was_gone |= links.open.is_empty();
            links.account.take_if(|_| links.open.is_empty()).inspect(|account| account.on_gone());
        }
    }

    /// Returns whether the peer is to be reported as gone.
    pub fn confirm_removal(&self, peer: PeerId) -> bool {
        let mut peers = self.0.lock();
        let Some(links) = peers.get_mut(&peer) else { return false };
        links.closing -= 1;
        let is_gone = links.closing == 0 && std::mem::take(&mut links.was_gone);
        if is_gone && links.open.is_empty() {
            peers.remove(&peer);
        }
        is_gone
    }

    /// The shard of the peer's newest link.
    pub fn find(&self, peer: PeerId) -> Option<usize> {
        self.0.lock().get(&peer)?.open.last().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_gone_only_when_every_shard_has_started_its_last_requests() {
        let (directory, peer) = (Directory::default(), PeerId::from_bits(1));
        (0..2).for_each(|shard| directory.add(peer, shard));
        (0..2).for_each(|shard| directory.remove(peer, shard));
        assert_eq!([(); 2].map(|()| directory.confirm_removal(peer)), [false, true]);
        assert!(directory.0.lock().is_empty());
    }
}
