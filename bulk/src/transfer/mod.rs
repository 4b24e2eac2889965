//! The holder's side: pulling from a descriptor and pushing to it.

mod destination;

use std::fmt;

use caloris_fabric::__private::{ReadCursor, Reader};
use caloris_fabric::{
    self as fabric, Direction, Endpoint, Error, ErrorKind, Key, PeerId, Place, Time, TransferId,
};
use parking_lot::Mutex;

use self::destination::Destination;
use crate::descriptor::Contact;
use crate::exposure::{MemoryGuard, Registered};
use crate::memory::{len_of, write_range};
use crate::{Bulk, Memory, MemoryError, MemoryMut, RemoteBulk};

/// Which bytes a transfer moves. The default is all of the source, to the start of the destination.
///
/// Start from `default()` and change fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// Where they start in this side's memory.
    pub local_offset: u64,
    /// Where they start in the descriptor's range.
    pub remote_offset: u64,
    /// How many there are. `None` is the rest of the source.
    pub len: Option<u64>,
}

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
        Self { rest, cursor: ReadCursor::default(), contact: remote.contact(), destination }
    }
}

impl Extent {
    /// The number of bytes, if they lie within both sides.
    #[inline]
    fn check(
        self,
        direction: Direction,
        local_len: u64,
        remote: &RemoteBulk,
    ) -> Result<u64, Error> {
        let rest_of_source = match direction {
            Direction::Pull => remote.len().saturating_sub(self.remote_offset),
            _ => local_len.saturating_sub(self.local_offset),
        };
        let len = self.len.unwrap_or(rest_of_source);
        let check = |side, offset: u64, size| match offset.checked_add(len) {
            Some(end) if end <= size => Ok(len),
            _ => Err(self.past_the_end(len, side, offset, size)),
        };
        check("remote", self.remote_offset, remote.len())?;
        check("local", self.local_offset, local_len)
    }

    #[cold]
    fn past_the_end(self, len: u64, side: &str, offset: u64, size: u64) -> Error {
        let hint = if self.len.is_none() { "; set `len` to move less than all" } else { "" };
        let message = format!(
            "{len} bytes at offset {offset} reach past the end of the {side} memory, which has {size}{hint}"
        );
        Error::new(ErrorKind::OutOfRange, message)
    }
}

impl Bulk {
    /// Prepares to copy from `remote` into `memory`. Blocks only if that has to be registered.
    ///
    /// If the pull fails, what it had copied is zeroed.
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
            let mut source = &snapshot[extent.remote_offset as usize..];
            let range = extent.local_offset..extent.local_offset + len;
            write_range(&mut memory, range.clone(), |part| {
                let (now, later) = source.split_at(part.len());
                part.copy_from_slice(now);
                source = later;
            });
            return Ok(Transfer::new(MemoryGuard::pulled_into(memory, range), None));
        }
        let plan = match Destination::register(self, &mut memory) {
            Ok(destination) => Plan::new(remote, extent, len, Some(destination)),
            Err(error) => return Err(MemoryError::new(error, memory)),
        };
        let nothing_yet = extent.local_offset..extent.local_offset;
        Ok(Transfer::new(MemoryGuard::pulled_into(memory, nothing_yet), Some(plan)))
    }

    /// Prepares to copy from `memory` to `remote`. Blocks only if that has to be registered.
    ///
    /// A push needs the owner of `remote` to be driving its endpoint.
    pub fn push<M: Memory>(
        &self,
        remote: &RemoteBulk,
        memory: M,
        extent: Extent,
    ) -> Result<Transfer<M>, MemoryError<M>> {
        match extent.check(Direction::Push, len_of(&memory), remote) {
            Ok(0) => Ok(Transfer::done(memory)),
            Ok(len) if remote.is_writable() => {
                let guard = MemoryGuard::readable(self, memory, Registered::default())?;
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
    pub fn read_step(&mut self, reader: &Reader) -> Result<bool, Error> {
        let guard = self.guard.get_mut();
        let Some(Plan { rest, cursor, destination: Some(destination), .. }) = &mut self.plan else {
            return Ok(false);
        };
        if rest.len == 0 || guard.exposure().is_some() {
            return Ok(false);
        }
        let (mut into, may_be_file) = destination.piece_at(rest.local.offset);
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
            // SAFETY: the pieces are those of the guard's memory, which it lets go of only once the
            // exposure allows it. `read_step` leaves exposed memory alone.
            guard.set_exposure(unsafe { destination.expose() }?);
        }
        rest.local.key = guard.exposure().expect("the memory is exposed by now").key();
        endpoint.transfer(link, rest).map(Some)
    }

    /// Takes the memory back, with the transfer's result or the reason for giving it up.
    pub fn finish<E: From<Error>>(self, result: Result<(), E>) -> Result<M, MemoryError<M, E>> {
        drop(self.plan);
        let mut guard = self.guard.into_inner();
        if let Err(error) = result {
            return Err(MemoryError::with_guard(error, guard));
        }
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
