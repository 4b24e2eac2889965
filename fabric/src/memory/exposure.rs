//! Exposing memory and revoking it.

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::{Access, Domain, Key, Segment, SlotIndex, Span};
use crate::{CatchDrop, Error};

/// The half of a slot that only the owner sees. Its lock is held for each bounded access to the
/// memory, so whoever revokes under it knows that none is under way.
#[derive(Default)]
pub(super) struct State {
    /// Zero once revoked.
    pub generation: u64,
    pub access: Access,
    pub len: u64,
    pub pieces: SmallVec<[Piece; 1]>,
    pub may_be_held: bool,
    /// Pushes that have written something and not succeeded.
    pub unfinished_pushes: u64,
    pub written: Range<u64>,
    /// Device operations that may still write to the memory.
    pub holds: usize,
    /// Dropped when the last hold ends.
    pub parked: Vec<Box<dyn Send>>,
    /// The [`Exposure`] is gone, so the last hold frees the slot.
    pub is_orphan: bool,
}

pub(super) struct Piece {
    /// Its offset in the exposure.
    pub start: u64,
    pub span: Span,
    /// The slot that describes it to peers. The first piece has the exposure's own.
    slot: SlotIndex,
}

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
    #[inline]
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

    #[inline]
    fn fill_slot(
        &self,
        spans: impl IntoIterator<Item = Span>,
        access: Access,
        may_be_held: bool,
    ) -> Result<Exposure, Error> {
        let table = &self.inner.table;
        let (head, generation) = self.take_slot()?;
        let (mut pieces, mut len) = (SmallVec::<[Piece; 1]>::new(), 0);
        for span in spans.into_iter().filter(|span| !span.bytes.is_empty()) {
            let slot = match pieces.is_empty() {
                true => head,
                false => self.take_slot().inspect_err(|_| self.free_slots(head, &pieces))?.0,
            };
            let start = len;
            len += span.bytes.len() as u64;
            pieces.push(Piece { start, span, slot });
        }
        if access != Access::Landing {
            for (index, piece) in pieces.iter().enumerate() {
                let next = pieces.get(index + 1).map(|next| next.slot);
                table.own(piece.slot).0.describe(self.segment(&piece.span, next));
            }
        }
        let (public, state) = table.own(head);
        let mut state = state.lock();
        *state = State { access, len, pieces, may_be_held, ..State::default() };
        // Checked under the slot's lock, so that `revoke_all` cannot miss the exposure.
        if !self.inner.is_closed.load(SeqCst) {
            state.generation = generation;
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
            device: span.region().and_then(|region| region.remote(span.address())),
            next,
        }
    }

    pub(super) fn free_slots(&self, head: SlotIndex, pieces: &[Piece]) {
        pieces.iter().skip(1).for_each(|piece| self.inner.table.give_back(piece.slot));
        self.inner.table.give_back(head);
    }

    /// Revokes every exposure, now and to come.
    pub(crate) fn revoke_all(&self) {
        self.inner.is_closed.store(true, SeqCst);
        for (public, state) in (0..).map_while(|slot| self.inner.table.get(SlotIndex(slot))) {
            let mut state = state.lock();
            state.generation = 0;
            public.withdraw();
        }
    }
}

impl Exposure {
    /// The name that peers use.
    #[inline]
    pub fn key(&self) -> Key {
        self.key
    }

    /// The length of all spans together.
    #[inline]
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
    #[inline]
    pub fn revoke(&self) -> Option<Writes> {
        let state = self.withdraw();
        let damaged = state.unfinished_pushes > 0;
        (state.holds == 0).then(|| Writes { extent: state.written.clone(), damaged })
    }

    /// Revokes, and drops `thing` as soon as no device holds the memory, which may be now.
    pub fn keep_until_released(&self, thing: Box<dyn Send>) {
        let mut state = self.withdraw();
        if state.holds > 0 {
            state.parked.push(Box::new(CatchDrop::new(thing)));
        }
    }

    #[inline]
    fn withdraw(&self) -> MutexGuard<'_, State> {
        let (public, state) = self.domain.inner.table.own(self.key.slot);
        let mut state = state.lock();
        // A forked child lacks the public half of the table.
        if std::mem::take(&mut state.generation) != 0 && !self.domain.has_forked() {
            public.withdraw();
        }
        state
    }
}

impl Drop for Exposure {
    #[inline]
    fn drop(&mut self) {
        let mut state = self.withdraw();
        state.is_orphan = true;
        if state.holds == 0 {
            let pieces = std::mem::take(&mut state.pieces);
            drop(state);
            self.domain.free_slots(self.key.slot, &pieces);
        }
    }
}
