//! The only ways to the bytes of an exposure: a brief lock, or a hold for a device.

use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::private_slot::PrivateSlot;
use super::{Access, Domain, Key, Place, Push, Region, Registration, SlotIndex, Span};
use crate::error::Fault;
use crate::sys::{are_backed, backed_len};

/// Shorter pieces are filled several at a time, by way of a copy.
const SHORT_PIECE: usize = 8 << 10;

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
    /// The push that writes, once it has [said so](Locked::join_push).
    push: Option<Arc<Push>>,
}

/// Keeps memory from being taken back while a device writes to it.
pub(crate) struct Hold {
    domain: Domain,
    slot: SlotIndex,
    bytes: NonNull<[u8]>,
    registration: Option<Arc<Registration>>,
    /// With a clone of its `in_flight`.
    push: Option<(Arc<Push>, Arc<()>)>,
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
        Ok(Locked { domain: self, private, place, len, intent, push: None })
    }

    pub(super) fn live(&self, key: Key) -> Option<MutexGuard<'_, PrivateSlot>> {
        let private = self.inner.table.get(key.slot)?.1.lock();
        (key.generation != 0 && private.generation == key.generation).then_some(private)
    }
}

impl Locked<'_> {
    /// What to offer [`Locked::scatter`] at a time.
    pub const SCATTERED_STEP: usize = 32 << 10;

    /// Each contiguous piece of `len` bytes at `skip` into the range, and the span that it lies in.
    fn raw(&self, skip: u64, len: u64) -> impl Iterator<Item = (NonNull<[u8]>, &Span)> {
        let from = self.place.offset + skip.min(self.len);
        let to = from + len.min(self.len.saturating_sub(skip));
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

    fn is_backed(&self, len: u64, count: usize) -> bool {
        let files = self.raw(0, len).take(count).filter(|(_, span)| span.may_be_file);
        are_backed(files.map(|(bytes, _)| bytes))
    }

    /// Fails if touching one of the first `count` pieces would raise SIGBUS.
    pub fn check_backed(self, count: usize) -> Result<Self, Fault> {
        if self.is_backed(self.len, count) { Ok(self) } else { Err(Fault::Truncated) }
    }

    /// The range, one contiguous piece at a time.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: whoever exposed the spans keeps them valid and leaves them alone until they are
        // revoked, which needs the lock that `self` holds.
        self.raw(0, self.len).map(|(bytes, _)| unsafe { bytes.as_ref() })
    }

    /// Copies the range to the start of `into`.
    pub fn gather(&self, mut into: &mut [u8]) -> Result<(), Fault> {
        if !self.is_backed(self.len, usize::MAX) {
            return Err(Fault::Truncated);
        }
        for piece in self.pieces() {
            into.split_off_mut(..piece.len()).expect("the range fits").copy_from_slice(piece);
        }
        Ok(())
    }

    /// Copies `bytes` to the start of the range, which they must fit, and moves past them.
    pub fn scatter(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        assert!(self.intent != Intent::Read && bytes.len() as u64 <= self.len);
        if !self.is_backed(bytes.len() as u64, usize::MAX) {
            return Err(Fault::Truncated);
        }
        let mut rest = bytes;
        for (mut piece, _) in self.raw(0, bytes.len() as u64) {
            let part = rest.split_off(..piece.len()).expect("the pieces add up");
            // SAFETY: as in `first_mut`.
            unsafe { piece.as_mut() }.copy_from_slice(part);
        }
        self.wrote(bytes.len());
        Ok(())
    }

    /// Whether the first piece is too short to be worth a step of its own.
    #[inline]
    pub fn is_scattered(&self) -> bool {
        self.private.pieces.len() > 1
            && (self.writable_at(0).len() as u64) < self.len.min(SHORT_PIECE as u64)
    }

    fn writable_at(&self, skip: u64) -> NonNull<[u8]> {
        assert_ne!(self.intent, Intent::Read);
        self.raw(skip, self.len).next().map_or(NonNull::from(&mut []), |(bytes, _)| bytes)
    }

    /// The first contiguous piece of the range. Follow a write with [`Locked::wrote`].
    pub fn first_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `pieces`; and for this intent `Domain::lock` found the exposure writable.
        unsafe { self.writable_at(0).as_mut() }
    }

    /// Records a write at the start of the range, and moves past it.
    pub fn wrote(&mut self, len: usize) {
        self.record_write(0, len);
        self.place.offset += len as u64;
        self.len -= len as u64;
    }

    fn record_write(&mut self, skip: u64, len: usize) {
        if len == 0 {
            return;
        }
        let (start, PrivateSlot { written, damage, .. }) =
            (self.place.offset + skip, &mut *self.private);
        *written = match written.is_empty() {
            true => start..start + len as u64,
            false => written.start.min(start)..written.end.max(start + len as u64),
        };
        self.push.iter().for_each(|push| damage.on_write(push));
    }

    /// Its writes belong to `push`, which is begun on this range if there is none yet.
    pub fn join_push(&mut self, push: &mut Option<Arc<Push>>) {
        let begin = || self.private.damage.begin(self.place.offset..self.place.offset + self.len);
        self.push = Some(Arc::clone(push.get_or_insert_with(begin)));
    }

    pub fn end_push(&mut self, push: &Arc<Push>) {
        self.private.damage.on_success(push);
    }

    /// How many contiguous bytes a device could be lent, `skip` into the range, and their
    /// registration with it. Borrowed memory never is.
    pub fn holdable(&self, skip: u64) -> (usize, Option<&Region>) {
        let piece = self.raw(skip, self.len).next().filter(|_| self.private.may_be_held);
        piece.map_or((0, None), |(bytes, span)| (bytes.len(), span.region()))
    }

    /// Lends a device up to `limit` of those bytes.
    pub fn hold(&mut self, skip: u64, limit: usize) -> Option<Hold> {
        let len = Some(self.holdable(skip).0.min(limit)).filter(|len| *len > 0)?;
        let bytes = NonNull::slice_from_raw_parts(self.writable_at(skip).cast(), len);
        let registration = self.raw(skip, self.len).next()?.1.registration.clone();
        self.record_write(skip, len);
        self.private.holds += 1;
        let (domain, slot) = (self.domain.clone(), self.place.key.slot);
        let push = self.push.as_ref().map(|push| (Arc::clone(push), Arc::clone(&push.in_flight)));
        Some(Hold { domain, slot, bytes, registration, push })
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
        let mut private = self.domain.inner.table.allocated(self.slot).1.lock();
        self.push.iter().for_each(|(push, _)| private.damage.on_write(push));
        // SAFETY: the memory is not released while it is held, and the lock keeps others out.
        write(&mut unsafe { self.bytes.as_mut() }[..backed_len(self.bytes)]);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // The span still has it, and is dropped where that can take its time.
        self.registration = None;
        let mut private = self.domain.inner.table.allocated(self.slot).1.lock();
        // The device may have written just now, over what another push began later.
        self.push.iter().for_each(|(push, _)| private.damage.on_write(push));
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
