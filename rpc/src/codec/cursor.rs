//! The bytes that are left to decode.
//!
//! bincode's own reader keeps them to itself. This one is shared with the [guard](super::guard),
//! which takes a whole vector of numbers at once.

use std::cell::Cell;
use std::io;

use bincode::{BincodeRead, ErrorKind, Result};
use serde::de::Visitor;

pub(super) struct Cursor<'de>(Cell<&'de [u8]>);

impl<'de> Cursor<'de> {
    #[inline]
    pub fn new(bytes: &'de [u8]) -> Self {
        Self(Cell::new(bytes))
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.get().is_empty()
    }

    /// Moves past the next `len` bytes, if there are so many.
    #[inline]
    pub fn next(&self, len: usize) -> Option<&'de [u8]> {
        let (next, rest) = self.0.get().split_at_checked(len)?;
        self.0.set(rest);
        Some(next)
    }

    #[inline]
    fn expect(&self, len: usize) -> io::Result<&'de [u8]> {
        self.next(len).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }
}

impl io::Read for &Cursor<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let len = into.len().min(self.0.get().len());
        self.read_exact(&mut into[..len]).map(|()| len)
    }

    #[inline]
    fn read_exact(&mut self, into: &mut [u8]) -> io::Result<()> {
        self.expect(into.len()).map(|bytes| into.copy_from_slice(bytes))
    }
}

impl<'de> BincodeRead<'de> for &Cursor<'de> {
    #[inline]
    fn forward_read_str<V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Result<V::Value> {
        let text = str::from_utf8(self.expect(len)?).map_err(ErrorKind::InvalidUtf8Encoding)?;
        visitor.visit_borrowed_str(text)
    }

    #[inline]
    fn get_byte_buffer(&mut self, len: usize) -> Result<Vec<u8>> {
        Ok(self.expect(len)?.to_vec())
    }

    #[inline]
    fn forward_read_bytes<V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_bytes(self.expect(len)?)
    }
}
