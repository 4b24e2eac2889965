//! A byte string that a codec need not copy when it is long.
//!
//! serde shows a serializer only a slice. So the string and a codec meet in this thread's
//! `SHARED_BYTES`, and recognise each other by the slice's address.

use std::borrow::Borrow;
use std::cell::Cell;
use std::fmt;
use std::ops::{Deref, RangeBounds};

use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Buffer, Memory, Piece, sealed};

/// A string up to this length is simply copied.
pub const LONGEST_COPIED: usize = 64 << 10;
/// A part keeps all of its message alive, so it has to be at least this fraction of it.
const SMALLEST_SHARE: usize = 8;

thread_local! {
    /// The long string that is being encoded, or the long message that is being decoded.
    static SHARED_BYTES: Cell<Option<bytes::Bytes>> = const { Cell::new(None) };
}

/// Read-only bytes that are cheap to clone and to slice: the way to put data into a call.
///
/// It is encoded as a `Vec<u8>` is, but over 64 KiB the sender does not copy it:
/// the receiver pulls it from where it lies, into a library buffer. It then refers to that buffer if
/// it is at least an eighth of the arguments or reply; a smaller part is copied out, so that it
/// does not keep all the rest alive.
///
/// ```
/// let bytes = caloris_bulk::Bytes::from(vec![1, 2, 3]);
/// assert_eq!(bytes.slice(1..), [2, 3][..]);
/// ```
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(bytes::Bytes);

impl Bytes {
    /// No bytes.
    pub const fn new() -> Self {
        Self(bytes::Bytes::new())
    }

    /// A copy of `bytes`. Owned and static ones convert with `from`, without a copy.
    pub fn copy_from_slice(bytes: &[u8]) -> Self {
        Self(bytes::Bytes::copy_from_slice(bytes))
    }

    /// A part that shares the memory.
    ///
    /// # Panics
    /// If `range` is not within it.
    #[must_use]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self(self.0.slice(range))
    }
}

/// Runs `work`, during which parts of `bytes` are shared rather than copied.
pub fn sharing<T>(Bytes(bytes): Bytes, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<bytes::Bytes>);
    impl Drop for Restore {
        fn drop(&mut self) {
            let _ = SHARED_BYTES.try_with(|current| current.set(self.0.take()));
        }
    }
    let _restore =
        Restore(SHARED_BYTES.try_with(|current| current.replace(Some(bytes))).ok().flatten());
    work()
}

/// `part` without a copy, if it is a good part of what is being shared.
#[inline(always)]
pub fn shared(part: &[u8]) -> Option<Bytes> {
    if part.len() <= LONGEST_COPIED { None } else { find(part).map(Bytes) }
}

#[cold]
fn find(part: &[u8]) -> Option<bytes::Bytes> {
    let whole = SHARED_BYTES.try_with(Cell::take).ok()??;
    let (outer, inner) = (whole.as_ptr_range(), part.as_ptr_range());
    let is_inside = outer.start <= inner.start && inner.end <= outer.end;
    let found =
        (is_inside && part.len() >= whole.len() / SMALLEST_SHARE).then(|| whole.slice_ref(part));
    SHARED_BYTES.set(Some(whole));
    found
}

impl Serialize for Bytes {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.len() {
            ..=LONGEST_COPIED => serializer.serialize_bytes(self),
            _ => sharing(self.clone(), || serializer.serialize_bytes(self)),
        }
    }
}

impl<'de> Deserialize<'de> for Bytes {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(BytesVisitor)
    }
}

struct BytesVisitor;

impl<'de> Visitor<'de> for BytesVisitor {
    type Value = Bytes;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes")
    }

    #[inline]
    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Bytes, E> {
        Ok(shared(bytes).unwrap_or_else(|| Bytes::copy_from_slice(bytes)))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut bytes: A) -> Result<Bytes, A::Error> {
        std::iter::from_fn(|| bytes.next_element().transpose())
            .collect::<Result<Vec<u8>, _>>()
            .map(Into::into)
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Borrow<[u8]> for Bytes {
    fn borrow(&self) -> &[u8] {
        self
    }
}

macro_rules! without_a_copy {
    ($($from:ty: $convert:expr;)*) => {$(
        impl From<$from> for Bytes {
            fn from(bytes: $from) -> Self {
                Self($convert(bytes))
            }
        }
    )*};
}

without_a_copy! {
    Vec<u8>: Into::into;
    Box<[u8]>: Into::into;
    String: Into::into;
    &'static [u8]: Into::into;
    &'static str: Into::into;
    bytes::Bytes: Into::into;
    Buffer: bytes::Bytes::from_owner;
}

impl From<Bytes> for bytes::Bytes {
    fn from(bytes: Bytes) -> Self {
        bytes.0
    }
}

impl From<Bytes> for Vec<u8> {
    fn from(bytes: Bytes) -> Self {
        bytes.0.into()
    }
}

impl Memory for Bytes {}
impl sealed::Read for Bytes {
    fn pieces(&self, visit: &mut impl FnMut(Piece<'_>)) {
        visit(Piece::anonymous(&**self));
    }
}

impl PartialEq<[u8]> for Bytes {
    fn eq(&self, other: &[u8]) -> bool {
        self.0 == *other
    }
}

impl PartialEq<Vec<u8>> for Bytes {
    fn eq(&self, other: &Vec<u8>) -> bool {
        self.0 == *other
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
