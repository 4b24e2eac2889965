//! The frames that a link's stream is cut into. All numbers are little-endian.

use bytes::{Buf, BufMut};

use crate::error::Fault;
use crate::memory::{DeviceKey, Hint};
use crate::{Error, Key, Place};

/// The length of the longest message.
pub const MAX_MESSAGE: usize = (64 << 10) + 256;
/// A frame starts with its kind in one byte and the length of its body in three.
pub(super) const HEADER: usize = 4;

/// A flag in the byte that may follow a pull or a resume.
const MAY_STAGE: u8 = 1;

/// A transfer on a link. Each side numbers those that it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FlowId {
    Ours(u64),
    Theirs(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame<'a> {
    Challenge(&'a [u8]),
    Proof(&'a [u8]),
    Hello(&'a [u8]),
    /// In place of a greeting: why the peer is turned away.
    Refusal(&'a [u8]),
    Message(&'a [u8]),
    Transfer(Control),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Control {
    /// Asks the owner for bytes. If it `may_stage` them, they may come as `Staged` too.
    Pull { serial: u64, source: Place, len: u64, may_stage: bool },
    /// Asks the owner to read from `source`; without one, the bytes follow as data.
    Push { serial: u64, target: Place, len: u64, source: Option<Place>, hint: Option<Hint> },
    /// The owner cannot read the source, and asks for its last `left` bytes as data.
    Resume { serial: u64, left: u64, may_stage: bool },
    /// `len` bytes follow the frame. They count only if the sender's `End` has no fault.
    Data { flow: FlowId, len: u32 },
    /// This side is done with the flow. The owner's `End` is a flow's last frame.
    End { flow: FlowId, fault: Option<Fault> },
    /// Asks the other side to end early.
    Stop { flow: FlowId },
    /// The owner is still reading a push.
    Progress,
    /// The flow's next `len` bytes can be read there, until they are `Taken`.
    Staged { flow: FlowId, at: DeviceKey, len: u32 },
    /// The oldest chunk that was staged has been read.
    Taken { flow: FlowId },
    /// The chunks cannot be read after all. Asks for the last `left` bytes as data.
    Unstage { flow: FlowId, left: u64 },
}

mod kind {
    pub const HELLO: u8 = 1;
    pub const REFUSAL: u8 = 2;
    pub const MESSAGE: u8 = 3;
    pub const PULL: u8 = 4;
    pub const PUSH: u8 = 5;
    pub const OFFER: u8 = 6;
    pub const RESUME: u8 = 7;
    pub const DATA: u8 = 8;
    pub const END: u8 = 9;
    pub const STOP: u8 = 10;
    pub const PROGRESS: u8 = 11;
    pub const CHALLENGE: u8 = 12;
    pub const PROOF: u8 = 13;
    pub const STAGED: u8 = 14;
    pub const TAKEN: u8 = 15;
    pub const UNSTAGE: u8 = 16;
}

#[inline]
fn header(kind: u8, len: usize) -> [u8; HEADER] {
    (u32::from(kind) | (len as u32) << 8).to_le_bytes()
}

#[inline]
pub(crate) fn message_header(len: usize) -> [u8; HEADER] {
    header(kind::MESSAGE, len)
}

/// The length of the body after `header`, if that starts a message.
#[inline]
pub(super) fn message_len(header: [u8; HEADER]) -> Option<usize> {
    let word = u32::from_le_bytes(header);
    (word as u8 == kind::MESSAGE).then_some(word as usize >> 8)
}

impl<'a> Frame<'a> {
    pub fn encode(self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u32_le(0);
        let (kind, body) = match self {
            Self::Challenge(body) => (kind::CHALLENGE, body),
            Self::Proof(body) => (kind::PROOF, body),
            Self::Hello(body) => (kind::HELLO, body),
            Self::Refusal(body) => (kind::REFUSAL, body),
            Self::Message(body) => (kind::MESSAGE, body),
            Self::Transfer(control) => (control.encode(out), &[][..]),
        };
        out.put_slice(body);
        let header = header(kind, out.len() - start - HEADER);
        out[start..start + HEADER].copy_from_slice(&header);
    }

    /// The first frame in `bytes` and its length, or `None` if it has not all arrived.
    pub fn decode(bytes: &'a [u8]) -> Result<Option<(Self, usize)>, Error> {
        let Some((header, rest)) = bytes.split_first_chunk::<HEADER>() else { return Ok(None) };
        let (kind, len) = (header[0], u32::from_le_bytes(*header) as usize >> 8);
        if len > MAX_MESSAGE {
            return Err(Error::protocol(format_args!("a frame claims {len} bytes")));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let frame = match kind {
            kind::MESSAGE => Self::Message(body),
            kind::CHALLENGE => Self::Challenge(body),
            kind::PROOF => Self::Proof(body),
            kind::HELLO => Self::Hello(body),
            kind::REFUSAL => Self::Refusal(body),
            _ => Self::Transfer(Control::decode(kind, body).ok_or_else(|| {
                Error::protocol(format_args!("a frame of kind {kind} is unknown or malformed"))
            })?),
        };
        Ok(Some((frame, HEADER + len)))
    }
}

impl Control {
    fn encode(self, out: &mut Vec<u8>) -> u8 {
        match self {
            Self::Pull { serial, source, len, may_stage } => {
                out.put_u64_le(serial);
                put_place(out, source);
                out.put_u64_le(len);
                out.extend(may_stage.then_some(MAY_STAGE));
                kind::PULL
            }
            Self::Push { serial, target, len, source, hint } => {
                out.put_u64_le(serial);
                put_place(out, target);
                out.put_u64_le(len);
                let Some(source) = source else { return kind::PUSH };
                put_place(out, source);
                hint.inspect(|hint| hint.encode(out));
                kind::OFFER
            }
            Self::Resume { serial, left, may_stage } => {
                out.put_u64_le(serial);
                out.put_u64_le(left);
                out.extend(may_stage.then_some(MAY_STAGE));
                kind::RESUME
            }
            Self::Data { flow, len } => {
                put_flow(out, flow);
                out.put_u32_le(len);
                kind::DATA
            }
            Self::End { flow, fault } => {
                put_flow(out, flow);
                // Last, so that the outbox can find it and change its mind.
                out.put_u8(fault.map_or(0, |fault| fault as u8));
                kind::END
            }
            Self::Stop { flow } => {
                put_flow(out, flow);
                kind::STOP
            }
            Self::Progress => kind::PROGRESS,
            Self::Staged { flow, at, len } => {
                put_flow(out, flow);
                out.put_u64_le(at.key);
                out.put_u64_le(at.address);
                out.put_u32_le(len);
                kind::STAGED
            }
            Self::Taken { flow } => {
                put_flow(out, flow);
                kind::TAKEN
            }
            Self::Unstage { flow, left } => {
                put_flow(out, flow);
                out.put_u64_le(left);
                kind::UNSTAGE
            }
        }
    }

    /// Bytes after the known fields are ignored, so that a frame can grow.
    fn decode(kind: u8, mut body: &[u8]) -> Option<Self> {
        let body = &mut body;
        Some(match kind {
            kind::PULL => Self::Pull {
                serial: word(body)?,
                source: place(body)?,
                len: word(body)?,
                may_stage: may_stage(body),
            },
            kind::PUSH | kind::OFFER => Self::Push {
                serial: word(body)?,
                target: place(body)?,
                len: word(body)?,
                source: if kind == kind::OFFER { Some(place(body)?) } else { None },
                hint: Hint::decode(body),
            },
            kind::RESUME => {
                Self::Resume { serial: word(body)?, left: word(body)?, may_stage: may_stage(body) }
            }
            kind::DATA => Self::Data { flow: flow(body)?, len: body.try_get_u32_le().ok()? },
            kind::END => Self::End {
                flow: flow(body)?,
                fault: match body.try_get_u8().ok()? {
                    0 => None,
                    byte => Some(Fault::from_wire(byte)),
                },
            },
            kind::STOP => Self::Stop { flow: flow(body)? },
            kind::PROGRESS => Self::Progress,
            kind::STAGED => Self::Staged {
                flow: flow(body)?,
                at: DeviceKey { key: word(body)?, address: word(body)? },
                len: body.try_get_u32_le().ok()?,
            },
            kind::TAKEN => Self::Taken { flow: flow(body)? },
            kind::UNSTAGE => Self::Unstage { flow: flow(body)?, left: word(body)? },
            _ => return None,
        })
    }
}

fn may_stage(flags: &[u8]) -> bool {
    flags.first().is_some_and(|flags| flags & MAY_STAGE != 0)
}

fn word(body: &mut &[u8]) -> Option<u64> {
    body.try_get_u64_le().ok()
}

fn put_place(out: &mut Vec<u8>, place: Place) {
    out.put_slice(&place.key.to_bytes());
    out.put_u64_le(place.offset);
}

fn place(body: &mut &[u8]) -> Option<Place> {
    let mut key = [0; 12];
    body.try_copy_to_slice(&mut key).ok()?;
    Some(Place { key: Key::from_bytes(key), offset: word(body)? })
}

/// The byte says who started the flow: 0 for the frame's sender, 1 for its receiver.
fn put_flow(out: &mut Vec<u8>, flow: FlowId) {
    let (FlowId::Ours(serial) | FlowId::Theirs(serial)) = flow;
    out.put_u64_le(serial);
    out.put_u8(matches!(flow, FlowId::Theirs(_)).into());
}

fn flow(body: &mut &[u8]) -> Option<FlowId> {
    match (word(body)?, body.try_get_u8().ok()?) {
        (serial, 0) => Some(FlowId::Theirs(serial)),
        (serial, 1) => Some(FlowId::Ours(serial)),
        _ => None,
    }
}
