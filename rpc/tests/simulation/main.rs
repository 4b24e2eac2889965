//! Several engines on the simulated network do random things under random faults, and the promises
//! are checked after each step.
//!
//! `SEEDS=1234..1235 cargo test --test simulation NAME` replays one run.

mod hostile;
mod node;
mod service;
mod world;

use std::ops::Range;

use world::World;

fn seeds(default: &str) -> Range<u64> {
    let text = std::env::var("SEEDS").unwrap_or(default.into());
    let (from, to) = text.split_once("..").expect("SEEDS is a range, as in 0..1000000");
    from.parse().unwrap()..to.parse().unwrap()
}

#[test]
fn every_promise_holds_whatever_happens() {
    for seed in seeds("0..3000") {
        let outcome = std::panic::catch_unwind(|| World::new(seed).run());
        assert!(outcome.is_ok(), "replay it with SEEDS={seed}..{}", seed + 1);
    }
}

#[test]
fn hostile_clients_hurt_only_themselves() {
    for seed in seeds("0..150") {
        let outcome = std::panic::catch_unwind(|| hostile::run(seed));
        assert!(outcome.is_ok(), "replay it with SEEDS={seed}..{}", seed + 1);
    }
}

#[test]
fn a_seed_replays_exactly_and_the_seeds_meet_every_kind_of_ending() {
    let mut endings = Vec::new();
    for seed in 0..400 {
        let history = World::new(seed).run();
        assert_eq!(history, World::new(seed).run(), "seed {seed}");
        endings.extend(history.into_iter().map(|(_, ending)| ending));
    }
    for expected in [
        "replied",
        "Handler",
        "TimedOut",
        "PeerLost",
        "Unreachable",
        "ShutDown",
        "Overloaded",
        "UnknownRpc",
        "pulled",
        "pushed",
        "Revoked",
        "Damaged",
        "Busy",
    ] {
        assert!(endings.iter().any(|ending| ending == expected), "no run met `{expected}`");
    }
}
