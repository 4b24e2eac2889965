//! The `caloris` command.

mod call;
mod check;
mod client;
mod config;
mod describe;
mod json;
mod serve;
mod show;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Serves, calls and inspects caloris engines.
#[derive(Parser)]
#[command(name = "caloris", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the transports that work on this host, and why the others do not
    Transports {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Run an engine that answers `ping`, `info` and `check`, until SIGINT or SIGTERM
    Serve(serve::Options),
    /// Check a network: make calls and verified transfers of each kind of memory, and time them
    Check(check::Options),
    /// Time round trips to a server, back to back
    Ping {
        #[command(flatten)]
        server: client::Server,
        /// How many round trips
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
        count: u32,
    },
    /// Show a server's providers, RPCs, threads, statistics and calls in flight
    Info {
        #[command(flatten)]
        server: client::Server,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show what each of a server's RPCs takes and returns
    Describe {
        #[command(flatten)]
        server: client::Server,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Call an RPC with JSON, and print its reply as JSON
    Call(call::Options),
    /// Check or convert a configuration file, and print the effective configuration
    Config(config::Options),
    /// Ask a server to shut down
    Shutdown(client::Server),
}

/// Returns what to print.
fn run(command: Command) -> Result<String> {
    match command {
        Command::Transports { json } => Ok(show::transports(json)?),
        Command::Serve(options) => {
            config::with_warnings(|| serve::serve(&options)).map(|()| String::new())
        }
        Command::Check(options) => check::check(&options).map(|()| String::new()),
        Command::Ping { server, count } => server.ping(count),
        Command::Info { server, json } => {
            server.info().map(|info| if json { info.to_json() + "\n" } else { show::info(&info) })
        }
        Command::Describe { server, json } => {
            let rpcs = client::describe(&server.peer()?, None)?;
            if json { describe::as_json(&rpcs) } else { describe::as_text(&rpcs) }
        }
        Command::Call(options) => call::call(&options),
        Command::Config(options) => Ok(config::effective(&options)?.to_json() + "\n"),
        Command::Shutdown(server) => server.shutdown(),
    }
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    // These two have work left when they print, so a reader that goes is a failure.
    let only_prints = !matches!(command, Command::Serve(_) | Command::Check(_));
    let print = |text: String| Ok(std::io::stdout().write_all(text.as_bytes())?);
    let is_unread =
        |cause: &std::io::Error| only_prints && cause.kind() == std::io::ErrorKind::BrokenPipe;
    match run(command).and_then(print) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.downcast_ref().is_some_and(is_unread) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "caloris: {error:#}");
            ExitCode::FAILURE
        }
    }
}
