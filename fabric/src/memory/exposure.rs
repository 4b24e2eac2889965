//! Exposing memory and revoking it.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::private_slot::{Piece, PrivateSlot};
use super::{Access, Domain, Hint, Key, Segment, SlotIndex, Span};
use crate::{CatchDrop, Error, Time};

/// Memory that peers may reach by its [`Key`]. Dropping it revokes the key.
#[derive(Debug)]
pub struct Exposure {
    domain: Domain,
    key: Key,
    len: u64,
}

/// What transfers did to an exposure.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Writes {
    /// A range that covers every byte written.
    pub extent: Range<u64>,
    /// Whether a peer's push wrote something and did not succeed.
    pub damaged: bool,
    /// The ranges of those pushes, in order, less what later pushes have mended.
    pub damaged_ranges: Vec<Range<u64>>,
}

impl Writes {
    #[inline]
    fn of(slot: &PrivateSlot) -> Self {
        let damaged_ranges = slot.damage.ranges();
        Self { extent: slot.written.clone(), damaged: !damaged_ranges.is_empty(), damaged_ranges }
    }
}

impl Domain {
    /// Exposes `spans` as one range of bytes. Does not block.
    ///
    /// # Safety
    /// Until [`Exposure::revoke`] returns `Some`, or else until what was given to
    /// [`Exposure::keep_until_released`] is dropped, the spans must stay allocated and initialised,
    /// and nothing else may write to them. Unless `access` is [`Access::Read`], they must be
    /// writable and disjoint, and nothing else may read them. A span's registration must be this
    /// domain's, and cover it.
    pub unsafe fn expose(
        &self,
        spans: impl IntoIterator<Item = Span>,
        access: Access,
    ) -> Result<Exposure, Error> {
        self.fill_slot(spans, access, true)
    }

    /// Exposes memory that no device may hold, so that revoking it always succeeds at once.
    ///
    /// # Safety
    /// As for [`Domain::expose`], until the exposure is revoked or dropped.
    pub unsafe fn expose_borrowed(&self, span: Span, access: Access) -> Result<Exposure, Error> {
        self.fill_slot([span], access, false)
    }

    /// # Safety
    /// As for [`Domain::expose_borrowed`].
    #[doc(hidden)]
    pub unsafe fn expose_all_borrowed(
        &self,
        spans: impl IntoIterator<Item = Span>,
        access: Access,
    ) -> Result<Exposure, Error> {
        self.fill_slot(spans, access, false)
    }

    fn fill_slot(
        &self,
        spans: impl IntoIterator<Item = Span>,
        access: Access,
        may_be_held: bool,
    ) -> Result<Exposure, Error> {
        let table = &self.inner.table;
        let (head, generation) = self.allocate_slot()?;
        let (mut pieces, mut len) = (SmallVec::<[Piece; 1]>::new(), 0);
        for span in spans.into_iter().filter(|span| !span.bytes.is_empty()) {
            let slot = match pieces.is_empty() {
                true => head,
                false => self.allocate_slot().inspect_err(|_| self.free_slots(head, &pieces))?.0,
            };
            let start = len;
            len += span.bytes.len() as u64;
            pieces.push(Piece { start, span, slot });
        }
        if access != Access::Landing {
            for (index, piece) in pieces.iter().enumerate() {
                let next = pieces.get(index + 1).map(|next| next.slot);
                table.allocated(piece.slot).0.describe(self.segment(&piece.span, next));
            }
        }
        let (public, private) = table.allocated(head);
        let mut private = private.lock();
        *private = PrivateSlot { access, len, pieces, may_be_held, ..PrivateSlot::default() };
        // Checked under the slot's lock, so that `revoke_all` cannot miss the exposure.
        if !self.inner.is_closed.load(SeqCst) {
            private.generation = generation;
            public.publish(generation, access, len);
        }
        Ok(Exposure { domain: self.clone(), key: Key { slot: head, generation }, len })
    }

    fn segment(&self, span: &Span, next: Option<SlotIndex>) -> Segment {
        let arena = span.arena.as_ref().and_then(|arena| {
            let offset = span.address().checked_sub(arena.address())?;
            Some((self.share(arena)?, offset as u64))
        });
        Segment {
            address: span.address() as u64,
            len: span.bytes.len() as u64,
            arena,
            device: span.region().and_then(|region| region.key_at(span.address())),
            next,
        }
    }

    /// The time in nanoseconds, as hints give it.
    pub(crate) fn hint_clock(&self) -> u64 {
        self.inner.epoch.wrapping_add(Time::now().as_nanos())
    }

    #[inline]
    pub(crate) fn hint(&self, key: Key) -> Option<Hint> {
        let device = self.inner.device.as_ref()?;
        let (made_at, private) = (self.hint_clock(), self.live(key)?);
        let key_of = |piece: &Piece| piece.span.region()?.key_at(piece.span.address());
        let at = match &private.pieces[..] {
            // No reader looks at the slot of so few bytes.
            _ if private.len < device.min_len() as u64 => return None,
            pieces if pieces.iter().all(|piece| key_of(piece).is_none()) => None,
            [only] if only.span.region()?.try_promise() => key_of(only),
            _ => return None,
        };
        Some(Hint { at, len: private.len, made_at, is_ordered: device.orders_reads() })
    }

    pub(super) fn free_slots(&self, head: SlotIndex, pieces: &[Piece]) {
        pieces.iter().skip(1).for_each(|piece| self.inner.table.free(piece.slot));
        self.inner.table.free(head);
    }

    /// Tells where each span starts that is exposed or that a device holds, and whether it is revoked.
    #[doc(hidden)]
    pub fn visit_exposed(&self, mut visit: impl FnMut(usize, bool)) {
        for (_, private) in (0..).map_while(|slot| self.inner.table.get(SlotIndex(slot))) {
            let private = private.lock();
            let is_revoked = private.generation == 0;
            if !is_revoked || private.holds > 0 {
                private.pieces.iter().for_each(|piece| visit(piece.span.address(), is_revoked));
            }
        }
    }

    /// Revokes every exposure, now and to come.
    pub(crate) fn revoke_all(&self) {
        self.inner.is_closed.store(true, SeqCst);
        for (public, private) in (0..).map_while(|slot| self.inner.table.get(SlotIndex(slot))) {
            let mut private = private.lock();
            private.generation = 0;
            public.withdraw();
        }
    }
}

impl Exposure {
    /// The name that peers use.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The length of all spans together.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Refuses every further access, and tells what was written.
    ///
    /// Never waits for a peer. Returns `None` while a device may still write to the memory; it can
    /// be called again.
    pub fn revoke(&self) -> Option<Writes> {
        let private = self.withdraw();
        (private.holds == 0).then(|| Writes::of(&private))
    }

    /// Revokes, and tells what was written even if a device may still write to the damaged ranges.
    /// In a forked child, which lacks library buffers, nothing was.
    #[doc(hidden)]
    pub fn revoke_now(&self) -> Writes {
        let writes = Writes::of(&self.withdraw());
        if self.domain.has_forked() { Writes { extent: 0..0, ..writes } } else { writes }
    }

    /// Bytes for a descriptor, with which a peer's device can read it sooner.
    #[doc(hidden)]
    #[inline]
    pub fn hint(&self) -> Option<Vec<u8>> {
        let (hint, mut bytes) = (self.domain.hint(self.key)?, Vec::with_capacity(34));
        hint.encode(&mut bytes);
        Some(bytes)
    }

    /// Revokes, and drops `thing` as soon as no device holds the memory, which may be now.
    pub fn keep_until_released(&self, thing: Box<dyn Send>) {
        let mut private = self.withdraw();
        if private.holds > 0 {
            private.keep_alive.push(Box::new(CatchDrop::new(thing)));
        }
    }

    fn withdraw(&self) -> MutexGuard<'_, PrivateSlot> {
        let (public, private) = self.domain.inner.table.allocated(self.key.slot);
        let mut private = private.lock();
        // A forked child lacks the public half of the table.
        if std::mem::take(&mut private.generation) != 0 && !self.domain.has_forked() {
            public.withdraw();
        }
        private
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        let mut private = self.withdraw();
        private.is_orphan = true;
        if private.holds == 0 {
            let pieces = std::mem::take(&mut private.pieces);
            drop(private);
            self.domain.free_slots(self.key.slot, &pieces);
        }
    }
}
