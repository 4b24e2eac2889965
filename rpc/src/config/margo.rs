//! Converting Margo's configuration.

use std::collections::BTreeMap;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{Config, ThreadPoolConfig, WaitStrategy, invalid, json};
use crate::Result;

/// The keys by which a file is known to be Margo's.
pub(super) const KEYS: [&str; 12] = [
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

/// The main thread and its pool, which here are the program's own.
const PRIMARY: &str = "__primary__";

/// What came of a Margo configuration.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MargoConversion {
    /// The settings that have a counterpart.
    pub config: Config,
    /// The keys that have none, such as `mercury.request_post_init`.
    pub left_out: Vec<String>,
}

/// A JSON tree from which what is converted is taken out.
struct Source(Value);

impl Source {
    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self
            .0
            .pointer_mut(&format!("/{}", key.replace('.', "/")))
            .map(Value::take)
            .unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| invalid(format_args!("`{key}`: {cause}")))
    }

    fn len(&self, list: &str) -> usize {
        self.0["argobots"][list].as_array().map_or(0, Vec::len)
    }
}

fn list_leaves(value: &Value, path: &str, leaves: &mut Vec<String>) {
    let below = |key: &dyn std::fmt::Display| {
        if path.is_empty() { key.to_string() } else { format!("{path}.{key}") }
    };
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| list_leaves(value, &below(key), leaves))
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .for_each(|(index, item)| list_leaves(item, &below(&index), leaves)),
        _ => leaves.push(path.into()),
    }
}

impl Config {
    /// Converts the JSON that `margo_init_ext` takes. `rpc_thread_count` becomes a pool named `rpc`.
    pub fn from_margo(text: &str) -> Result<MargoConversion> {
        convert(json::object(text)?)
    }

    /// Converts a file of Margo's. Blocks.
    pub fn load_margo(path: impl AsRef<Path>) -> Result<MargoConversion> {
        let path = path.as_ref();
        json::read(path)
            .and_then(|text| Self::from_margo(&text))
            .map_err(|error| error.during(path.display()))
    }
}

fn convert(margo: Map<String, Value>) -> Result<MargoConversion> {
    let (mut source, mut config) = (Source(margo.into()), Config::default());
    config.progress_thread = source.take("use_progress_thread")?.unwrap_or(false);
    config.auto_sm = source.take("mercury.auto_sm")?.unwrap_or(false);
    config.ip_subnet =
        source.take::<String>("mercury.ip_subnet")?.filter(|subnet| !subnet.is_empty());
    let (never_blocks, longest_sleep) =
        (source.take("mercury.na_no_block")?, source.take::<u64>("progress_timeout_ub_msec")?);
    config.wait_strategy = match source.take::<u64>("progress_spindown_msec")? {
        _ if never_blocks == Some(true) || longest_sleep == Some(0) => WaitStrategy::Spin,
        Some(0) => WaitStrategy::Sleep,
        _ => WaitStrategy::Adaptive,
    };
    let mut left_out = convert_pools(&mut source, &mut config)?;
    list_leaves(&source.0, "", &mut left_out);
    config.check().map(|()| MargoConversion { config, left_out })
}

/// Each xstream becomes a thread of the first pool that it serves. Returns what that leaves out.
fn convert_pools(source: &mut Source, config: &mut Config) -> Result<Vec<String>> {
    let count = source.len("pools");
    let name = |index| {
        Ok(source.take(&format!("argobots.pools.{index}.name"))?.unwrap_or(format!("pool{index}")))
    };
    let names = (0..count).map(name).collect::<Result<Vec<String>>>()?;
    let resolve = |key: &str, pool: &Value| {
        let name = pool
            .as_u64()
            .and_then(|index| names.get(index as usize))
            .map(String::as_str)
            .or(pool.as_str());
        let known = name.filter(|name| *name == PRIMARY || names.iter().any(|known| known == name));
        known
            .map(str::to_owned)
            .ok_or_else(|| invalid(format_args!("`{key}`: there is no pool {pool}")))
    };
    let mut pools: BTreeMap<_, _> =
        names.iter().map(|name| (name.clone(), ThreadPoolConfig::new(0))).collect();
    let mut left_out = Vec::new();
    for index in 0..source.len("xstreams") {
        let key = |field| format!("argobots.xstreams.{index}.{field}");
        let is_primary = source.take::<String>(&key("name"))?.is_some_and(|name| name == PRIMARY);
        let served: Vec<Value> = source.take(&key("scheduler.pools"))?.unwrap_or_default();
        left_out
            .extend((1..served.len()).map(|later| format!("{}.{later}", key("scheduler.pools"))));
        let Some(first) = served.first().filter(|_| !is_primary) else { continue };
        let pool = pools
            .entry(resolve(&key("scheduler.pools"), first)?)
            .or_insert(ThreadPoolConfig::new(0));
        pool.threads += 1;
        pool.cpus
            .extend(source.take::<i64>(&key("cpubind"))?.and_then(|cpu| usize::try_from(cpu).ok()));
        pool.cpus.extend(source.take::<Vec<usize>>(&key("affinity"))?.unwrap_or_default());
        pool.cpus.sort_unstable();
        pool.cpus.dedup();
    }
    let mut named = |key| source.take::<Value>(key)?.map(|pool| resolve(key, &pool)).transpose();
    let (progress_pool, rpc_pool) = (named("progress_pool")?, named("rpc_pool")?);
    if let Some(pool) =
        progress_pool.filter(|pool| pool != PRIMARY).and_then(|pool| pools.remove(&pool))
    {
        (config.progress_thread, config.progress_cpus) = (true, pool.cpus);
    }
    match (rpc_pool, source.take::<i64>("rpc_thread_count")?) {
        (None, Some(threads @ 1..)) => {
            drop(pools.insert("rpc".into(), ThreadPoolConfig::new(threads as usize)))
        }
        // Here each handler names its pool when it is registered.
        (Some(_), _) => left_out.push("rpc_pool".into()),
        _ => {}
    }
    pools.remove(PRIMARY);
    config.thread_pools = pools;
    Ok(left_out)
}
