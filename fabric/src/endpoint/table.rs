//! The links of an endpoint, and the ways to find one.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use slab::Slab;

use crate::link::Link;
use crate::{Address, LinkId, PeerId, Time};

#[derive(Default)]
pub(super) struct LinkTable {
    entries: Slab<Entry>,
    last_serial: u32,
    /// The open links.
    by_peer: BTreeSet<(PeerId, LinkId)>,
    /// The last answer of [`LinkTable::newest_to`], until `by_peer` changes.
    last_found: Option<(PeerId, LinkId)>,
    /// The link that was last dialled to each address.
    by_address: foldhash::HashMap<Address, LinkId>,
}

/// A link, and what the endpoint keeps to drive it. Two shards' entries share no cache line.
#[repr(align(64))]
pub(super) struct Entry {
    pub id: LinkId,
    pub link: Link,
    dialled: Option<Address>,
    pub created: Time,
    pub mode: Mode,
    pub is_unflushed: bool,
    /// It has been added or written to since it was last polled, so an answer is likely.
    pub expects_answer: bool,
    pub last_polled: Time,
    /// If it stays quiet until then, it is no longer polled.
    pub rests_at: Time,
}

/// How a link is driven. [`schedule`](super::schedule) tells when that changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    Resting,
    Active,
    Fast,
}

impl LinkTable {
    /// The id that the next link to be inserted has to have.
    pub fn next_id(&mut self) -> LinkId {
        self.last_serial = self.last_serial.checked_add(1).unwrap_or(1);
        LinkId::new(self.last_serial, self.entries.vacant_key())
    }

    pub fn insert(&mut self, id: LinkId, link: Link, dialled: Option<&Address>, now: Time) {
        self.by_address.extend(dialled.map(|address| (address.clone(), id)));
        self.entries.insert(Entry {
            id,
            link,
            dialled: dialled.cloned(),
            created: now,
            mode: Mode::Resting,
            is_unflushed: false,
            expects_answer: true,
            last_polled: now,
            rests_at: now,
        });
    }

    /// Lets a link be found by its peer, if it has opened.
    pub fn index_by_peer(&mut self, id: LinkId) {
        self.last_found = None;
        self.by_peer.extend(self.entries[id.index()].link.peer().map(|peer| (peer.id, id)));
    }

    pub fn remove(&mut self, id: LinkId) {
        let Entry { link, dialled, .. } = self.entries.remove(id.index());
        if let Some(peer) = link.peer() {
            self.last_found = None;
            self.by_peer.remove(&(peer.id, id));
        }
        if let Some(address) = dialled.filter(|address| self.dialled_to(address) == Some(id)) {
            self.by_address.remove(&address);
        }
    }

    #[inline]
    pub fn get(&self, id: LinkId) -> Option<&Entry> {
        self.entries.get(id.index()).filter(|entry| entry.id == id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: LinkId) -> Option<&mut Entry> {
        self.entries.get_mut(id.index()).filter(|entry| entry.id == id)
    }

    pub fn id_at(&self, index: usize) -> LinkId {
        self.entries[index].id
    }

    pub fn dialled_to(&self, address: &Address) -> Option<LinkId> {
        self.by_address.get(address).copied()
    }

    /// The newest open link to `peer`.
    pub fn newest_to(&mut self, peer: PeerId) -> Option<LinkId> {
        if self.last_found.is_none_or(|(last, _)| last != peer) {
            self.last_found = Some((peer, self.next_older_to(peer, LinkId::from_bits(u64::MAX))?));
        }
        self.last_found.map(|(_, link)| link)
    }

    /// The newest open link to `peer` that is older than `before`.
    pub fn next_older_to(&self, peer: PeerId, before: LinkId) -> Option<LinkId> {
        let &(found, link) = self.by_peer.range(..(peer, before)).next_back()?;
        (found == peer).then_some(link)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().map(|(_, entry)| entry)
    }
}

/// For an id that is known to be in the table.
impl Index<LinkId> for LinkTable {
    type Output = Entry;

    #[inline]
    fn index(&self, id: LinkId) -> &Entry {
        &self.entries[id.index()]
    }
}

impl IndexMut<LinkId> for LinkTable {
    #[inline]
    fn index_mut(&mut self, id: LinkId) -> &mut Entry {
        &mut self.entries[id.index()]
    }
}
