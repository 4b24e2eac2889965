//! Reading a local peer's exposures: one copy, with no work for the peer.
//!
//! Any number of threads may read from one peer at once. No lock in here is held during a copy:
//! the table's pages never move, and a copy holds a count on the arena's mapping that it uses.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::Key;
use crate::error::Fault;
use crate::memory::{Locked, PublicSlot, Segment, Share, ShareKind, SlotIndex};
use crate::sys::{self, LazyMapping, Mapping, Protection};
use crate::transport::{RemoteRead, SegmentCursor, Step};

/// The most that one step copies, since its thread may hold locks meanwhile.
const STEP_BYTES: usize = 512 << 10;
const STEP_PARTS: usize = 512;
const STEP_HOPS: u32 = 1024;
/// More than any table holds, so a longer chain is a loop.
const MAX_HOPS: u32 = 1 << 24;

/// What a peer has shared of its memory.
///
/// Its connection owns it. Other threads hold it for one step at a time, so the mappings go with the
/// connection, or with the last step that was under way when that closed.
pub(crate) struct PeerMemory {
    table: Table,
    arenas: Mutex<Vec<Option<LazyMapping>>>,
    /// Where the last read of a chain stood, so that its parts do not each walk it afresh.
    last_seek: Mutex<Option<(Key, SegmentCursor)>>,
    /// Zero if it is unknown, and once `process_vm_readv` has been refused.
    pid: AtomicU32,
    is_closed: AtomicBool,
}

/// The pages of the peer's table, each with its address in the peer.
#[derive(Default)]
struct Table([OnceLock<(Mapping, u64)>; SlotIndex::PAGES]);

/// Why a step did not copy.
pub(super) enum Miss {
    /// A page or arena is needed whose descriptor may be waiting in the socket.
    NotMapped,
    Step(Step),
}

impl PeerMemory {
    pub(super) fn new(pid: u32) -> Self {
        Self {
            table: Table::default(),
            arenas: Mutex::default(),
            last_seek: Mutex::default(),
            pid: AtomicU32::new(pid),
            is_closed: AtomicBool::new(false),
        }
    }

    /// Whatever cannot be mapped is read in a slower way. A peer shares each number once.
    pub(super) fn map(&self, kind: ShareKind, number: usize, address: u64, file: BorrowedFd<'_>) {
        let mapped = match kind {
            ShareKind::TablePage if number < SlotIndex::PAGES => {
                Mapping::shared(file, Protection::ReadOnly)
                    .map(|page| drop(self.table.0[number].set((page, address))))
            }
            ShareKind::Arena if number < Share::MAX => LazyMapping::new(file).map(|arena| {
                let mut arenas = self.arenas.lock();
                if number >= arenas.len() {
                    arenas.resize_with(number + 1, || None);
                }
                arenas[number].get_or_insert(arena);
            }),
            _ => Ok(()),
        };
        mapped.unwrap_or_else(|cause| tracing::debug!(%cause, "cannot map a peer's memory"));
    }

    /// The connection has ended. A dead peer revokes nothing, so its table no longer counts.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// One step for a thread that lacks the connection, and so can map nothing new.
    #[inline]
    pub fn read_mapped(&self, read: &mut RemoteRead, into: &mut [u8]) -> Step {
        if self.is_closed.load(Relaxed) {
            return Step::Unavailable;
        }
        self.copy(read, into, true, &mut 0).map_or_else(Step::from, Step::Copied)
    }

    /// One step into an exposure. With `patient`, an arena that is not mapped is a miss rather than
    /// a reason to go slowly.
    pub(super) fn read(
        &self,
        read: &mut RemoteRead,
        into: &mut Locked<'_>,
        patient: bool,
    ) -> Result<usize, Miss> {
        if into.is_scattered() {
            return self.read_scattered(read, into, patient);
        }
        let mut touched = 0;
        let outcome = self.copy(read, into.first_mut(), patient, &mut touched);
        into.wrote(touched);
        outcome
    }

    #[inline(never)]
    fn read_scattered(
        &self,
        read: &mut RemoteRead,
        into: &mut Locked<'_>,
        patient: bool,
    ) -> Result<usize, Miss> {
        let bytes =
            &mut [0; Locked::SCATTERED_STEP][..Locked::SCATTERED_STEP.min(read.left as usize)];
        let len = self.copy(read, bytes, patient, &mut 0)?;
        into.scatter(&bytes[..len]).map(|()| len).map_err(|fault| Miss::Step(Step::Failed(fault)))
    }

    /// Sets `touched` to the number of bytes that it has written to. If it fails, they are zero.
    fn copy(
        &self,
        read: &mut RemoteRead,
        into: &mut [u8],
        patient: bool,
        touched: &mut usize,
    ) -> Result<usize, Miss> {
        let key = read.source.key;
        let (head, witness) = self.table.slot(key.slot)?;
        let outcome = head.while_live(key.generation, || {
            let head = head.copy();
            let allowed = head.check(key.generation, read.source.offset, read.left);
            allowed.map_err(|fault| Miss::Step(Step::Failed(fault)))?;
            let Some((segment, skip)) = self.seek(head.segment(), read)? else { return Ok(0) };
            let room = into.len().min(STEP_BYTES);
            let len = room.min((segment.len - skip) as usize);
            if let Some((arena, offset)) = self.arena(segment, skip, len) {
                *touched = len;
                arena.copy_out(offset, &mut into[..len]);
                return Ok(len);
            }
            let pid = self.pid.load(Relaxed);
            if patient && segment.arena.is_some() {
                return Err(Miss::NotMapped);
            } else if pid == 0 {
                return Err(Miss::Step(Step::Unavailable));
            }
            let parts = self.table.private_parts(segment, skip, room);
            let len = parts.iter().map(|(_, len)| len).sum();
            let result = sys::read_process(pid, &parts, &mut into[..len], witness);
            if result.as_ref().is_err_and(|cause| cause.raw_os_error() != Some(libc::EFAULT)) {
                self.pid.store(0, Relaxed);
            } else {
                *touched = len;
            }
            // Another generation there means that the pid has passed to another process.
            if result.is_ok_and(|seen| seen == key.generation) {
                Ok(len)
            } else {
                Err(Miss::Step(Step::Unavailable))
            }
        });
        let outcome = outcome.unwrap_or(Err(Miss::Step(Step::Failed(Fault::Revoked))));
        if outcome.is_err() {
            into[..*touched].fill(0);
        }
        outcome
    }

    /// The segment that `read` is at, and how far into it that is; or `None` for "not yet".
    fn seek(&self, first: Segment, read: &mut RemoteRead) -> Result<Option<(Segment, u64)>, Miss> {
        let (key, offset) = (read.source.key, read.source.offset);
        if offset < first.len {
            return Ok(Some((first, offset)));
        }
        let mut cursor = match (read.cursor, *self.last_seek.lock()) {
            (Some(cursor), _) => cursor,
            (_, Some((last, at))) if last == key && at.start <= offset => at,
            _ => SegmentCursor { slot: key.slot, start: 0, hops: 0 },
        };
        let found = self.table.seek(&mut cursor, offset)?;
        read.cursor = Some(cursor);
        *self.last_seek.lock() = Some((key, cursor));
        Ok(found)
    }

    /// A mapping that holds `len` bytes at `skip` into the segment, and their offset in it.
    fn arena(&self, segment: Segment, skip: u64, len: usize) -> Option<(Arc<Mapping>, usize)> {
        let (number, offset) = segment.arena?;
        let offset = offset.checked_add(skip)? as usize;
        Some((self.arenas.lock().get_mut(number)?.as_mut()?.covering(offset, len)?, offset))
    }
}

impl From<Miss> for Step {
    fn from(miss: Miss) -> Self {
        match miss {
            Miss::NotMapped => Self::Unavailable,
            Miss::Step(step) => step,
        }
    }
}

impl Table {
    /// A slot, and its address in the peer.
    fn slot(&self, slot: SlotIndex) -> Result<(PublicSlot<'_>, u64), Miss> {
        let (page, position) = slot.locate();
        let (page, address) = self.0.get(page).and_then(OnceLock::get).ok_or(Miss::NotMapped)?;
        let public = PublicSlot::at(page, position).ok_or(Miss::NotMapped)?;
        Ok((public, address.wrapping_add((position * PublicSlot::BYTES) as u64)))
    }

    /// The address and length of up to `room` bytes from `skip` into `first`, and on through the
    /// segments after it that lie in no arena.
    #[inline(never)]
    fn private_parts(
        &self,
        first: Segment,
        mut skip: u64,
        mut room: usize,
    ) -> SmallVec<[(u64, usize); 1]> {
        let next = |segment: &Segment| {
            Some(self.slot(segment.next?).ok()?.0.copy().segment()).filter(|it| it.arena.is_none())
        };
        let part = |segment: Segment| {
            let skip = std::mem::take(&mut skip);
            let len = room.min((segment.len - skip) as usize);
            room -= len;
            (len > 0).then_some((segment.address.wrapping_add(skip), len))
        };
        std::iter::successors(Some(first), next).take(STEP_PARTS).map_while(part).collect()
    }

    /// Moves `cursor` a bounded number of hops towards the segment that holds `offset`.
    fn seek(
        &self,
        cursor: &mut SegmentCursor,
        offset: u64,
    ) -> Result<Option<(Segment, u64)>, Miss> {
        let broken = || Miss::Step(Step::Failed(Fault::OutOfRange));
        for _ in 0..STEP_HOPS {
            let SegmentCursor { slot, start, hops } = *cursor;
            let (segment, skip) = (self.slot(slot)?.0.copy().segment(), offset - start);
            if skip < segment.len {
                return Ok(Some((segment, skip)));
            }
            let slot = segment.next.filter(|_| hops < MAX_HOPS).ok_or_else(broken)?;
            *cursor = SegmentCursor { slot, start: start + segment.len, hops: hops + 1 };
        }
        Ok(None)
    }
}
