//! Parts of some memory, as memory of their own.

use caloris_fabric::{Error, ErrorKind};

use crate::memory::{Piece, len_of, part_of, sealed};
use crate::{Memory, MemoryError, MemoryMut, Ranges};

/// Some ranges of `M`, such as a column of a matrix, to be exposed or transferred as one range.
///
/// No transfer touches the bytes between them.
#[derive(Debug)]
pub struct Selected<M> {
    memory: M,
    /// Ascending, and within the memory.
    ranges: Ranges,
}

impl<M: Memory> Selected<M> {
    /// Fails, and gives the memory back, unless the ranges lie within it, in order and apart.
    pub fn new(memory: M, ranges: Ranges) -> Result<Self, MemoryError<M>> {
        let why = match (ranges.len_and_end().1, len_of(&memory)) {
            (end, len) if end > len => {
                format!("the ranges end at {end}, but the memory has {len} bytes")
            }
            _ if !ranges.is_ascending() => "the ranges overlap, or are out of order".into(),
            _ => return Ok(Self { memory, ranges }),
        };
        Err(MemoryError::new(Error::new(ErrorKind::OutOfRange, why), memory))
    }

    /// The whole memory.
    pub fn into_memory(self) -> M {
        self.memory
    }
}

/// Takes the pieces of the whole memory in order, and visits the parts that lie in `ranges`.
fn select(ranges: &Ranges, visit: &mut impl FnMut(Piece<'_>)) -> impl FnMut(Piece<'_>) {
    let (mut ranges, mut start) = (ranges.iter().peekable(), 0);
    move |piece| {
        let end = start + piece.bytes.len() as u64;
        while let Some(range) = ranges.peek().filter(|range| range.start < end) {
            let within = |at: u64| (at.clamp(start, end) - start) as usize;
            visit(Piece {
                bytes: part_of(piece.bytes, within(range.start)..within(range.end)),
                ..piece
            });
            if ranges.next_if(|range| range.end <= end).is_none() {
                break;
            }
        }
        start = end;
    }
}

impl<M: Memory> Memory for Selected<M> {}
impl<M: Memory> sealed::Read for Selected<M> {
    fn pieces(&self, visit: &mut impl FnMut(Piece<'_>)) {
        self.memory.pieces(&mut select(&self.ranges, visit));
    }
}

impl<M: MemoryMut> MemoryMut for Selected<M> {}
impl<M: MemoryMut> sealed::Write for Selected<M> {
    fn pieces_mut(&mut self, visit: &mut impl FnMut(Piece<'_>)) {
        self.memory.pieces_mut(&mut select(&self.ranges, visit));
    }
}
