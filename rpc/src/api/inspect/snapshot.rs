//! Adding up what an engine's shards have counted and have in flight.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{
    BufferPoolSummary, CallStatistics, Histogram, InFlight, InFlightKind, Info, Percentiles,
    RpcStatistics, Statistics, Usage,
};
use crate::shard::{Activity, Counts, Handler, Meter};
use crate::{Engine, ThreadPool, Traffic};

impl Engine {
    /// A snapshot of the counters. Any thread may take one.
    pub fn statistics(&self) -> Statistics {
        let (mut routes, mut meters, mut traffic, mut usage) =
            (Vec::new(), Vec::new(), Traffic::default(), Usage::default());
        for shard in self.shards() {
            let state = shard.lock();
            routes.extend(state.incoming.routes().cloned());
            meters.extend(state.outgoing.meters().cloned());
            let moved = state.io.endpoint.traffic();
            traffic.read_bytes += moved.read_bytes;
            traffic.received_bytes += moved.received_bytes;
            traffic.sent_bytes += moved.sent_bytes;
            usage.connections += state.credit_by_link().count();
            usage.credit_bytes += state.credit_by_link().sum::<usize>();
            usage.operations += state.operation_count();
            usage.requests += state.incoming.request_count();
        }
        let node = self.node();
        usage.exposures = node.domain.exposed_spans();
        usage.queued_bytes = node.shares.queued_calls.used();
        usage.buffered_bytes = node.shares.buffered_bytes();

        let mut rpcs = BTreeMap::new();
        for route in &routes {
            let name = &route.handler.name;
            let sum = rpcs.entry((name.id.provider, &*name.text));
            sum.or_insert((&route.handler, Counts::default())).1.add(&route.meter);
        }
        Statistics {
            rpcs: rpcs.into_values().map(|(handler, counts)| describe(handler, counts)).collect(),
            thread_pools: node.pools.all().iter().map(ThreadPool::statistics).collect(),
            cache: self.cache_statistics(),
            traffic,
            calls: describe_calls(&meters),
            buffer_pools: Vec::from_iter(
                (node.shares.buffer_pools().into_iter())
                    .map(|(id, pool)| BufferPoolSummary { id, sizes: pool.statistics() }),
            ),
            peers: self.peer_statistics(),
            usage: if node.lifecycle.is_closing() { Usage::default() } else { usage },
        }
    }

    /// The calls, requests and transfers that have not ended, oldest first: for when something
    /// seems stuck. Any thread may ask, even while the driving one is stuck in a handler.
    pub fn in_flight(&self) -> Vec<InFlight> {
        let (now, mut all) = (self.node().now(), Vec::new());
        for shard in self.shards() {
            all.extend(shard.lock().in_flight(now).map(|(activity, peer, age)| {
                let (kind, rpc) = match activity {
                    Activity::QueuedCall(rpc) => (InFlightKind::QueuedCall, Some(rpc)),
                    Activity::Call(rpc) => (InFlightKind::Call, Some(rpc)),
                    Activity::EndedCall(rpc) => (InFlightKind::EndedCall, Some(rpc)),
                    Activity::Request(rpc) => (InFlightKind::Request, Some(rpc)),
                    Activity::Transfer => (InFlightKind::Transfer, None),
                };
                InFlight { kind, rpc: rpc.map(str::to_owned), peer: peer.to_owned(), age }
            }));
        }
        all.sort_by_key(|entry| std::cmp::Reverse(entry.age));
        all
    }

    /// Both of those, and how the engine is set up.
    pub fn info(&self) -> Info {
        let statistics = self.statistics();
        let mut providers: Vec<_> = statistics.rpcs.iter().map(|rpc| rpc.provider).collect();
        providers.dedup();
        Info {
            version: env!("CARGO_PKG_VERSION").into(),
            address: self.address().map(str::to_owned),
            transports: self.transports(),
            progress_thread: self.node().has_progress_threads(),
            providers,
            statistics,
            in_flight: self.in_flight(),
        }
    }
}

fn describe(handler: &Arc<Handler>, counts: Counts) -> RpcStatistics {
    let Counts { count, errors, bytes_in, bytes_out, queue_time, run_time } = counts;
    RpcStatistics {
        name: handler.name.text.to_string(),
        provider: handler.name.id.provider,
        signature: handler.signature.clone(),
        is_checked: handler.fingerprints.arguments != 0 && handler.fingerprints.reply != 0,
        thread_pool: handler.pool.as_ref().map(|pool| pool.name().into()),
        count,
        errors,
        bytes_in,
        bytes_out,
        queue_time: Percentiles::of(&queue_time),
        run_time: Percentiles::of(&run_time),
        queue_histogram: Histogram::of(&queue_time),
        run_histogram: Histogram::of(&run_time),
    }
}

/// Adds up the meters that the shards have for their own calls.
fn describe_calls(meters: &[Arc<Meter>]) -> Vec<CallStatistics> {
    let mut all = BTreeMap::<_, Counts>::new();
    meters.iter().for_each(|it| all.entry((it.id.provider, &*it.rpc)).or_default().add(it));
    let describe = |((provider, name), counts): ((_, &str), Counts)| CallStatistics {
        name: name.into(),
        provider,
        count: counts.count,
        errors: counts.errors,
        // A meter is named as a server sees it.
        bytes_out: counts.bytes_in,
        bytes_in: counts.bytes_out,
        time: Percentiles::of(&counts.run_time),
        histogram: Histogram::of(&counts.run_time),
    };
    all.into_iter().map(describe).collect()
}
