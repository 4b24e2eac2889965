//! The address vector: one entry for each peer, for as long as anything uses it.
//!
//! An entry is *in use* while a connection or a posted operation counts on it. Then it *lingers*, in
//! `unused`, until it is used again or expires. So the provider never loses a peer that it still needs.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::libfabric::{PeerIndex, Port};
use crate::Time;

/// Removing an entry may close the provider's connection, so last packets get this long to leave.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct AddressVector {
    by_name: HashMap<Vec<u8>, PeerIndex>,
    entries: foldhash::HashMap<PeerIndex, Entry>,
    unused: BTreeSet<(Time, PeerIndex)>,
}

struct Entry {
    name: Vec<u8>,
    /// Connections, and operations in flight.
    users: usize,
    expires: Time,
}

impl AddressVector {
    /// Counts as one use.
    pub fn acquire<T>(&mut self, name: &[u8], port: &mut Port<T>) -> Option<PeerIndex> {
        let peer = self.by_name.get(name).copied().or_else(|| port.insert(name))?;
        // Two spellings may be one peer to the provider.
        self.entries.entry(peer).or_insert_with(|| {
            self.by_name.insert(name.to_vec(), peer);
            Entry { name: name.to_vec(), users: 0, expires: Time::NEVER }
        });
        self.retain(peer);
        Some(peer)
    }

    pub fn retain(&mut self, peer: PeerIndex) {
        let entry = self.entries.get_mut(&peer).expect("a peer in use has an entry");
        if entry.users == 0 {
            self.unused.remove(&(entry.expires, peer));
        }
        entry.users += 1;
    }

    pub fn release(&mut self, peer: PeerIndex) {
        let entry = self.entries.get_mut(&peer).expect("a peer in use has an entry");
        entry.users -= 1;
        if entry.users == 0 {
            entry.expires = Time::now() + LINGER;
            self.unused.insert((entry.expires, peer));
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn name(&self, peer: PeerIndex) -> &[u8] {
        &self.entries[&peer].name
    }

    pub fn next_expiry(&self) -> Time {
        self.unused.first().map_or(Time::NEVER, |(expires, _)| *expires)
    }

    pub fn remove_expired<T>(&mut self, now: Time, port: &mut Port<T>) {
        while let Some(&(_, peer)) = self.unused.first().filter(|(expires, _)| *expires <= now) {
            self.remove(peer, port);
        }
    }

    /// Drops what the provider remembers of an earlier life of that peer, if nothing uses it.
    pub fn remove_if_unused<T>(&mut self, name: &[u8], port: &mut Port<T>) {
        if let Some(&peer) = self.by_name.get(name).filter(|peer| self.entries[peer].users == 0) {
            self.remove(peer, port);
        }
    }

    fn remove<T>(&mut self, peer: PeerIndex, port: &mut Port<T>) {
        if let Some(entry) = self.entries.remove(&peer) {
            self.unused.remove(&(entry.expires, peer));
            self.by_name.remove(&entry.name);
            port.remove(peer);
        }
    }
}
