//! Memory together with its exposure, so that the two can only part in the safe order.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use caloris_fabric::__private::backed_len;
use caloris_fabric::{Access, Domain, Error, Exposure, Registration, Span, Writes};
use smallvec::SmallVec;

use super::copy::StagedCopy;
use crate::memory::{Piece, is_backed, is_raw, scatter, sealed, write_range};
use crate::{Bulk, Memory, MemoryError, MemoryMut};

/// Forgetting it leaks the memory, which leaves the exposure valid.
pub(crate) struct MemoryGuard<M: Memory> {
    exposure: Option<Exposure>,
    /// Absent only once taken back.
    memory: Option<M>,
    last_step: Option<LastStep<M>>,
}

/// What taking the memory back involves.
enum LastStep<M> {
    /// Undoing a failed pull, which wrote to `copied` before there was an exposure to tell. With
    /// `on_drop`, dropping it in that domain's process does so too, unless a device holds the memory.
    Wipe { zero: fn(&mut M, Range<u64>), copied: Range<u64>, on_drop: Option<Domain> },
    /// The exposure is that of a copy. If that is writable, the function [scatters](scatter) bytes.
    CopyBack(Box<StagedCopy>, Option<Scatter<M>>),
}

type Scatter<M> = fn(&mut M, u64, &[u8]);

/// The registrations of the first pieces, if they were made ahead.
#[derive(Default)]
pub(crate) struct Registered {
    ahead: std::vec::IntoIter<Option<Arc<Registration>>>,
    /// Pieces without an identity are left unregistered, for the link to stage them.
    is_for_push: bool,
}

impl From<Vec<Option<Arc<Registration>>>> for Registered {
    fn from(registrations: Vec<Option<Arc<Registration>>>) -> Self {
        Self { ahead: registrations.into_iter(), is_for_push: false }
    }
}

/// Whether a device may write to `memory` directly, and so keep it past its revocation. The owner of raw
/// memory has to wait for that, so only a device that needs no peer in order to finish may.
fn may_be_held<M: Memory>(domain: &Domain, memory: &M) -> bool {
    !(M::IS_BORROWED || domain.has_software_device() && is_raw(memory))
}

/// Gathers the spans of some memory, registering each.
struct Spans<'a> {
    bulk: &'a Bulk,
    registered: Registered,
    spans: Result<SmallVec<[Span; 1]>, Error>,
}

impl<'a> Spans<'a> {
    fn new(bulk: &'a Bulk, registered: Registered) -> Self {
        Self { bulk, registered, spans: Ok(SmallVec::new()) }
    }

    fn add(&mut self, piece: Piece<'_>) {
        let Ok(spans) = &mut self.spans else { return };
        let cache = &self.bulk.0.cache;
        let register = || match self.registered.is_for_push {
            true => cache.register_unless_staged(piece),
            false => cache.register(piece),
        };
        match self.registered.ahead.next().map_or_else(register, Ok) {
            Ok(registration) => {
                let arena = self.bulk.0.allocator.arena_of(piece);
                spans.push(
                    Span::new(piece.bytes, arena, registration).may_be_file(piece.may_be_file),
                );
            }
            Err(error) => self.spans = Err(error),
        }
    }
}

impl<M: Memory> MemoryGuard<M> {
    pub fn unexposed(memory: M) -> Self {
        Self { exposure: None, memory: Some(memory), last_step: None }
    }

    pub fn readable(
        bulk: &Bulk,
        memory: M,
        registered: Registered,
    ) -> Result<Self, MemoryError<M>> {
        let mut spans = Spans::new(bulk, registered);
        memory.pieces(&mut |piece| spans.add(piece));
        // SAFETY: the spans are the pieces of `memory`, and only reading is allowed.
        unsafe { Self::expose(spans, memory, Access::Read) }
    }

    pub fn writable(
        bulk: &Bulk,
        mut memory: M,
        registered: Registered,
    ) -> Result<Self, MemoryError<M>>
    where
        M: MemoryMut,
    {
        let mut spans = Spans::new(bulk, registered);
        memory.pieces_mut(&mut |piece| spans.add(piece));
        // SAFETY: the spans are the writable pieces of `memory`.
        unsafe { Self::expose(spans, memory, Access::ReadWrite) }
    }

    pub fn readable_or_copy(bulk: &Bulk, memory: M) -> Result<Self, MemoryError<M>> {
        Self::copied(bulk, memory, None)
            .or_else(|it| Self::readable(bulk, it, Registered::default()))
    }

    pub fn writable_or_copy(bulk: &Bulk, memory: M) -> Result<Self, MemoryError<M>>
    where
        M: MemoryMut,
    {
        Self::copied(bulk, memory, Some(scatter))
            .or_else(|memory| Self::writable(bulk, memory, Registered::default()))
    }

    /// The source of a push. A copy pays only if the push `is_whole` or nearly so.
    pub fn pushed_from(bulk: &Bulk, memory: M, is_whole: bool) -> Result<Self, MemoryError<M>> {
        let registered = Registered { is_for_push: true, ..Registered::default() };
        let copied = if is_whole { Self::copied(bulk, memory, None) } else { Err(memory) };
        copied.or_else(|memory| Self::readable(bulk, memory, registered))
    }

    /// Exposes a copy, for writing too if it can be copied `back`; or else returns the memory.
    fn copied(bulk: &Bulk, memory: M, back: Option<Scatter<M>>) -> Result<Self, M> {
        let access = if back.is_some() { Access::ReadWrite } else { Access::Read };
        let Some(mut copy) = StagedCopy::of(bulk, &memory, access) else { return Err(memory) };
        let mut spans = Spans::new(bulk, Registered::default());
        sealed::Write::pieces_mut(&mut copy.buffer, &mut |piece| spans.add(piece));
        // SAFETY: `Self` lets go of the copy as it does of memory, and reads it only once revoked.
        let Ok(exposure) = spans.spans.and_then(|it| unsafe { bulk.0.domain.expose(it, access) })
        else {
            return Err(memory);
        };
        let last_step = Some(LastStep::CopyBack(copy, back));
        Ok(Self { exposure: Some(exposure), memory: Some(memory), last_step })
    }

    /// # Safety
    /// `spans` must be the pieces of `memory`, from `pieces_mut` unless `access` is `Read`.
    unsafe fn expose(spans: Spans<'_>, memory: M, access: Access) -> Result<Self, MemoryError<M>> {
        let Spans { bulk, spans, registered } = spans;
        drop(registered);
        // SAFETY: the pieces stay put when `memory` moves. `Self` lets go of it only after a
        // successful `revoke` or through `keep_until_released`, and before that lends it out only
        // by shared reference, to an exposure for reading.
        let expose = |spans| unsafe {
            match may_be_held(&bulk.0.domain, &memory) {
                true => bulk.0.domain.expose(spans, access),
                false => bulk.0.domain.expose_all_borrowed(spans, access),
            }
        };
        match spans.and_then(expose) {
            Ok(exposure) => {
                Ok(Self { exposure: Some(exposure), memory: Some(memory), last_step: None })
            }
            Err(error) => Err(MemoryError::new(error, memory)),
        }
    }

    pub fn may_be_held(&self, domain: &Domain) -> bool {
        self.memory.as_ref().is_some_and(|memory| may_be_held(domain, memory))
    }

    pub fn exposure(&self) -> Option<&Exposure> {
        self.exposure.as_ref()
    }

    /// # Safety
    /// It must have come from a constructor for reading.
    pub unsafe fn memory(&self) -> &M {
        self.memory.as_ref().expect("it is taken only by value")
    }

    /// Revokes, and returns the memory and its damage, unless a device holds it.
    #[inline]
    pub fn take_back(mut self) -> Result<(M, Option<Error>), Self> {
        if self.exposure.is_none() && self.last_step.is_none() {
            return Ok((self.memory.take().expect("it is taken only by value"), None));
        }
        self.revoke()
    }

    fn revoke(mut self) -> Result<(M, Option<Error>), Self> {
        let (written, damaged) = match (&self.last_step, &self.exposure) {
            (Some(LastStep::CopyBack(..)), _) => (0..0, self.copy_back()),
            (_, Some(exposure)) => {
                let Some(writes) = exposure.revoke() else { return Err(self) };
                self.exposure = None;
                (writes.extent, writes.damaged_ranges)
            }
            (_, None) => (0..0, Vec::new()),
        };
        self.wipe(written);
        let memory = self.memory.take().expect("it is taken only by value");
        Ok((memory, (!damaged.is_empty()).then(|| Error::damaged(damaged))))
    }

    /// Undoes a failed pull. `written` is what its exposure, which has been revoked, let in.
    fn wipe(&mut self, written: Range<u64>) {
        if let (Some(LastStep::Wipe { zero, copied, .. }), Some(memory)) =
            (&self.last_step, &mut self.memory)
        {
            let ranges = [copied.clone(), written].into_iter().filter(|it| !it.is_empty());
            ranges.for_each(|range| zero(memory, range));
        }
    }

    /// Revokes the exposure of a copy, and brings what was pushed to it to the memory. Returns the damage.
    fn copy_back(&mut self) -> Vec<Range<u64>> {
        let (Some(LastStep::CopyBack(copy, scatter)), Some(exposure), Some(memory)) =
            (&self.last_step, &self.exposure, &mut self.memory)
        else {
            return Vec::new();
        };
        let Writes { extent, damaged_ranges, .. } = exposure.revoke_now();
        if let Some(scatter) = scatter.filter(|_| !extent.is_empty()) {
            if !is_backed(memory) {
                return Vec::from_iter([extent]);
            }
            copy.undamaged(extent, &damaged_ranges, |at, it| scatter(memory, at, it));
        }
        damaged_ranges
    }

    /// Memory that a pull writes to, and has written to `copied` of. Taking it back zeroes all that
    /// was written, unless [`MemoryGuard::keep_writes`] comes first.
    pub fn pulled_into(memory: M, copied: Range<u64>) -> Self
    where
        M: MemoryMut,
    {
        let zero = |memory: &mut M, range| {
            write_range(memory, range, |part| {
                // The pull may have failed because this is a file that was truncated under it.
                let len = backed_len(NonNull::from(&*part));
                part[..len].fill(0);
            })
        };
        Self {
            exposure: None,
            memory: Some(memory),
            last_step: Some(LastStep::Wipe { zero, copied, on_drop: None }),
        }
    }

    /// Extends what a pull has written without an exposure.
    pub fn note_copied_to(&mut self, end: u64) {
        if let Some(LastStep::Wipe { copied, .. }) = &mut self.last_step {
            copied.end = end;
        }
    }

    /// Keeps the memory, which was not exposed so far, until `exposure` has let go of it.
    pub fn set_exposure(&mut self, exposure: Exposure) {
        self.exposure = Some(exposure);
    }

    /// The pull has failed. Memory that can be read after it is dropped is then wiped by that too.
    #[cold]
    pub fn wipe_on_drop(&mut self, domain: Domain) {
        if let (Some(LastStep::Wipe { on_drop, .. }), Some(memory)) =
            (&mut self.last_step, &self.memory)
        {
            let mut outlives = M::IS_BORROWED;
            memory.pieces(&mut |piece| outlives |= piece.may_be_file || piece.is_raw());
            *on_drop = outlives.then_some(domain);
        }
    }

    pub fn keep_writes(&mut self) {
        self.last_step.take_if(|step| matches!(step, LastStep::Wipe { .. }));
    }

    /// Revokes, and is ready once no device holds the memory.
    pub fn poll_released(&self, cx: &mut Context<'_>) -> Poll<()> {
        struct WakeOnDrop(Waker);
        impl Drop for WakeOnDrop {
            fn drop(&mut self) {
                self.0.wake_by_ref();
            }
        }
        match self.exposure.as_ref().filter(|exposure| exposure.revoke().is_none()) {
            Some(exposure) => {
                exposure.keep_until_released(Box::new(WakeOnDrop(cx.waker().clone())));
                Poll::Pending
            }
            None => Poll::Ready(()),
        }
    }

    fn release(&mut self) {
        // The memory may be a file, in which pushes have to arrive although nobody takes it back.
        self.copy_back();
        let exposure = self.exposure.take();
        let written = exposure.as_ref().map_or(Some(0..0), |it| Some(it.revoke()?.extent));
        if let (None, Some(exposure)) = (&written, exposure) {
            // The memory is dropped only once the exposure has let go of its registrations.
            let memory =
                Arc::new(parking_lot::Mutex::new((self.memory.take(), self.last_step.take())));
            exposure.keep_until_released(Box::new(Arc::clone(&memory)));
            drop(exposure);
        } else if let Some(LastStep::Wipe { on_drop: Some(domain), .. }) = &self.last_step
            && !domain.has_forked()
        {
            self.wipe(written.unwrap_or_default());
        }
    }
}

impl<M: Memory> Drop for MemoryGuard<M> {
    #[inline]
    fn drop(&mut self) {
        if self.exposure.is_some() || self.last_step.is_some() {
            self.release();
        }
    }
}
