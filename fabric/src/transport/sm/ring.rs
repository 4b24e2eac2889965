//! Two rings in one shared mapping, one for each direction.
//!
//! A ring holds records that start on cache lines. A record's first word is its length and a tag
//! made from its position, and is written last. The reader polls that word, so a small message
//! costs one cache line. Nothing that the peer writes here is trusted.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::Error;
use crate::sys::{AtomicU64, Mapping, Protection, fence, sealed_memfd};

pub(super) const LINE: u64 = 64;
const HEADER: u64 = 8;
pub(super) const CAPACITY: u64 = 256 << 10;
/// Short enough that the reader empties one record while the writer fills the next.
const MAX_RECORD: u64 = 16 << 10;
/// A length that means "go on at the start of the ring".
const WRAP: u32 = u32::MAX;
/// While the reader keeps up, the writer wraps here, and the rest of the ring is never touched.
pub(super) const WARM: u64 = 7 << 10;
/// The reader reports its position after this many bytes.
const REPORT_EVERY: u64 = 1 << 10;
const CONTROL_BYTES: usize = 4096;
const MAPPING_BYTES: usize = CONTROL_BYTES + 2 * CAPACITY as usize;

/// Where one ring's parts lie. The control words are far enough apart to share no prefetched line.
#[derive(Clone, Copy)]
struct Layout {
    consumed: usize,
    reader_sleeps: usize,
    writer_sleeps: usize,
    /// The [`Side`] of the writer.
    writer_state: usize,
    data: usize,
}

impl Layout {
    const FROM_DIALLER: Self = Self::nth(0);
    const FROM_LISTENER: Self = Self::nth(1);

    const fn nth(ring: usize) -> Self {
        let (control, data) = (ring * 512, CONTROL_BYTES + ring * CAPACITY as usize);
        Self {
            consumed: control,
            reader_sleeps: control + 128,
            writer_sleeps: control + 256,
            writer_state: control + 384,
            data,
        }
    }

    #[inline]
    fn at(self, position: u64) -> usize {
        self.data + (position % CAPACITY) as usize
    }
}

/// One side's view of the rings. Positions count bytes since the start and never wrap.
pub(super) struct Rings {
    mapping: Arc<Mapping>,
    outgoing: Layout,
    pub(super) written: u64,
    /// The peer's position when it was last loaded.
    consumed: u64,
    incoming: Layout,
    read: u64,
    /// How much of the record at `read` has been taken.
    taken: usize,
    reported: u64,
    /// Whether it has asked to be woken for room.
    awaits_room: bool,
}

/// What a side says of itself, so that its peer need not ask the kernel before each call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    /// Release 0.1.0 says nothing.
    Unknown = 0,
    /// It will say when it closes, unless it is killed.
    Open = 1,
    Closed = 2,
}

/// The word at which the next incoming record will start. Any thread can look at it.
#[derive(Debug)]
pub(crate) struct RingWatch {
    mapping: Arc<Mapping>,
    offset: usize,
    before: u64,
}

impl RingWatch {
    #[inline]
    pub fn has_changed(&self) -> bool {
        self.mapping.word(self.offset).load(Relaxed) != self.before
    }
}

/// The result of a read or a write.
pub(super) struct Moved {
    pub bytes: usize,
    /// The peer sleeps, and has to be told.
    pub wake_peer: bool,
}

#[inline]
pub(super) fn header(position: u64, len: u32) -> u64 {
    (position / LINE) << 32 | u64::from(len)
}

/// The length in `word`, if it is the header of a record at `position`.
#[inline]
fn length(word: u64, position: u64) -> Option<u32> {
    (word as u32 != 0 && word == header(position, word as u32)).then_some(word as u32)
}

#[inline]
fn footprint(len: u64) -> u64 {
    (HEADER + len).next_multiple_of(LINE)
}

/// Call after publishing. Pairs with the fence in [`Rings::arm`]: either the sleeper sees what was
/// published, or this sees the sleeper.
#[inline]
fn take_sleeper(flag: &AtomicU64) -> bool {
    fence(SeqCst);
    flag.load(Relaxed) != 0 && flag.swap(0, Relaxed) != 0
}

impl Rings {
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = sealed_memfd("caloris-rings", MAPPING_BYTES)?;
        Ok((Self::map(file.as_fd(), Layout::FROM_DIALLER, Layout::FROM_LISTENER)?, file))
    }

    pub fn join(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map(file, Layout::FROM_LISTENER, Layout::FROM_DIALLER)
    }

    fn map(file: BorrowedFd<'_>, outgoing: Layout, incoming: Layout) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::shared(file, Protection::Writable)?);
        if mapping.len() != MAPPING_BYTES {
            return Err(io::Error::other("the rings have the wrong size"));
        }
        mapping.word(outgoing.writer_state).store(Side::Open as u64, Relaxed);
        Ok(Self {
            mapping,
            outgoing,
            written: 0,
            consumed: 0,
            incoming,
            read: 0,
            taken: 0,
            reported: 0,
            awaits_room: false,
        })
    }

    pub fn close(&self) {
        self.mapping.word(self.outgoing.writer_state).store(Side::Closed as u64, Relaxed);
    }

    #[inline]
    pub fn peer(&self) -> Side {
        match self.mapping.word(self.incoming.writer_state).load(Relaxed) {
            1 => Side::Open,
            2 => Side::Closed,
            _ => Side::Unknown,
        }
    }

    #[inline]
    pub fn write(&mut self, parts: &[IoSlice<'_>]) -> Result<Moved, Error> {
        if let [only] = parts
            && let Some(moved) = self.write_small(only, &[], only.len())
        {
            return Ok(moved);
        }
        self.write_records(parts).map(|bytes| self.written_now(bytes))
    }

    /// The common case, which needs no look at the reader: one record of `first` and `rest`, which
    /// have `len` bytes together, in the warm part of the ring.
    #[inline(always)]
    pub fn write_small(&mut self, first: &[u8], rest: &[&[u8]], len: usize) -> Option<Moved> {
        let needed = footprint(len as u64);
        if len == 0 || self.written % CAPACITY + needed > WARM || needed > self.room() {
            return None;
        }
        let mut at = self.outgoing.at(self.written) + HEADER as usize;
        self.copy_in(at, first);
        at += first.len();
        for part in rest {
            self.copy_in(at, part);
            at += part.len();
        }
        self.publish(len as u32, self.written + needed);
        Some(self.written_now(len))
    }

    /// `at` lies in the outgoing ring.
    #[inline(always)]
    fn copy_in(&mut self, at: usize, bytes: &[u8]) {
        // SAFETY: only `&mut self` touches the outgoing ring; a `RingWatch` looks at the other.
        unsafe { self.mapping.copy_in(at, bytes) }
    }

    #[inline]
    fn written_now(&self, bytes: usize) -> Moved {
        Moved { bytes, wake_peer: take_sleeper(self.mapping.word(self.outgoing.reader_sleeps)) }
    }

    #[inline(never)]
    fn write_records(&mut self, parts: &[IoSlice<'_>]) -> Result<usize, Error> {
        let total: usize = parts.iter().map(|part| part.len()).sum();
        let (mut parts, mut part) = (parts.iter(), &[][..]);
        let mut bytes = 0;
        while bytes < total {
            let len = self.reserve((total - bytes) as u64)? as usize;
            if len == 0 {
                break;
            }
            let start = self.outgoing.at(self.written) + HEADER as usize;
            let mut filled = 0;
            while filled < len {
                while part.is_empty() {
                    part = parts.next().expect("the parts add up to `total`");
                }
                let now;
                (now, part) = part.split_at(part.len().min(len - filled));
                self.copy_in(start + filled, now);
                filled += now.len();
            }
            self.publish(len as u32, self.written + footprint(len as u64));
            bytes += len;
        }
        Ok(bytes)
    }

    /// How many of `wanted` bytes the next record can hold.
    #[inline]
    fn reserve(&mut self, wanted: u64) -> Result<u64, Error> {
        let needed = footprint(wanted).min(MAX_RECORD);
        let is_cold = self.written % CAPACITY >= WARM && needed <= WARM / 4;
        if is_cold || self.room() < needed {
            self.load_consumed()?;
        }
        if is_cold && self.written - self.consumed <= WARM / 2 {
            self.publish(WRAP, self.written.next_multiple_of(CAPACITY));
        }
        let record = needed.min(self.room()).min(CAPACITY - self.written % CAPACITY);
        Ok(record.saturating_sub(HEADER).min(wanted))
    }

    #[inline]
    fn room(&self) -> u64 {
        CAPACITY - (self.written - self.consumed)
    }

    fn load_consumed(&mut self) -> Result<(), Error> {
        let consumed = self.mapping.word(self.outgoing.consumed).load(Acquire);
        if !(self.consumed..=self.written).contains(&consumed) || !consumed.is_multiple_of(LINE) {
            return Err(Error::protocol("its position in the ring is impossible"));
        }
        self.consumed = consumed;
        Ok(())
    }

    #[inline]
    fn publish(&mut self, len: u32, next: u64) {
        // Payload from an earlier lap must not pass for the next header.
        let ahead = self.mapping.word(self.outgoing.at(next));
        if length(ahead.load(Relaxed), next).is_some() {
            ahead.store(0, Relaxed);
        }
        self.mapping.word(self.outgoing.at(self.written)).store(header(self.written, len), Release);
        self.written = next;
    }

    #[inline]
    fn next_length(&self) -> Option<u32> {
        length(self.mapping.word(self.incoming.at(self.read)).load(Acquire), self.read)
    }

    #[inline]
    pub fn read(&mut self, into: &mut [u8]) -> Result<Moved, Error> {
        let (mut bytes, mut wake_peer) = (0, false);
        while let Some(len) = self.next_length().filter(|_| bytes < into.len()) {
            let offset = self.read % CAPACITY;
            if len == WRAP && offset != 0 {
                self.read += CAPACITY - offset;
                self.taken = 0;
            } else if footprint(len.into()) > CAPACITY - offset || len as usize <= self.taken {
                return Err(Error::protocol("a record in the ring has an impossible length"));
            } else {
                let now = (len as usize - self.taken).min(into.len() - bytes);
                let from = self.incoming.at(self.read) + HEADER as usize + self.taken;
                self.mapping.copy_out(from, &mut into[bytes..bytes + now]);
                bytes += now;
                self.taken += now;
                if self.taken == len as usize {
                    self.read += footprint(len.into());
                    self.taken = 0;
                }
            }
            if self.read - self.reported >= REPORT_EVERY {
                self.reported = self.read;
                self.mapping.word(self.incoming.consumed).store(self.read, Release);
                wake_peer |= take_sleeper(self.mapping.word(self.incoming.writer_sleeps));
            }
        }
        Ok(Moved { bytes, wake_peer })
    }

    pub fn new_watch(&self) -> RingWatch {
        RingWatch { mapping: Arc::clone(&self.mapping), offset: 0, before: 0 }
    }

    /// Points `watch` at the next record. Returns false if that has arrived.
    #[inline]
    pub fn aim(&self, watch: &mut RingWatch) -> bool {
        if !Arc::ptr_eq(&watch.mapping, &self.mapping) {
            *watch = self.new_watch();
        }
        watch.offset = self.incoming.at(self.read);
        watch.before = self.mapping.word(watch.offset).load(Relaxed);
        length(watch.before, self.read).is_none()
    }

    /// Whether the peer has sent a doorbell since [`Rings::arm`], or is about to.
    pub fn was_woken(&self) -> bool {
        let is_taken = |flag| self.mapping.word(flag).load(Relaxed) == 0;
        is_taken(self.incoming.reader_sleeps)
            || self.awaits_room && is_taken(self.outgoing.writer_sleeps)
    }

    /// Asks to be woken for bytes, and for room if `writing`. Returns false if either is there.
    pub fn arm(&mut self, writing: bool) -> bool {
        self.mapping.word(self.incoming.reader_sleeps).store(1, Relaxed);
        self.awaits_room = writing;
        if writing {
            self.mapping.word(self.outgoing.writer_sleeps).store(1, Relaxed);
        }
        fence(SeqCst);
        let can_write = writing && (self.load_consumed().is_err() || self.room() > 0);
        !can_write && self.next_length().is_none()
    }

    pub fn disarm(&mut self) {
        for flag in [self.incoming.reader_sleeps, self.outgoing.writer_sleeps] {
            if self.mapping.word(flag).load(Relaxed) != 0 {
                self.mapping.word(flag).store(0, Relaxed);
            }
        }
    }
}
