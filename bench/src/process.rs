//! The server's process, and which CPU each side runs on.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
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

/// This program, serving in a second process until this is dropped.
pub struct Server {
    child: Child,
    pub address: String,
}

impl Server {
    pub fn start(transport: &str, cpu: Option<usize>, flags: &[&str]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["serve", transport, "--die-with-parent"])
            .args(flags)
            .args(cpu.map(|cpu| format!("--cpu={cpu}")));
        let mut server =
            Self { child: command.stdout(Stdio::piped()).spawn()?, address: String::new() };
        let output = BufReader::new(server.child.stdout.take().context("the pipe is missing")?);
        server.address = output.lines().next().context("the server did not start")??;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
