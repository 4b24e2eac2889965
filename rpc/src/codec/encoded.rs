//! An encoded value: bytes of its own, and among them long strings that stay where they are.

use std::io;

use super::Scratch;
use super::bytes::shared;

pub(crate) struct Encoded {
    /// All that follows the pieces.
    pub tail: Scratch,
    #[expect(clippy::box_collection, reason = "it is rare, and the rest is moved a lot")]
    pieces: Option<Box<Vec<bytes::Bytes>>>,
}

impl Encoded {
    #[inline]
    pub fn new() -> Self {
        Self { tail: Scratch::take(), pieces: None }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.tail.len()
            + self.pieces.as_ref().map_or(0, |pieces| pieces.iter().map(bytes::Bytes::len).sum())
    }

    pub fn into_pieces(self) -> Vec<bytes::Bytes> {
        let mut pieces = self.pieces.map_or_else(Vec::new, |pieces| *pieces);
        pieces.push(self.tail.into_vec().into());
        pieces
    }

    #[cold]
    fn add_piece(&mut self, piece: bytes::Bytes) {
        self.pieces
            .get_or_insert_default()
            .extend([bytes::Bytes::copy_from_slice(&self.tail), piece]);
        self.tail.clear();
    }
}

impl io::Write for Encoded {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        match shared(bytes) {
            Some(piece) => self.add_piece(piece),
            None => self.tail.extend_from_slice(bytes),
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
