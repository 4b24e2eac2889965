//! Looking after the engine's shares, on whichever shard finds that due.

use caloris_bulk::__private::ExposedMemory;
use caloris_fabric::Time;

use super::Shard;

pub(super) fn review_shares(shard: &Shard, now: Time) {
    let (node, monitor) = (&shard.node, &shard.node.shares.monitor);
    monitor.review(now, |review| {
        let needs_tick = node.shares.review(review, &node.bulk, || exposed_memory(shard));
        node.pools.all().iter().fold(needs_tick, |any, pool| pool.review(review) | any)
    });
    for peer in monitor.take_pings() {
        if let Some(shard) = node.directory.find(peer).and_then(|index| shard.sibling(index)) {
            shard.lock().ping(peer, now);
        }
    }
}

fn exposed_memory(any: &Shard) -> ExposedMemory {
    let mut pieces = Vec::new();
    for shard in any.all() {
        for (caller, reply) in shard.lock().incoming.server.large_replies() {
            pieces.extend(reply.addresses.iter().map(|address| (*address, caller.account.clone())));
        }
    }
    ExposedMemory::new(&any.node.bulk, pieces)
}
