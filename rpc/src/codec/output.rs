//! A payload in the making: bytes of its own, and among them long strings that stay where they are.

use std::fmt;

use caloris_bulk::__private::shared;
use caloris_fabric::__private::CatchDrop;

use super::failure::Failure;
use crate::wire::{Parts, Payload};
use crate::{Bytes, ErrorKind};

const SMALLEST_GROWTH: usize = 64;

/// It fails rather than grow past its limit.
pub(super) struct Output {
    parts: Box<Parts>,
    limit: usize,
}

impl Output {
    /// An empty one, with this thread's spare memory.
    #[inline(always)]
    pub fn new(limit: usize) -> Self {
        Self { parts: Parts::recycled(), limit }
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
    pub fn finish(self) -> Result<Payload, Failure> {
        // Spare memory may have had more room than the limit.
        self.room_after(0)?;
        Ok(Payload::of(self.parts))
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
