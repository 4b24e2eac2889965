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
use crate::sys::{AtomicU64, Mapping, Protection, Window, fence, sealed_memfd};

pub(super) const LINE: u64 = 64;
const HEADER: u64 = 8;
/// How many bytes a record of one line holds.
const IN_LINE: usize = (LINE - HEADER) as usize;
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

/// One direction's part of the mapping. Its control words share no prefetched line.
struct Ring {
    control: Window<512>,
    data: Window<{ CAPACITY as usize }>,
}

impl Ring {
    const FROM_DIALLER: usize = 0;
    const FROM_LISTENER: usize = 1;

    fn nth(mapping: &Arc<Mapping>, ring: usize) -> Self {
        let data = Window::new(mapping, CONTROL_BYTES + ring * CAPACITY as usize);
        Self { control: Window::new(mapping, ring * 512), data }
    }

    #[inline]
    fn consumed(&self) -> &AtomicU64 {
        self.control.word(0)
    }

    #[inline]
    fn reader_sleeps(&self) -> &AtomicU64 {
        self.control.word(128)
    }

    #[inline]
    fn writer_sleeps(&self) -> &AtomicU64 {
        self.control.word(256)
    }

    /// The [`WriterState`] of the writer.
    #[inline]
    fn writer_state(&self) -> &AtomicU64 {
        self.control.word(384)
    }

    /// The first word of the record at `position`.
    #[inline]
    fn header(&self, position: u64) -> &AtomicU64 {
        self.data.word(offset(position))
    }
}

/// One side's view of the rings. Positions count bytes since the start and never wrap.
pub(super) struct Rings {
    outgoing: Ring,
    pub(super) written: u64,
    /// The peer's position when it was last loaded.
    consumed: u64,
    incoming: Ring,
    read: u64,
    /// How much of the record at `read` has been taken.
    taken: usize,
    reported: u64,
    /// Whether it has asked to be woken for room.
    awaits_room: bool,
}

/// What a side says of itself, so that its peer need not ask the kernel before each call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WriterState {
    /// Release 0.1.0 says nothing.
    Unknown = 0,
    /// It will say when it closes, unless it is killed.
    Open = 1,
    Closed = 2,
}

/// The word at which the next incoming record will start. Any thread can look at it.
#[derive(Debug)]
pub(crate) struct RingWatch {
    data: Window<{ CAPACITY as usize }>,
    position: u64,
    before: u64,
}

impl RingWatch {
    #[inline]
    pub fn has_changed(&self) -> bool {
        self.data.word(offset(self.position)).load(Relaxed) != self.before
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

/// Where in a ring the record at `position` starts. Rounding lets the compiler see the bounds.
#[inline]
fn offset(position: u64) -> usize {
    (position % CAPACITY / LINE * LINE) as usize
}

/// The length in `word`, if it is the header of a record at `position`.
#[inline]
fn length(word: u64, position: u64) -> Option<u32> {
    ((word >> 32) as u32 == (position / LINE) as u32 && word as u32 != 0).then_some(word as u32)
}

#[inline]
fn footprint(len: u64) -> u64 {
    (HEADER + len + LINE - 1) & !(LINE - 1)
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
        Ok((Self::map(file.as_fd(), Ring::FROM_DIALLER, Ring::FROM_LISTENER)?, file))
    }

    pub fn join(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map(file, Ring::FROM_LISTENER, Ring::FROM_DIALLER)
    }

    fn map(file: BorrowedFd<'_>, outgoing: usize, incoming: usize) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::shared(file, Protection::Writable)?);
        if mapping.len() != MAPPING_BYTES {
            return Err(io::Error::other("the rings have the wrong size"));
        }
        let [outgoing, incoming] = [outgoing, incoming].map(|ring| Ring::nth(&mapping, ring));
        outgoing.writer_state().store(WriterState::Open as u64, Relaxed);
        Ok(Self {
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
        self.outgoing.writer_state().store(WriterState::Closed as u64, Relaxed);
    }

    #[inline]
    pub fn peer(&self) -> WriterState {
        match self.incoming.writer_state().load(Relaxed) {
            1 => WriterState::Open,
            2 => WriterState::Closed,
            _ => WriterState::Unknown,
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
        let mut at = offset(self.written) + HEADER as usize;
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
        unsafe { self.outgoing.data.copy_in(at, bytes) }
    }

    #[inline]
    fn written_now(&self, bytes: usize) -> Moved {
        Moved { bytes, wake_peer: take_sleeper(self.outgoing.reader_sleeps()) }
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
            let start = offset(self.written) + HEADER as usize;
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
        let consumed = self.outgoing.consumed().load(Acquire);
        if !(self.consumed..=self.written).contains(&consumed) || !consumed.is_multiple_of(LINE) {
            return Err(Error::protocol("its position in the ring is impossible"));
        }
        self.consumed = consumed;
        Ok(())
    }

    #[inline(always)]
    fn publish(&mut self, len: u32, next: u64) {
        // Payload from an earlier lap must not pass for the next header.
        let ahead = self.outgoing.header(next);
        if length(ahead.load(Relaxed), next).is_some() {
            ahead.store(0, Relaxed);
        }
        self.outgoing.header(self.written).store(header(self.written, len), Release);
        self.written = next;
    }

    #[inline]
    fn next_length(&self) -> Option<u32> {
        length(self.incoming.header(self.read).load(Acquire), self.read)
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        self.next_length().is_some()
    }

    /// The common case: the only record that has come fills one line, and no report is due. That
    /// line is copied whole, and the record's length returned.
    #[inline(always)]
    pub fn read_line(&mut self, into: &mut [u8; IN_LINE]) -> Option<usize> {
        let (len, next) = (self.next_length()? as usize, self.read + LINE);
        let is_alone = || length(self.incoming.header(next).load(Relaxed), next).is_none();
        if len > IN_LINE || self.taken > 0 || next - self.reported >= REPORT_EVERY || !is_alone() {
            return None;
        }
        self.incoming.data.copy_out(offset(self.read) + HEADER as usize, into);
        self.read = next;
        Some(len)
    }

    pub fn read(&mut self, into: &mut [u8]) -> Result<Moved, Error> {
        let (mut bytes, mut wake_peer) = (0, false);
        while let Some(len) = self.next_length().filter(|_| bytes < into.len()) {
            let start = offset(self.read);
            let to_end = CAPACITY - start as u64;
            if len == WRAP && start != 0 {
                self.read += to_end;
                self.taken = 0;
            } else if footprint(len.into()) > to_end || len as usize <= self.taken {
                return Err(Error::protocol("a record in the ring has an impossible length"));
            } else {
                let now = (len as usize - self.taken).min(into.len() - bytes);
                let from = start + HEADER as usize + self.taken;
                self.incoming.data.copy_out(from, &mut into[bytes..][..now]);
                bytes += now;
                self.taken += now;
                if self.taken == len as usize {
                    self.read += footprint(len.into());
                    self.taken = 0;
                }
            }
            if self.read - self.reported >= REPORT_EVERY {
                self.reported = self.read;
                self.incoming.consumed().store(self.read, Release);
                wake_peer |= take_sleeper(self.incoming.writer_sleeps());
            }
        }
        Ok(Moved { bytes, wake_peer })
    }

    pub fn new_watch(&self) -> RingWatch {
        RingWatch { data: self.incoming.data.clone(), position: 0, before: 0 }
    }

    /// Points `watch` at the next record. Returns false if that has arrived.
    #[inline]
    pub fn aim(&self, watch: &mut RingWatch) -> bool {
        if !watch.data.is_same(&self.incoming.data) {
            *watch = self.new_watch();
        }
        watch.position = self.read;
        watch.before = self.incoming.header(self.read).load(Relaxed);
        length(watch.before, self.read).is_none()
    }

    /// Whether the peer has sent a doorbell since [`Rings::arm`], or is about to.
    pub fn was_woken(&self) -> bool {
        let is_taken = |flag: &AtomicU64| flag.load(Relaxed) == 0;
        is_taken(self.incoming.reader_sleeps())
            || self.awaits_room && is_taken(self.outgoing.writer_sleeps())
    }

    /// Asks to be woken for bytes, and for room if `writing`. Returns false if either is there.
    pub fn arm(&mut self, writing: bool) -> bool {
        self.incoming.reader_sleeps().store(1, Relaxed);
        self.awaits_room = writing;
        if writing {
            self.outgoing.writer_sleeps().store(1, Relaxed);
        }
        fence(SeqCst);
        let can_write = writing && (self.load_consumed().is_err() || self.room() > 0);
        !can_write && self.next_length().is_none()
    }

    pub fn disarm(&mut self) {
        for flag in [self.incoming.reader_sleeps(), self.outgoing.writer_sleeps()] {
            if flag.load(Relaxed) != 0 {
                flag.store(0, Relaxed);
            }
        }
    }
}
