//! Further processes, and which CPU each side runs on.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use rustix::process::{
    Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit,
};
use rustix::thread::{CpuSet, sched_setaffinity};

/// The client's CPU and the server's.
#[derive(Clone, Copy, Debug)]
pub struct Cpus {
    pub client: usize,
    pub server: usize,
}

impl FromStr for Cpus {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let pair = text
            .split_once(',')
            .and_then(|(client, server)| client.parse().ok().zip(server.parse().ok()));
        pair.map(|(client, server)| Self { client, server })
            .ok_or("expected two CPU numbers, as in 0,1")
    }
}

/// Keeps this thread, and those that it starts, on one CPU.
pub fn pin_to(cpu: usize) -> Result<()> {
    ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).with_context(|| format!("cannot run on CPU {cpu}"))
}

/// This program in a second process, until this is dropped.
pub struct Helper {
    child: Child,
    /// The line that it printed when it was ready. A server prints its address.
    pub address: String,
}

impl Helper {
    pub fn server(transport: &str, cpu: Option<usize>, flags: &[&str]) -> Result<Self> {
        let cpu = cpu.map(|cpu| format!("--cpu={cpu}"));
        Self::start(["serve", transport].iter().chain(flags).copied().chain(cpu.as_deref()))
    }

    pub fn start<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments).env(IS_HELPER, "1").stdout(Stdio::piped());
        let mut helper = Self { child: command.spawn()?, address: String::new() };
        let output = BufReader::new(helper.child.stdout.take().context("the pipe is missing")?);
        helper.address = output.lines().next().context("a second process did not start")??;
        Ok(helper)
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        let sums = std::fs::read_to_string(format!("/proc/{}/smaps_rollup", self.child.id()))?;
        let line =
            sums.lines().find_map(|line| line.strip_prefix("Rss:")).context("no `Rss` in /proc")?;
        Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

const IS_HELPER: &str = "CALORIS_BENCH_HELPER";

/// Lifts the limit on open files as far as it goes, and has a helper die with its parent.
pub fn settle_in() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    if std::env::var_os(IS_HELPER).is_some() {
        set_parent_process_death_signal(Some(Signal::KILL))?;
    }
    Ok(())
}
