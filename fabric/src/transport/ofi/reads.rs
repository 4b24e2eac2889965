//! Reading a peer's exposure: look at its slot, read the bytes, and look again.
//!
//! The first look gives the key, so a stale or forged descriptor never reaches the provider, where
//! a bad key would break the connection. The second shows that the bytes were still exposed.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::libfabric::{Code, GRACE, MIN_READ, PeerIndex, Refusal, Source};
use super::{Ofi, Tag};
use crate::error::Fault;
use crate::memory::{DeviceKey, Hold, Locked, PublicSlot, SlotCopy, SlotIndex};
use crate::transport::{Cursor, KNOWN, Ready, RemoteRead, Step};
use crate::{Key, LinkId, Time};

const MAX_READ: usize = 8 << 20;
const MAX_HOPS: usize = 16;
const MAX_SIGHTS: usize = 128;
/// How long a look at a slot can stand in for the first look of further reads.
const SIGHT_LASTS: Duration = GRACE.checked_div(2).expect("two is not zero");

/// What has been seen of a peer's table.
#[derive(Default)]
pub(super) struct Sights {
    pages: Vec<Option<DeviceKey>>,
    recent: VecDeque<Sight>,
    /// Reads that have failed since the last one that worked.
    failures: u32,
}

struct Sight {
    /// The slot, and the generation of the exposure that it was looked at for.
    of: Key,
    slot: SlotCopy,
    asked_at: Time,
}

/// One step of a direct read, while the provider has it or has yet to take it.
pub(super) struct Errand {
    link: LinkId,
    peer: PeerIndex,
    /// The slot to look at, and where it lies.
    key: Key,
    slot: DeviceKey,
    stage: Stage,
    asked_at: Time,
    result: Arc<OnceLock<Step>>,
}

enum Stage {
    Look,
    /// The memory is absent while the provider has it.
    Read(DeviceKey, Option<Hold>),
    Check(Hold),
}

impl Sights {
    pub fn learn_page(&mut self, number: usize, at: DeviceKey) {
        if number < SlotIndex::PAGES {
            self.pages.resize(self.pages.len().max(number + 1), None);
            self.pages[number] = Some(at);
        }
    }

    fn locate(&self, slot: SlotIndex) -> Option<DeviceKey> {
        let (page, position) = slot.locate();
        let page = (*self.pages.get(page)?)?;
        Some(DeviceKey {
            address: page.address.wrapping_add((position * PublicSlot::BYTES) as u64),
            ..page
        })
    }

    fn get(&self, of: Key, now: Time) -> Option<SlotCopy> {
        self.recent
            .iter()
            .find(|sight| sight.of == of && now < sight.asked_at + SIGHT_LASTS)
            .map(|sight| sight.slot)
    }

    fn note(&mut self, sight: Sight) {
        self.recent.retain(|older| older.of != sight.of);
        self.recent.truncate(MAX_SIGHTS - 1);
        self.recent.push_front(sight);
    }

    /// Where the next bytes lie and how many there are; or else the slot to look at, or the end.
    fn find(&self, read: &RemoteRead, now: Time) -> Result<(DeviceKey, u64), Result<Key, Step>> {
        let (mut key, mut skip) = (read.source.key, read.source.offset);
        let head = self.get(key, now).ok_or(Ok(key))?;
        head.check(key.generation, skip, read.left).map_err(|fault| Err(Step::Failed(fault)))?;
        for _ in 0..MAX_HOPS {
            let segment = self.get(key, now).ok_or(Ok(key))?.segment();
            if skip < segment.len {
                let at = segment.device.ok_or(Err(Step::Unavailable))?;
                return Ok((
                    DeviceKey { address: at.address.wrapping_add(skip), ..at },
                    segment.len - skip,
                ));
            }
            (key.slot, skip) = (segment.next.ok_or(Err(Step::Unavailable))?, skip - segment.len);
        }
        Err(Err(Step::Unavailable))
    }
}

impl Errand {
    pub fn peer(&self) -> PeerIndex {
        self.peer
    }

    /// Ends it without a verdict on the bytes, so they are wiped.
    fn abandon(self, step: Step) {
        if let Stage::Read(_, Some(mut hold)) | Stage::Check(mut hold) = self.stage {
            hold.write(|unverified| unverified.fill(0));
        }
        let _ = self.result.set(step);
    }
}

impl Ofi {
    pub(super) fn read_directly(
        &mut self,
        link: LinkId,
        read: &mut RemoteRead,
        into: &mut Locked<'_>,
    ) -> Step {
        if let Cursor::Device(result) = &read.cursor {
            let Some(&step) = result.get() else { return Step::Pending };
            read.cursor = Cursor::Start;
            return step;
        }
        let (connection, terms) = (self.connections.get(link).expect(KNOWN), self.port.terms());
        let can_land = !terms.needs_local_registration()
            || into.region().is_some_and(|region| region.local.is_some());
        let is_worth_it = into.holdable_len().min(terms.max_message) >= MIN_READ;
        // A read that a reset has lost gets one more try.
        if !terms.can_read
            || connection.only_injects
            || !can_land
            || !is_worth_it
            || connection.sights.failures > 1
        {
            self.connections.get_mut(link).expect(KNOWN).sights.failures = 0;
            return Step::Unavailable;
        }
        let (key, source) = match connection.sights.find(read, Time::now()) {
            Ok((_, len)) if len < MIN_READ as u64 => return Step::Unavailable,
            Ok(source) => (read.source.key, Some(source)),
            Err(Ok(unseen)) => (unseen, None),
            Err(Err(step)) => return step,
        };
        let Some(slot) = connection.sights.locate(key.slot) else { return Step::Unavailable };
        // `rxd` loses so much of a long read that it hardly moves.
        let longest =
            if terms.quirks.is_fragile { 64 << 10 } else { MAX_READ }.min(terms.max_message);
        let stage = source
            .map_or(Stage::Look, |(at, len)| Stage::Read(at, into.hold(longest.min(len as usize))));
        let (peer, result) = (connection.peer, Arc::default());
        read.cursor = Cursor::Device(Arc::clone(&result));
        self.peers.retain(peer);
        let errand = self.errands.insert(Errand {
            link,
            peer,
            key,
            slot,
            stage,
            asked_at: Time::ZERO,
            result,
        });
        // Failing an errand takes the slot's lock, which `into` holds. So that is left to the retry.
        if self.try_post(errand).is_err() {
            self.post_later(errand);
        }
        Step::Pending
    }

    /// No slot's lock may be held.
    pub(super) fn post_errand(&mut self, index: usize) {
        let errand = &self.errands[index];
        if Arc::strong_count(&errand.result) == 1 || self.connections.get(errand.link).is_none() {
            return self.end_errand(index).abandon(Step::Unavailable);
        }
        match self.try_post(index) {
            Ok(()) => {}
            Err(Refusal::NotNow) => self.post_later(index),
            Err(Refusal::Failed(code)) => self.fail_errand(index, code),
        }
    }

    fn post_later(&mut self, index: usize) {
        let link = self.errands[index].link;
        self.connection(link).unposted.push(index);
        self.retry_later(link);
    }

    fn try_post(&mut self, index: usize) -> Result<(), Refusal> {
        let errand = &mut self.errands[index];
        let peer = errand.peer;
        errand.asked_at = Time::now();
        let posted = match &mut errand.stage {
            Stage::Read(at, memory) => {
                let hold = memory.take().expect("the provider does not have it");
                self.port.read(Source { peer, at: *at }, hold, Tag::Errand(index)).map_err(
                    |(refusal, hold)| {
                        *memory = Some(hold);
                        refusal
                    },
                )
            }
            Stage::Look | Stage::Check(_) => self.port.peek(
                Source { peer, at: errand.slot },
                PublicSlot::BYTES,
                Tag::Errand(index),
            ),
        };
        posted.map(|()| self.note_posted())
    }

    fn end_errand(&mut self, index: usize) -> Errand {
        let errand = self.errands.remove(index);
        self.peers.release(errand.peer());
        self.ready.push(Ready::Link(errand.link));
        errand
    }

    /// The flow starts the step afresh, from the first look.
    fn fail_errand(&mut self, index: usize, code: Code) {
        let errand = self.end_errand(index);
        tracing::debug!(cause = self.port.describe(code), "a remote read failed");
        if let Some(connection) = self.connections.get_mut(errand.link) {
            connection.sights.recent.clear();
            connection.sights.failures += 1;
        }
        errand.abandon(Step::Copied(0));
    }

    pub(super) fn hear_read(&mut self, index: usize, result: Result<(), Code>, hold: Hold) {
        self.errands[index].stage = Stage::Check(hold);
        match result {
            Ok(()) => self.post_errand(index),
            Err(code) => self.fail_errand(index, code),
        }
    }

    pub(super) fn hear_peek(&mut self, index: usize, result: Result<SlotCopy, Code>) {
        let slot = match result {
            Ok(slot) => slot,
            Err(code) => return self.fail_errand(index, code),
        };
        let errand = self.end_errand(index);
        if let Some(connection) = self.connections.get_mut(errand.link) {
            connection.sights.note(Sight { of: errand.key, slot, asked_at: errand.asked_at });
            if matches!(errand.stage, Stage::Check(_)) {
                connection.sights.failures = 0;
            }
        }
        match &errand.stage {
            Stage::Check(hold) if slot.check(errand.key.generation, 0, 0).is_ok() => {
                let _ = errand.result.set(Step::Copied(hold.len()));
            }
            Stage::Check(_) => errand.abandon(Step::Failed(Fault::Revoked)),
            _ => errand.abandon(Step::Copied(0)),
        }
    }
}
