//! Work that must take about ten times as long, not a hundred, when there is ten times as much.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use caloris::{Engine, ErrorKind, Peer, PeerId, Provider, Request};

use crate::measure::timed;
use crate::process::Helper;
use crate::report::{Report, Row};
use crate::service::ECHO;

const PAGE: usize = 4 << 10;
const CALLS_PER_PEER: usize = 32;
const ROUNDS: usize = 3;

/// It sets itself up with so many things, and returns the time of the part that counts.
type Workload = fn(&Growth<'_>, usize) -> Result<Duration>;

pub struct Growth<'a> {
    pub transport: &'a str,
    /// How many things the largest workload has.
    pub items: usize,
    pub most_peers: usize,
    pub peers_per_process: usize,
}

impl Growth<'_> {
    fn workloads(&self) -> Vec<(&'static str, usize, Workload)> {
        let mut all: Vec<(_, _, Workload)> = vec![
            ("holes", self.items, holes),
            ("live_exposures", self.items * 2 / 5, live_exposures),
            ("segments", self.items, segments),
            ("providers", (self.items / 5).min(u16::MAX.into()), providers),
        ];
        // libfabric tells of no death, so there this would measure `silence_timeout`.
        if !self.transport.contains("ofi+") {
            all.push(("dying_peers", (self.items / 25).min(self.most_peers), dying_peers));
        }
        all
    }

    pub fn rows(&self) -> usize {
        self.workloads().len()
    }

    pub fn run(&self, report: &Report) -> Result<()> {
        for (name, most, workload) in self.workloads() {
            let (tenth, mut best) = (most.div_ceil(10).max(1), [Duration::MAX; 2]);
            for _ in 0..ROUNDS {
                for (best, count) in best.iter_mut().zip([tenth, 10 * tenth]) {
                    *best = workload(self, count)?.min(*best);
                }
            }
            let row = Row::new(name, 0).with("count", 10 * tenth);
            let row = row.figure("total_us", best[1].as_secs_f64() * 1e6);
            report.add(row.figure("growth", best[1].div_duration_f64(best[0])))?;
        }
        Ok(())
    }

    fn engine(&self) -> Result<Engine> {
        Ok(Engine::listen(self.transport)?)
    }
}

fn buffers(engine: &Engine, count: usize, len: usize) -> Result<Vec<caloris::Buffer>> {
    Ok((0..count).map(|_| engine.buffer(len)).collect::<Result<_, _>>()?)
}

/// Allocates buffers of two pages, among as many holes of one.
fn holes(growth: &Growth<'_>, count: usize) -> Result<Duration> {
    let engine = growth.engine()?;
    let _kept: Vec<_> = buffers(&engine, 2 * count, PAGE)?.into_iter().step_by(2).collect();
    let (time, large) = timed(|| buffers(&engine, count, 2 * PAGE))?;
    ensure!(large.last().is_some_and(|last| **last == [0; 2 * PAGE]), "a new buffer is not zero");
    Ok(time)
}

/// Exposes library buffers, and takes none back.
fn live_exposures(growth: &Growth<'_>, count: usize) -> Result<Duration> {
    let engine = growth.engine()?;
    let all = buffers(&engine, count, 2 * PAGE)?.into_iter();
    let expose = |buffer| Ok(engine.expose(buffer).map_err(caloris::Error::from)?);
    let (time, _exposed) = timed(|| all.map(expose).collect::<Result<Vec<_>>>())?;
    ensure!(engine.statistics().usage.exposures == count, "an exposure is missing");
    Ok(time)
}

/// Pulls an exposure of many segments, a hundred of them at a time.
fn segments(growth: &Growth<'_>, count: usize) -> Result<Duration> {
    const SEGMENT: usize = 64;
    let (engine, byte) = (growth.engine()?, |segment: usize| (segment / 100) as u8);
    let exposed = engine.expose((0..count).map(|at| vec![byte(at); SEGMENT]).collect::<Vec<_>>());
    let exposed = exposed.map_err(caloris::Error::from)?;
    let pull = |first: usize| {
        let (remote, into) = (exposed.remote(), vec![0u8; SEGMENT * (count - first).min(100)]);
        let len = into.len();
        let pull = engine.pull(&remote, into).remote_offset((first * SEGMENT) as u64).len(len);
        let pulled = pull.wait().map_err(caloris::Error::from)?;
        ensure!(pulled.iter().all(|it| *it == byte(first)), "the wrong bytes were pulled");
        Ok(())
    };
    pull(0)?;
    Ok(timed(|| (0..count).step_by(100).try_for_each(pull))?.0)
}

/// Removes providers one by one.
fn providers(growth: &Growth<'_>, count: usize) -> Result<Duration> {
    let (engine, ids) = (growth.engine()?, (1..=u16::MAX).take(count).map(Provider));
    ids.clone().try_for_each(|id| engine.handle(ECHO.at(id), |value| value))?;
    let (time, removed) =
        timed(|| Ok(ids.clone().map(|id| engine.remove_provider(id)).sum::<usize>()))?;
    ensure!(removed == ids.count(), "a provider is left");
    Ok(time)
}

/// Learns that peers have died, and fails the calls to them.
fn dying_peers(growth: &Growth<'_>, count: usize) -> Result<Duration> {
    let engine = growth.engine()?;
    let peers = Arc::new(Mutex::new(HashMap::<PeerId, Peer>::new()));
    let callers = Arc::clone(&peers);
    engine.handle_async(ECHO, async move |request: Request, value| {
        callers.lock().expect("nothing panics").insert(request.caller_id(), request.caller());
        Ok(value)
    })?;
    let address = engine.address().context("the engine does not listen")?;
    let start = |first: usize| {
        let engines = (count - first).min(growth.peers_per_process).to_string();
        Helper::start(["crowd", address, &engines, "--calls=0"])
    };
    // The helpers die with the thread that starts them, so that is this one.
    let crowds = std::thread::scope(|scope| {
        let (starting, started) = futures::channel::oneshot::channel::<()>();
        scope.spawn(|| engine.block_on(started));
        let crowds: Result<Vec<_>> =
            (0..count).step_by(growth.peers_per_process).map(start).collect();
        drop(starting);
        crowds
    })?;
    let peers = std::mem::take(&mut *peers.lock().expect("nothing panics"));
    let each = peers.values().flat_map(|peer| std::iter::repeat_n(peer, CALLS_PER_PEER));
    let calls = each.map(|peer| peer.call(ECHO, &1).start()).collect::<Result<Vec<_>, _>>()?;
    drop(crowds);
    let is_lost = |reply: &caloris::Result<u64>| {
        reply.as_ref().is_err_and(|it| it.kind() == ErrorKind::PeerLost)
    };
    let (time, lost) =
        timed(|| Ok(calls.into_iter().map(|call| call.wait()).filter(is_lost).count()))?;
    ensure!(lost == count * CALLS_PER_PEER, "only {lost} calls failed with their peers");
    Ok(time)
}
