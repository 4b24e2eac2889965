//! The messages that engines exchange. All numbers are little-endian.

use std::fmt;

use bytes::BufMut;
use caloris_fabric::Time;

use super::{ChannelMessage, Features, Fingerprints, Provider, RpcId, Side};
use crate::{Error, ErrorKind};

/// A longer value travels as bulk, and the message holds its descriptor.
pub(crate) const MAX_INLINE: usize = 64 << 10;
const _: () =
    assert!(caloris_bulk::__private::LONGEST_COPIED >= MAX_INLINE, "a message is one piece");
/// Roughly what a server spends on a waiting request besides its payload.
const REQUEST_OVERHEAD: usize = 512;
const MAX_ERROR_TEXT: usize = 4096;

/// Names a call on its link. The caller uses it again only after the server is done with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct CallId(pub u32);

/// The nanoseconds until a deadline. It travels in place of the deadline, since clocks differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TimeLeft(u64);

/// How many requests wait for a call, each for the next. A call may wait for room as long as it waits
/// only for deeper ones, so each level has room of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Nesting(u8);

/// What a request can wait for in its server. Its code is its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    Budget = 1,
    Buffer = 2,
}

/// What a request uses beyond wire version 1, as the bits that say so among its flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Options(u8);

/// Which of the shapes that a side has sent on a link a value is written in. They count from 1, and
/// 0 is the shape that its receiver has itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ShapeNumber(pub u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestHeader {
    pub call: CallId,
    pub rpc: RpcId,
    pub fingerprints: Fingerprints,
    pub time_left: TimeLeft,
    pub is_one_way: bool,
    pub nesting: Nesting,
    pub is_large: bool,
    pub options: Options,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ReplyFlags {
    pub is_large: bool,
    /// The value holds descriptors of memory that stays exposed until the caller's release.
    pub lends: bool,
    pub shape: ShapeNumber,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message<'a> {
    Request(RequestHeader, &'a [u8]),
    /// Each request gets one reply or one failure, even if it is one-way or was cancelled.
    Reply(CallId, ReplyFlags, &'a [u8]),
    Failure {
        call: CallId,
        kind: ErrorKind,
        may_have_run: bool,
        text: &'a [u8],
    },
    /// The caller has no more use for the reply: it has given the call up, or has pulled a large
    /// reply that lends memory too.
    Cancel(CallId),
    /// The server has pulled the large arguments.
    Fetched(CallId),
    /// The caller is done with a reply that was large or lent memory.
    Release(CallId),
    /// What the request waits for from now on.
    Waiting(CallId, Option<Resource>),
    /// Asks for the shape that has this fingerprint.
    ShapeWanted(u32),
    /// A fingerprint and its shape. Each is sent at most once on a link.
    Shape(u32, &'a [u8]),
    /// From that side of the call's channel.
    Channel(CallId, Side, ChannelMessage<'a>),
}

/// The failures that travel. Each one's code is its position, and an unknown code is the first.
const FAILURES: [ErrorKind; 13] = [
    ErrorKind::Other,
    ErrorKind::Handler,
    ErrorKind::UnknownRpc,
    ErrorKind::UnknownProvider,
    ErrorKind::TypeMismatch,
    ErrorKind::TimedOut,
    ErrorKind::Cancelled,
    ErrorKind::Overloaded,
    ErrorKind::ShutDown,
    ErrorKind::TooLarge,
    ErrorKind::Denied,
    ErrorKind::Exhausted,
    ErrorKind::Unavailable,
];

mod tag {
    pub const REQUEST: u8 = 1;
    pub const REPLY: u8 = 2;
    pub const FAILURE: u8 = 3;
    pub const CANCEL: u8 = 4;
    pub const FETCHED: u8 = 5;
    pub const RELEASE: u8 = 6;
    pub const WAITING: u8 = 7;
    pub const SHAPE_WANTED: u8 = 8;
    pub const SHAPE: u8 = 9;
    pub const CHANNEL: u8 = 10;
}

impl Options {
    pub const NONE: Self = Self(0);
    /// The caller hands out its shapes, and can read a reply in another.
    pub const EVOLVING: Self = Self(1 << 5);
    /// The payload ends in metadata.
    pub const METADATA: Self = Self(1 << 6);
    /// The call opens a channel.
    pub const CHANNEL: Self = Self(1 << 7);
    /// Those that need a feature of the link, and a context on the server.
    pub const FEATURES: Self = Self::METADATA.with(Self::CHANNEL);
    const ALL: Self = Self::EVOLVING.with(Self::FEATURES);

    pub const fn with(self, more: Self) -> Self {
        Self(self.0 | more.0)
    }

    /// Fails if a link with only those features cannot carry it.
    #[inline(never)]
    pub fn check(self, features: Features) -> Result<(), Error> {
        let needs = [
            (Self::CHANNEL, Features::CHANNELS, "channels"),
            (Self::METADATA, Features::METADATA, "metadata"),
        ];
        match needs.iter().find(|(option, feature, _)| self.has(*option) && !features.has(*feature))
        {
            Some((.., name)) => {
                let why = format_args!("the peer's release of caloris has no {name}; upgrade it");
                Err(Error::new(ErrorKind::Unsupported, why))
            }
            None => Ok(()),
        }
    }

    #[inline]
    pub fn has(self, any_of: Self) -> bool {
        self.0 & any_of.0 != 0
    }
}

impl TimeLeft {
    pub const UNLIMITED: Self = Self(u64::MAX);

    pub fn until(deadline: Time, now: Time) -> Self {
        match deadline {
            Time::NEVER => Self::UNLIMITED,
            _ => Self(deadline.as_nanos().saturating_sub(now.as_nanos())),
        }
    }

    pub fn deadline(self, now: Time) -> Time {
        now.plus_nanos(self.0)
    }
}

impl Nesting {
    pub const NONE: Self = Self(0);
    /// This level and all below it, or an unknown one. Such a call fails rather than wait.
    pub const LAST: Self = Self(4);

    /// That of a call made for a request of this level.
    pub fn deeper(self) -> Self {
        Self(self.0 + 1).min(Self::LAST)
    }

    pub const fn level(self) -> usize {
        self.0 as usize
    }

    /// Bit 2 of a request's flags says that it is nested, and bits 3 and 4 how deeply, if they can.
    #[inline]
    fn to_flags(self) -> u8 {
        if self == Self::NONE { 0 } else { 1 << 2 | (self.0 & 3) << 3 }
    }

    #[inline]
    fn from_flags(flags: u8) -> Self {
        const BY_BITS: [u8; 8] = [0, Nesting::LAST.0, 0, 1, 0, 2, 0, 3];
        Self(BY_BITS[usize::from(flags >> 2 & 7)])
    }
}

/// As seen from either side.
impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Budget => "room in the server's `max_buffered_bytes`",
            Self::Buffer => "a buffer from the pool",
        })
    }
}

impl RequestHeader {
    /// How much of the window the request takes.
    #[inline]
    pub fn cost(&self, payload: &[u8]) -> usize {
        REQUEST_OVERHEAD + if self.is_large { MAX_INLINE } else { payload.len() }
    }
}

impl ReplyFlags {
    pub fn needs_release(self) -> bool {
        self.is_large || self.lends
    }
}

#[inline]
fn pack<const N: usize>(flags: [bool; N]) -> u8 {
    flags.iter().rev().fold(0, |bits, flag| bits << 1 | u8::from(*flag))
}

#[inline]
fn unpack<const N: usize>(bits: u8) -> [bool; N] {
    std::array::from_fn(|index| bits >> index & 1 == 1)
}

impl<'a> Message<'a> {
    pub const REQUEST_HEADER: usize = 32;

    /// Hands `send` the message in two parts. Each starts with a tag, flags, a code and the call.
    #[inline(always)]
    pub fn encode<T>(self, send: impl FnOnce(&[&[u8]]) -> T) -> T {
        let mut header = [0; Message::REQUEST_HEADER];
        let (tag, flags, code, call, payload) = match self {
            Self::Request(request, payload) => {
                let mut rest = &mut header[8..];
                rest.put_u64_le(request.rpc.hash);
                rest.put_u32_le(request.fingerprints.arguments);
                rest.put_u32_le(request.fingerprints.reply);
                rest.put_u64_le(request.time_left.0);
                let flags = pack([request.is_large, request.is_one_way])
                    | request.nesting.to_flags()
                    | request.options.0;
                (tag::REQUEST, flags, request.rpc.provider.0, request.call, payload)
            }
            Self::Reply(call, flags, payload) => {
                (tag::REPLY, pack([flags.is_large, flags.lends]), flags.shape.0, call, payload)
            }
            Self::Failure { call, kind, may_have_run, text } => {
                let code = FAILURES.iter().position(|known| *known == kind).unwrap_or(0) as u16;
                (
                    tag::FAILURE,
                    pack([may_have_run]),
                    code,
                    call,
                    &text[..text.len().min(MAX_ERROR_TEXT)],
                )
            }
            Self::Cancel(call) => (tag::CANCEL, 0, 0, call, &[][..]),
            Self::Fetched(call) => (tag::FETCHED, 0, 0, call, &[][..]),
            Self::Release(call) => (tag::RELEASE, 0, 0, call, &[][..]),
            Self::Waiting(call, resource) => {
                (tag::WAITING, 0, resource.map_or(0, |it| it as u16), call, &[][..])
            }
            Self::ShapeWanted(fingerprint) => {
                (tag::SHAPE_WANTED, 0, 0, CallId(fingerprint), &[][..])
            }
            Self::Shape(fingerprint, shape) => (tag::SHAPE, 0, 0, CallId(fingerprint), shape),
            Self::Channel(call, from, message) => {
                let (flags, code, rest) = message.encode(from);
                (tag::CHANNEL, flags, code, call, rest)
            }
        };
        let first = u64::from(tag)
            | u64::from(flags) << 8
            | u64::from(code) << 16
            | u64::from(call.0) << 32;
        header[..8].copy_from_slice(&first.to_le_bytes());
        send(&[&header[..if tag == tag::REQUEST { header.len() } else { 8 }], payload])
    }

    /// A reply that has no flags, which is the usual one.
    #[inline(always)]
    pub fn plain_reply(bytes: &'a [u8]) -> Option<(CallId, &'a [u8])> {
        let (first, payload) = bytes.split_first_chunk()?;
        let first = u64::from_le_bytes(*first);
        (first as u32 == u32::from(tag::REPLY)).then_some((CallId((first >> 32) as u32), payload))
    }

    /// A request that is not large, and needs no feature.
    #[inline(always)]
    pub fn plain_request(bytes: &'a [u8]) -> Option<(RequestHeader, &'a [u8])> {
        let [tag::REQUEST, flags, ..] = *bytes else { return None };
        match (flags & (1 | Options::FEATURES.0) == 0).then(|| Self::decode(bytes))? {
            Some(Self::Request(header, payload)) => Some((header, payload)),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let (&[tag, flags, low, high, call @ ..], rest) = bytes.split_first_chunk::<8>()?;
        let (code, call) = (u16::from_le_bytes([low, high]), CallId(u32::from_le_bytes(call)));
        Some(match tag {
            tag::REQUEST => {
                let (fields, payload) = rest.split_first_chunk::<24>()?;
                let word = |at: usize| u64::from_le_bytes(fields.as_chunks().0[at]);
                let [is_large, is_one_way] = unpack(flags);
                let header = RequestHeader {
                    call,
                    rpc: RpcId { hash: word(0), provider: Provider(code) },
                    fingerprints: Fingerprints::new(word(1) as u32, (word(1) >> 32) as u32),
                    time_left: TimeLeft(word(2)),
                    is_one_way,
                    nesting: Nesting::from_flags(flags),
                    is_large,
                    options: Options(flags & Options::ALL.0),
                };
                Self::Request(header, payload)
            }
            tag::REPLY => {
                let [is_large, lends] = unpack(flags);
                Self::Reply(call, ReplyFlags { is_large, lends, shape: ShapeNumber(code) }, rest)
            }
            tag::FAILURE => {
                let ([may_have_run], kind) =
                    (unpack(flags), *FAILURES.get(usize::from(code)).unwrap_or(&FAILURES[0]));
                Self::Failure { call, kind, may_have_run, text: rest }
            }
            tag::CANCEL => Self::Cancel(call),
            tag::FETCHED => Self::Fetched(call),
            tag::RELEASE => Self::Release(call),
            tag::WAITING => {
                let known = [Resource::Budget, Resource::Buffer];
                Self::Waiting(call, known.into_iter().find(|it| *it as u16 == code))
            }
            tag::SHAPE_WANTED => Self::ShapeWanted(call.0),
            tag::SHAPE => Self::Shape(call.0, rest),
            tag::CHANNEL => {
                let (from, message) = ChannelMessage::decode(flags, code, rest)?;
                Self::Channel(call, from, message)
            }
            _ => return None,
        })
    }
}

pub(crate) fn remote_error(kind: ErrorKind, may_have_run: bool, text: &[u8]) -> Error {
    Error::new(kind, String::from_utf8_lossy(&text[..text.len().min(MAX_ERROR_TEXT)]))
        .ran(may_have_run)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn whatever_decodes_survives_a_round_trip(tag in 0..14u8, rest in prop::collection::vec(any::<u8>(), 0..48)) {
            if let Some(message) = Message::decode(&[&[tag], &rest[..]].concat()) {
                let bytes = message.encode(|parts| parts.concat());
                prop_assert_eq!(Message::decode(&bytes), Some(message));
            }
        }
    }
}
