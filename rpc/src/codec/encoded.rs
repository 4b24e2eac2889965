//! An encoded value: bytes of its own, and among them long strings that stay where they are.
//!
//! It is one pointer wide, since it is moved a lot. When dropped it goes back to its thread, so that
//! small messages allocate nothing.

use std::cell::Cell;
use std::fmt;

use caloris_bulk::__private::shared;
use caloris_fabric::__private::CatchDrop;

use super::Input;
use super::failure::Failure;
use crate::{Bytes, ErrorKind};

/// A larger vector is freed rather than kept.
const KEPT_CAPACITY: usize = 256 << 10;
/// An engine keeps so many for replies, of up to this size.
const POOLED: usize = 256;
const POOLED_CAPACITY: usize = 16 << 10;
const SMALLEST_GROWTH: usize = 64;

thread_local! {
    static SPARE: Cell<Option<Box<Parts>>> = const { Cell::new(None) };
}

/// The default one is empty, and holds no memory.
#[derive(Default)]
pub(crate) struct Encoded(Option<Box<Parts>>);

#[derive(Default)]
struct Parts {
    pieces: Vec<Bytes>,
    pieces_len: usize,
    /// All that follows the pieces.
    tail: Vec<u8>,
}

/// An encoded value in the making. It fails rather than grow past its limit.
pub(super) struct Output {
    parts: Box<Parts>,
    limit: usize,
}

/// Where an engine keeps the memory for replies, which one thread fills and another may drop.
#[derive(Default)]
pub(crate) struct Spares(Vec<Encoded>);

impl Parts {
    #[inline]
    fn len(&self) -> usize {
        self.pieces_len + self.tail.len()
    }
}

impl Encoded {
    /// An empty one, with this thread's spare memory.
    #[inline]
    fn recycled() -> Self {
        Self(SPARE.try_with(Cell::take).ok().flatten())
    }

    /// A large value that has been pulled.
    pub fn whole(bytes: Bytes) -> Self {
        let parts = Parts { pieces_len: bytes.len(), pieces: vec![bytes], tail: Vec::new() };
        Self(Some(Box::new(parts)))
    }

    #[inline]
    fn parts(&mut self) -> &mut Parts {
        self.0.get_or_insert_default()
    }

    #[inline]
    fn pieces(&self) -> &[Bytes] {
        self.0.as_ref().map_or(&[], |parts| &parts.pieces)
    }

    /// All of it, if it is short.
    #[inline]
    pub fn tail(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |parts| &parts.tail)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |parts| parts.len())
    }

    /// For one that came from [`Encoded::whole`] or [`Spares::copy`].
    #[inline]
    pub fn as_input(&self) -> Input<'_> {
        self.pieces().first().map_or(Input::Borrowed(self.tail()), Input::Shared)
    }

    pub fn into_pieces(mut self) -> Vec<Bytes> {
        let Parts { pieces, tail, .. } = std::mem::take(self.parts());
        pieces.into_iter().chain([tail.into()]).collect()
    }
}

impl Spares {
    #[inline]
    pub fn copy(&mut self, bytes: &[u8]) -> Encoded {
        let mut copy = self.0.pop().unwrap_or_default();
        copy.parts().tail.extend_from_slice(bytes);
        copy
    }

    /// Call it when handing a reply to this thread, which will keep that one instead.
    #[inline]
    pub fn take_from_thread(&mut self) {
        let spare = Encoded::recycled();
        if self.0.len() < POOLED
            && spare.0.as_ref().is_some_and(|parts| parts.tail.capacity() <= POOLED_CAPACITY)
        {
            self.0.push(spare);
        }
    }
}

impl Drop for Encoded {
    #[inline]
    fn drop(&mut self) {
        let is_worth_keeping =
            |parts: &Parts| parts.pieces.is_empty() && parts.tail.capacity() <= KEPT_CAPACITY;
        if let Some(mut parts) = self.0.take_if(|parts| is_worth_keeping(parts)) {
            parts.tail.clear();
            let _ = SPARE.try_with(|spare| spare.set(Some(parts)));
        }
    }
}

impl Output {
    /// An empty one, with this thread's spare memory.
    #[inline(always)]
    pub fn new(limit: usize) -> Self {
        Self { parts: Encoded::recycled().0.take().unwrap_or_default(), limit }
    }

    #[inline(always)]
    pub fn copy(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        let tail = &mut self.parts.tail;
        if tail.capacity() - tail.len() < bytes.len() {
            return self.grow_and_copy(bytes);
        }
        tail.extend_from_slice(bytes);
        Ok(())
    }

    /// Like `copy`, but the bytes can stay in a register.
    #[inline(always)]
    pub fn put<const N: usize>(&mut self, bytes: [u8; N]) -> Result<(), Failure> {
        if self.parts.tail.capacity() - self.parts.tail.len() < N {
            return self.grow_and_copy(&{ bytes });
        }
        self.copy(&bytes)
    }

    #[inline(always)]
    pub fn share_or_copy(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        match shared(bytes) {
            Some(piece) => self.add_piece(piece),
            None => self.copy(bytes),
        }
    }

    /// Writes text behind its length, which is known only afterwards.
    pub fn print(&mut self, text: fmt::Arguments<'_>) -> Result<(), Failure> {
        struct Printer<'a>(&'a mut Output, Option<Failure>);
        impl fmt::Write for Printer<'_> {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                self.1 = self.1.take().or_else(|| self.0.copy(text.as_bytes()).err());
                if self.1.is_some() { Err(fmt::Error) } else { Ok(()) }
            }
        }
        self.put([0; 8])?;
        let start = self.parts.tail.len();
        let mut printer = Printer(self, None);
        let outcome = fmt::write(&mut printer, text).map_err(Failure::mismatch);
        printer.1.map_or(outcome, Err)?;
        let len = (self.parts.tail.len() - start) as u64;
        self.parts.tail[start - 8..start].copy_from_slice(&len.to_le_bytes());
        Ok(())
    }

    /// A copy of all that has been written.
    pub fn to_bytes(&self) -> Result<Bytes, Failure> {
        let mut all = Vec::new();
        reserve(&mut all, self.parts.len())?;
        self.parts.pieces.iter().for_each(|piece| all.extend_from_slice(piece));
        all.extend_from_slice(&self.parts.tail);
        Ok(all.into())
    }

    #[inline(always)]
    pub fn finish(self) -> Result<Encoded, Failure> {
        // Spare memory may have had more room than the limit.
        self.room_after(0)?;
        Ok(Encoded(Some(self.parts)))
    }

    /// How many bytes the limit leaves after so many more.
    #[inline(always)]
    fn room_after(&self, more: usize) -> Result<usize, Failure> {
        let (size, limit) = (self.parts.len() + more, self.limit);
        limit.checked_sub(size).ok_or_else(|| too_large(size, limit))
    }

    /// Doubles the capacity, but not past the limit, so that only this has to check it.
    #[cold]
    #[inline(never)]
    fn grow_and_copy(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        let room = self.room_after(bytes.len())?;
        let tail = &mut self.parts.tail;
        let ahead = tail.len().saturating_sub(bytes.len()).max(SMALLEST_GROWTH);
        reserve(tail, bytes.len() + ahead.min(room))?;
        tail.extend_from_slice(bytes);
        Ok(())
    }

    #[cold]
    fn add_piece(&mut self, piece: Bytes) -> Result<(), Failure> {
        // The engine may be the last to hold it, and its owner may be the user's.
        let piece = Bytes::from(bytes::Bytes::from_owner(CatchDrop::new(piece)));
        self.room_after(piece.len())?;
        let Parts { pieces, pieces_len, tail } = &mut *self.parts;
        *pieces_len += tail.len() + piece.len();
        pieces.extend([std::mem::take(tail).into(), piece]);
        Ok(())
    }
}

#[cold]
fn too_large(size: usize, limit: usize) -> Failure {
    let message =
        format_args!("at {size} bytes or more, it is over the sender's `max_value_bytes`, {limit}");
    Failure::new(ErrorKind::TooLarge, message)
}

fn reserve(bytes: &mut Vec<u8>, more: usize) -> Result<(), Failure> {
    bytes.try_reserve_exact(more).map_err(|_| {
        let size = bytes.len() + more;
        Failure::new(ErrorKind::Exhausted, format_args!("there is no memory for {size} bytes"))
    })
}
