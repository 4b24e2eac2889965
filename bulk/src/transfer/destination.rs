//! The memory that a pull lands in.

use std::ptr::NonNull;
use std::sync::Arc;

use caloris_fabric::{Access, Domain, Error, Exposure, Registration, Span};
use smallvec::SmallVec;

use crate::memory::{Piece, part_of};
use crate::{Bulk, MemoryMut};

/// Where the pieces of some memory lie, with their registrations. Drop it before the memory.
///
/// It is registered at once, since that may block, but exposed only if the endpoint has to write to
/// it. A pull that its own thread copies takes no slot, and so no lock that the driver could want.
pub(super) struct Destination {
    pub domain: Domain,
    /// In order, and none is empty.
    segments: SmallVec<[Segment; 1]>,
}

struct Segment {
    /// Its offset in the memory.
    start: u64,
    bytes: NonNull<[u8]>,
    may_be_file: bool,
    registration: Option<Arc<Registration>>,
}

// SAFETY: a segment is only an address; the methods that use it state what they require.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Destination {
    /// Blocks if the memory has to be registered.
    #[inline(always)]
    pub fn register(bulk: &Bulk, memory: &mut impl MemoryMut) -> Result<Self, Error> {
        bulk.0.domain.check_process()?;
        let (mut segments, mut start, mut failure) = (SmallVec::new(), 0, None);
        memory.pieces_mut(&mut |piece| {
            let Piece { bytes, may_be_file, .. } = piece;
            if failure.is_none() && !bytes.is_empty() {
                match bulk.0.cache.register_unless_staged(piece) {
                    Ok(registration) => {
                        segments.push(Segment { start, bytes, may_be_file, registration })
                    }
                    Err(error) => failure = Some(error),
                }
                start += bytes.len() as u64;
            }
        });
        failure.map_or_else(|| Ok(Self { domain: bulk.0.domain.clone(), segments }), Err)
    }

    /// The bytes from `offset`, which must be within the memory, to the end of their piece; and
    /// whether they may be a mapped file.
    #[inline]
    pub fn piece_at(&self, offset: u64) -> (NonNull<[u8]>, bool) {
        let segment = &self.segments[self.segments.partition_point(|it| it.start <= offset) - 1];
        let range = (offset - segment.start) as usize..segment.bytes.len();
        (part_of(segment.bytes, range), segment.may_be_file)
    }

    /// Whether it has so many pieces that they are better filled several at a time.
    pub fn is_scattered(&self) -> bool {
        self.segments.len() >= 8
    }

    /// Lets the endpoint's pulls write to the memory.
    ///
    /// # Safety
    /// As for [`Domain::expose`], of the memory that was registered.
    pub unsafe fn expose(&self, may_be_held: bool) -> Result<Exposure, Error> {
        let span = |segment: &Segment| {
            Span::new(segment.bytes, None, segment.registration.clone())
                .may_be_file(segment.may_be_file)
        };
        let spans = self.segments.iter().map(span);
        // SAFETY: passed on to the caller.
        unsafe {
            match may_be_held {
                true => self.domain.expose(spans, Access::Landing),
                false => self.domain.expose_all_borrowed(spans, Access::Landing),
            }
        }
    }
}
