//! Who holds what: the first thing to look at when a server is slow.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use caloris_bulk::__private::{Account, Holding};
use serde::{Deserialize, Serialize};

use crate::{Engine, PeerId};

const LISTED: usize = 16;

/// What is charged to one peer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerStatistics {
    /// Its address or, for one that does not listen, where it connected from.
    pub peer: String,
    /// False once it has gone.
    pub is_connected: bool,
    /// Whether a transfer for it has stalled, and it has not been heard from since.
    pub has_stalled: bool,
    /// Its requests that count against its window.
    pub requests: usize,
    /// The transfers for it that are under way, and the large replies that it has yet to fetch.
    pub transfers: usize,
    /// What it takes of `max_buffered_bytes`.
    pub buffered_bytes: usize,
    /// What the calls that wait for its window take of `max_queued_bytes`.
    pub queued_bytes: usize,
    /// The buffers that it has from pools.
    pub buffers: usize,
    /// Those of them that their pools have replaced, since it did not give them back.
    pub replaced_buffers: usize,
    /// The bytes of all those buffers.
    pub pool_bytes: usize,
    /// The threads of pools that work for it.
    pub workers: usize,
    /// Its jobs that wait for such a thread.
    pub queued_jobs: usize,
    /// Its waits for a buffer, or for room in `max_buffered_bytes`.
    pub waiting: usize,
}

impl PeerStatistics {
    /// In bytes, where a worker counts as a MiB, and a request or a job as a KiB.
    fn weight(&self) -> usize {
        let entries = self.requests + self.transfers + self.queued_jobs + self.waiting;
        self.buffered_bytes
            + self.queued_bytes
            + self.pool_bytes
            + (self.workers << 20)
            + (entries << 10)
    }
}

/// A peer that has reconnected has several accounts. They are added up.
#[derive(Default)]
struct Totals(BTreeMap<PeerId, (Arc<Account>, PeerStatistics)>);

impl Totals {
    fn of(&mut self, account: &Arc<Account>) -> &mut PeerStatistics {
        let new = || (Arc::clone(account), PeerStatistics::default());
        let (known, totals) = self.0.entry(account.peer.id).or_insert_with(new);
        if known.is_gone() {
            *known = Arc::clone(account);
        }
        totals
    }
}

impl Engine {
    pub(super) fn peer_statistics(&self) -> Vec<PeerStatistics> {
        let (node, mut all) = (self.node(), Totals::default());
        for shard in self.shards() {
            for (account, requests, replies, queued) in shard.lock().holdings() {
                if requests + replies + queued + account.transfers() > 0 || account.has_stalled() {
                    let peer = all.of(account);
                    peer.requests += requests;
                    peer.buffered_bytes += replies;
                    peer.queued_bytes += queued;
                }
            }
        }
        node.shares.holdings(|account, holding| match holding {
            Holding::Lent(bytes) | Holding::WrittenOff(bytes) => {
                all.of(account).buffered_bytes += bytes
            }
            Holding::Awaited => all.of(account).waiting += 1,
        });
        for (_, pool) in node.shares.buffer_pools() {
            pool.holdings(|account, holding, size| match (all.of(account), holding) {
                (peer, Holding::Awaited) => peer.waiting += 1,
                (peer, _) => {
                    (peer.buffers, peer.pool_bytes) = (peer.buffers + 1, peer.pool_bytes + size);
                    peer.replaced_buffers += usize::from(matches!(holding, Holding::WrittenOff(_)));
                }
            });
        }
        for pool in node.pools.all() {
            pool.holdings(|account, holding| match holding {
                Holding::Awaited => all.of(account).queued_jobs += 1,
                _ => all.of(account).workers += 1,
            });
        }
        let describe = |(account, totals): (Arc<Account>, _)| PeerStatistics {
            peer: account.peer.label.clone(),
            is_connected: !account.is_gone(),
            has_stalled: account.has_stalled(),
            transfers: account.transfers(),
            ..totals
        };
        let mut peers = Vec::from_iter(all.0.into_values().map(describe));
        peers.sort_by_key(|peer| Reverse(peer.weight()));
        peers.truncate(LISTED);
        peers
    }
}
