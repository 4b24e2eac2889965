//! Arguments and replies as bytes, on their way out and on their way in.

use std::cell::Cell;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use caloris_fabric::__private::CatchDrop;
use smallvec::SmallVec;

use super::{MAX_INLINE, PeerShape};
use crate::Bytes;

/// A larger vector is freed rather than kept.
const KEPT_CAPACITY: usize = 256 << 10;

thread_local! {
    /// The memory of this thread's last payload, so that small messages allocate nothing.
    static SPARE: Cell<Option<Box<Parts>>> = const { Cell::new(None) };
}

/// The bytes of arguments or of a reply, ready to be sent. The default one is empty.
///
/// A slice is copied into it. So is a [`Bytes`] or a `Vec<u8>` of up to 64 KiB; a longer one is
/// pulled by its receiver from where it lies.
#[derive(Default)]
pub struct Payload(Option<Box<Parts>>);

#[derive(Default)]
pub(crate) struct Parts {
    /// Empty unless the whole is longer than [`MAX_INLINE`].
    pub pieces: Vec<Bytes>,
    pub pieces_len: usize,
    /// All that follows the pieces.
    pub tail: Vec<u8>,
}

/// A copy of a message's payload. The shortest need no allocation.
pub(crate) type SmallBytes = SmallVec<[u8; SHORT]>;
const SHORT: usize = 32;

/// A value that has arrived, and outlasts the poll that brought it.
#[derive(Clone)]
pub(crate) enum Received {
    Copied(SmallBytes),
    Pulled(Bytes),
}

/// Arguments that outlast the poll that brought them.
#[derive(Clone)]
pub(crate) struct Kept {
    pub value: Received,
    /// The shape that they are written in, unless that is this side's own.
    pub shape: Option<Arc<PeerShape>>,
}

/// A view of arguments that have arrived.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Borrowed(&'a [u8]),
    Kept(&'a Kept),
}

impl Parts {
    /// Empty ones, with this thread's spare memory.
    #[inline]
    pub fn recycled() -> Box<Self> {
        SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.pieces_len + self.tail.len()
    }
}

impl Payload {
    pub(crate) fn of(parts: Box<Parts>) -> Self {
        Self(Some(parts))
    }

    /// All of it, if it is no longer than [`MAX_INLINE`].
    pub(crate) fn tail(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |parts| &parts.tail)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |parts| parts.len())
    }

    /// What follows its long pieces.
    pub(crate) fn tail_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0.get_or_insert_with(Parts::recycled).tail
    }

    /// Adds all of it to `bytes`.
    #[inline]
    pub(crate) fn copy_to(&self, bytes: &mut Vec<u8>) {
        let pieces = self.0.iter().flat_map(|parts| &parts.pieces);
        pieces.for_each(|piece| bytes.extend_from_slice(piece));
        bytes.extend_from_slice(self.tail());
    }

    /// Another with the same bytes. It shares what is long.
    pub(crate) fn duplicate(&mut self) -> Self {
        let Some(Parts { pieces, pieces_len, tail }) = self.0.as_deref_mut() else {
            return Self::default();
        };
        if tail.len() > MAX_INLINE {
            *pieces_len += tail.len();
            pieces.push(std::mem::take(tail).into());
        }
        let mut copy = Parts::recycled();
        (copy.pieces, copy.pieces_len) = (pieces.clone(), *pieces_len);
        copy.tail.extend_from_slice(tail);
        Self::of(copy)
    }

    pub(crate) fn into_pieces(mut self) -> Vec<Bytes> {
        let Parts { pieces, tail, .. } = *self.0.take().unwrap_or_default();
        pieces.into_iter().chain([tail.into()]).collect()
    }
}

impl From<&[u8]> for Payload {
    fn from(bytes: &[u8]) -> Self {
        let mut parts = Parts::recycled();
        parts.tail.extend_from_slice(bytes);
        Self::of(parts)
    }
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        if bytes.len() <= MAX_INLINE {
            return Self::from(&bytes[..]);
        }
        // The engine may be the last to hold it, and its owner may be the user's.
        let piece = Bytes::from(bytes::Bytes::from_owner(CatchDrop::new(bytes)));
        Self::of(Box::new(Parts { pieces_len: piece.len(), pieces: vec![piece], tail: Vec::new() }))
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Bytes::from(bytes).into()
    }
}

impl Drop for Payload {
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

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Payload").field("len", &self.len()).finish()
    }
}

impl Received {
    #[inline(always)]
    pub fn copy(bytes: &[u8]) -> Self {
        let mut short = [0; SHORT];
        Self::Copied(match short.get_mut(..bytes.len()) {
            Some(start) => {
                start.copy_from_slice(bytes);
                SmallBytes::from_buf_and_len(short, bytes.len())
            }
            None => SmallBytes::from_slice(bytes),
        })
    }

    pub fn empty() -> Self {
        Self::Copied(SmallBytes::new())
    }

    pub fn into_bytes(self) -> Bytes {
        match self {
            Self::Copied(bytes) => bytes.into_vec().into(),
            Self::Pulled(bytes) => bytes,
        }
    }
}

impl Deref for Received {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Copied(bytes) => bytes,
            Self::Pulled(bytes) => bytes,
        }
    }
}

impl Kept {
    pub fn copy(bytes: &[u8]) -> Self {
        Self { value: Received::copy(bytes), shape: None }
    }
}

impl<'a> Input<'a> {
    pub fn bytes(self) -> &'a [u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Kept(kept) => &kept.value,
        }
    }

    pub fn keep(self) -> Kept {
        match self {
            Self::Borrowed(bytes) => Kept::copy(bytes),
            Self::Kept(kept) => kept.clone(),
        }
    }
}
