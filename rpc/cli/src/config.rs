//! `caloris config`, and reading settings for the other commands.

use std::path::{Path, PathBuf};

use caloris::{Config, Printable, Result};

#[derive(clap::Args)]
pub struct Options {
    /// The file is Margo's or Bedrock's
    #[arg(long)]
    from_margo: bool,
    /// Which engine of a Bedrock file to convert, counted from 0
    #[arg(long, value_name = "N", requires = "from_margo")]
    engine: Option<usize>,
    /// A JSON file
    file: PathBuf,
}

/// Prints the library's warnings on stderr while `run` runs.
pub fn with_warnings<T>(run: impl FnOnce() -> T) -> T {
    let log = tracing_subscriber::fmt().with_ansi(false).without_time().with_target(false);
    let log = log.with_max_level(tracing::Level::WARN).with_writer(std::io::stderr);
    tracing::subscriber::with_default(log.finish(), run)
}

pub fn load(file: &Path) -> Result<Config> {
    with_warnings(|| Config::load(file))
}

pub fn effective(options: &Options) -> Result<Config> {
    if !options.from_margo {
        return load(&options.file);
    }
    let converted = with_warnings(|| match options.engine {
        Some(index) => Config::load_margo_engine(&options.file, index),
        None => Config::load_margo(&options.file),
    })?;
    for key in converted.left_out {
        eprintln!("left out, as it has no counterpart: {}", Printable(key));
    }
    Ok(converted.config)
}
