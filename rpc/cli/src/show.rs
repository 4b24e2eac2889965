//! Text for people.

use caloris::{Config, Info, PeerStatistics, Printable, TransportInfo};
use serde_json::json;

/// A longer cell pushes the rest of its own row aside, and does not widen its column.
const MAX_WIDTH: usize = 80;

/// Aligns the columns, and escapes what a peer may have put into a cell.
fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let safe = |cell| Printable(cell).to_string();
    let rows: Vec<Vec<String>> =
        rows.into_iter().map(|row| row.into_iter().map(safe).collect()).collect();
    let width = |column: usize| {
        rows.iter()
            .filter(|row| column + 1 < row.len())
            .map(|row| row[column].chars().count())
            .filter(|width| *width <= MAX_WIDTH)
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |row: &Vec<String>| {
        row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>()
    };
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

fn describe(transport: &TransportInfo) -> String {
    let waits = if transport.can_sleep { "sleeps when idle" } else { "polls when idle" };
    [&[format!("{} threads, {waits}", transport.threads)], &transport.notes[..]].concat().join("; ")
}

pub fn transports(as_json: bool) -> caloris::Result<String> {
    let all = caloris::survey_transports(&Config::default())?;
    if as_json {
        let entries = all.iter().map(|(name, result)| match result {
            Ok(info) => json!({ "name": name, "works": true, "threads": info.threads, "can_sleep": info.can_sleep, "notes": info.notes }),
            Err(why) => json!({ "name": name, "works": false, "reason": why.to_string() }),
        });
        return Ok(format!("{:#}\n", json!(entries.collect::<Vec<_>>())));
    }
    Ok(table(all.iter().map(|(name, result)| match result {
        Ok(info) => row![name, "works", describe(info)],
        Err(why) => row![name, "no", why],
    })))
}

fn peers(peers: &[PeerStatistics]) -> String {
    let heading = row![
        "peer",
        "state",
        "requests",
        "transfers",
        "buffered bytes",
        "queued bytes",
        "buffers",
        "replaced",
        "workers",
        "queued jobs",
        "waiting"
    ];
    let rows = peers.iter().map(|it| {
        let state = match (it.is_connected, it.has_stalled) {
            (false, _) => "gone",
            (true, true) => "stalled",
            (true, false) => "connected",
        };
        row![
            it.peer,
            state,
            it.requests,
            it.transfers,
            it.buffered_bytes,
            it.queued_bytes,
            it.buffers,
            it.replaced_buffers,
            it.workers,
            it.queued_jobs,
            it.waiting
        ]
    });
    table([heading].into_iter().chain(rows))
}

pub fn info(info: &Info) -> String {
    let (statistics, cache, traffic) =
        (&info.statistics, &info.statistics.cache, info.statistics.traffic);
    let mut facts = vec![
        row!["address", info.address.as_deref().unwrap_or("none")],
        row!["version", info.version],
        row![
            "providers",
            info.providers.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        ],
        row!["progress thread", if info.progress_thread { "yes" } else { "no" }],
        row![
            "cache",
            format!(
                "{} hits, {} misses, {} evictions, {} bytes pinned",
                cache.hits, cache.misses, cache.evictions, cache.pinned_bytes
            )
        ],
        row!["connections", statistics.usage.connections],
        row![
            "transfers",
            format!(
                "{} bytes read directly, {} received, {} sent",
                traffic.read_bytes, traffic.received_bytes, traffic.sent_bytes
            )
        ],
    ];
    facts.extend(info.transports.iter().map(|transport| row![transport.name, describe(transport)]));
    facts.extend(statistics.thread_pools.iter().map(|pool| {
        let load = format!(
            "{} threads, {} busy, {} queued, {} done, {} refused",
            pool.threads, pool.busy, pool.queued, pool.done, pool.refused
        );
        row![format!("pool {}", pool.name), load]
    }));
    for caloris::BufferPoolSummary { id: number, sizes, .. } in &statistics.buffer_pools {
        facts.extend(sizes.iter().map(|it| {
            let load = format!(
                "{} of {} bytes, {} free, {} waiting",
                it.count, it.size, it.free, it.waiting
            );
            row![format!("buffer pool {number}"), load]
        }));
    }
    let heading = row![
        "provider",
        "RPC",
        "pool",
        "count",
        "errors",
        "bytes in",
        "bytes out",
        "queue p50/p99 µs",
        "run p50/p99 µs",
        "types"
    ];
    let rpcs = statistics.rpcs.iter().map(|rpc| {
        let [queue, run] = [rpc.queue_time, rpc.run_time]
            .map(|times| format!("{:.1}/{:.1}", times.p50_us, times.p99_us));
        let (pool, types) = (
            rpc.thread_pool.as_deref().unwrap_or("-"),
            // It may be all that tells a C program's RPCs apart.
            if rpc.is_checked { "checked".into() } else { format!("unchecked: {}", rpc.signature) },
        );
        row![
            rpc.provider,
            rpc.name,
            pool,
            rpc.count,
            rpc.errors,
            rpc.bytes_in,
            rpc.bytes_out,
            queue,
            run,
            types
        ]
    });
    let in_flight = info.in_flight.iter().map(|entry| {
        row![
            serde_json::json!(entry.kind).as_str().unwrap_or_default(),
            entry.rpc.as_deref().unwrap_or("-"),
            entry.peer,
            format!("{:.1?}", entry.age)
        ]
    });
    let sections = [
        table(facts),
        table([heading].into_iter().chain(rpcs)),
        peers(&statistics.peers),
        table([row!["in flight", "RPC", "peer", "age"]].into_iter().chain(in_flight)),
    ];
    sections.join("\n")
}
