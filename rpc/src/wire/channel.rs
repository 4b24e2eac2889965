//! What the two ends of a channel tell each other.
//!
//! Each direction is a stream of bytes, in which every value follows its length as a `u64`.

use super::ShapeNumber;

/// The most credit that a direction can have. The handler's starts with it.
pub(crate) const CHANNEL_WINDOW: usize = 256 << 10;
/// What the caller's direction starts with. A server pays for more from its budget.
pub(crate) const FIRST_CHANNEL_WINDOW: usize = 1 << 10;

/// One end of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Handler,
    Caller,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChannelMessage<'a> {
    /// The handler has started. Nothing else comes before this, from either side.
    Opened(ShapeNumber),
    Data(&'a [u8]),
    /// The other side may send so many more blocks of [`ChannelMessage::BLOCK`] bytes.
    Credit(u16),
    /// The caller sends no more. The handler's end is its reply.
    End {
        is_complete: bool,
    },
    /// This side reads no more.
    Stop,
}

impl<'a> ChannelMessage<'a> {
    pub const BLOCK: usize = 64;

    /// The flags, the code and the rest of a message that comes `from` that side.
    pub(super) fn encode(self, from: Side) -> (u8, u16, &'a [u8]) {
        let (kind, code, rest): (u8, u16, &[u8]) = match self {
            Self::Opened(shape) => (0, shape.0, &[]),
            Self::Data(bytes) => (1, 0, bytes),
            Self::Credit(blocks) => (2, blocks, &[]),
            Self::End { is_complete } => (3, is_complete.into(), &[]),
            Self::Stop => (4, 0, &[]),
        };
        (kind << 1 | u8::from(from == Side::Caller), code, rest)
    }

    pub(super) fn decode(flags: u8, code: u16, rest: &'a [u8]) -> Option<(Side, Self)> {
        let message = match flags >> 1 & 7 {
            0 => Self::Opened(ShapeNumber(code)),
            1 => Self::Data(rest),
            2 => Self::Credit(code),
            3 => Self::End { is_complete: code == 1 },
            4 => Self::Stop,
            _ => return None,
        };
        Some((if flags & 1 == 1 { Side::Caller } else { Side::Handler }, message))
    }
}
