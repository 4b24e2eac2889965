//! Which bytes a transfer moves, and whether both sides have them.

use caloris_fabric::{Direction, Error, ErrorKind};

use crate::{Ranges, RemoteBulk};

/// Which bytes a transfer moves. The default is all of the source, to the start of the destination.
///
/// Start from `default()` and change fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// Where they start in this side's memory.
    pub local_offset: u64,
    /// Where they start in the descriptor's range.
    pub remote_offset: u64,
    /// How many there are. `None` is the rest of the source.
    pub len: Option<u64>,
}

impl Extent {
    /// The number of bytes, if they lie within both sides.
    #[inline]
    pub(super) fn check(
        self,
        direction: Direction,
        local_len: u64,
        remote: &RemoteBulk,
    ) -> Result<u64, Error> {
        let rest_of_source = match direction {
            Direction::Pull => remote.len().saturating_sub(self.remote_offset),
            _ => local_len.saturating_sub(self.local_offset),
        };
        let len = self.len.unwrap_or(rest_of_source);
        let check = |side, offset: u64, size| match offset.checked_add(len) {
            Some(end) if end <= size => Ok(len),
            _ => Err(self.past_the_end(len, side, offset, size)),
        };
        check("remote", self.remote_offset, remote.len())?;
        check("local", self.local_offset, local_len)
    }

    /// The same, if the remote side is `ranges`. Then the length is theirs.
    pub(super) fn check_ranges(
        self,
        local_len: u64,
        remote: &RemoteBulk,
        ranges: &Ranges,
    ) -> Result<u64, Error> {
        let (len, end) = ranges.len_and_end();
        let why = if self.len.is_some_and(|own| own != len) {
            format!("`len` differs from the {len} bytes of the ranges")
        } else if end.saturating_add(self.remote_offset) > remote.len().min(u64::MAX - 1) {
            format!(
                "the ranges reach past the end of the remote memory, which has {}",
                remote.len()
            )
        } else if len.saturating_add(self.local_offset) > local_len {
            format!(
                "the {len} bytes of the ranges reach past the end of the local memory, which has {local_len}"
            )
        } else {
            return Ok(len);
        };
        Err(Error::new(ErrorKind::OutOfRange, why))
    }

    #[cold]
    fn past_the_end(self, len: u64, side: &str, offset: u64, size: u64) -> Error {
        let hint = if self.len.is_none() { "; set `len` to move less than all" } else { "" };
        let message = format!(
            "{len} bytes at offset {offset} reach past the end of the {side} memory, which has {size}{hint}"
        );
        Error::new(ErrorKind::OutOfRange, message)
    }
}
