//! The only ways to the bytes of an exposure: a brief lock, or a hold for a device.

use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::private_slot::PrivateSlot;
use super::{Access, Domain, Key, Place, Region, Registration, SlotIndex, Span};
use crate::error::Fault;
use crate::sys::backed_len;

/// What an access is for, which decides whether the exposure allows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    Read,
    /// Writing for a peer's push.
    Push,
    /// Writing for this endpoint's own pull.
    Pull,
}

/// A checked range of a live exposure, which cannot be revoked meanwhile.
pub(crate) struct Locked<'a> {
    domain: &'a Domain,
    private: MutexGuard<'a, PrivateSlot>,
    place: Place,
    len: u64,
    intent: Intent,
}

/// Keeps memory from being taken back while a device writes to it.
pub(crate) struct Hold {
    domain: Domain,
    slot: SlotIndex,
    bytes: NonNull<[u8]>,
    registration: Option<Arc<Registration>>,
}

// SAFETY: the bytes belong to the slot, not to a thread, and are accessed under the slot's lock.
unsafe impl Send for Hold {}

impl Domain {
    /// Checks an access that may have come from a peer.
    pub(crate) fn lock(&self, place: Place, len: u64, intent: Intent) -> Result<Locked<'_>, Fault> {
        let private = self.live(place.key).ok_or(Fault::Revoked)?;
        match (intent, private.access) {
            (Intent::Read, Access::Landing) => return Err(Fault::NotReadable),
            (Intent::Push, Access::Landing) | (Intent::Push | Intent::Pull, Access::Read) => {
                return Err(Fault::NotWritable);
            }
            _ => {}
        }
        if place.offset.checked_add(len).is_none_or(|end| end > private.len) {
            return Err(Fault::OutOfRange);
        }
        Ok(Locked { domain: self, private, place, len, intent })
    }

    fn live(&self, key: Key) -> Option<MutexGuard<'_, PrivateSlot>> {
        let private = self.inner.table.get(key.slot)?.1.lock();
        (key.generation != 0 && private.generation == key.generation).then_some(private)
    }
}

impl Locked<'_> {
    /// Each contiguous piece of the range, and the span that it lies in.
    fn raw(&self) -> impl Iterator<Item = (NonNull<[u8]>, &Span)> {
        let (from, to) = (self.place.offset, self.place.offset + self.len);
        let pieces = &self.private.pieces;
        let first = pieces.partition_point(|piece| piece.start <= from).saturating_sub(1);
        pieces[first..].iter().take_while(move |piece| piece.start < to).map(move |piece| {
            let skip = from.saturating_sub(piece.start) as usize;
            let end = piece.span.bytes.len().min((to - piece.start) as usize);
            // SAFETY: `Domain::lock` checked the range, so `skip` is within the span.
            let start = unsafe { piece.span.bytes.cast::<u8>().add(skip) };
            (NonNull::slice_from_raw_parts(start, end - skip), &piece.span)
        })
    }

    /// Fails if touching one of the first `count` pieces would raise SIGBUS.
    pub fn check_backed(self, count: usize) -> Result<Self, Fault> {
        let is_truncated = |(bytes, span): (NonNull<[u8]>, &Span)| {
            span.may_be_file && backed_len(bytes) < bytes.len()
        };
        if self.raw().take(count).any(is_truncated) { Err(Fault::Truncated) } else { Ok(self) }
    }

    /// The range, one contiguous piece at a time.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: whoever exposed the spans keeps them valid and leaves them alone until they are
        // revoked, which needs the lock that `self` holds.
        self.raw().map(|(bytes, _)| unsafe { bytes.as_ref() })
    }

    fn first_writable(&self) -> NonNull<[u8]> {
        assert_ne!(self.intent, Intent::Read);
        self.raw().next().map_or(NonNull::from(&mut []), |(bytes, _)| bytes)
    }

    /// The first contiguous piece of the range. Follow a write with [`Locked::wrote`].
    pub fn first_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `pieces`; and for this intent `Domain::lock` found the exposure writable.
        unsafe { self.first_writable().as_mut() }
    }

    /// Records a write at the start of the range, and moves past it.
    pub fn wrote(&mut self, len: usize) {
        let (start, end) = (self.place.offset, self.place.offset + len as u64);
        let written = &mut self.private.written;
        *written = match written.is_empty() {
            true => start..end,
            false => written.start.min(start)..written.end.max(end),
        };
        self.place.offset = end;
        self.len -= len as u64;
    }

    /// Where the rest of the range starts.
    pub fn offset(&self) -> u64 {
        self.place.offset
    }

    /// The exposure counts as damaged from now until the matching [`Locked::end_push`].
    pub fn begin_push(&mut self) {
        self.private.unfinished_pushes += 1;
    }

    pub fn end_push(&mut self) {
        self.private.unfinished_pushes -= 1;
    }

    fn first_span(&self) -> Option<&Span> {
        let pieces = &self.private.pieces;
        pieces
            .get(pieces.partition_point(|piece| piece.start <= self.place.offset).checked_sub(1)?)
            .map(|piece| &piece.span)
    }

    /// The device's registration of the first contiguous piece.
    pub fn region(&self) -> Option<&Region> {
        self.first_span()?.region()
    }

    /// How much a device could be lent. Borrowed memory never is.
    pub fn holdable_len(&self) -> usize {
        if self.private.may_be_held { self.first_writable().len() } else { 0 }
    }

    /// Lends a device up to `limit` contiguous bytes.
    pub fn hold(&mut self, limit: usize) -> Option<Hold> {
        let len = Some(self.holdable_len().min(limit)).filter(|len| *len > 0)?;
        let bytes = NonNull::slice_from_raw_parts(self.first_writable().cast(), len);
        let registration = self.first_span()?.registration.clone();
        self.wrote(len);
        self.private.holds += 1;
        Some(Hold { domain: self.domain.clone(), slot: self.place.key.slot, bytes, registration })
    }
}

impl Hold {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    pub fn region(&self) -> Option<&Region> {
        self.registration.as_ref()?.region()
    }

    /// Lets `write` change the bytes, as the device would: all, unless a file was truncated.
    pub fn write(&mut self, write: impl FnOnce(&mut [u8])) {
        let _private = self.domain.inner.table.allocated(self.slot).1.lock();
        // SAFETY: the memory is not released while it is held, and the lock keeps others out.
        write(&mut unsafe { self.bytes.as_mut() }[..backed_len(self.bytes)]);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // The span still has it, and is dropped where that can take its time.
        self.registration = None;
        let mut private = self.domain.inner.table.allocated(self.slot).1.lock();
        private.holds -= 1;
        if private.holds > 0 || private.generation != 0 {
            return;
        }
        let mut released = std::mem::take(&mut private.keep_alive);
        let pieces = private.is_orphan.then(|| std::mem::take(&mut private.pieces));
        drop(private);
        if let Some(pieces) = pieces {
            self.domain.free_slots(self.slot, &pieces);
            // Registrations go before their memory.
            released.insert(0, Box::new(pieces));
        }
        self.domain.drop_later(released);
    }
}
