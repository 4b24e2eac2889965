//! Reading a link's stream: cutting it into frames, and landing data in exposures.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::events::READ;
use super::frame::{Control, FlowId, Frame, HEADER};
use super::handshake::out_of_turn;
use super::{Context, Link, State, greeting};
use crate::error::Fault;
use crate::memory::Locked;
use crate::transport::Kind;
use crate::{Error, ErrorKind};

/// Ahead of a long chunk, reading little spares copying it twice.
const SHORT_READ: usize = 1 << 10;

#[derive(Default)]
pub(super) struct Inbox {
    /// The start of a frame whose rest has not arrived.
    partial: Vec<u8>,
    /// The flow whose bytes come next, and how many of them.
    chunk: Option<(FlowId, usize)>,
}

impl Inbox {
    /// Whether the next byte starts a frame.
    pub fn is_empty(&self) -> bool {
        self.partial.is_empty() && self.chunk.is_none()
    }

    pub fn shrink(&mut self) {
        if self.partial.is_empty() {
            self.partial = Vec::new();
        }
    }
}

impl Link {
    /// Reads a bounded amount, and returns whether there was anything.
    pub(super) fn receive(&mut self, cx: &mut Context<'_>) -> Result<bool, Error> {
        let (mut has_read, events) = (false, cx.events.len());
        while cx.has_budget() {
            let was_in_chunk = self.inbox.chunk.is_some();
            if (if was_in_chunk { self.read_chunk(cx)? } else { self.read_frames(cx)? }) == 0 {
                break;
            }
            has_read = true;
            // Messages are handed over before looking for more.
            if !was_in_chunk && self.inbox.chunk.is_none() || cx.events.len() > events {
                break;
            }
        }
        Ok(has_read)
    }

    fn read_frames(&mut self, cx: &mut Context<'_>) -> Result<usize, Error> {
        let kept = self.inbox.partial.len();
        let wanted = if kept == 0 && self.flows.expects_data() { SHORT_READ } else { READ };
        let read = cx.transport.read(cx.link, &mut cx.events.spare()[kept..kept + wanted])?;
        if read == 0 {
            return Ok(0);
        }
        cx.charge(read);
        if kept > 0 {
            cx.events.spare()[..kept].copy_from_slice(&self.inbox.partial);
            self.inbox.partial.clear();
        }
        self.parse_spare(kept + read, cx).map(|()| read)
    }

    /// Parses the first `len` of the spare bytes in the batch of events.
    pub fn parse_spare(&mut self, len: usize, cx: &mut Context<'_>) -> Result<(), Error> {
        let (bytes, start) = cx.events.lend_bytes();
        let parsed = self.parse(&bytes[start..start + len], start, cx);
        cx.events.return_bytes(bytes);
        parsed
    }

    /// `offset` is where `bytes` lie in the batch of events.
    fn parse(&mut self, bytes: &[u8], offset: usize, cx: &mut Context<'_>) -> Result<(), Error> {
        let mut at = 0;
        while at < bytes.len() {
            let rest = &bytes[at..];
            let used = if self.inbox.chunk.is_some() {
                self.land(cx, |_, into| {
                    let len = into.len().min(rest.len());
                    into[..len].copy_from_slice(&rest[..len]);
                    Ok(len)
                })?
            } else if let State::Opening(handshake) = &mut self.state
                && !handshake.has_preamble
            {
                let Some(len) = greeting::check_preamble(rest)? else { break };
                handshake.has_preamble = true;
                len
            } else {
                let Some((frame, len)) = Frame::decode(rest)? else { break };
                match (frame, &self.state) {
                    (Frame::Message(_), State::Open(_)) => {
                        cx.events.push_message(cx.link, offset + at + HEADER..offset + at + len);
                    }
                    (Frame::Transfer(control), State::Open(_)) => self.on_control(control, cx)?,
                    _ => self.on_handshake(frame, cx)?,
                }
                len
            };
            at += used;
        }
        self.inbox.partial.extend_from_slice(&bytes[at..]);
        Ok(())
    }

    fn on_handshake(&mut self, frame: Frame<'_>, cx: &mut Context<'_>) -> Result<(), Error> {
        let State::Opening(handshake) = &mut self.state else { return Err(out_of_turn()) };
        if let Some(peer) = handshake.on_frame(frame, cx.local, &mut self.outbox)?.map(Arc::new) {
            cx.transport.admit(cx.link);
            self.maps_arenas =
                self.kind == Kind::Sm && peer.credentials.is_some_and(|it| it.is_own_user());
            cx.local.domain.links(self.maps_arenas).fetch_add(1, Relaxed);
            cx.events.push_opened(cx.link, Arc::clone(&peer));
            self.state = State::Open(peer);
        }
        Ok(())
    }

    fn on_control(&mut self, control: Control, cx: &mut Context<'_>) -> Result<(), Error> {
        self.flows.on_control(control, &mut self.outbox, cx)?;
        if let Control::Data { flow, len: len @ 1.. } = control {
            self.inbox.chunk = Some((flow, len as usize));
        }
        Ok(())
    }

    fn read_chunk(&mut self, cx: &mut Context<'_>) -> Result<usize, Error> {
        let read = self.land(cx, |cx, into| cx.transport.read(cx.link, into))?;
        cx.charge(read);
        Ok(read)
    }

    /// Lets `fill` write the chunk's next bytes: into the exposure, or nowhere if the flow has failed.
    fn land(
        &mut self,
        cx: &mut Context<'_>,
        fill: impl FnOnce(&mut Context<'_>, &mut [u8]) -> Result<usize, Error>,
    ) -> Result<usize, Error> {
        let (id, left) = self.inbox.chunk.expect("the caller checked");
        let flow = self.flows.find(id).expect("a receiving flow ends only by a frame");
        let landed = match flow.lock(&cx.local.domain, &mut self.outbox) {
            Some(mut target) if target.is_scattered() => {
                let bytes = &mut [0; Locked::SCATTERED_STEP][..left.min(Locked::SCATTERED_STEP)];
                let landed = fill(cx, bytes)?;
                let scattered = target.scatter(&bytes[..landed]);
                scattered.unwrap_or_else(|fault| flow.fail(fault, &mut self.outbox));
                landed
            }
            Some(mut target) => {
                let into = target.first_mut();
                let len = into.len().min(left);
                let (landed, touched) = match fill(cx, &mut into[..len]) {
                    // The kernel does not tell how far it got.
                    Err(error) if error.kind() == ErrorKind::OutOfRange => {
                        flow.fail(Fault::Truncated, &mut self.outbox);
                        (0, len)
                    }
                    landed => landed.map(|landed| (landed, landed))?,
                };
                target.wrote(touched);
                landed
            }
            None => fill(cx, &mut [0; 16 << 10][..left.min(16 << 10)])?,
        };
        flow.advance(landed);
        cx.traffic.received_bytes += landed as u64;
        self.inbox.chunk = (landed < left).then_some((id, left - landed));
        if landed > 0 {
            self.flows.progressed(cx.now);
        }
        Ok(landed)
    }
}
