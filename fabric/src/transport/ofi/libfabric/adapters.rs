//! Choosing among a node's adapters: one near the process's CPUs, and not the same for every rank.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use rustix::thread::{CpuSet, sched_getaffinity};

/// Where launchers put a process's rank among those on its node.
const LOCAL_RANKS: [&str; 4] =
    ["SLURM_LOCALID", "PALS_LOCAL_RANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"];

/// The position of the adapter to use, given each one's folder in sysfs. There is at least one.
pub fn choose(folders: &[Option<PathBuf>]) -> usize {
    let near = |folder: &PathBuf| std::fs::read_to_string(folder.join("local_cpulist")).ok();
    let lists: Vec<_> = folders.iter().map(|it| it.as_ref().and_then(near)).collect();
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
    let rank = LOCAL_RANKS.iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
    pick(&lists, &cpus, rank.unwrap_or(std::process::id() as usize))
}

/// `lists` are those of the CPUs near each adapter. One without a list counts as near.
fn pick(lists: &[Option<String>], cpus: &[usize], rank: usize) -> usize {
    let has_own = |list: &String| ranges(list).any(|it| cpus.iter().any(|cpu| it.contains(cpu)));
    let near: Vec<_> =
        (0..lists.len()).filter(|at| lists[*at].as_ref().is_none_or(has_own)).collect();
    if near.is_empty() { rank % lists.len() } else { near[rank % near.len()] }
}

fn ranges(list: &str) -> impl Iterator<Item = RangeInclusive<usize>> {
    list.trim().split(',').filter_map(|part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    })
}

#[test]
fn ranks_spread_over_the_adapters_near_their_cpus() {
    let lists = ["0-15,64\n", "0-15,64\n", "16-31\n", "16-31\n"].map(|it| Some(it.to_owned()));
    let picks = |cpus: &[usize]| [0, 1, 2, 3].map(|rank| pick(&lists, cpus, rank));
    assert_eq!([picks(&[64]), picks(&[20, 21])], [[0, 1, 0, 1], [2, 3, 2, 3]]);
    assert_eq!([picks(&[15, 16]), picks(&[40])], [[0, 1, 2, 3]; 2]);
}
