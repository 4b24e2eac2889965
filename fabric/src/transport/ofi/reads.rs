//! Reading a peer's exposure: look at its slot, read the bytes, and check the slot again.
//!
//! The look gives the key, so a stale or forged descriptor never reaches the provider, where a bad
//! key would break the connection. The check shows that the bytes were still exposed.
//!
//! A transfer has at most one [`ReadOp`] at a time, which starts in one of two stages:
//!
//! ```text
//! slot not cached:  Look ----------> Copied(0), and the transfer's next step finds the slot cached
//! slot cached:      Read --> Check --> Copied(len), or Failed(Revoked)
//! ```
//!
//! In each stage it is either posted, or waits in its link's `unposted` for the next retry.
//! - If the provider fails it, it ends as `Copied(0)` and clears the cache, so the step starts
//!   afresh. After two failures in a row the owner is asked to send the bytes.
//! - If its transfer or its link has gone, it ends instead of being posted. One that is posted cannot
//!   be cancelled, and keeps its memory and its peer's address until it completes.
//! - Bytes that no check has vouched for are zeroed before their memory is given back.

use std::sync::{Arc, OnceLock};

use slab::Slab;

use super::connections::Connections;
use super::io::{Io, Tag};
use super::libfabric::{Code, MIN_READ, PeerIndex, PostError, Source};
use super::slot_cache::{Lookup, MAX_HOPS, SlotCache};
use crate::error::Fault;
use crate::memory::{DeviceKey, Hold, Locked, PublicSlot, SlotCopy};
use crate::transport::{Cursor, KNOWN, RemoteRead, Step};
use crate::{ByLink, Key, LinkId, Time};

const MAX_READ: usize = 8 << 20;
/// As many as a link can have transfers. Those of cancelled ones count too, until the peer answers.
const MAX_OPS_PER_LINK: usize = 128;

#[derive(Default)]
pub(super) struct Reads {
    ops: Slab<ReadOp>,
    links: ByLink<LinkReads>,
}

#[derive(Default)]
struct LinkReads {
    cache: SlotCache,
    /// Reads that have failed since the last one that worked.
    failures: u32,
    ops: usize,
    unposted: Vec<usize>,
}

/// One step of a direct read.
struct ReadOp {
    link: LinkId,
    peer: PeerIndex,
    /// The slot to look at or check, and where it lies.
    key: Key,
    slot: DeviceKey,
    stage: Stage,
    posted_at: Time,
    /// Shared with the transfer, for as long as that wants it.
    result: Arc<OnceLock<Step>>,
}

enum Stage {
    Look,
    /// The memory is absent while the provider has it.
    Read(DeviceKey, Option<Hold>),
    Check(Hold),
}

impl ReadOp {
    fn post(&mut self, tag: Tag, io: &mut Io) -> Result<(), PostError> {
        let peer = self.peer;
        self.posted_at = Time::now();
        match &mut self.stage {
            Stage::Read(at, memory) => {
                let hold = memory.take().expect("the provider does not have it");
                io.port.read(Source { peer, at: *at }, hold, tag).map_err(|(error, hold)| {
                    *memory = Some(hold);
                    error
                })?;
            }
            Stage::Look | Stage::Check(_) => {
                io.port.peek(Source { peer, at: self.slot }, PublicSlot::BYTES, tag)?;
            }
        }
        io.waiter.wake();
        Ok(())
    }

    /// Ends it with no bytes to show. This takes the lock of the slot that it read into.
    fn abandon(self, step: Step) {
        if let Stage::Read(_, Some(mut hold)) | Stage::Check(mut hold) = self.stage {
            hold.write(|unverified| unverified.fill(0));
        }
        let _ = self.result.set(step);
    }
}

/// Only [`Reads::step`] may be called with a slot's lock held.
impl Reads {
    pub fn insert(&mut self, link: LinkId) {
        self.links.insert(link, LinkReads::default());
    }

    pub fn remove(&mut self, link: LinkId, connections: &mut Connections, io: &mut Io) {
        for op in self.links.remove(link).expect(KNOWN).unposted {
            self.finish(op, connections, io).abandon(Step::Unavailable);
        }
    }

    pub fn on_page(&mut self, link: LinkId, number: u8, at: DeviceKey) {
        self.link(link).cache.set_page(number.into(), at);
    }

    /// Gives the result of the transfer's operation, or starts its next.
    pub fn step(
        &mut self,
        link: LinkId,
        read: &mut RemoteRead,
        into: &mut Locked<'_>,
        connections: &mut Connections,
        io: &mut Io,
    ) -> Step {
        if let Cursor::Device(result) = &read.cursor {
            let Some(&step) = result.get() else { return Step::Pending };
            read.cursor = Cursor::Start;
            return step;
        }
        let (state, connection, attrs) = (self.link(link), connections.open(link), io.port.attrs());
        let can_land = !attrs.needs_local_registration()
            || into.region().is_some_and(|region| region.local.is_some());
        let is_worth_it = into.holdable_len().min(attrs.max_message) >= MIN_READ;
        let can_read = attrs.can_read && !connection.only_injects && can_land;
        // A read that a reset has lost gets one more try.
        if !can_read || !is_worth_it || state.failures > 1 || state.ops >= MAX_OPS_PER_LINK {
            state.failures = 0;
            return Step::Unavailable;
        }
        let (key, source) = match state.cache.look_up(read, Time::now()) {
            Lookup::Hit(_, len) if len < MIN_READ as u64 => return Step::Unavailable,
            Lookup::Hit(at, len) => (read.source.key, Some((at, len))),
            // The link's other transfers keep pushing its slots out of the cache.
            Lookup::Miss(_) if read.looks > 2 * MAX_HOPS => return Step::Unavailable,
            Lookup::Miss(key) => (key, None),
            Lookup::End(step) => return step,
        };
        let Some(slot) = state.cache.locate(key.slot) else { return Step::Unavailable };
        state.ops += 1;
        read.looks = if source.is_some() { 0 } else { read.looks + 1 };
        // `rxd` loses so much of a long read that it hardly moves.
        let longest =
            if attrs.quirks.is_fragile { 64 << 10 } else { MAX_READ }.min(attrs.max_message);
        let stage = source
            .map_or(Stage::Look, |(at, len)| Stage::Read(at, into.hold(longest.min(len as usize))));
        let (peer, posted_at, result) = (connection.peer, Time::ZERO, Arc::default());
        read.cursor = Cursor::Device(Arc::clone(&result));
        io.peers.retain(peer);
        let op = self.ops.insert(ReadOp { link, peer, key, slot, stage, posted_at, result });
        // Failing it would take the slot's lock, which `into` holds. So that is left to the retry.
        if self.ops[op].post(Tag::ReadOp(op), io).is_err() {
            self.post_later(op, connections, io);
        }
        Step::Pending
    }

    /// Posts what the provider has refused.
    pub fn retry(&mut self, link: LinkId, connections: &mut Connections, io: &mut Io) {
        for op in std::mem::take(&mut self.link(link).unposted) {
            self.post(op, connections, io);
        }
    }

    pub fn on_data_read(
        &mut self,
        op: usize,
        result: Result<(), Code>,
        hold: Hold,
        connections: &mut Connections,
        io: &mut Io,
    ) {
        self.ops[op].stage = Stage::Check(hold);
        match result {
            Ok(()) => self.post(op, connections, io),
            Err(code) => self.fail(op, code, connections, io),
        }
    }

    pub fn on_slot_read(
        &mut self,
        op: usize,
        result: Result<SlotCopy, Code>,
        connections: &mut Connections,
        io: &mut Io,
    ) {
        let slot = match result {
            Ok(slot) => slot,
            Err(code) => return self.fail(op, code, connections, io),
        };
        let op = self.finish(op, connections, io);
        if let Some(state) = self.links.get_mut(op.link) {
            state.cache.insert(op.key, slot, op.posted_at);
            if matches!(op.stage, Stage::Check(_)) {
                state.failures = 0;
            }
        }
        match &op.stage {
            Stage::Check(hold) if slot.check(op.key.generation, 0, 0).is_ok() => {
                let _ = op.result.set(Step::Copied(hold.len()));
            }
            Stage::Check(_) => op.abandon(Step::Failed(Fault::Revoked)),
            _ => op.abandon(Step::Copied(0)),
        }
    }

    fn link(&mut self, link: LinkId) -> &mut LinkReads {
        self.links.get_mut(link).expect(KNOWN)
    }

    fn post(&mut self, op: usize, connections: &mut Connections, io: &mut Io) {
        let ReadOp { link, result, .. } = &self.ops[op];
        if Arc::strong_count(result) == 1 || self.links.get(*link).is_none() {
            return self.finish(op, connections, io).abandon(Step::Unavailable);
        }
        match self.ops[op].post(Tag::ReadOp(op), io) {
            Ok(()) => {}
            Err(PostError::TryAgain) => self.post_later(op, connections, io),
            Err(PostError::Failed(code)) => self.fail(op, code, connections, io),
        }
    }

    fn post_later(&mut self, op: usize, connections: &mut Connections, io: &mut Io) {
        let link = self.ops[op].link;
        self.link(link).unposted.push(op);
        connections.back_off(link);
        io.waiter.wake();
    }

    fn fail(&mut self, op: usize, code: Code, connections: &mut Connections, io: &mut Io) {
        let op = self.finish(op, connections, io);
        tracing::debug!(cause = io.port.describe(code), "a remote read failed");
        if let Some(state) = self.links.get_mut(op.link) {
            state.cache.clear();
            state.failures += 1;
        }
        op.abandon(Step::Copied(0));
    }

    /// Takes an operation out, and has its transfer look for the result.
    fn finish(&mut self, op: usize, connections: &mut Connections, io: &mut Io) -> ReadOp {
        let op = self.ops.remove(op);
        self.links.get_mut(op.link).into_iter().for_each(|state| state.ops -= 1);
        io.peers.release(op.peer);
        connections.report(op.link);
        op
    }
}
