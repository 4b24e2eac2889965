//! `caloris-bench` measures caloris through its public API.

mod bulk_create;
mod chart;
mod daemon;
mod growth;
mod measure;
mod process;
mod report;
#[cfg(feature = "rivals")]
mod rival;
mod run;
mod scale;
mod service;
mod slot;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Measures caloris on this machine.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Measure latency, call rate and bulk bandwidth against a server in a second process
    Run(run::Options),
    /// Measure a storage daemon's calls, with the application's own memory and fresh bytes
    Daemon(daemon::Options),
    /// Measure what registering memory costs, and what the cache and pools save
    BulkCreate(bulk_create::Options),
    /// Measure how costs grow with peers, calls in flight, sizes, threads and shards
    Scale(scale::Options),
    /// Measure the latency and the call rate of another Rust framework, over TCP
    #[cfg(feature = "rivals")]
    Rival(rival::Options),
    /// Draw results that were saved with --json as SVG charts
    Chart(chart::Options),
    #[command(hide = true)]
    Crowd(scale::CrowdOptions),
    /// Be the server, print its address, and serve until killed
    Serve(service::Options),
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    let outcome = process::settle_in().and_then(|()| match command {
        Command::Run(options) => run::run(&options),
        Command::Daemon(options) => daemon::run(&options),
        Command::BulkCreate(options) => bulk_create::run(&options),
        Command::Scale(options) => scale::run(&options),
        #[cfg(feature = "rivals")]
        Command::Rival(options) => rival::run(&options),
        Command::Chart(options) => chart::run(&options),
        Command::Crowd(options) => scale::crowd(&options),
        Command::Serve(options) => service::serve(&options),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "caloris-bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}
