//! Works around the `shm` provider, which crashes when endpoints of one process outlive each other.
//!
//! It reaches an endpoint in the same process through that endpoint's own mapping, found by name
//! in a list that is never pruned, and closing an endpoint unmaps it. So endpoints that have met
//! are closed together, with the last of them, and a name that has gone is never used again.
//! In libfabric 2 it also crashes on anything between them that is too long to inject.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;

static HOUSE: Mutex<House> =
    Mutex::new(House { live: BTreeMap::new(), gone: BTreeSet::new(), parked: Vec::new() });

struct House {
    /// Whether each has met another.
    live: BTreeMap<Vec<u8>, bool>,
    gone: BTreeSet<Vec<u8>>,
    parked: Vec<Box<dyn Send>>,
}

fn key(name: &[u8]) -> Vec<u8> {
    name.iter().copied().take_while(|byte| *byte != 0).collect()
}

pub(super) fn is_fresh(name: &[u8]) -> bool {
    let house = HOUSE.lock();
    !house.gone.contains(&key(name)) && !house.live.contains_key(&key(name))
}

pub(super) fn is_here(name: &[u8]) -> bool {
    HOUSE.lock().live.contains_key(&key(name))
}

pub(super) fn move_in(name: &[u8]) {
    HOUSE.lock().live.insert(key(name), false);
}

/// Returns whether it is safe to give the provider that peer's name.
pub(super) fn meet(own: &[u8], peer: &[u8]) -> bool {
    let (mut house, own, peer) = (HOUSE.lock(), key(own), key(peer));
    if own != peer && house.live.contains_key(&peer) {
        house.live.extend([(own, true), (peer.clone(), true)]);
    }
    !house.gone.contains(&peer)
}

/// Dropping `endpoint` closes it, now or later.
pub(super) fn move_out(name: &[u8], endpoint: Box<dyn Send>) {
    let mut house = HOUSE.lock();
    house.gone.insert(key(name));
    if house.live.remove(&key(name)) == Some(true) {
        house.parked.push(endpoint);
    }
    let _closing = if house.live.values().any(|has_met| *has_met) {
        Vec::new()
    } else {
        std::mem::take(&mut house.parked)
    };
    drop(house);
}
