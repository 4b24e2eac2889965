//! Reading a peer's exposure: look at its slot, read the bytes, and check the slot again.
//!
//! The look gives the key, so a stale or forged descriptor never reaches the provider, where a bad
//! key would break the connection. A fresh hint stands in for it. The check shows that the bytes were
//! still exposed. A chunk that the peer has staged needs neither.
//!
//! A transfer has a few [`ReadOp`]s at a time, in its pipeline. Each starts in one of two stages:
//!
//! ```text
//! slot not cached:  Look ----------> Copied(0), and the transfer's next step finds the slot cached
//! slot cached:      Read --> Check --> Copied(len), or Failed(Revoked)
//! ```
//!
//! In each stage it is either posted, or waits in its link's `unposted` for the next retry.
//! - Where both sides' providers keep reads in order, the check is posted right behind the read.
//! - The bytes land in place if the provider can be lent that memory, and else in a staging buffer.
//! - If the provider fails it, it ends as `Copied(0)` and clears the cache, so the read goes on
//!   afresh from there. After two failures in a row the owner is asked to send the bytes.
//! - If its transfer or its link has gone, it ends instead of being posted. One that is posted cannot
//!   be cancelled, and keeps its memory and its peer's address until it completes.
//! - Bytes that no check has vouched for are zeroed before their memory is given back.

use std::sync::{Arc, OnceLock};

use slab::Slab;

use super::connections::Connections;
use super::io::{Io, Tag};
use super::libfabric::{Attributes, Code, Landing, MIN_READ, PeerIndex, PostError, Source};
use super::slot_cache::{Lookup, MAX_HOPS, SlotCache};
use crate::error::Fault;
use crate::memory::{
    DeviceKey, Locked, PublicSlot, SlotCopy, StagingBuffer, StagingPool, StagingQuota,
};
use crate::transport::{KNOWN, Outcome, RemoteRead, Step};
use crate::{ByLink, Domain, Key, LinkId, Time};

const MAX_READ: usize = 2 << 20;
/// How many reads one transfer keeps in flight.
const DEPTH: usize = 4;
/// Twice as many as a link can have transfers. Those of cancelled ones count too, until the peer
/// answers. Beyond a quarter of them, each transfer gets only one.
const MAX_OPS_PER_LINK: usize = 256;

pub(super) struct Reads {
    ops: Slab<ReadOp>,
    links: ByLink<LinkReads>,
    staging: Option<Arc<StagingPool>>,
}

#[derive(Default)]
struct LinkReads {
    cache: SlotCache,
    /// Reads that have failed since the last one that worked.
    failures: u32,
    failed_at: Time,
    ops: usize,
    unposted: Vec<usize>,
    staging: StagingQuota,
}

/// One step of a direct read.
struct ReadOp {
    link: LinkId,
    peer: PeerIndex,
    /// The slot to look at or check, and where it lies. A staged chunk has none.
    slot: Option<(Key, DeviceKey)>,
    stage: Stage,
    /// Whether its check may follow its read without waiting, and whether it has and is still out.
    is_ordered: bool,
    has_early_check: bool,
    /// Why its read failed, while the early check is waited for.
    failure: Option<Code>,
    posted_at: Time,
    /// Shared with the transfer, for as long as that wants it.
    result: Arc<OnceLock<Outcome>>,
}

enum Stage {
    Look,
    /// The memory is absent while the provider has it.
    Read(DeviceKey, Option<Landing>),
    Check(Landing),
}

impl ReadOp {
    fn post(&mut self, tag: Tag, io: &mut Io) -> Result<(), PostError> {
        let peer = self.peer;
        self.posted_at = Time::now();
        match &mut self.stage {
            Stage::Read(at, memory) => {
                let into = memory.take().expect("the provider does not have it");
                io.port.read(Source { peer, at: *at }, into, tag).map_err(|(error, into)| {
                    *memory = Some(into);
                    error
                })?;
                if let Some((_, at)) = self.slot.filter(|_| self.is_ordered) {
                    let posted = io.port.peek(Source { peer, at }, PublicSlot::BYTES, tag);
                    self.has_early_check = posted.is_ok();
                }
            }
            Stage::Look | Stage::Check(_) => {
                let (_, at) = self.slot.expect("a staged chunk is not checked");
                io.port.peek(Source { peer, at }, PublicSlot::BYTES, tag)?;
            }
        }
        io.waiter.wake();
        Ok(())
    }

    fn is_wanted(&self) -> bool {
        Arc::strong_count(&self.result) > 1
    }

    fn succeed(self) {
        let Stage::Check(landing) = self.stage else { unreachable!("it has read its bytes") };
        let _ = self.result.set(Outcome(Step::Copied(landing.len()), landing.into_buffer()));
    }

    /// Ends it with no bytes to show. This takes the lock of the slot that it read into.
    fn abandon(self, step: Step) {
        if let Stage::Read(_, Some(mut landing)) | Stage::Check(mut landing) = self.stage {
            landing.zero_in_place();
        }
        let _ = self.result.set(Outcome(step, None));
    }
}

/// The provider has been closed by now.
impl Drop for Reads {
    fn drop(&mut self) {
        self.ops.drain().for_each(|op| op.abandon(Step::Unavailable));
    }
}

impl LinkReads {
    /// What the operation `skip` bytes into `read` does, and its slot. An error is why there is none.
    fn plan(
        &mut self,
        (read, skip): (&mut RemoteRead, u64),
        into: &mut Locked<'_>,
        staging: Option<&Arc<StagingPool>>,
        attrs: &Attributes,
    ) -> Result<(Stage, Option<(Key, DeviceKey)>), Step> {
        let (source, left, pipeline) = (read.source, read.left, read.pipeline());
        let locate =
            |key: Key| self.cache.locate(key.slot).map(|at| (key, at)).ok_or(Step::Unavailable);
        let (at, len, slot) = match pipeline.staged_at(skip) {
            Some((at, len)) => (at, len, None),
            None if !pipeline.has_begun && left < MIN_READ as u64 => return Err(Step::Unavailable),
            None => match self.cache.look_up(source, skip..left, Time::now()) {
                Lookup::Hit(at, len) if pipeline.has_begun || len >= MIN_READ as u64 => {
                    (at, len.min(left - skip), Some(locate(source.key)?))
                }
                // Unless the link's other transfers keep pushing its slots out of the cache.
                Lookup::Miss(key) if pipeline.is_empty() && pipeline.looks <= 2 * MAX_HOPS => {
                    pipeline.looks += 1;
                    return Ok((Stage::Look, Some(locate(key)?)));
                }
                Lookup::End(step) => return Err(step),
                _ => return Err(Step::Unavailable),
            },
        };
        // `rxd` loses so much of a long read that it hardly moves.
        let longest = if attrs.quirks.is_fragile { 64 << 10 } else { MAX_READ };
        let len = longest.min(attrs.max_message).min(len as usize);
        let (holdable, region) = into.holdable(skip);
        let can_land =
            !attrs.needs_local_registration() || region.is_some_and(|it| it.local.is_some());
        let landing = match can_land && holdable >= len.min(MIN_READ) {
            true => into.hold(skip, len).map(Landing::InPlace),
            false => staging
                .and_then(|pool| pool.take(&self.staging, pipeline.is_empty()))
                .map(|buffer| Landing::Staged(buffer, len.min(StagingBuffer::LEN))),
        };
        let landing = landing.ok_or(Step::Unavailable)?;
        (pipeline.looks, pipeline.has_begun) = (0, true);
        Ok((Stage::Read(at, Some(landing)), slot))
    }
}

/// Only [`Reads::step`] may be called with a slot's lock held.
impl Reads {
    pub fn new(domain: &Domain) -> Self {
        Self { ops: Slab::new(), links: ByLink::default(), staging: domain.staging().cloned() }
    }

    pub fn insert(&mut self, link: LinkId) {
        self.links.insert(link, LinkReads::default());
    }

    pub fn remove(&mut self, link: LinkId, connections: &mut Connections, io: &mut Io) {
        for op in self.links.remove(link).expect(KNOWN).unposted {
            self.finish(op, connections, io).abandon(Step::Unavailable);
        }
    }

    pub fn cache(&mut self, link: LinkId) -> &mut SlotCache {
        &mut self.link(link).cache
    }

    /// Starts as many operations as the transfer may have, and gives the result of its oldest.
    pub fn step(
        &mut self,
        link: LinkId,
        read: &mut RemoteRead,
        into: &mut Locked<'_>,
        connections: &mut Connections,
        io: &mut Io,
    ) -> Step {
        let (peer, left) = (connections.open(link).peer, read.left);
        let depth = if io.port.attrs().quirks.is_fragile { 1 } else { DEPTH };
        while let Some(skip) = read.pipeline().next_offset(left, depth) {
            let (state, is_first) =
                (self.links.get_mut(link).expect(KNOWN), read.pipeline().is_empty());
            let most = if is_first { MAX_OPS_PER_LINK } else { MAX_OPS_PER_LINK / 4 };
            // A read that a reset has lost gets one more try.
            let planned = match state.failures > 1 || state.ops >= most {
                true => Err(Step::Unavailable),
                false => state.plan((read, skip), into, self.staging.as_ref(), io.port.attrs()),
            };
            let (stage, slot) = match planned {
                Ok(planned) => planned,
                Err(step) if is_first => return (state.failures = 0, step).1,
                Err(_) => break,
            };
            let len = if let Stage::Read(_, Some(landing)) = &stage { landing.len() } else { 0 };
            let (result, posted_at) = (read.pipeline().push(len), Time::ZERO);
            state.ops += 1;
            io.peers.retain(peer);
            let is_ordered = state.cache.is_ordered && io.port.attrs().quirks.orders_reads;
            let (has_early_check, failure) = (false, None);
            let op = self.ops.insert(ReadOp {
                link,
                peer,
                slot,
                stage,
                is_ordered,
                has_early_check,
                failure,
                posted_at,
                result,
            });
            // Failing it would take the slot's lock, which `into` holds. So that is left to the retry.
            if self.ops[op].post(Tag::ReadOp(op), io).is_err() {
                self.post_later(op, connections, io);
            }
        }
        read.pipeline().take(into)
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
        landing: Landing,
        connections: &mut Connections,
        io: &mut Io,
    ) {
        self.ops[op].stage = Stage::Check(landing);
        match result {
            _ if self.ops[op].has_early_check => self.ops[op].failure = result.err(),
            Ok(()) if self.ops[op].slot.is_none() && self.ops[op].is_wanted() => {
                let op = self.finish(op, connections, io);
                self.links.get_mut(op.link).into_iter().for_each(|state| state.failures = 0);
                op.succeed();
            }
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
        // One that has overtaken its read proves nothing, and is made again afterwards.
        if let ReadOp { stage: Stage::Read(..), has_early_check, .. } = &mut self.ops[op] {
            return *has_early_check = false;
        }
        let slot = match self.ops[op].failure.map_or(result, Err) {
            Ok(slot) => slot,
            Err(code) => return self.fail(op, code, connections, io),
        };
        let op = self.finish(op, connections, io);
        let (key, _) = op.slot.expect("it has read one");
        if let Some(state) = self.links.get_mut(op.link) {
            state.cache.insert(key, slot, op.posted_at);
            if matches!(op.stage, Stage::Check(_)) {
                state.failures = 0;
            }
        }
        match &op.stage {
            Stage::Check(_) if slot.check(key.generation, 0, 0).is_ok() => op.succeed(),
            Stage::Check(_) => op.abandon(Step::Failed(Fault::Revoked)),
            _ => op.abandon(Step::Copied(0)),
        }
    }

    fn link(&mut self, link: LinkId) -> &mut LinkReads {
        self.links.get_mut(link).expect(KNOWN)
    }

    fn post(&mut self, op: usize, connections: &mut Connections, io: &mut Io) {
        if !self.ops[op].is_wanted() || self.links.get(self.ops[op].link).is_none() {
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
        // Those that were in flight together count once.
        if let Some(state) = self.links.get_mut(op.link).filter(|it| it.failed_at <= op.posted_at) {
            state.cache.clear();
            (state.failures, state.failed_at) = (state.failures + 1, Time::now());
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
