//! What registering memory costs, and what the cache, recycling and pools save.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use caloris::{Buffer, Config, Engine, ErrorKind};
use futures::FutureExt;

use crate::measure::{Samples, timed};
use crate::process::Helper;
use crate::report::{Report, Row, size_text};
use crate::service::{ECHO, EXPOSE_COLD, Exposing, FREE_COLD, fresh_memory};

#[derive(clap::Args)]
pub struct Options {
    /// The transport to register with, such as sm or tcp://127.0.0.1
    #[arg(long, value_name = "ADDRESS", default_value = "sm")]
    transport: String,
    /// Fault the pages in and lock them, as an RDMA card does
    #[arg(long)]
    pin: bool,
    /// A buffer size; may be repeated
    #[arg(long = "size", value_name = "SIZE", value_parser = parse_size, default_values = ["64KiB", "1MiB", "8MiB"])]
    sizes: Vec<usize>,
    /// How many threads register at once
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    threads: u16,
    /// Turn transparent huge pages off for this process
    #[arg(long)]
    no_thp: bool,
    /// How long each mode runs at each size
    #[arg(long, default_value = "300ms", value_parser = humantime::parse_duration)]
    time: Duration,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

fn parse_size(text: &str) -> Result<usize> {
    let size = parse_size::Config::new().with_binary().parse_size(text)?;
    ensure!(size > 0, "a size is more than zero");
    Ok(size as usize)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    ColdUntouched,
    Cold,
    ColdHuge,
    Cached,
    Recycled,
    Pool,
    Borrowed,
    BorrowedInScope,
    StallBlocking,
    StallAsync,
}

const MODES: [(Mode, &str); 10] = [
    (Mode::ColdUntouched, "cold_untouched"),
    (Mode::Cold, "cold"),
    (Mode::ColdHuge, "cold_huge"),
    (Mode::Cached, "cached"),
    (Mode::Recycled, "recycled"),
    (Mode::Pool, "pool"),
    (Mode::Borrowed, "borrowed"),
    (Mode::BorrowedInScope, "borrowed_scope"),
    (Mode::StallBlocking, "stall_blocking"),
    (Mode::StallAsync, "stall_async"),
];

/// The medians, by size and mode.
type Medians = BTreeMap<(usize, Mode), f64>;

pub fn run(options: &Options) -> Result<()> {
    if options.no_thp {
        rustix::thread::disable_transparent_huge_pages(true)
            .context("cannot turn huge pages off")?;
    }
    let server =
        Helper::server(&options.transport, None, if options.pin { &["--pin"] } else { &[] })?;
    let report = Report::new(&options.transport, options.json, MODES.len() * options.sizes.len());
    let has_huge_pages = gets_huge_pages(options)?;
    let mut medians = Medians::new();
    report.heading(&format!(
        "{:<16}{}",
        "µs, p50 / p99",
        line(options.sizes.iter().map(|size| size_text(*size)))
    ))?;
    let mut skipped = BTreeMap::new();
    for (mode, name) in MODES {
        let mut cells = Vec::new();
        for &size in &options.sizes {
            let samples = match measure(options, &server, mode, size) {
                Err(error) if is_over_a_limit(&error) => {
                    skipped.entry(size).or_insert((Vec::new(), error)).0.push(name);
                    cells.push("skipped".into());
                    continue;
                }
                result => result?,
            };
            let (p50, p99) = (samples.p50_us(), samples.p99_us());
            let row =
                Row::new("bulk_create", size).with("mode", name).with("threads", options.threads);
            let row = row.figure("p50_us", p50).figure("p99_us", p99);
            report.add_quietly(if mode == Mode::ColdHuge {
                row.with("huge_pages", has_huge_pages)
            } else {
                row
            })?;
            medians.insert((size, mode), p50);
            cells.push(format!("{p50:.2} / {p99:.2}"));
        }
        report.heading(&format!("{name:<16}{}", line(cells.into_iter())))?;
    }
    report.heading(&format!(
        "cold_huge {} huge pages.",
        if has_huge_pages { "got" } else { "did not get" }
    ))?;
    for (size, (modes, why)) in skipped {
        report.say(&format!("Skipped {} at {}: {why}", modes.join(", "), size_text(size)))?;
    }
    advice(&medians, options.pin)
        .map_or(Ok(()), |advice| report.heading(&format!("Advice: {advice}")))
}

fn line(cells: impl Iterator<Item = String>) -> String {
    cells.map(|cell| format!("{cell:>22}")).collect()
}

fn is_over_a_limit(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<caloris::Error>();
    error.is_some_and(|error| {
        error.kind() == ErrorKind::Exhausted || error.to_string().contains("RLIMIT_MEMLOCK")
    })
}

/// A fresh engine, so that no mode finds what another has left in the cache.
fn engine(options: &Options, mode: Mode) -> Result<Engine> {
    let config = Config::default().pin(options.pin);
    // Only the library hands out huge pages, and a recycled buffer would not be cold.
    Ok(Engine::listen_with(
        &options.transport,
        if mode == Mode::ColdHuge { config.recycled_bytes(0) } else { config },
    )?)
}

fn measure(options: &Options, server: &Helper, mode: Mode, size: usize) -> Result<Samples> {
    match mode {
        Mode::StallBlocking => return stall(server, options.time, size, Exposing::Blocking),
        Mode::StallAsync => return stall(server, options.time, size, Exposing::Async),
        _ => {}
    }
    let engine = engine(options, mode)?;
    let pool = (mode == Mode::Pool)
        .then(|| engine.buffer_pool(&[(options.threads.into(), size)]))
        .transpose()?;
    let cycle = |buffer: Buffer| {
        anyhow::Ok(engine.expose(buffer).map_err(caloris::Error::from)?.take_back())
    };
    let cold = |buffer| Ok(timed(|| cycle(buffer))?.0);
    let borrowing =
        |memory: &[u8]| Samples::of(options.time, || Ok(engine.with_exposed(memory, |_| Ok(()))?));
    let sample = || match (mode, &pool) {
        (_, Some(pool)) => Samples::of(options.time, || {
            cycle(pool.try_get(size)?.context("the pool is empty")?).map(drop)
        }),
        (Mode::ColdUntouched, _) => Samples::gather(options.time, || cold(fresh_memory(size)?)),
        (Mode::Cold, _) => Samples::gather(options.time, || cold(touched(fresh_memory(size)?))),
        (Mode::ColdHuge, _) => Samples::gather(options.time, || cold(engine.huge_buffer(size)?)),
        (Mode::Borrowed, _) => borrowing(&touched(fresh_memory(size)?)),
        (Mode::BorrowedInScope, _) => {
            let memory = touched(fresh_memory(size)?);
            engine.with_registered(&memory, || Ok(borrowing(&memory)))?
        }
        (Mode::Recycled, _) => Samples::of(options.time, || cycle(engine.buffer(size)?).map(drop)),
        _ => {
            let mut buffer = Some(cycle(engine.buffer(size)?)?);
            Samples::of(options.time, || {
                buffer = buffer.take().map(cycle).transpose()?;
                Ok(())
            })
        }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..options.threads).map(|_| scope.spawn(sample)).collect();
        threads.into_iter().try_fold(Samples::new(), |all, thread| {
            Ok(all.merge(thread.join().expect("it does not panic")?))
        })
    })
}

fn touched(mut buffer: Buffer) -> Buffer {
    buffer.fill(1);
    buffer
}

/// The longest wait of one client's echo while the server registers a cold buffer for another.
fn stall(server: &Helper, span: Duration, size: usize, how: Exposing) -> Result<Samples> {
    let (asking, other) = (Engine::new(&server.address)?, Engine::new(&server.address)?);
    let (exposer, echoer) = (asking.peer(&server.address)?, other.peer(&server.address)?);
    Samples::gather(span, || {
        exposer.call(FREE_COLD, &()).wait()?;
        echoer.call(ECHO, &0).wait()?;
        let (mut exposing, mut longest) =
            (exposer.call(EXPOSE_COLD, &(size, how)).start()?, Duration::ZERO);
        loop {
            let (wait, echoed) = timed(|| Ok(echoer.call(ECHO, &7).wait()?))?;
            ensure!(echoed == 7, "the server echoed 7 as {echoed}");
            longest = longest.max(wait);
            asking.progress(Duration::ZERO)?;
            if let Some(result) = (&mut exposing).now_or_never() {
                return Ok(result.map(|()| longest)?);
            }
        }
    })
}

fn gets_huge_pages(options: &Options) -> Result<bool> {
    let huge_kib = || -> Result<u64> {
        let totals = std::fs::read_to_string("/proc/self/smaps_rollup")?;
        let huge = totals
            .lines()
            .filter(|line| line.starts_with("AnonHugePages") || line.starts_with("ShmemPmdMapped"));
        Ok(huge.filter_map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok()).sum())
    };
    let (buffer, before) = (engine(options, Mode::ColdHuge)?.huge_buffer(1)?, huge_kib()?);
    let _touched = touched(buffer);
    Ok(huge_kib()? > before)
}

/// Drawn from the largest size at which every mode that it needs ran.
fn advice(medians: &Medians, pin: bool) -> Option<String> {
    medians.keys().rev().find_map(|&(size, _)| {
        let modes = [Mode::ColdUntouched, Mode::Cached, Mode::Recycled, Mode::StallBlocking, Mode::StallAsync];
        let [cold, cached, recycled, blocking, awaited] = modes.map(|mode| medians.get(&(size, mode)).copied());
        let (size, cold, cached, recycled) = (size_text(size), cold?, cached?, recycled?);
        if cold < 10.0 {
            let hint = if pin { "" } else { " Add --pin to see what an RDMA card would make it cost." };
            return Some(format!("registering {size} takes only {cold:.2} µs here, so any memory will do.{hint}"));
        }
        let mut advice = format!("registering {size} takes {cold:.0} µs here, and using a buffer again {cached:.2} µs: keep your buffers, or use a pool.");
        if recycled < cold / 2.0 {
            advice += &format!(" A new library buffer for each use takes {recycled:.0} µs.");
        }
        if let Some((blocking, awaited)) = blocking.zip(awaited).filter(|(blocking, awaited)| *awaited < blocking / 2.0) {
            advice += &format!(" In a handler, `expose_async` cuts other callers' wait from {blocking:.0} to {awaited:.0} µs.");
        }
        Some(advice)
    })
}
