//! Reading a local peer's exposures: one copy, with no work for the peer.

use std::os::fd::BorrowedFd;

use crate::error::Fault;
use crate::memory::{Locked, Notice, Segment, Share, ShareKind, SlotIndex};
use crate::sys::{self, Mapping, Protection};
use crate::transport::{Cursor, RemoteRead, Step};

/// The most that one step copies, since locks are held meanwhile.
const STEP_BYTES: usize = 512 << 10;
const STEP_HOPS: u32 = 1024;
/// More than any table holds, so a longer chain is a loop.
const MAX_HOPS: u32 = 1 << 24;

/// What a peer has shared of its memory.
pub(super) struct Remote {
    /// The table's pages, each with its address in the peer.
    pages: Vec<Option<(Mapping, u64)>>,
    arenas: Vec<Option<Mapping>>,
    /// Cleared once `process_vm_readv` has been refused.
    pid: Option<u32>,
}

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
        Self { pages: Vec::new(), arenas: Vec::new(), pid: (pid != 0).then_some(pid) }
    }

    /// Whatever cannot be mapped is read in a slower way.
    pub fn map(&mut self, kind: ShareKind, number: usize, address: u64, file: BorrowedFd<'_>) {
        let limit = if kind == ShareKind::Arena { Share::MAX } else { SlotIndex::PAGES };
        let mapping = (number < limit).then(|| Mapping::shared(file, Protection::ReadOnly));
        match (mapping, kind) {
            (Some(Ok(page)), ShareKind::TablePage) => {
                store(&mut self.pages, number, (page, address))
            }
            (Some(Ok(arena)), ShareKind::Arena) => store(&mut self.arenas, number, arena),
            (failed, _) => tracing::debug!(?failed, "cannot map a peer's memory"),
        }
    }

    /// A slot, and its address in the peer.
    fn notice(&self, slot: SlotIndex) -> Result<(Notice<'_>, u64), Miss> {
        let (page, position) = slot.locate();
        let (page, address) =
            self.pages.get(page).and_then(Option::as_ref).ok_or(Miss::NotMapped)?;
        let notice = Notice::at(page, position).ok_or(Miss::NotMapped)?;
        Ok((notice, address.wrapping_add((position * Notice::BYTES) as u64)))
    }

    /// With `patient`, an arena that is not mapped is a miss rather than a reason to go slowly.
    pub fn read(
        &mut self,
        read: &mut RemoteRead,
        into: &mut Locked<'_>,
        patient: bool,
    ) -> Result<usize, Miss> {
        let key = read.source.key;
        let (head, witness) = self.notice(key.slot)?;
        let (mut touched, mut pid) = (0, self.pid);
        let outcome = head.while_live(key.generation, || {
            let allowed = head.copy().check(key.generation, read.source.offset, read.left);
            allowed.map_err(|fault| Miss::Step(Step::Failed(fault)))?;
            let Some((segment, skip)) = self.seek(read)? else { return Ok(0) };
            let into = into.first_mut();
            let len = into.len().min(STEP_BYTES).min((segment.len - skip) as usize);
            let into = &mut into[..len];
            if let Some((arena, offset)) = self.mapped(segment, skip, len) {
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

    fn mapped(&self, segment: Segment, skip: u64, len: usize) -> Option<(&Mapping, usize)> {
        let (number, offset) = segment.arena?;
        let (arena, offset) =
            (self.arenas.get(number)?.as_ref()?, offset.checked_add(skip)? as usize);
        arena.contains(offset, len).then_some((arena, offset))
    }

    /// The segment that holds the next byte, and how far into it that is; or `None` for "not yet".
    fn seek(&self, read: &mut RemoteRead) -> Result<Option<(Segment, u64)>, Miss> {
        let broken = || Miss::Step(Step::Failed(Fault::OutOfRange));
        for _ in 0..STEP_HOPS {
            let (slot, start, hops) = match read.cursor {
                Cursor::Segment { slot, start, hops } => (slot, start, hops),
                _ => (read.source.key.slot, 0, 0),
            };
            let segment = self.notice(slot)?.0.copy().segment();
            let skip = read.source.offset - start;
            if skip < segment.len {
                return Ok(Some((segment, skip)));
            }
            let slot = segment.next.filter(|_| hops < MAX_HOPS).ok_or_else(broken)?;
            read.cursor = Cursor::Segment { slot, start: start + segment.len, hops: hops + 1 };
        }
        Ok(None)
    }
}
