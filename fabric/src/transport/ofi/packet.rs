//! The packets that make connections out of libfabric's datagrams. All numbers are little-endian.

use bytes::{Buf, BufMut};

use crate::memory::DeviceKey;

/// Random, and chosen by the dialler. Its lowest bit says which end a packet is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ConnectionId(pub u64);

impl ConnectionId {
    pub fn other_end(self) -> Self {
        Self(self.0 ^ 1)
    }

    pub fn after_redirect(self) -> Self {
        Self(self.0.wrapping_add(2))
    }
}

/// Positions in a stream wrap; the window keeps them close together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub to: ConnectionId,
    /// How many bytes the sender had sent before this packet.
    pub offset: u32,
    /// How many bytes the sender has consumed.
    pub consumed: u32,
}

/// In a `Connect` nothing has been consumed yet, so that field announces features. Its top bit puts
/// it far outside the window, where every release ignores it.
const FOLLOWS_REDIRECTS: u32 = 1 << 31 | 1;

impl Header {
    /// For an answer from an endpoint that does not have the connection.
    pub fn answer(self) -> Self {
        Self { to: self.to.other_end(), offset: 0, consumed: 0 }
    }

    /// For a `Connect` whose sender would follow a `Redirect`.
    pub fn announcing_redirects(self) -> Self {
        Self { consumed: FOLLOWS_REDIRECTS, ..self }
    }

    pub fn announces_redirects(self) -> bool {
        self.consumed & FOLLOWS_REDIRECTS == FOLLOWS_REDIRECTS
    }

    /// For a `Probe` of a shard's home, which has no use for the two positions.
    pub fn naming_life(self, life: u64) -> Self {
        Self { offset: life as u32, consumed: (life >> 32) as u32, ..self }
    }

    pub fn life(self) -> u64 {
        u64::from(self.consumed) << 32 | u64::from(self.offset)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Body<'a> {
    Data(&'a [u8]),
    /// With the sender's name. It is repeated until something answers.
    Connect(&'a [u8]),
    /// Likewise. The name lets an endpoint that does not know the connection say so.
    Probe(&'a [u8]),
    /// Answers those two, and returns credit.
    Ack,
    /// Where a page of the sender's table of slots can be read.
    Page(u8, DeviceKey),
    Close,
    /// The sender has restarted, or has forgotten the connection.
    Unknown,
    /// Answers a `Connect` with the life and the name of the shard to connect to instead.
    Redirect(u64, &'a [u8]),
    /// The life of the shard that has dialled, and the name of its home.
    Home(u64, &'a [u8]),
    /// Asks for the clock of the peer's hints, at this time of the sender's.
    ClockQuery(u64),
    /// That time again, and the clock.
    Clock(u64, u64),
}

pub(super) const HEADER: usize = 17;

/// Writes a packet to the start of `out`, which it must fit, and returns its length.
pub(super) fn encode(header: Header, body: Body<'_>, mut out: &mut [u8]) -> usize {
    let (kind, bytes) = match body {
        Body::Data(bytes) => (1, bytes),
        Body::Connect(name) => (2, name),
        Body::Probe(name) => (3, name),
        Body::Ack => (4, &[][..]),
        Body::Page(..) => (5, &[][..]),
        Body::Close => (6, &[][..]),
        Body::Unknown => (7, &[][..]),
        Body::Redirect(_, name) => (8, name),
        Body::Home(_, name) => (9, name),
        Body::ClockQuery(_) => (10, &[][..]),
        Body::Clock(..) => (11, &[][..]),
    };
    let room = out.len();
    out.put_u8(kind);
    out.put_u64_le(header.to.0);
    out.put_u32_le(header.offset);
    out.put_u32_le(header.consumed);
    match body {
        Body::Redirect(word, _) | Body::Home(word, _) | Body::ClockQuery(word) => {
            out.put_u64_le(word)
        }
        Body::Clock(asked_at, clock) => [asked_at, clock].iter().for_each(|it| out.put_u64_le(*it)),
        Body::Page(number, at) => {
            out.put_u8(number);
            out.put_u64_le(at.key);
            out.put_u64_le(at.address);
        }
        _ => {}
    }
    out.put_slice(bytes);
    room - out.len()
}

pub(super) fn decode(packet: &[u8]) -> Option<(Header, Body<'_>)> {
    let (mut fields, mut rest) = packet.split_at_checked(HEADER)?;
    let kind = fields.get_u8();
    let header = Header {
        to: ConnectionId(fields.get_u64_le()),
        offset: fields.get_u32_le(),
        consumed: fields.get_u32_le(),
    };
    let body = match kind {
        1 => Body::Data(rest),
        2 => Body::Connect(rest),
        3 => Body::Probe(rest),
        4 => Body::Ack,
        5 => Body::Page(
            rest.try_get_u8().ok()?,
            DeviceKey { key: rest.try_get_u64_le().ok()?, address: rest.try_get_u64_le().ok()? },
        ),
        6 => Body::Close,
        7 => Body::Unknown,
        8 => Body::Redirect(rest.try_get_u64_le().ok()?, rest),
        9 => Body::Home(rest.try_get_u64_le().ok()?, rest),
        10 => Body::ClockQuery(rest.try_get_u64_le().ok()?),
        11 => Body::Clock(rest.try_get_u64_le().ok()?, rest.try_get_u64_le().ok()?),
        _ => return None,
    };
    Some((header, body))
}

#[test]
fn packets_stay_as_recorded() {
    let header = Header { to: ConnectionId(0x0807_0605_0403_0201), offset: 9, consumed: 10 };
    for (body, kind, rest) in [
        (Body::Data(b"ab"), 1, &b"ab"[..]),
        (Body::Connect(b"name"), 2, b"name"),
        (Body::Probe(b"name"), 3, b"name"),
        (Body::Ack, 4, b""),
        (
            Body::Page(3, DeviceKey { key: 4, address: 5 }),
            5,
            &[3, 4, 0, 0, 0, 0, 0, 0, 0, 5, 0, 0, 0, 0, 0, 0, 0],
        ),
        (Body::Close, 6, b""),
        (Body::Unknown, 7, b""),
        (Body::Redirect(3, b"name"), 8, b"\x03\0\0\0\0\0\0\0name"),
        (Body::Home(3, b"name"), 9, b"\x03\0\0\0\0\0\0\0name"),
        (Body::ClockQuery(3), 10, b"\x03\0\0\0\0\0\0\0"),
        (Body::Clock(3, 4), 11, b"\x03\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0"),
    ] {
        let (recorded, mut bytes) =
            ([&[kind, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 0, 0, 10, 0, 0, 0], rest].concat(), [0; 64]);
        let len = encode(header, body, &mut bytes);
        assert_eq!((&bytes[..len], decode(&recorded)), (&recorded[..], Some((header, body))));
    }
}
