//! An encoded value: bytes of its own, and among them long strings that stay where they are.
//!
//! It is one pointer wide, since it is moved a lot. When dropped it goes back to its thread, so that
//! small messages allocate nothing.

use std::cell::Cell;
use std::io;

use caloris_bulk::__private::shared;

use super::Input;
use crate::Bytes;

/// A larger vector is freed rather than kept.
const KEPT_CAPACITY: usize = 256 << 10;
/// An engine keeps so many for replies, of up to this size.
const POOLED: usize = 256;
const POOLED_CAPACITY: usize = 16 << 10;

thread_local! {
    static SPARE: Cell<Option<Box<Parts>>> = const { Cell::new(None) };
}

/// The default one is empty, and holds no memory.
#[derive(Default)]
pub(crate) struct Encoded(Option<Box<Parts>>);

#[derive(Default)]
struct Parts {
    pieces: Vec<Bytes>,
    /// All that follows the pieces.
    tail: Vec<u8>,
}

/// Where an engine keeps the memory for replies, which one thread fills and another may drop.
#[derive(Default)]
pub(crate) struct Spares(Vec<Encoded>);

impl Encoded {
    /// An empty one, with this thread's spare memory.
    #[inline]
    pub fn recycled() -> Self {
        Self(SPARE.try_with(Cell::take).ok().flatten())
    }

    /// A large value that has been pulled.
    pub fn whole(bytes: Bytes) -> Self {
        Self(Some(Box::new(Parts { pieces: vec![bytes], tail: Vec::new() })))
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
        self.tail().len() + self.pieces().iter().map(|piece| piece.len()).sum::<usize>()
    }

    /// For one that came from [`Encoded::whole`] or [`Spares::copy`].
    #[inline]
    pub fn as_input(&self) -> Input<'_> {
        self.pieces().first().map_or(Input::Borrowed(self.tail()), Input::Shared)
    }

    pub fn into_pieces(mut self) -> Vec<Bytes> {
        let Parts { pieces, tail } = std::mem::take(self.parts());
        pieces.into_iter().chain([tail.into()]).collect()
    }

    #[cold]
    fn add_piece(&mut self, piece: Bytes) {
        let Parts { pieces, tail } = self.parts();
        pieces.extend([Bytes::copy_from_slice(tail), piece]);
        tail.clear();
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

impl io::Write for Encoded {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline(always)]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        match shared(bytes) {
            Some(piece) => self.add_piece(piece),
            None => self.parts().tail.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
