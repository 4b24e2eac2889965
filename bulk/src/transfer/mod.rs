//! The holder's side: pulling from a descriptor and pushing to it.

mod destination;
mod extent;

use std::fmt;
use std::ptr::NonNull;

use caloris_fabric::__private::{RangeIter, ReadCursor, Reader};
use caloris_fabric::{
    self as fabric, Direction, Endpoint, Error, ErrorKind, Key, PeerId, Place, Time, TransferId,
};
use parking_lot::Mutex;

use self::destination::Destination;
pub use self::extent::Extent;
use crate::descriptor::Contact;
use crate::exposure::MemoryGuard;
use crate::memory::{len_of, scatter};
use crate::{Bulk, Memory, MemoryError, MemoryMut, Ranges, RemoteBulk};

/// A transfer, which owns this side's memory until it is finished.
///
/// Start it on the endpoint, poll until its [`Event::Transferred`](caloris_fabric::Event), and
/// finish it with that result. Finishing it early, dropping it and forgetting it are all safe.
#[must_use = "dropping it gives the transfer up"]
pub struct Transfer<M: Memory> {
    /// `None` if it needed no peer. It comes first, so that registrations go before the memory does.
    plan: Option<Plan>,
    /// Locked only by [`Transfer::start`], which has to expose the memory through `&self`.
    guard: Mutex<MemoryGuard<M>>,
}

/// The part of a transfer that needs the owner's memory.
///
/// A pull begins unexposed: only [`Transfer::read_step`] writes to its memory, and advances `rest`.
/// [`Transfer::start`] exposes the memory and gives the endpoint a copy of `rest`. From then on only
/// the endpoint writes. A push is exposed from the beginning.
struct Plan {
    /// What is left to move. The local key is filled in at the start.
    rest: fabric::Transfer,
    cursor: ReadCursor,
    contact: Contact,
    /// If the remote side is these, from the place in `rest`.
    ranges: Option<Box<Ranges>>,
    /// A push has none.
    destination: Option<Destination>,
}

impl Plan {
    #[inline]
    fn new(
        remote: &RemoteBulk,
        extent: Extent,
        len: u64,
        destination: Option<Destination>,
    ) -> Self {
        let direction = if destination.is_some() { Direction::Pull } else { Direction::Push };
        let local = Place { key: Key::default(), offset: extent.local_offset };
        let there = remote.place(extent.remote_offset);
        let rest = fabric::Transfer::new(direction, local, there, remote.owner(), len);
        let (cursor, contact) = (ReadCursor::default(), remote.contact());
        Self { rest, cursor, contact, ranges: None, destination }
    }
}

impl Bulk {
    /// Prepares to copy from `remote` into `memory`. Blocks only if that has to be registered.
    ///
    /// If the pull fails, what it had copied is zeroed.
    #[inline(always)]
    pub fn pull<M: MemoryMut>(
        &self,
        remote: &RemoteBulk,
        mut memory: M,
        extent: Extent,
    ) -> Result<Transfer<M>, MemoryError<M>> {
        let len = match extent.check(Direction::Pull, len_of(&memory), remote) {
            Ok(0) => return Ok(Transfer::done(memory)),
            Ok(len) => len,
            Err(error) => return Err(MemoryError::new(error, memory)),
        };
        if let Some(snapshot) = remote.snapshot() {
            let range = extent.local_offset..extent.local_offset + len;
            let source = &snapshot[extent.remote_offset as usize..][..len as usize];
            scatter(&mut memory, range.start, source);
            return Ok(Transfer::new(MemoryGuard::pulled_into(memory, range), None));
        }
        self.plan_pull(remote, memory, extent, len)
    }

    /// Like [`Bulk::pull`], from `ranges` of the descriptor, which count from `remote_offset`.
    pub fn pull_ranges<M: MemoryMut>(
        &self,
        remote: &RemoteBulk,
        ranges: Ranges,
        mut memory: M,
        extent: Extent,
    ) -> Result<Transfer<M>, MemoryError<M>> {
        let len = match extent.check_ranges(len_of(&memory), remote, &ranges) {
            Ok(0) => return Ok(Transfer::done(memory)),
            Ok(len) => len,
            Err(error) => return Err(MemoryError::new(error, memory)),
        };
        let Some(snapshot) = remote.snapshot().map(|it| &it[extent.remote_offset as usize..])
        else {
            return Ok(self.plan_pull(remote, memory, extent, len)?.with_ranges(ranges));
        };
        let bytes = ranges.iter().flat_map(|it| &snapshot[it.start as usize..it.end as usize]);
        scatter(&mut memory, extent.local_offset, &Vec::from_iter(bytes.copied()));
        let range = extent.local_offset..extent.local_offset + len;
        Ok(Transfer::new(MemoryGuard::pulled_into(memory, range), None))
    }

    #[inline(always)]
    fn plan_pull<M: MemoryMut>(
        &self,
        remote: &RemoteBulk,
        mut memory: M,
        extent: Extent,
        len: u64,
    ) -> Result<Transfer<M>, MemoryError<M>> {
        let plan = match Destination::register(self, &mut memory) {
            Ok(destination) => Plan::new(remote, extent, len, Some(destination)),
            Err(error) => return Err(MemoryError::new(error, memory)),
        };
        let nothing_yet = extent.local_offset..extent.local_offset;
        Ok(Transfer::new(MemoryGuard::pulled_into(memory, nothing_yet), Some(plan)))
    }

    /// Prepares to copy from `memory` to `remote`. Blocks only to register or copy that.
    ///
    /// A push needs the owner of `remote` to be driving its endpoint.
    pub fn push<M: Memory>(
        &self,
        remote: &RemoteBulk,
        memory: M,
        extent: Extent,
    ) -> Result<Transfer<M>, MemoryError<M>> {
        let len = extent.check(Direction::Push, len_of(&memory), remote);
        self.plan_push(remote, memory, extent, len)
    }

    /// Like [`Bulk::push`], to `ranges` of the descriptor, which count from `remote_offset`.
    ///
    /// To the owner each is a push of its own: if it fails, only those that were half written are damaged.
    pub fn push_ranges<M: Memory>(
        &self,
        remote: &RemoteBulk,
        ranges: Ranges,
        memory: M,
        extent: Extent,
    ) -> Result<Transfer<M>, MemoryError<M>> {
        let len = extent.check_ranges(len_of(&memory), remote, &ranges);
        Ok(self.plan_push(remote, memory, extent, len)?.with_ranges(ranges))
    }

    fn plan_push<M: Memory>(
        &self,
        remote: &RemoteBulk,
        memory: M,
        extent: Extent,
        len: Result<u64, Error>,
    ) -> Result<Transfer<M>, MemoryError<M>> {
        match len {
            Ok(0) => Ok(Transfer::done(memory)),
            Ok(len) if remote.is_writable() => {
                let is_whole = len > len_of(&memory) / 2;
                let guard = MemoryGuard::pushed_from(self, memory, is_whole)?;
                Ok(Transfer::new(guard, Some(Plan::new(remote, extent, len, None))))
            }
            Ok(_) => {
                let message = "the memory is exposed read-only; its owner has to use `expose_mut`";
                Err(MemoryError::new(Error::new(ErrorKind::Denied, message), memory))
            }
            Err(error) => Err(MemoryError::new(error, memory)),
        }
    }
}

impl<M: Memory> Transfer<M> {
    fn new(guard: MemoryGuard<M>, plan: Option<Plan>) -> Self {
        Self { plan, guard: Mutex::new(guard) }
    }

    fn done(memory: M) -> Self {
        Self::new(MemoryGuard::unexposed(memory), None)
    }

    fn with_ranges(mut self, ranges: Ranges) -> Self {
        self.plan.iter_mut().for_each(|plan| plan.ranges = Some(Box::new(ranges.clone())));
        self
    }

    fn unfinished(&self) -> Option<&Plan> {
        self.plan.as_ref().filter(|plan| plan.rest.len > 0)
    }

    /// The owner of the other side's memory, if anything is left to move.
    #[doc(hidden)]
    pub fn owner(&self) -> Option<PeerId> {
        self.unfinished().map(|plan| plan.rest.owner)
    }

    /// The owner and the number of bytes left, if it is a pull that has any.
    #[doc(hidden)]
    pub fn source(&self) -> Option<(PeerId, u64)> {
        let rest = &self.unfinished()?.rest;
        (rest.direction == Direction::Pull).then_some((rest.owner, rest.len))
    }

    /// Copies up to 512 KiB of a pull on this thread, before it is started.
    ///
    /// Returns whether it made progress. If not, [`start`](Self::start) moves whatever is left.
    /// Hand an error to [`finish`](Self::finish).
    #[doc(hidden)]
    #[inline]
    pub fn read_step(&mut self, reader: &Reader) -> Result<bool, Error> {
        let guard = self.guard.get_mut();
        let Some(Plan { rest, cursor, ranges: None, destination: Some(destination), .. }) =
            &mut self.plan
        else {
            return Ok(false);
        };
        if rest.len == 0 || guard.exposure().is_some() || destination.is_scattered() {
            return Ok(false);
        }
        let (piece, may_be_file) = destination.piece_at(rest.local.offset);
        // Others may be using the rest of raw memory.
        let mut into =
            NonNull::slice_from_raw_parts(piece.cast(), piece.len().min(rest.len as usize));
        // SAFETY: the piece is a writable one of the guard's memory, which is borrowed exclusively
        // and not exposed.
        let has_progressed = reader.step(rest, cursor, unsafe { into.as_mut() }, may_be_file)?;
        guard.note_copied_to(rest.local.offset);
        Ok(has_progressed)
    }

    /// Lets it outlast `stall_timeout`, for a user that keeps a time limit of its own.
    #[doc(hidden)]
    pub fn set_patient(&mut self) {
        self.plan.iter_mut().for_each(|plan| plan.rest.is_patient = true);
    }

    /// Ignores the descriptor's hint unless `sender` is its owner, since a wrong one breaks the owner's link.
    #[doc(hidden)]
    pub fn came_from(&mut self, sender: PeerId) {
        if let Some(plan) = self.plan.as_mut().filter(|plan| plan.rest.owner != sender) {
            plan.contact.hint = Default::default();
        }
    }

    #[doc(hidden)]
    pub fn is_patient(&self) -> bool {
        self.plan.as_ref().is_some_and(|plan| plan.rest.is_patient)
    }

    /// Whether it needed no peer and can be finished at once.
    pub fn is_done(&self) -> bool {
        self.unfinished().is_none()
    }

    /// Starts it, connecting to the owner if need be. Returns `None` if it [is done](Self::is_done).
    pub fn start(&self, endpoint: &mut Endpoint, now: Time) -> Result<Option<TransferId>, Error> {
        let Some(plan) = self.unfinished() else { return Ok(None) };
        let link = plan.contact.link(plan.rest.owner, endpoint, now)?;
        let (mut guard, mut rest) = (self.guard.lock(), plan.rest);
        if let (Some(destination), None) = (&plan.destination, guard.exposure()) {
            let may_be_held = guard.may_be_held(endpoint.domain());
            // SAFETY: the pieces are those of the guard's memory, which it lets go of only once the
            // exposure allows it. `read_step` leaves exposed memory alone.
            guard.set_exposure(unsafe { destination.expose(may_be_held) }?);
        }
        rest.local.key = guard.exposure().expect("the memory is exposed by now").key();
        // The link leads elsewhere if the owner has restarted.
        if !plan.contact.hint.is_empty()
            && endpoint.peer(link).is_some_and(|it| it.id == rest.owner)
        {
            endpoint.take_hint(link, rest.remote.key, &plan.contact.hint);
        }
        let ranges = plan.ranges.as_ref().map(|ranges| Box::new(ranges.iter()) as RangeIter);
        endpoint.transfer_ranges(link, rest, ranges).map(Some)
    }

    /// Takes the memory back, with the transfer's result or the reason for giving it up.
    #[inline(always)]
    pub fn finish<E: From<Error>>(mut self, result: Result<(), E>) -> Result<M, MemoryError<M, E>> {
        if let Err(error) = result {
            if let Some(Plan { destination: Some(destination), .. }) = self.plan.take() {
                self.guard.get_mut().wipe_on_drop(destination.domain.clone());
            }
            return Err(MemoryError::with_guard(error, self.guard.into_inner()));
        }
        self.plan = None;
        let mut guard = self.guard.into_inner();
        guard.keep_writes();
        guard.take_back().map(|(memory, _)| memory).map_err(|guard| {
            MemoryError::with_guard(
                Error::new(ErrorKind::Busy, "the transfer has not ended").into(),
                guard,
            )
        })
    }
}

impl<M: Memory> fmt::Debug for Transfer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("owner", &self.owner())
            .field("left", &self.unfinished().map_or(0, |plan| plan.rest.len))
            .finish_non_exhaustive()
    }
}
