//! Exposing a copy in a library buffer, where that is cheaper than exposing the memory itself.
//!
//! A library buffer is registered already, lies in one piece, and can be read by any device. What is
//! pushed to the copy is copied back when the memory is taken back. So memory is copied if it is:
//!
//! - in many short pieces, each of which would take a slot and a step of its own;
//! - without an identity, and would have to be pinned, which is slower than two copies;
//! - without an identity and only read, by a provider in software, which reads library buffers alone;
//! - borrowed and only read, by peers on `sm`, for whom two copies are faster than the system call.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use caloris_fabric::Access;

use crate::descriptor::SNAPSHOT_LIMIT;
use crate::memory::sealed::Read;
use crate::memory::{gather, is_backed, part_of};
use crate::{Buffer, Bulk, Memory};

/// A longer copy would delay the start of its transfer for too long, and leave the processor's caches.
const MAX_LEN: usize = 4 << 20;
const MAX_LOCAL: usize = 1 << 20;
/// For all copies together.
const MAX_TOTAL: usize = 64 << 20;
const MANY_PIECES: usize = 8;
const SHORT_PIECE: usize = 8 << 10;

/// The bytes of the copies that exist.
#[derive(Debug, Default)]
pub(crate) struct CopiedBytes(Arc<AtomicUsize>);

pub(super) struct StagedCopy {
    pub buffer: Buffer,
    _charge: Charge,
}

struct Charge(Arc<AtomicUsize>, usize);

impl StagedCopy {
    /// A copy of `memory`, if that pays and can be made.
    pub fn of<M: Memory>(bulk: &Bulk, memory: &M, access: Access) -> Option<Box<Self>> {
        let (domain, mut len, mut count) = (&bulk.0.domain, 0, 0);
        let (mut is_unregistered, mut has_to_stay) = (false, false);
        memory.pieces(&mut |piece| {
            (len, count) = (len + piece.bytes.len(), count + 1);
            is_unregistered = is_unregistered
                || piece.region.is_none()
                    && domain.registers()
                    && bulk.0.cache.in_scope(piece).is_none();
            // A pool finds the buffers that a peer keeps from it among what is exposed.
            has_to_stay |=
                piece.is_raw() || piece.region.is_some_and(|it| it.pool_registration.is_some());
        });
        let is_scattered = count >= MANY_PIECES && len / count < SHORT_PIECE;
        let is_read_faster = || access == Access::Read && domain.device_reads(len);
        // An exposure for a scope is made for one call, which is likely to read all of it.
        let is_mapped_faster = || {
            M::IS_BORROWED
                && access == Access::Read
                && len <= MAX_LOCAL
                && !domain.registers()
                && domain.is_mapped_by_all_peers()
        };
        let pays = is_scattered
            || is_unregistered && (domain.pins(len) || is_read_faster())
            || is_mapped_faster();
        let fits = (SNAPSHOT_LIMIT as usize + 1..=MAX_LEN).contains(&len);
        (pays && fits && !has_to_stay).then(|| Self::new(bulk, memory, len))?
    }

    fn new(bulk: &Bulk, memory: &impl Memory, len: usize) -> Option<Box<Self>> {
        let total = &bulk.0.copied_bytes.0;
        let (before, _charge) = (total.fetch_add(len, Relaxed), Charge(Arc::clone(total), len));
        let is_possible = before + len <= MAX_TOTAL && is_backed(memory);
        let mut buffer = is_possible.then(|| bulk.uncleared_buffer(len).ok())??;
        gather(memory, &mut buffer);
        Some(Box::new(Self { buffer, _charge }))
    }

    /// Visits the parts of `range` outside the `damaged` ones, with their offsets. Once the exposure
    /// is revoked, a device can write only to those.
    pub fn undamaged(
        &self,
        range: Range<u64>,
        damaged: &[Range<u64>],
        mut visit: impl FnMut(u64, &[u8]),
    ) {
        let mut start = range.start;
        for gap in damaged.iter().chain([&(range.end..range.end)]) {
            let end = gap.start.clamp(start, range.end);
            self.buffer.pieces(&mut |piece| {
                // SAFETY: the part lies in the buffer, and nothing writes to it.
                visit(start, unsafe { part_of(piece.bytes, start as usize..end as usize).as_ref() })
            });
            start = gap.end.clamp(start, range.end);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}
