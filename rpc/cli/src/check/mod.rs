//! `caloris check`: whether a network works with caloris, and how fast.

mod memory;
pub mod service;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use caloris::builtin::PING;
use caloris::{Config, Engine, ErrorKind, Peer};

use self::memory::{KINDS, Trial, Way, verdict};
use self::service::{ECHO, LONGEST};

const SIZES: [(usize, &str); 3] = [(4 << 10, "4 KiB"), (256 << 10, "256 KiB"), (LONGEST, "6 MiB")];

#[derive(clap::Args)]
pub struct Options {
    /// The address that `caloris serve` has printed; or one to listen on, such as ofi+verbs://ib0, to
    /// check against a second process on this node
    address: String,
    /// A JSON file of settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How long each call may take
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

/// `caloris serve` in a second process, until this is dropped.
struct LocalServer(Child);

impl LocalServer {
    fn start(options: &Options) -> Result<(Self, String)> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", &options.address]).stdout(Stdio::piped());
        command
            .args(options.config.iter().flat_map(|path| ["--config".as_ref(), path.as_os_str()]));
        let mut server = Self(command.spawn()?);
        let output = BufReader::new(server.0.stdout.take().context("the pipe is missing")?);
        let remedy = "no server could start; `caloris transports` tells what works on this node";
        Ok((server, output.lines().next().context(remedy)??))
    }
}

impl Drop for LocalServer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn check(options: &Options) -> Result<()> {
    let config = options.config.as_deref().map_or(Ok(Config::default()), crate::config::load)?;
    let connect = |address: &str| {
        let peer = Engine::new_with(address, config.clone().call_timeout(options.timeout))?
            .peer(address)?;
        peer.call(PING, &0).wait().map(|_| peer)
    };
    let (_own, peer) = match connect(&options.address) {
        // It names no server.
        Err(error) if error.kind() == ErrorKind::InvalidAddress => {
            LocalServer::start(options).map(|(own, address)| (Some(own), connect(&address)))?
        }
        peer => (None, peer),
    };
    let failures = measure(&peer.map_err(|error| anyhow!(explain(&error)))?)?;
    ensure!(
        failures.is_empty(),
        "not everything works\n\n{}",
        Vec::from_iter(failures).join("\n\n")
    );
    Ok(writeln!(std::io::stdout(), "\nEverything works, and every byte was verified.")?)
}

/// Prints each result as it comes, and returns what has failed.
fn measure(server: &Peer) -> Result<BTreeSet<String>> {
    let (mut out, mut failures) = (std::io::stdout(), BTreeSet::new());
    let mut cell = |result: caloris::Result<String>| {
        result.unwrap_or_else(|error| (failures.insert(explain(&error)), "FAILED".into()).1)
    };
    writeln!(out, "{server}")?;
    for transport in server.engine().info().transports {
        transport
            .notes
            .iter()
            .try_for_each(|note| writeln!(out, "  {}: {note}", transport.name))?;
    }
    writeln!(out, "\ncalls, there and back")?;
    for (len, name) in [(8, "8 B")].into_iter().chain(SIZES) {
        let seconds = time(&mut |seed| {
            let bytes = vec![seed; len];
            verdict(server.call(ECHO, &bytes[..]).wait()? == bytes)
        });
        writeln!(out, "{name:>9}  {}", cell(seconds.map(|it| format!("{:.1} µs", it * 1e6))))?;
    }
    let sizes = SIZES.map(|(_, name)| format!("{name:>17}")).concat();
    writeln!(out, "\n{:<22}{sizes}", "pull / push, GB/s")?;
    for (name, kind) in KINDS {
        let cells = SIZES.map(|(len, _)| {
            let rate =
                |way| kind(&Trial { server, way, len, time }).map(|it| len as f64 / it / 1e9);
            let both =
                [Way::Pull, Way::Push].map(|way| cell(rate(way).map(|it| format!("{it:.2}"))));
            format!("{:>17}", both.join(" / "))
        });
        writeln!(out, "{name:<22}{}", cells.concat())?;
    }
    Ok(failures)
}

/// The median seconds of a round, after one that warms up.
fn time(round: &mut dyn FnMut(u8) -> caloris::Result<()>) -> caloris::Result<f64> {
    round(0)?;
    let (mut times, end) = (Vec::new(), Instant::now() + Duration::from_millis(50));
    for seed in (1..=u8::MAX).take_while(|seed| *seed == 1 || Instant::now() < end) {
        let started = Instant::now();
        round(seed)?;
        times.push(started.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 2].as_secs_f64())
}

fn explain(error: &caloris::Error) -> String {
    let remedy = match error.kind() {
        ErrorKind::Unreachable | ErrorKind::TimedOut => {
            "Check that `caloris serve` runs there and has printed this address, that no firewall is in the \
             way, and that both sides use the same network. The `adapter` and `auth_key` settings choose it."
        }
        ErrorKind::UnknownRpc => "The server has to be `caloris serve`, of release 0.2 or later.",
        ErrorKind::Denied => "Give both sides the same CALORIS_KEY, and on `sm` the same user.",
        ErrorKind::Unsupported => "`caloris transports` tells what works on this node.",
        ErrorKind::PeerLost => {
            "See what the server has printed, and run both with FI_LOG_LEVEL=warn."
        }
        _ if error.to_string().contains("RLIMIT_MEMLOCK") => {
            "Under Slurm, a job inherits that limit unless `srun` has --propagate=NONE."
        }
        _ => "Please report this, with the output of `caloris transports`.",
    };
    format!("{error}\n  {remedy}")
}
