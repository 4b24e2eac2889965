//! Reading a local peer's exposures: one copy, with no work for the peer.

use std::os::fd::BorrowedFd;

use crate::Key;
use crate::error::Fault;
use crate::memory::{Locked, PublicSlot, Segment, Share, ShareKind, SlotIndex};
use crate::sys::{self, LazyMapping, Mapping, Protection};
use crate::transport::{Cursor, RemoteRead, SegmentCursor, Step};

/// The most that one step copies, since locks are held meanwhile.
const STEP_BYTES: usize = 512 << 10;
const STEP_HOPS: u32 = 1024;
/// More than any table holds, so a longer chain is a loop.
const MAX_HOPS: u32 = 1 << 24;

/// What a peer has shared of its memory.
pub(super) struct Remote {
    table: Table,
    arenas: Vec<Option<LazyMapping>>,
    /// Where the last read stood, so that the parts of a long chain do not each walk it afresh.
    last_read: Option<(Key, SegmentCursor)>,
    /// Cleared once `process_vm_readv` has been refused.
    pid: Option<u32>,
}

/// The pages of the peer's table, each with its address in the peer.
struct Table(Vec<Option<(Mapping, u64)>>);

/// Why a step did not copy.
pub(super) enum Miss {
    /// A page or arena is needed whose descriptor may be waiting in the socket.
    NotMapped,
    Step(Step),
}

fn store<T>(list: &mut Vec<Option<T>>, index: usize, value: T) {
    if index >= list.len() {
        list.resize_with(index + 1, || None);
    }
    list[index] = Some(value);
}

impl Remote {
    pub fn new(pid: u32) -> Self {
        let pid = (pid != 0).then_some(pid);
        Self { table: Table(Vec::new()), arenas: Vec::new(), last_read: None, pid }
    }

    /// Whatever cannot be mapped is read in a slower way.
    pub fn map(&mut self, kind: ShareKind, number: usize, address: u64, file: BorrowedFd<'_>) {
        let mapped = match kind {
            ShareKind::TablePage if number < SlotIndex::PAGES => {
                Mapping::shared(file, Protection::ReadOnly)
                    .map(|page| store(&mut self.table.0, number, (page, address)))
            }
            ShareKind::Arena if number < Share::MAX => {
                LazyMapping::new(file).map(|arena| store(&mut self.arenas, number, arena))
            }
            _ => Ok(()),
        };
        mapped.unwrap_or_else(|cause| tracing::debug!(%cause, "cannot map a peer's memory"));
    }

    /// With `patient`, an arena that is not mapped is a miss rather than a reason to go slowly.
    pub fn read(
        &mut self,
        read: &mut RemoteRead,
        into: &mut Locked<'_>,
        patient: bool,
    ) -> Result<usize, Miss> {
        let key = read.source.key;
        let (head, witness) = self.table.slot(key.slot)?;
        let (mut touched, mut pid) = (0, self.pid);
        let outcome = head.while_live(key.generation, || {
            let allowed = head.copy().check(key.generation, read.source.offset, read.left);
            allowed.map_err(|fault| Miss::Step(Step::Failed(fault)))?;
            let mut cursor = match (&read.cursor, self.last_read) {
                (Cursor::Segment(cursor), _) => *cursor,
                (_, Some((last, at))) if last == key && at.start <= read.source.offset => at,
                _ => SegmentCursor { slot: key.slot, start: 0, hops: 0 },
            };
            let found = self.table.seek(&mut cursor, read.source.offset)?;
            (read.cursor, self.last_read) = (Cursor::Segment(cursor), Some((key, cursor)));
            let Some((segment, skip)) = found else { return Ok(0) };
            let into = into.first_mut();
            let len = into.len().min(STEP_BYTES).min((segment.len - skip) as usize);
            let into = &mut into[..len];
            if let Some((arena, offset)) = mapped(&mut self.arenas, segment, skip, len) {
                touched = len;
                arena.copy_out(offset, into);
                return Ok(len);
            }
            if patient && segment.arena.is_some() {
                return Err(Miss::NotMapped);
            }
            let process = pid.ok_or(Miss::Step(Step::Unavailable))?;
            let result =
                sys::read_process(process, segment.address.wrapping_add(skip), into, witness);
            let refused =
                result.as_ref().is_err_and(|cause| cause.raw_os_error() != Some(libc::EFAULT));
            (touched, pid) = if refused { (0, None) } else { (len, pid) };
            // Another generation there means that the pid has passed to another process.
            if result.is_ok_and(|seen| seen == key.generation) {
                Ok(len)
            } else {
                Err(Miss::Step(Step::Unavailable))
            }
        });
        self.pid = pid;
        let outcome = outcome.unwrap_or(Err(Miss::Step(Step::Failed(Fault::Revoked))));
        if touched > 0 {
            if outcome.is_err() {
                into.first_mut()[..touched].fill(0);
            }
            into.wrote(touched);
        }
        outcome
    }
}

/// The arena that holds `len` bytes at `skip` into the segment, and their offset in it.
fn mapped(
    arenas: &mut [Option<LazyMapping>],
    segment: Segment,
    skip: u64,
    len: usize,
) -> Option<(&Mapping, usize)> {
    let (number, offset) = segment.arena?;
    let offset = offset.checked_add(skip)? as usize;
    Some((arenas.get_mut(number)?.as_mut()?.covering(offset, len)?, offset))
}

impl Table {
    /// A slot, and its address in the peer.
    fn slot(&self, slot: SlotIndex) -> Result<(PublicSlot<'_>, u64), Miss> {
        let (page, position) = slot.locate();
        let (page, address) = self.0.get(page).and_then(Option::as_ref).ok_or(Miss::NotMapped)?;
        let public = PublicSlot::at(page, position).ok_or(Miss::NotMapped)?;
        Ok((public, address.wrapping_add((position * PublicSlot::BYTES) as u64)))
    }

    /// The segment that holds `offset`, and how far into it that is; or `None` for "not yet".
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
