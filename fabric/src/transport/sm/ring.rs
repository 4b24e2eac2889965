//! Two rings in one shared mapping, one for each direction.
//!
//! A ring holds records that start on cache lines. A record's first word is its length and a tag
//! made from its position, and is written last. The reader polls that word, so a small message
//! costs one cache line. Nothing that the peer writes here is trusted.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::Error;
use crate::sys::{Mapping, Protection, sealed_memfd};
use crate::transport::Tripwire;

const LINE: u64 = 64;
const HEADER: u64 = 8;
const CAPACITY: u64 = 256 << 10;
/// Short enough that the reader empties one record while the writer fills the next.
const MAX_RECORD: u64 = 16 << 10;
/// A length that means "go on at the start of the ring".
const WRAP: u32 = u32::MAX;
/// While the reader keeps up, the writer wraps here, and the rest of the ring is never touched.
const WARM: u64 = 7 << 10;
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
    data: usize,
}

impl Layout {
    const FROM_DIALLER: Self = Self::nth(0);
    const FROM_LISTENER: Self = Self::nth(1);

    const fn nth(ring: usize) -> Self {
        let (control, data) = (ring * 512, CONTROL_BYTES + ring * CAPACITY as usize);
        Self { consumed: control, reader_sleeps: control + 128, writer_sleeps: control + 256, data }
    }

    fn at(self, position: u64) -> usize {
        self.data + (position % CAPACITY) as usize
    }
}

/// One side's view of the rings. Positions count bytes since the start and never wrap.
pub(super) struct Rings {
    mapping: Arc<Mapping>,
    outgoing: Layout,
    written: u64,
    /// The last that was heard of the peer's position.
    consumed: u64,
    incoming: Layout,
    read: u64,
    /// How much of the record at `read` has been taken.
    taken: usize,
    reported: u64,
}

/// The result of a read or a write.
pub(super) struct Moved {
    pub bytes: usize,
    /// The peer sleeps, and has to be told.
    pub wake_peer: bool,
}

fn header(position: u64, len: u32) -> u64 {
    (position / LINE) << 32 | u64::from(len)
}

/// The length in `word`, if it is the header of a record at `position`.
fn length(word: u64, position: u64) -> Option<u32> {
    (word as u32 != 0 && word == header(position, word as u32)).then_some(word as u32)
}

fn footprint(len: u64) -> u64 {
    (HEADER + len).next_multiple_of(LINE)
}

/// Call after publishing. Pairs with the fence in [`Rings::arm`]: either the sleeper sees what was
/// published, or this sees the sleeper.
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
        Ok(Self {
            mapping,
            outgoing,
            written: 0,
            consumed: 0,
            incoming,
            read: 0,
            taken: 0,
            reported: 0,
        })
    }

    #[inline]
    pub fn write(&mut self, parts: &[IoSlice<'_>]) -> Result<Moved, Error> {
        let bytes = match parts {
            [only] if self.fits_warm(only.len()) => self.write_record(only),
            _ => self.write_records(parts)?,
        };
        Ok(Moved { bytes, wake_peer: take_sleeper(self.mapping.word(self.outgoing.reader_sleeps)) })
    }

    /// The common case, which needs no look at the reader.
    #[inline]
    fn fits_warm(&self, len: usize) -> bool {
        let needed = footprint(len as u64);
        len > 0 && self.written % CAPACITY + needed <= WARM && needed <= self.room()
    }

    #[inline]
    fn write_record(&mut self, bytes: &[u8]) -> usize {
        // SAFETY: only `&mut self` touches the outgoing ring; tripwires watch the other.
        unsafe { self.mapping.copy_in(self.outgoing.at(self.written) + HEADER as usize, bytes) };
        self.publish(bytes.len() as u32, self.written + footprint(bytes.len() as u64));
        bytes.len()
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
                // SAFETY: only `&mut self` touches the outgoing ring; tripwires watch the other.
                unsafe { self.mapping.copy_in(start + filled, now) };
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
            self.hear_of_reader()?;
        }
        if is_cold && self.written - self.consumed <= WARM / 2 {
            self.publish(WRAP, self.written.next_multiple_of(CAPACITY));
        }
        let record = needed.min(self.room()).min(CAPACITY - self.written % CAPACITY);
        Ok(record.saturating_sub(HEADER).min(wanted))
    }

    fn room(&self) -> u64 {
        CAPACITY - (self.written - self.consumed)
    }

    fn hear_of_reader(&mut self) -> Result<(), Error> {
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

    pub fn tripwire(&self) -> Option<Tripwire> {
        let offset = self.incoming.at(self.read);
        let at_rest = self.mapping.word(offset).load(Relaxed);
        let wire = || Tripwire { mapping: Arc::clone(&self.mapping), offset, at_rest };
        length(at_rest, self.read).is_none().then(wire)
    }

    /// Asks to be woken for bytes, and for room if `writing`. Returns false if either is there.
    pub fn arm(&mut self, writing: bool) -> bool {
        self.mapping.word(self.incoming.reader_sleeps).store(1, Relaxed);
        if writing {
            self.mapping.word(self.outgoing.writer_sleeps).store(1, Relaxed);
        }
        fence(SeqCst);
        let can_write = writing && (self.hear_of_reader().is_err() || self.room() > 0);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Rings, Rings) {
        let (dialler, file) = Rings::create().unwrap();
        (dialler, Rings::join(file.as_fd()).unwrap())
    }

    fn write(rings: &mut Rings, bytes: &[u8]) -> Moved {
        let (front, back) = bytes.split_at(bytes.len() / 3);
        rings.write(&[IoSlice::new(front), IoSlice::new(&[]), IoSlice::new(back)]).unwrap()
    }

    #[test]
    fn bytes_arrive_in_order_and_no_sleeper_is_forgotten() {
        let mut random = fastrand::Rng::with_seed(2);
        let source: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(8 << 20).collect();
        for largest in [100, 3000, 300_000] {
            let (mut writer, mut reader) = pair();
            let (mut sent, mut received) = (0, Vec::<u8>::new());
            let (mut writer_sleeps, mut reader_sleeps) = (false, false);
            while received.len() < source.len() {
                assert!(
                    !(reader_sleeps && (writer_sleeps || sent == source.len())),
                    "a lost wake-up"
                );
                if random.bool() && !writer_sleeps {
                    let len = random.usize(1..largest).min(source.len() - sent);
                    let moved = write(&mut writer, &source[sent..sent + len]);
                    sent += moved.bytes;
                    reader_sleeps &= !moved.wake_peer;
                    writer_sleeps = moved.bytes < len && writer.arm(true);
                } else if !reader_sleeps {
                    let mut into = vec![0; random.usize(1..largest)];
                    let moved = reader.read(&mut into).unwrap();
                    received.extend(&into[..moved.bytes]);
                    writer_sleeps &= !moved.wake_peer;
                    reader_sleeps = reader.arm(false);
                }
            }
            assert!(received == source);
        }
    }

    #[test]
    fn payload_that_looks_like_a_later_header_is_not_read_again() {
        let (mut writer, mut reader) = pair();
        let mut payload = [0; 64];
        payload[56..].copy_from_slice(&header(CAPACITY + LINE, 5).to_ne_bytes());
        write(&mut writer, &payload);
        let mut into = [0; 64];
        assert_eq!(reader.read(&mut into).unwrap().bytes, 64);
        while writer.written < 2 * CAPACITY {
            write(&mut writer, b"x");
            assert_eq!(reader.read(&mut into).unwrap().bytes, 1);
        }
    }

    #[test]
    fn a_reader_that_keeps_up_leaves_most_of_the_ring_untouched() {
        let (mut writer, mut reader) = pair();
        for _ in 0..10_000 {
            write(&mut writer, &[1; 44]);
            assert_eq!(reader.read(&mut [0; 64]).unwrap().bytes, 44);
            assert!(writer.written % CAPACITY <= WARM);
        }
    }

    #[test]
    fn a_peer_that_scribbles_on_the_rings_causes_only_errors() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut errors = 0;
        for _ in 0..300 {
            let (mut victim, vandal) = pair();
            for _ in 0..100 {
                let len = [random.u32(..200), random.u32(..), WRAP][random.usize(..3)];
                vandal
                    .mapping
                    .word(victim.incoming.at(victim.read))
                    .store(header(victim.read, len), Relaxed);
                let consumed = random.u64(..=victim.written / LINE + 1) * LINE;
                vandal.mapping.word(victim.outgoing.consumed).store(consumed, Relaxed);
                errors += usize::from(victim.read(&mut vec![0; random.usize(1..100)]).is_err());
                errors += usize::from(victim.write(&[IoSlice::new(&[7; 1500])]).is_err());
            }
        }
        assert!(errors > 1000);
    }
}
