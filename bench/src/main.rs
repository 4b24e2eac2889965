//! `caloris-bench` measures caloris through its public API.

mod bulk_create;
mod measure;
mod process;
mod report;
mod run;
mod service;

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
    /// Measure what registering memory costs, and what the cache and pools save
    BulkCreate(bulk_create::Options),
    /// Be the server, print its address, and serve until killed
    Serve(service::Options),
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run(options) => run::run(&options),
        Command::BulkCreate(options) => bulk_create::run(&options),
        Command::Serve(options) => service::serve(&options),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("caloris-bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}
