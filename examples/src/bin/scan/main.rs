//! Discovers a fabric that has dead nodes: one by one, with threads, and with many calls in flight.

mod discover;
mod fabric;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use caloris::{Config, Engine};
use clap::Parser;
use rustix::process::{
    Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit,
};

use crate::discover::Map;
use crate::fabric::Topology;

/// Discovers a simulated fat tree in three ways, and checks each result.
#[derive(Parser)]
struct Options {
    /// How many nodes there are
    #[arg(long, default_value_t = 1152)]
    nodes: usize,
    /// How many of them accept and never answer
    #[arg(long, default_value_t = 14)]
    dead: usize,
    /// How long to wait for a node
    #[arg(long, default_value = "200ms", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// How long a node takes to answer
    #[arg(long, default_value = "1ms", value_parser = humantime::parse_duration)]
    delay: Duration,
    /// Where the nodes listen
    #[arg(long, default_value = "tcp://127.0.0.1")]
    transport: String,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true)]
    host_the_nodes: bool,
}

/// A node takes three descriptors, and one for each scan whose connection is still closing.
fn raise_file_limit(nodes: usize) -> Result<()> {
    let (needed, hard) =
        ((nodes as u64).saturating_mul(5).saturating_add(64), getrlimit(Resource::Nofile).maximum);
    let limit = hard.unwrap_or(u64::MAX);
    ensure!(
        needed <= limit,
        "{nodes} nodes need {needed} open files, but the hard limit is {limit}; raise `ulimit -Hn` or lower --nodes"
    );
    Ok(setrlimit(Resource::Nofile, Rlimit { current: hard.or(Some(needed)), maximum: hard })?)
}

fn scan(options: &Options, topology: &Topology, addresses: &[&str]) -> Result<()> {
    let truth = topology.neighbours.iter().enumerate().map(|(node, neighbours)| {
        let answer = neighbours.iter().map(|neighbour| addresses[*neighbour].to_owned()).collect();
        (addresses[node].to_owned(), (!topology.dead.contains(&node)).then_some(answer))
    });
    let truth = Map(truth.collect());
    let serial: fn(&Engine, &str) -> Result<Map> = discover::serial;
    for (mode, threads, walk) in [
        ("serial", 1, serial),
        ("threads", discover::THREADS, discover::threads),
        ("pipelined", 1, discover::pipelined),
    ] {
        // A new engine, so that each mode has to connect; and a pause, so that the last has closed.
        let engine =
            Engine::new_with(addresses[0], Config::default().call_timeout(options.timeout))?;
        std::thread::sleep(Duration::from_millis(100));
        let started = Instant::now();
        let (map, seconds) = (walk(&engine, addresses[0])?, started.elapsed().as_secs_f64());
        let found = map.0.values().flatten().count();
        let dead = map.0.len() - found;
        ensure!(
            map.0 == truth.0,
            "{mode} found {found} nodes and {dead} dead ones, which is wrong; is --timeout too short?"
        );
        if options.json {
            println!(
                r#"{{"mode":"{mode}","seconds":{seconds:.6},"found":{found},"dead":{dead},"threads":{threads}}}"#
            );
        } else {
            println!(
                "{mode:<10}{seconds:>8.3} s   {found} answered, {dead} dead, threads: {threads}"
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    raise_file_limit(options.nodes)?;
    let topology = Topology::fat_tree(options.nodes, options.dead)?;
    if options.host_the_nodes {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        return topology.host(&options.transport, options.delay);
    }
    let mut command = Command::new(std::env::current_exe()?);
    let mut nodes = command
        .args(std::env::args_os().skip(1))
        .arg("--host-the-nodes")
        .stdout(Stdio::piped())
        .spawn()?;
    let output = BufReader::new(nodes.stdout.take().context("the pipe is missing")?);
    let addresses = output.lines().next().context("the nodes did not start")??;
    let outcome = scan(&options, &topology, &addresses.split(' ').collect::<Vec<_>>());
    nodes.kill()?;
    nodes.wait()?;
    outcome
}
