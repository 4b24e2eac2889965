//! What a storage daemon and its clients do all day.
//!
//! The client's memory is its own, and is exposed afresh for each call. The bytes are real: the source
//! writes every cache line before a transfer, and the destination reads every one after it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use caloris::{Config, Engine, Error, RemoteBulk, Rpc};
use serde::{Deserialize, Serialize};

use crate::measure::Samples;
use crate::process::{Cpus, Helper, pin_to};
use crate::report::{Report, Row};
use crate::slot::Slot;

const LOOKUP: Rpc<(String, u64), Attributes> = Rpc::new("lookup");
/// Returns the last.
const FLOATS: Rpc<Vec<f64>, u64> = Rpc::new("floats");
/// Returns what [`consume`] makes of the bytes.
const WRITE: Rpc<RemoteBulk, u64> = Rpc::new("write");
/// Pushes what [`produce`] makes of the seed, and returns the length.
const READ: Rpc<(RemoteBulk, u64), u64> = Rpc::new("read");

const LARGEST: usize = 16 << 20;
const SIZES: [usize; 4] = [4 << 10, 64 << 10, 1 << 20, LARGEST];
/// The strided workloads have so many pieces of so many bytes, which lie twice their size apart.
const PIECES: (usize, usize) = (1024, 256);
const LINE: usize = 64;

#[derive(clap::Args)]
pub struct Options {
    /// Where the server listens, such as sm or tcp://127.0.0.1
    #[arg(long, value_name = "ADDRESS", default_value = "sm")]
    transport: String,
    /// Measure against a server that `caloris-bench serve` runs there, instead of starting one
    #[arg(long, value_name = "ADDRESS", conflicts_with = "transport")]
    server: Option<String>,
    /// The client's CPU and the server's, as in 0,1
    #[arg(long)]
    cpus: Option<Cpus>,
    /// How long each workload runs
    #[arg(long, default_value = "500ms", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Run only the workloads of this name and size, as in write:65536
    #[arg(long, value_name = "NAME:BYTES")]
    only: Vec<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Serialize, Deserialize)]
struct Attributes {
    size: u64,
    blocks: u64,
    modified: i64,
    mode: u32,
    owner: String,
}

/// Writes one word in each cache line.
fn produce(memory: &mut [u8], seed: u64) {
    let lines = memory.as_chunks_mut::<LINE>().0.iter_mut();
    lines.for_each(|line| line[..8].copy_from_slice(&seed.to_ne_bytes()));
}

/// Adds those words up.
fn consume(memory: &[u8]) -> u64 {
    let first_word = |line: &[u8; LINE]| u64::from_ne_bytes(line.as_chunks().0[0]);
    memory.as_chunks().0.iter().map(first_word).fold(0, u64::wrapping_add)
}

/// The server has one buffer, as long as the longest transfer. It makes it when it is first needed.
pub fn serve(engine: &Engine) -> caloris::Result<()> {
    engine.handle(LOOKUP, |(path, blocks)| Attributes {
        size: path.len() as u64,
        blocks,
        modified: 3,
        mode: 0o644,
        owner: "someone".into(),
    })?;
    engine.handle(FLOATS, |floats| floats.last().map_or(0, |last| *last as u64))?;
    let kept = Arc::new(Slot::new());
    let (for_write, for_read) = (kept.clone(), kept);
    engine.handle_async(WRITE, async move |request, remote| {
        let buffer = for_write.take().or_else(|_| request.engine().buffer(LARGEST))?;
        let buffer = request.pull(&remote, buffer).await?;
        let sum = consume(&buffer[..remote.len() as usize]);
        for_write.put(buffer);
        Ok(sum)
    })?;
    engine.handle_async(READ, async move |request, (remote, seed)| {
        let mut buffer = for_read.take().or_else(|_| request.engine().buffer(LARGEST))?;
        let len = remote.len() as usize;
        produce(buffer.get_mut(..len).ok_or_else(|| Error::handler("that is too long"))?, seed);
        for_read.put(request.push(&remote, buffer).len(len).await?);
        Ok(remote.len())
    })
}

pub fn run(options: &Options) -> Result<()> {
    let own_server;
    let address = match &options.server {
        Some(address) => address,
        None => {
            own_server = Helper::server(&options.transport, options.cpus.map(|it| it.server), &[])?;
            &own_server.address
        }
    };
    options.cpus.map(|cpus| pin_to(cpus.client)).transpose()?;
    let engine = Engine::new_with(address, Config::default())?;
    let (server, transport) = (engine.peer(address)?, options.server.as_ref());
    let report = Report::new(transport.unwrap_or(&options.transport), options.json, 12);
    let time = |name, size, body: &mut dyn FnMut() -> Result<()>| {
        if !options.only.is_empty() && !options.only.contains(&format!("{name}:{size}")) {
            return Ok(());
        }
        report.add(Row::new(name, size).times(&Samples::of(options.time, body)?))
    };

    let query = ("/scratch/project/run-0042/checkpoint/rank-001337.h5".to_owned(), 7);
    time("lookup", 8, &mut || {
        let found = server.call(LOOKUP, &query).wait()?;
        ensure!(
            found.size == query.0.len() as u64 && found.owner == "someone",
            "the lookup is wrong"
        );
        Ok(())
    })?;
    let mut floats = vec![0.0; 4096];
    time("floats", size_of_val(&floats[..]), &mut || {
        floats[4095] += 1.0;
        ensure!(
            server.call(FLOATS, &floats).wait()? == floats[4095] as u64,
            "the floats are wrong"
        );
        Ok(())
    })?;

    let (mut memory, mut seed) = (memmap2::MmapMut::map_anon(LARGEST)?, 0);
    memory.fill(1);
    for (is_read, names) in [(false, ["write", "write_strided"]), (true, ["read", "read_strided"])]
    {
        for (count, size) in SIZES.map(|size| (1, size)).into_iter().chain([PIECES]) {
            time(names[usize::from(count > 1)], count * size, &mut || {
                let pieces = memory.chunks_mut(2 * size).take(count).map(|it| &mut it[..size]);
                let (mut pieces, expected): (Vec<_>, _) =
                    (pieces.collect(), (count * size / LINE) as u64);
                seed += 1;
                let sum = if is_read {
                    let read = |remote| server.call(READ, &(remote, seed)).wait();
                    engine.with_exposed_slices_mut(&mut pieces, read)?;
                    pieces.iter().map(|piece| consume(piece)).sum()
                } else {
                    pieces.iter_mut().for_each(|piece| produce(piece, seed));
                    engine
                        .with_exposed_slices(&pieces, |remote| server.call(WRITE, &remote).wait())?
                };
                ensure!(sum == seed * expected, "the bytes that arrived are wrong");
                Ok(())
            })?;
        }
    }
    Ok(())
}
