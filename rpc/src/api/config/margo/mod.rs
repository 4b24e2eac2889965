//! Converting Margo's configuration.

mod argobots;
mod bedrock;
mod node;

use std::collections::HashSet;
use std::path::Path;

use super::{Config, WaitStrategy, json};
use crate::Result;

/// The keys by which a file is known to be Margo's.
const KEYS: [&str; 12] = [
    "argobots",
    "enable_abt_profiling",
    "handle_cache_size",
    "mercury",
    "monitoring",
    "plumber",
    "progress_pool",
    "progress_spindown_msec",
    "progress_timeout_ub_msec",
    "rpc_pool",
    "rpc_thread_count",
    "use_progress_thread",
];

pub(super) fn is_margo_key(key: &str) -> bool {
    KEYS.contains(&key) || bedrock::is_margo_section(key)
}

/// What came of a Margo configuration.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MargoConversion {
    /// The settings that have a counterpart.
    pub config: Config,
    /// The keys that have none, such as `mercury.request_post_init`.
    pub left_out: Vec<String>,
}

impl Config {
    /// Converts the JSON that `margo_init_ext` takes, or the `margo` section of Bedrock's.
    /// `rpc_thread_count` becomes a pool named `rpc`. Fails if there are several engines.
    pub fn from_margo(text: &str) -> Result<MargoConversion> {
        convert(text, None)
    }

    /// Converts a file of Margo's or Bedrock's. Blocks.
    pub fn load_margo(path: impl AsRef<Path>) -> Result<MargoConversion> {
        load(path.as_ref(), None)
    }

    /// Converts one of the engines in a file of Bedrock's, counted from 0. Blocks.
    pub fn load_margo_engine(path: impl AsRef<Path>, index: usize) -> Result<MargoConversion> {
        load(path.as_ref(), Some(index))
    }
}

fn load(path: &Path, engine: Option<usize>) -> Result<MargoConversion> {
    // Margo takes comments in any encoding, and its names are ASCII.
    json::read(path)
        .and_then(|bytes| convert(&String::from_utf8_lossy(&bytes), engine))
        .map_err(|error| error.during(path.display()))
}

fn convert(text: &str, engine: Option<usize>) -> Result<MargoConversion> {
    let file = json::parse(text)?;
    if file.is_null() {
        tracing::warn!("the settings are empty, which to Margo means its defaults");
    }
    let (mut instance, rest) = bedrock::pick(file, engine)?;
    let (settings, mut config) = (&mut instance.settings, Config::default());
    config.auto_sm = settings.take("mercury.auto_sm")?.unwrap_or(false);
    config.ip_subnet =
        settings.take::<String>("mercury.ip_subnet")?.filter(|subnet| !subnet.is_empty());
    config.auth_key = settings.take::<String>("mercury.auth_key")?.filter(|key| !key.is_empty());
    let (never_blocks, longest_sleep) =
        (settings.take("mercury.na_no_block")?, settings.take::<u64>("progress_timeout_ub_msec")?);
    config.wait_strategy = match settings.take::<u64>("progress_spindown_msec")? {
        _ if never_blocks == Some(true) || longest_sleep == Some(0) => WaitStrategy::Spin,
        Some(0) => WaitStrategy::Sleep,
        _ => WaitStrategy::Adaptive,
    };
    let of_threads = argobots::convert(&mut instance, &mut config)?;
    let mut left_out =
        [instance.settings.leaves(), instance.argobots.leaves(), of_threads, rest].concat();
    // The CPUs of an xstream may have been left out of several pools.
    let mut seen = HashSet::new();
    left_out.retain(|key| seen.insert(key.clone()));
    config.check_file().map(|()| MargoConversion { config, left_out })
}
