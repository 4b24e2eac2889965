//! Converting Argobots' pools and xstreams to threads.
//!
//! An xstream is a thread that serves a list of pools. Here a thread serves only one, so each pool
//! gets a thread for each xstream that serves it, and can run as many jobs at once as in Margo.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::bedrock::Instance;
use super::node::Node;
use crate::api::config::Config;
use crate::node::{MAX_THREADS, ThreadPoolConfig};
use crate::{Printable, Result};

/// The name of the main thread and of its pool. Here that thread is the program's own.
const PRIMARY: &str = "__primary__";

/// Where a thread may run: on `cpus`, or anywhere if there are none.
#[derive(Clone, Default)]
struct Thread {
    cpus: Vec<usize>,
    /// The key that gives the CPUs.
    key: Option<String>,
}

/// What serves a pool.
#[derive(Default)]
struct Servers {
    main_thread: bool,
    threads: Vec<Thread>,
}

/// Sets the progress thread and the pools of `config`. Returns what it took and had to leave out.
pub(super) fn convert(instance: &mut Instance, config: &mut Config) -> Result<Vec<String>> {
    let Instance { settings, argobots } = instance;
    let mut declared = argobots.remove("pools").items()?;
    let names = pool_names(&mut declared)?;
    let (mut pools, mut of_xstreams) = (BTreeMap::new(), Vec::new());
    for xstream in argobots.remove("xstreams").items()? {
        of_xstreams.extend(add_xstream(xstream, &names, &mut pools)?);
    }

    // As in Margo, a pool that is named overrides the shorter key, which is then left out.
    let rpc_pool = settings.clone().remove("rpc_pool");
    if rpc_pool.value.is_null() {
        let count = settings.remove("rpc_thread_count");
        match count.parse::<i64>()?.unwrap_or(0).max(0) as usize {
            0 => {}
            threads @ ..=MAX_THREADS => {
                pools.entry("rpc").or_default().threads.extend(vec![Thread::default(); threads])
            }
            _ => return Err(count.error(format_args!("it must be at most {MAX_THREADS}"))),
        }
    } else {
        // It is checked but not taken, since here each handler names its pool when it is registered.
        resolve(&rpc_pool, &names)?;
    }
    let progress_pool = settings.remove("progress_pool");
    if progress_pool.value.is_null() {
        config.progress_thread = settings.take("use_progress_thread")?.unwrap_or(false);
    } else if let name = resolve(&progress_pool, &names)?
        && name != PRIMARY
    {
        let servers = pools.entry(name).or_default();
        let thread = (!servers.threads.is_empty()).then(|| servers.threads.remove(0));
        config.progress_thread = thread.is_some() || !servers.main_thread;
        config.progress_cpus = thread.unwrap_or_default().cpus;
        servers.main_thread = false;
    }

    // A pool that nothing serves is left out: with no threads, its calls would never run.
    let mut left_out = Vec::new();
    for (name, pool) in names.iter().zip(declared) {
        match name == PRIMARY || pools.contains_key(name.as_str()) {
            true => left_out.extend(pool.leaves()),
            false => left_out.push(pool.path),
        }
    }
    left_out.extend(of_xstreams);
    for (name, Servers { main_thread, mut threads }) in pools {
        if threads.is_empty() && main_thread && name != PRIMARY {
            threads.push(Thread::default());
        }
        if !threads.is_empty() {
            config.thread_pools.insert(name.into(), thread_pool(threads, &mut left_out));
        }
    }
    Ok(left_out)
}

/// A pool without a name is called `poolINDEX`.
fn pool_names(pools: &mut [Node]) -> Result<Vec<String>> {
    let given = pools.iter_mut().map(|pool| pool.take("name"));
    let given: Vec<Option<String>> = given.collect::<Result<_>>()?;
    let mut taken = BTreeSet::new();
    for name in given.iter().flatten().filter(|name| !taken.insert(*name)) {
        tracing::warn!("two pools are named `{}`, and become one", Printable(name));
    }
    let unused = |index| {
        let mut name = format!("pool{index}");
        while taken.contains(&name) {
            name.push('_');
        }
        name
    };
    let name = |(index, name): (usize, &Option<_>)| name.clone().unwrap_or_else(|| unused(index));
    Ok(given.iter().enumerate().map(name).collect())
}

/// The name of the pool that `reference` gives by name or index.
fn resolve<'a>(reference: &Node, names: &'a [String]) -> Result<&'a str> {
    let mut names = names.iter().map(String::as_str);
    let found = match &reference.value {
        Value::String(given) => names.chain([PRIMARY]).find(|name| name == given),
        index => index.as_u64().and_then(|index| names.nth(index as usize)),
    };
    found.ok_or_else(|| reference.error(format_args!("there is no pool {}", reference.value)))
}

/// Adds an xstream to each pool that it serves. Returns its keys that are left out.
fn add_xstream<'a>(
    mut xstream: Node,
    names: &'a [String],
    pools: &mut BTreeMap<&'a str, Servers>,
) -> Result<Vec<String>> {
    let list = xstream.remove("scheduler.pools");
    let served: BTreeSet<_> =
        list.items()?.iter().map(|pool| resolve(pool, names)).collect::<Result<_>>()?;
    if served.is_empty() {
        return Ok(vec![xstream.path]);
    }
    if xstream.take::<String>("name")?.is_some_and(|name| name == PRIMARY) {
        served.iter().for_each(|name| pools.entry(name).or_default().main_thread = true);
    } else {
        let thread = thread(&mut xstream)?;
        served.iter().for_each(|name| pools.entry(name).or_default().threads.push(thread.clone()));
    }
    // That pools share a thread, and their order on it, have no counterpart.
    Ok(xstream.leaves().into_iter().chain((served.len() > 1).then_some(list.path)).collect())
}

/// As in Margo, `cpubind` overrides `affinity`.
fn thread(xstream: &mut Node) -> Result<Thread> {
    let (cpus, key) = match xstream.take::<i64>("cpubind")? {
        Some(cpu @ 0..) => (vec![cpu as usize], "cpubind"),
        _ => (xstream.take("affinity")?.unwrap_or_default(), "affinity"),
    };
    Ok(Thread { key: (!cpus.is_empty()).then(|| xstream.path_of(key)), cpus })
}

/// A pool's threads have the same CPUs. If one is free they all are, rather than crowd the others.
fn thread_pool(threads: Vec<Thread>, left_out: &mut Vec<String>) -> ThreadPoolConfig {
    let pool = ThreadPoolConfig::new(threads.len());
    if threads.iter().any(|thread| thread.cpus.is_empty()) {
        left_out.extend(threads.into_iter().filter_map(|thread| thread.key));
        return pool;
    }
    pool.cpus(BTreeSet::from_iter(threads.into_iter().flat_map(|thread| thread.cpus)))
}
