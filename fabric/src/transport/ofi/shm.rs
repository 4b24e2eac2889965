//! Works around the `shm` provider, which crashes when endpoints of one process outlive each other.
//!
//! It reaches an endpoint in the same process through that endpoint's own mapping, found by name
//! in a list that is never pruned, and closing an endpoint unmaps it. So endpoints that have been
//! in contact are closed together, with the last of them, and a name is never used again.
//! In libfabric 2 it also crashes on anything between them that is too long to inject.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

use parking_lot::Mutex;

/// With this prefix, `shm` takes a name as it is.
pub(super) const PREFIX: &str = "fi_ns://";

static LOCAL: Mutex<LocalEndpoints> = Mutex::new(LocalEndpoints {
    open: BTreeMap::new(),
    closed: BTreeSet::new(),
    closing: Vec::new(),
});

/// The endpoints of this process, by name.
struct LocalEndpoints {
    /// Whether each has been in contact with another of them.
    open: BTreeMap<Vec<u8>, bool>,
    closed: BTreeSet<Vec<u8>>,
    /// Closed as far as their users know, but an open endpoint may still reach them.
    closing: Vec<Box<dyn Send>>,
}

fn key(name: &[u8]) -> Vec<u8> {
    name.iter().copied().take_while(|byte| *byte != 0).collect()
}

pub(super) fn is_unused(name: &[u8]) -> bool {
    let local = LOCAL.lock();
    !local.closed.contains(&key(name)) && !local.open.contains_key(&key(name))
}

pub(super) fn is_local(name: &[u8]) -> bool {
    LOCAL.lock().open.contains_key(&key(name))
}

pub(super) fn register(name: &[u8]) {
    LOCAL.lock().open.insert(key(name), false);
}

/// Returns whether it is safe to give the provider that peer's name.
pub(super) fn note_contact(own: &[u8], peer: &[u8]) -> bool {
    let (mut local, own, peer) = (LOCAL.lock(), key(own), key(peer));
    if own != peer && local.open.contains_key(&peer) {
        local.open.extend([(own, true), (peer.clone(), true)]);
    }
    !local.closed.contains(&peer)
}

/// Drops `endpoint`, now or as soon as that is safe.
pub(super) fn close(name: &[u8], endpoint: Box<dyn Send>) {
    let mut local = LOCAL.lock();
    local.closed.insert(key(name));
    if local.open.remove(&key(name)) == Some(true) {
        local.closing.push(endpoint);
    }
    let _dropped_unlocked = match local.open.values().any(|had_contact| *had_contact) {
        true => Vec::new(),
        false => std::mem::take(&mut local.closing),
    };
    drop(local);
}

/// The file of a peer's endpoint. The provider goes on writing to the old file of a peer that has
/// restarted, so no probe would reach the new one.
pub(super) struct PeerFile {
    path: String,
    inode: u64,
}

impl PeerFile {
    pub fn of(name: &[u8]) -> Option<Self> {
        let name = str::from_utf8(name.strip_prefix(PREFIX.as_bytes())?).ok()?;
        let path = format!("/dev/shm/{}", name.trim_end_matches('\0'));
        Some(Self { inode: std::fs::metadata(&path).ok()?.ino(), path })
    }

    pub fn is_replaced(&self) -> bool {
        std::fs::metadata(&self.path).is_ok_and(|file| file.ino() != self.inode)
    }
}
