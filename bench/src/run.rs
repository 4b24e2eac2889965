//! The main workloads: latency, call rate and bulk bandwidth.

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use caloris::{Buffer, Config, Engine, Peer, RemoteBulk, Rpc};

use crate::measure::Samples;
use crate::process::{Cpus, Helper, pin_to};
use crate::report::{Report, Row};
use crate::service::{self, COUNT, ECHO, ECHO_ON_POOL, Kind, Pattern, START_POOL, Way};

pub const IN_FLIGHT: u64 = 32;
const WORKLOADS: [&str; 9] = [
    "latency",
    "rate",
    "rate_unbatched",
    "channel",
    "pull",
    "push",
    "pull_vec",
    "push_vec",
    "latency_pool",
];
const SIZES: [usize; 4] = [4 << 10, 64 << 10, 1 << 20, 8 << 20];

#[derive(clap::Args)]
pub struct Options {
    /// Where the server listens, such as sm or tcp://127.0.0.1
    #[arg(long, value_name = "ADDRESS", default_value = "sm")]
    transport: String,
    /// Measure against a server that `caloris-bench serve` runs there, instead of starting one
    #[arg(long, value_name = "ADDRESS", conflicts_with = "transport")]
    server: Option<String>,
    #[command(flatten)]
    method: Method,
    /// Run only the workloads of this name; may be repeated
    #[arg(long, value_name = "WORKLOAD", value_parser = WORKLOADS)]
    only: Vec<String>,
    /// Transfer so many bytes, in place of the usual sizes
    #[arg(long, value_name = "BYTES")]
    size: Option<usize>,
}

/// How to measure, whichever framework it is.
#[derive(clap::Args)]
pub struct Method {
    /// The client's CPU and the server's, as in 0,1
    #[arg(long)]
    pub cpus: Option<Cpus>,
    /// Never sleep
    #[arg(long)]
    pub spin: bool,
    /// How long each workload runs
    #[arg(long, default_value = "800ms", value_parser = humantime::parse_duration)]
    pub time: Duration,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
}

pub struct Client {
    pub engine: Engine,
    pub server: Peer,
    pub span: Duration,
}

pub fn run(options: &Options) -> Result<()> {
    let own_server;
    let address = match &options.server {
        Some(address) => address,
        None => {
            let flags: &[&str] = if options.method.spin { &["--spin"] } else { &[] };
            own_server = Helper::server(
                &options.transport,
                options.method.cpus.map(|cpus| cpus.server),
                flags,
            )?;
            &own_server.address
        }
    };
    options.method.cpus.map(|cpus| pin_to(cpus.client)).transpose()?;
    let client =
        Client::connect(address, service::config(options.method.spin), options.method.time)?;

    let is_wanted =
        |name: &&str| options.only.is_empty() || options.only.iter().any(|only| only == name);
    let sizes = |name| match name {
        "pull" | "push" | "pull_vec" | "push_vec" if options.size.is_some() => {
            options.size.as_slice()
        }
        "pull" | "push" => &SIZES[..],
        "pull_vec" | "push_vec" => &[1 << 20],
        _ => &[8],
    };
    let rows: Vec<_> = WORKLOADS
        .into_iter()
        .filter(is_wanted)
        .flat_map(|name| sizes(name).iter().map(move |size| (name, *size)))
        .collect();
    let report = Report::new(
        options.server.as_ref().unwrap_or(&options.transport),
        options.method.json,
        rows.len(),
    );
    report.heading(&format!("caloris at {address}"))?;
    rows.into_iter().try_for_each(|(name, size)| report.add(client.measure(name, size)?))
}

pub fn check_echo(sent: u64, received: u64) -> Result<()> {
    ensure!(sent == received, "the server echoed {sent} as {received}");
    Ok(())
}

/// Calls a second, from so many futures that each make one call after another.
pub async fn rate(
    span: Duration,
    futures: u64,
    echo: impl AsyncFn(u64) -> Result<u64>,
) -> Result<f64> {
    let (started, begun, is_over) = (Instant::now(), Cell::new(0u64), Cell::new(false));
    let caller = async || {
        while !is_over.get() {
            let value = begun.replace(begun.get() + 1);
            check_echo(value, echo(value).await?)?;
            // Reading the clock for each call would be a good part of what is measured.
            if value.is_multiple_of(64) && started.elapsed() >= span {
                is_over.set(true);
            }
        }
        anyhow::Ok(())
    };
    futures::future::try_join_all((0..futures).map(|_| caller())).await?;
    Ok(begun.get() as f64 / started.elapsed().as_secs_f64())
}

impl Client {
    pub fn connect(address: &str, config: Config, span: Duration) -> Result<Self> {
        let engine = Engine::new_with(address, config)?;
        let client = Self { server: engine.peer(address)?, engine, span };
        client.echo(ECHO, 0).map(|()| client)
    }

    pub fn measure(&self, name: &'static str, size: usize) -> Result<Row> {
        let calls = |rate| Row::new(name, size).figure("calls_per_s", rate);
        match name {
            "latency" => self.latency(name, ECHO),
            "rate" => self.rate(ECHO, IN_FLIGHT).map(calls),
            "rate_unbatched" => self.rate_unbatched(IN_FLIGHT).map(calls),
            "channel" => {
                self.channel().map(|rate| Row::new(name, size).figure("values_per_s", rate))
            }
            "pull" => self.bulk::<Buffer>(name, Way::Pull, size),
            "push" => self.bulk::<Buffer>(name, Way::Push, size),
            "pull_vec" => self.bulk::<Vec<u8>>(name, Way::Pull, size),
            "push_vec" => self.bulk::<Vec<u8>>(name, Way::Push, size),
            _ => {
                self.server.call(START_POOL, &()).wait()?;
                self.latency(name, ECHO_ON_POOL)
            }
        }
    }

    pub fn echo(&self, rpc: Rpc<u64, u64>, value: u64) -> Result<()> {
        check_echo(value, self.server.call(rpc, &value).wait()?)
    }

    pub fn latency(&self, name: &'static str, rpc: Rpc<u64, u64>) -> Result<Row> {
        let mut value = 0;
        let samples = Samples::of(self.span, || {
            value += 1;
            self.echo(rpc, value)
        })?;
        Ok(Row::new(name, 8).times(&samples))
    }

    /// Calls a second, from so many futures in one `block_on`.
    pub fn rate(&self, rpc: Rpc<u64, u64>, futures: u64) -> Result<f64> {
        let call = async |value| Ok(self.server.call(rpc, &value).await?);
        self.engine.block_on(rate(self.span, futures, call))?
    }

    /// Calls a second, waiting for the oldest and starting another.
    pub fn rate_unbatched(&self, in_flight: u64) -> Result<f64> {
        let (started, mut done) = (Instant::now(), 0u64);
        let start = |value: u64| self.server.call(ECHO, &value).start();
        let mut calls = (0..in_flight).map(start).collect::<Result<VecDeque<_>, _>>()?;
        let mut is_over = false;
        while let Some(oldest) = calls.pop_front() {
            check_echo(done, oldest.wait()?)?;
            is_over |= done.is_multiple_of(64) && started.elapsed() >= self.span;
            if !is_over {
                calls.push_back(start(done + in_flight)?);
            }
            done += 1;
        }
        Ok(done as f64 / started.elapsed().as_secs_f64())
    }

    /// Values a second, through a channel from the server.
    fn channel(&self) -> Result<f64> {
        let (_, mut numbers) = self.server.call(COUNT, &()).timeout(None).open().wait()?;
        let (started, mut done) = (Instant::now(), 0u64);
        while !done.is_multiple_of(64) || started.elapsed() < self.span {
            ensure!(numbers.wait_recv()? == Some(done), "the channel has lost the value {done}");
            done += 1;
        }
        Ok(done as f64 / started.elapsed().as_secs_f64())
    }

    fn bulk<M: Kind>(&self, name: &'static str, way: Way, len: usize) -> Result<Row> {
        let (ours, theirs) = (Pattern { len, seed: 1 }, Pattern { len, seed: 2 });
        self.server.call(M::FILL, &theirs).wait()?;
        let memory: M = ours.make(&self.engine)?;
        let (samples, is_right) = match way {
            Way::Pull => {
                let exposed = self.engine.expose(memory)?;
                (self.moves::<M>(way, exposed.remote())?, self.server.call(M::CHECK, &ours).wait()?)
            }
            Way::Push => {
                let exposed = self.engine.expose_mut(memory)?;
                (self.moves::<M>(way, exposed.remote())?, theirs.is_in(&exposed.take_back()?))
            }
        };
        ensure!(is_right, "{name} of {len} bytes delivered the wrong bytes");
        Ok(Row::new(name, len).figure("gb_per_s", samples.gb_per_s(len)))
    }

    fn moves<M: Kind>(&self, way: Way, remote: RemoteBulk) -> Result<Samples> {
        let (len, arguments) = (remote.len(), (way, remote));
        Samples::of(self.span, || check_echo(len, self.server.call(M::MOVE, &arguments).wait()?))
    }
}
