//! A storage daemon and its client. Objects are files in a directory.

mod client;
mod directory;
mod output;
mod server;
mod service;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, Subcommand};

use crate::client::Client;

/// Keeps objects in a directory, and moves them with caloris.
#[derive(Parser)]
#[command(name = "store")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// How long a client may go without progress
    #[arg(long, global = true, default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a directory
    Serve(server::Options),
    /// Store a file under a key
    Put { address: String, key: String, file: PathBuf },
    /// Write an object to a file
    Get { address: String, key: String, file: PathBuf },
    /// Print one key a line
    List { address: String },
    /// Remove an object
    Remove { address: String, key: String },
    /// Have one server send an object to another
    Copy { from: String, to: String, key: String },
}

fn run(Arguments { command, timeout }: Arguments) -> anyhow::Result<()> {
    let client = |address: String| Client::new(&address, timeout);
    match command {
        Command::Serve(options) => server::serve(&options),
        Command::Put { address, key, file } => client(address)?.put(&key, &file),
        Command::Get { address, key, file } => client(address)?.get(&key, &file),
        Command::List { address } => client(address)?.list(),
        Command::Remove { address, key } => client(address)?.remove(&key),
        Command::Copy { from, to, key } => client(from)?.copy(&to, &key),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(Arguments::parse()) else { return ExitCode::SUCCESS };
    // It may hold a server's text.
    eprintln!("store: {}", caloris::Printable(format_args!("{error:#}")));
    ExitCode::FAILURE
}
