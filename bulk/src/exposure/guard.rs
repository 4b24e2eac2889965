//! Memory together with its exposure, so that the two can only part in the safe order.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use caloris_fabric::__private::backed_len;
use caloris_fabric::{Access, Error, Exposure, Registration, Span};
use smallvec::SmallVec;

use crate::memory::{Piece, write_range};
use crate::{Bulk, Memory, MemoryError, MemoryMut};

/// Forgetting it leaks the memory, which leaves the exposure valid.
pub(crate) struct MemoryGuard<M: Memory> {
    exposure: Option<Exposure>,
    /// Absent only once taken back.
    memory: Option<M>,
    wipe: Option<Wipe<M>>,
}

/// Undoes a failed pull.
struct Wipe<M> {
    zero: fn(&mut M, Range<u64>),
    /// What was written before there was an exposure to tell.
    copied: Range<u64>,
}

/// The registrations of the first pieces, if they were made ahead.
#[derive(Default)]
pub(crate) struct Registered(std::vec::IntoIter<Option<Arc<Registration>>>);

impl From<Vec<Option<Arc<Registration>>>> for Registered {
    fn from(registrations: Vec<Option<Arc<Registration>>>) -> Self {
        Self(registrations.into_iter())
    }
}

/// Gathers the spans of some memory, registering each.
pub(super) struct Spans<'a> {
    bulk: &'a Bulk,
    registered: Registered,
    pub spans: Result<SmallVec<[Span; 1]>, Error>,
}

impl<'a> Spans<'a> {
    pub fn new(bulk: &'a Bulk, registered: Registered) -> Self {
        Self { bulk, registered, spans: Ok(SmallVec::new()) }
    }

    pub fn add(&mut self, piece: Piece<'_>) {
        let Ok(spans) = &mut self.spans else { return };
        match self.registered.0.next().map_or_else(|| self.bulk.0.cache.register(piece), Ok) {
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
        Self { exposure: None, memory: Some(memory), wipe: None }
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

    /// # Safety
    /// `spans` must be the pieces of `memory`, from `pieces_mut` unless `access` is `Read`.
    unsafe fn expose(spans: Spans<'_>, memory: M, access: Access) -> Result<Self, MemoryError<M>> {
        let Spans { bulk, spans, registered } = spans;
        drop(registered);
        // SAFETY: the pieces stay put when `memory` moves. `Self` lets go of it only after a
        // successful `revoke` or through `keep_until_released`, and before that lends it out only
        // by shared reference, to an exposure for reading.
        match spans.and_then(|spans| unsafe { bulk.0.domain.expose(spans, access) }) {
            Ok(exposure) => Ok(Self { exposure: Some(exposure), memory: Some(memory), wipe: None }),
            Err(error) => Err(MemoryError::new(error, memory)),
        }
    }

    pub fn exposure(&self) -> Option<&Exposure> {
        self.exposure.as_ref()
    }

    /// # Safety
    /// It must have come from [`MemoryGuard::readable`].
    pub unsafe fn memory(&self) -> &M {
        self.memory.as_ref().expect("it is taken only by value")
    }

    /// Revokes, and returns the memory and whether it is damaged, unless a device holds it.
    #[inline]
    pub fn take_back(mut self) -> Result<(M, bool), Self> {
        let writes = match self.exposure.as_ref().map(Exposure::revoke) {
            Some(None) => return Err(self),
            writes => writes.flatten(),
        };
        self.exposure = None;
        let mut memory = self.memory.take().expect("it is taken only by value");
        let damaged = writes.as_ref().is_some_and(|writes| writes.damaged);
        if let Some(Wipe { zero, copied }) = self.wipe.take() {
            let written = [copied].into_iter().chain(writes.map(|writes| writes.extent));
            written.filter(|range| !range.is_empty()).for_each(|range| zero(&mut memory, range));
        }
        Ok((memory, damaged))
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
        Self { exposure: None, memory: Some(memory), wipe: Some(Wipe { zero, copied }) }
    }

    /// Extends what a pull has written without an exposure.
    pub fn note_copied_to(&mut self, end: u64) {
        self.wipe.iter_mut().for_each(|wipe| wipe.copied.end = end);
    }

    /// Keeps the memory, which was not exposed so far, until `exposure` has let go of it.
    pub fn set_exposure(&mut self, exposure: Exposure) {
        self.exposure = Some(exposure);
    }

    pub fn keep_writes(&mut self) {
        self.wipe = None;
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
}

impl<M: Memory> Drop for MemoryGuard<M> {
    #[inline]
    fn drop(&mut self) {
        if let Some(exposure) = self.exposure.take().filter(|exposure| exposure.revoke().is_none())
        {
            // The memory is dropped only once the exposure has let go of its registrations.
            let memory = Arc::new(parking_lot::Mutex::new(self.memory.take()));
            exposure.keep_until_released(Box::new(Arc::clone(&memory)));
            drop(exposure);
        }
    }
}
