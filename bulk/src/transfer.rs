//! The holder's side: pulling from a descriptor and pushing to it.

use std::fmt;

use caloris_fabric::{
    self as fabric, Access, Direction, Endpoint, Error, ErrorKind, Place, Time, TransferId,
};

use crate::exposure::{Lent, Registered};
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
    lent: Lent<M>,
    /// `None` if there is nothing left to move.
    plan: Option<(fabric::Transfer, RemoteBulk)>,
}

impl Extent {
    /// The number of bytes, if they lie within both sides.
    fn check(
        self,
        direction: Direction,
        local_len: u64,
        remote: &RemoteBulk,
    ) -> Result<u64, Error> {
        let local = ("local", self.local_offset, local_len);
        let remote = ("remote", self.remote_offset, remote.len());
        let (_, offset, size) = if direction == Direction::Pull { remote } else { local };
        let hint = if self.len.is_none() { "; set `len` to move less than all" } else { "" };
        let len = self.len.unwrap_or(size.saturating_sub(offset));
        for (side, offset, size) in [remote, local] {
            if offset.checked_add(len).is_none_or(|end| end > size) {
                let message = format!(
                    "{len} bytes at offset {offset} reach past the end of the {side} memory, which has {size}{hint}"
                );
                return Err(Error::new(ErrorKind::OutOfRange, message));
            }
        }
        Ok(len)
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
            let mut transfer = Transfer::done(memory);
            transfer.lent.wipe_on_return(range);
            return Ok(transfer);
        }
        let mut lent = Lent::writable(self, memory, Registered::default(), Access::Landing)?;
        lent.wipe_on_return(0..0);
        Ok(Transfer::planned(lent, Direction::Pull, remote, extent, len))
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
                let lent = Lent::readable(self, memory, Registered::default())?;
                Ok(Transfer::planned(lent, Direction::Push, remote, extent, len))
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
    fn done(memory: M) -> Self {
        Self { lent: Lent::unexposed(memory), plan: None }
    }

    fn planned(
        lent: Lent<M>,
        direction: Direction,
        remote: &RemoteBulk,
        extent: Extent,
        len: u64,
    ) -> Self {
        let key = lent.exposure().expect("the memory was just exposed").key();
        let local = Place { key, offset: extent.local_offset };
        let there = remote.place(extent.remote_offset);
        let plan = fabric::Transfer::new(direction, local, there, remote.owner(), len);
        Self { lent, plan: Some((plan, remote.clone())) }
    }

    /// Lets it outlast `stall_timeout`, for a user that keeps a time limit of its own.
    #[doc(hidden)]
    pub fn set_patient(&mut self) {
        self.plan.iter_mut().for_each(|(plan, _)| plan.is_patient = true);
    }

    /// Whether it needed no peer and can be finished at once.
    pub fn is_done(&self) -> bool {
        self.plan.is_none()
    }

    /// Starts it, connecting to the owner if need be. Returns `None` if it [is done](Self::is_done).
    pub fn start(&self, endpoint: &mut Endpoint, now: Time) -> Result<Option<TransferId>, Error> {
        let Some((plan, remote)) = &self.plan else { return Ok(None) };
        let link = remote.link(endpoint, now)?;
        endpoint.transfer(link, *plan).map(Some)
    }

    /// Takes the memory back, with the transfer's result or the reason for giving it up.
    pub fn finish<E: From<Error>>(self, result: Result<(), E>) -> Result<M, MemoryError<M, E>> {
        let mut lent = self.lent;
        if let Err(error) = result {
            return Err(MemoryError::with_lent(error, lent));
        }
        lent.keep_writes();
        lent.take_back().map(|(memory, _)| memory).map_err(|lent| {
            MemoryError::with_lent(
                Error::new(ErrorKind::Busy, "the transfer has not ended").into(),
                lent,
            )
        })
    }
}

impl<M: Memory> fmt::Debug for Transfer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("remote", &self.plan.as_ref().map(|(_, remote)| remote))
            .finish_non_exhaustive()
    }
}
