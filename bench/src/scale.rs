//! How costs grow with peers, calls in flight, sizes, threads and shards.

use std::cell::Cell;
use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use caloris::{Buffer, Bytes, Config, Engine, Rpc, Value, WaitStrategy};
use rustix::process::{Resource, getrlimit};

use crate::growth::Growth;
use crate::measure::{Samples, timed};
use crate::process::{Cpus, Helper, pin_to};
use crate::report::{Report, Row};
use crate::run::{Client, IN_FLIGHT, check_echo};
use crate::service::*;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const PEERS: [usize; 4] = [1, 100, 1000, 10_000];
const OUTSTANDING: [u64; 6] = [1, 10, 100, 1000, 10_000, 100_000];
/// With 8 bytes for the length, 64 KiB less 8 is the last that travels in a message.
const SIZES: [usize; 14] = [
    8,
    64,
    512,
    2 * KIB,
    4 * KIB,
    16 * KIB,
    32 * KIB,
    64 * KIB - 8,
    64 * KIB,
    256 * KIB,
    MIB,
    4 * MIB,
    16 * MIB,
    64 * MIB,
];
const THREADS: [usize; 3] = [1, 2, 8];
/// The threads' shares are taken over this many times `--time`, so that time slices even out.
const SPANS_FOR_SHARES: u32 = 4;
const HANDLER_TIME: Duration = Duration::from_micros(200);
/// Enough that a shard always has a request waiting while other clients wake up.
const CLIENTS_PER_SHARD: usize = 4;
const CALLS_PER_IDLE_PEER: u64 = 1000;

#[derive(clap::Args)]
pub struct Options {
    /// Where the server listens, such as sm or tcp://127.0.0.1
    #[arg(long, value_name = "ADDRESS", default_value = "sm")]
    transport: String,
    /// The client's CPU and the server's, as in 0,1, for the workloads with one thread on each side
    #[arg(long)]
    cpus: Option<Cpus>,
    /// How long each workload runs
    #[arg(long, default_value = "500ms", value_parser = humantime::parse_duration)]
    time: Duration,
    /// The most peers to connect [default: 10000, or 10 on libfabric]
    #[arg(long)]
    peers: Option<usize>,
    /// The most shards to give the server; it is measured with 1, 2, 4 and so on up to this
    #[arg(long, default_value = "2")]
    shards: NonZeroUsize,
    /// The most buffers or segments in the workloads that are run at two sizes
    #[arg(long, default_value_t = 100_000)]
    items: usize,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct CrowdOptions {
    address: String,
    engines: usize,
    /// How many calls each makes after its first
    #[arg(long, default_value_t = CALLS_PER_IDLE_PEER)]
    calls: u64,
}

pub fn run(options: &Options) -> Result<()> {
    let files = getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize);
    // An engine on libfabric can take 70 MiB.
    let wanted =
        options.peers.unwrap_or(if options.transport.contains("ofi+") { 10 } else { 10_000 });
    let most = wanted.min(files.saturating_sub(100)).max(1);
    let mut peers = PEERS.map(|peers| peers.min(most)).to_vec();
    peers.dedup();
    let peers_per_process = (files / 4).clamp(1, 1000);
    let (transport, items) = (&options.transport, options.items);
    let growth = Growth { transport, items, most_peers: most, peers_per_process };
    let most_shards = options.shards.get();
    let doubling =
        (0..usize::BITS).map(|bits| 1 << bits).take_while(|shards| *shards < most_shards);
    let shards: Vec<_> = doubling.chain([most_shards]).collect();
    let rows = peers.len() + OUTSTANDING.len() + SIZES.len() + THREADS.len() + growth.rows();
    let report = Report::new(&options.transport, options.json, rows + shards.len() + 15);

    with_shards(options, &shards, most, &report)?;
    with_threads(options, most, &report)?;
    options.cpus.map(|cpus| pin_to(cpus.client)).transpose()?;
    let (server, client) = options.pair(options.cpus, WaitStrategy::Adaptive)?;
    report.add(first_reply(&server, options.time)?)?;
    outstanding(&client, &report)?;
    report.add(beside_transfers(&client)?)?;
    SIZES
        .into_iter()
        .try_for_each(|len| report.add(arguments::<Vec<u8>>(&client, "arguments", len)?))?;
    report.add(arguments::<Buffer>(&client, "arguments_buffer", 16 * MIB)?)?;
    numbers(&client, &report)?;
    report.add(client.measure("pull", 16 * MIB)?)?;
    report.add(client.measure("pull_vec", 16 * MIB)?)?;
    for waiting in [WaitStrategy::Adaptive, WaitStrategy::Sleep] {
        report.add(
            after_silence(&options.pair(options.cpus, waiting)?.1)?.with("waiting", name(waiting)),
        )?;
    }
    idle_peers(options, &peers, peers_per_process, &report)?;
    growth.run(&report)
}

fn name(waiting: WaitStrategy) -> String {
    format!("{waiting:?}").to_lowercase()
}

impl Options {
    fn pair(&self, cpus: Option<Cpus>, waiting: WaitStrategy) -> Result<(Helper, Client)> {
        let flags: &[&str] = if waiting == WaitStrategy::Sleep { &["--sleep"] } else { &[] };
        let server = Helper::server(&self.transport, cpus.map(|cpus| cpus.server), flags)?;
        let client =
            Client::connect(&server.address, Config::default().wait_strategy(waiting), self.time)?;
        Ok((server, client))
    }

    /// Each has an engine of its own.
    fn clients(&self, server: &Helper, count: usize, waiting: WaitStrategy) -> Result<Vec<Client>> {
        let config = Config::default().wait_strategy(waiting);
        (0..count).map(|_| Client::connect(&server.address, config.clone(), self.time)).collect()
    }
}

/// What each of so many threads measures, all at the same time.
fn on_threads<T: Sync>(
    subjects: &[T],
    measure: impl Fn(&T) -> Result<f64> + Sync,
) -> Result<Vec<f64>> {
    let start = std::sync::Barrier::new(subjects.len());
    std::thread::scope(|scope| {
        let run = |subject| {
            start.wait();
            measure(subject)
        };
        let threads: Vec<_> =
            subjects.iter().map(|subject| scope.spawn(move || run(subject))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a workload does not panic"))
            .collect()
    })
}

fn total(rates: &[f64]) -> f64 {
    rates.iter().sum()
}

/// The lowest rate, as a part of the mean.
fn slowest_share(rates: &[f64]) -> f64 {
    rates.iter().copied().fold(f64::MAX, f64::min) * rates.len() as f64 / total(rates)
}

/// A row's `ratio` is against one thread, or against the inline handler.
fn with_threads(options: &Options, most_peers: usize, report: &Report) -> Result<()> {
    let (server, client) = options.pair(None, WaitStrategy::Adaptive)?;
    let shared =
        Client::connect(&server.address, Config::default(), SPANS_FOR_SHARES * options.time)?;
    let mut of_one = None;
    for threads in THREADS {
        let rates = on_threads(&vec![&shared; threads], |client| client.rate_unbatched(1))?;
        let (row, sum) = (Row::new("threads", 8).with("threads", threads), total(&rates));
        let row = row.figure("calls_per_s", sum).figure("ratio", sum / *of_one.get_or_insert(sum));
        report.add(row.figure("slowest_share", slowest_share(&rates)))?;
    }

    let busy = options.clients(&server, most_peers.min(64), WaitStrategy::Adaptive)?;
    let rates = on_threads(&busy, |client| client.rate(ECHO, IN_FLIGHT))?;
    let row = Row::new("busy_clients", 8).with("clients", busy.len());
    report.add(
        row.figure("calls_per_s", total(&rates)).figure("slowest_share", slowest_share(&rates)),
    )?;
    drop(busy);

    report.add(client.measure("latency_pool", 8)?)?;
    let (inline, on_pool) = (client.rate(ECHO, IN_FLIGHT)?, client.rate(ECHO_ON_POOL, IN_FLIGHT)?);
    report.add(
        Row::new("rate_pool", 8).figure("calls_per_s", on_pool).figure("ratio", on_pool / inline),
    )?;

    let crowd = 4 * std::thread::available_parallelism()?.get();
    for waiting in [WaitStrategy::Adaptive, WaitStrategy::Sleep] {
        let (server, _) = options.pair(None, waiting)?;
        let rates =
            on_threads(&options.clients(&server, most_peers.min(crowd), waiting)?, |client| {
                client.rate_unbatched(1)
            })?;
        report.add(
            Row::new("crowded", 8)
                .with("waiting", name(waiting))
                .figure("calls_per_s", total(&rates)),
        )?;
    }
    Ok(())
}

/// Sleeping clients of a handler that computes. A row's `ratio` is against one shard.
fn with_shards(
    options: &Options,
    counts: &[usize],
    most_peers: usize,
    report: &Report,
) -> Result<()> {
    let rounds = rounds_that_take(HANDLER_TIME)?;
    let (expected, mut of_one) = (compute(rounds), None);
    let rate = |client: &Client| {
        let (started, mut done) = (Instant::now(), 0.0);
        while done == 0.0 || started.elapsed() < client.span {
            check_echo(expected, client.server.call(COMPUTE, &rounds).wait()?)?;
            done += 1.0;
        }
        Ok(done / started.elapsed().as_secs_f64())
    };
    for &shards in counts {
        let server = Helper::server(&options.transport, None, &[&format!("--shards={shards}")])?;
        let clients = options.clients(
            &server,
            (CLIENTS_PER_SHARD * shards).min(most_peers),
            WaitStrategy::Sleep,
        )?;
        let sum = total(&on_threads(&clients, rate)?);
        let row = Row::new("shards", 8).with("shards", shards).with("clients", clients.len());
        report.add(
            row.figure("calls_per_s", sum).figure("ratio", sum / *of_one.get_or_insert(sum)),
        )?;
    }
    Ok(())
}

/// How many rounds of [`compute`] take so long on an undisturbed core.
fn rounds_that_take(time: Duration) -> Result<u32> {
    const TRIAL: u32 = 50_000;
    let mut fastest = Duration::MAX;
    for _ in 0..50 {
        fastest = fastest.min(timed(|| Ok(compute(TRIAL)))?.0);
    }
    Ok((f64::from(TRIAL) * time.div_duration_f64(fastest)) as u32)
}

fn first_reply(server: &Helper, span: Duration) -> Result<Row> {
    let start = || timed(|| Client::connect(&server.address, Config::default(), span));
    Ok(Row::new("first_reply", 8).times(&Samples::gather(span, || Ok(start()?.0))?))
}

/// From 100 calls on, a row's `ratio` is against 100.
fn outstanding(client: &Client, report: &Report) -> Result<()> {
    let mut at_100 = None;
    for calls in OUTSTANDING {
        let each = per_call_us(client, calls)?;
        let mut row = Row::new("outstanding", 8).with("calls", calls).figure("per_call_us", each);
        if calls >= 100 {
            row = row.figure("ratio", each / *at_100.get_or_insert(each));
        }
        report.add(row)?;
    }
    Ok(())
}

/// Every call has the default deadline.
fn per_call_us(client: &Client, calls: u64) -> Result<f64> {
    let (started, mut done) = (Instant::now(), 0u64);
    let start = |value: u64| client.server.call(ECHO, &value).into_future();
    client.engine.block_on(async {
        let (mut pending, mut is_over): (VecDeque<_>, _) = ((0..calls).map(start).collect(), false);
        while let Some(oldest) = pending.pop_front() {
            check_echo(done, oldest.await?)?;
            is_over |= done.is_multiple_of(64) && started.elapsed() >= client.span;
            pending.extend((!is_over).then(|| start(done + calls)));
            done += 1;
        }
        anyhow::Ok(())
    })??;
    Ok(started.elapsed().as_secs_f64() * 1e6 / done as f64)
}

fn beside_transfers(client: &Client) -> Result<Row> {
    let (pattern, is_over) = (Pattern { len: 8 * MIB, seed: 1 }, Cell::new(false));
    client.server.call(Buffer::FILL, &Pattern { seed: 2, ..pattern }).wait()?;
    let exposed = client.engine.expose(pattern.make::<Buffer>(&client.engine)?)?;
    let (mut transfers, mut calls, started) = (Samples::new(), Samples::new(), Instant::now());
    let stream = async {
        while !is_over.get() {
            let began = Instant::now();
            client.server.call(Buffer::MOVE, &(Way::Pull, exposed.remote())).await?;
            transfers.add(began.elapsed());
            is_over.set(started.elapsed() >= client.span);
        }
        anyhow::Ok(())
    };
    let small = async {
        for value in (0..).take_while(|_| !is_over.get()) {
            let began = Instant::now();
            check_echo(value, client.server.call(ECHO, &value).await?)?;
            calls.add(began.elapsed());
        }
        Ok(())
    };
    client.engine.block_on(futures::future::try_join(stream, small))??;
    ensure!(client.server.call(Buffer::CHECK, &pattern).wait()?, "the wrong bytes were pulled");
    Ok(Row::new("beside_transfers", pattern.len)
        .times(&calls)
        .figure("transfer_us", transfers.p50_us()))
}

fn arguments<M: Kind + Into<Bytes>>(
    client: &Client,
    name: &'static str,
    len: usize,
) -> Result<Row> {
    let pattern = Pattern { len, seed: 3 };
    let bytes: Bytes = pattern.make::<M>(&client.engine)?.into();
    ensure!(
        client.server.call(CHECK_ARGUMENT, &(pattern, bytes.clone())).wait()?,
        "{len} bytes arrived wrong"
    );
    let samples = Samples::of(client.span, || {
        ensure!(
            client.server.call(SINK, &bytes).wait()? == (len, bytes.last().copied()),
            "{len} bytes arrived wrong"
        );
        Ok(())
    })?;
    Ok(Row::new(name, len)
        .figure("p50_us", samples.p50_us())
        .figure("gb_per_s", samples.gb_per_s(len)))
}

/// 4,096 `f64`s there and back. A row's `ratio` is against `Bytes`. A `Vec` is copied as a whole,
/// and a `VecDeque` shows what it costs to go element by element.
fn numbers(client: &Client, report: &Report) -> Result<()> {
    let vector: Vec<f64> = (0..4096).map(f64::from).collect();
    let bytes = Bytes::from(vector.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>());
    let of_bytes = round_trip_us(client, ECHO_BYTES, &bytes)?;
    for (name, time) in [
        ("Bytes", of_bytes),
        ("Vec<f64>", round_trip_us(client, ECHO_VEC, &vector)?),
        ("VecDeque<f64>", round_trip_us(client, ECHO_DEQUE, &vector.into())?),
    ] {
        let row = Row::new("numbers", bytes.len()).with("type", name);
        report.add(row.figure("p50_us", time).figure("ratio", time / of_bytes))?;
    }
    Ok(())
}

fn round_trip_us<T: Value + PartialEq>(client: &Client, rpc: Rpc<T, T>, value: &T) -> Result<f64> {
    let samples = Samples::gather(client.span, || {
        let (time, echo) = timed(|| Ok(client.server.call(rpc, value).wait()?))?;
        ensure!(echo == *value, "`{}` returned another value", rpc.name());
        Ok(time)
    })?;
    Ok(samples.p50_us())
}

/// With the default time, each silence lasts a second.
fn after_silence(client: &Client) -> Result<Row> {
    let samples = Samples::gather(9 * client.span, || {
        std::thread::sleep(2 * client.span);
        Ok(timed(|| client.echo(ECHO, 1))?.0)
    })?;
    Ok(Row::new("after_silence", 8).figure("p50_us", samples.p50_us()))
}

fn idle_peers(
    options: &Options,
    counts: &[usize],
    per_process: usize,
    report: &Report,
) -> Result<()> {
    let (server, client) = options.pair(options.cpus, WaitStrategy::Adaptive)?;
    client.rate(ECHO, IN_FLIGHT)?;
    let (alone, mut crowds, mut connected) = (server.resident_bytes()?, Vec::new(), 0);
    for &peers in counts {
        while connected < peers {
            let engines = (peers - connected).min(per_process);
            crowds.push(Helper::start(["crowd", &server.address, &engines.to_string()])?);
            connected += engines;
        }
        let row = client.latency("idle_peers", ECHO)?.with("peers", peers);
        report.add(row.with(
            "bytes_per_peer",
            server.resident_bytes()?.saturating_sub(alone) / peers as u64,
        ))?;
    }
    Ok(())
}

/// Connects the engines, has each make its calls ten at a time, and leaves them idle.
pub fn crowd(options: &CrowdOptions) -> Result<()> {
    let join = |_| {
        let Client { engine, server, .. } =
            Client::connect(&options.address, Config::default(), Duration::ZERO)?;
        for first in (0..options.calls).step_by(10) {
            let calls: [_; 10] = engine.batch(|| {
                std::array::from_fn(|at| server.call(ECHO, &(first + at as u64)).into_future())
            });
            (first..).zip(calls).try_for_each(|(value, call)| check_echo(value, call.wait()?))?;
        }
        Ok(engine)
    };
    let _engines = (0..options.engines).map(join).collect::<Result<Vec<Engine>>>()?;
    println!("connected");
    loop {
        std::thread::park();
    }
}
