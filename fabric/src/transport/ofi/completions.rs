//! Taking completions from the provider.
//!
//! A packet is handled where it lies, while the port is being polled. Whatever has to post in turn
//! needs the port, and is deferred until the poll is over.

use std::collections::VecDeque;

use super::io::Tag;
use super::libfabric::{Code, Completion, Landing, PeerIndex, Port};
use super::packet::{self, Body, Header};
use crate::LinkId;
use crate::memory::SlotCopy;

pub(super) enum Deferred {
    /// A copy of a packet that could not be handled in place.
    Packet(Vec<u8>),
    Sent(Option<LinkId>, PeerIndex, Result<(), Code>),
    SlotRead(usize, Result<SlotCopy, Code>),
    DataRead(usize, Result<(), Code>, Landing),
}

#[derive(Default)]
pub(super) struct Completions(VecDeque<Deferred>);

impl Completions {
    /// Drives the provider once, and returns whether anything completed. `on_packet` returns
    /// whether it is done with a packet.
    pub fn poll(
        &mut self,
        port: &mut Port<Tag>,
        mut on_packet: impl FnMut(Header, Body<'_>) -> bool,
    ) -> bool {
        let count = port.poll(|completion| {
            let deferred = match completion {
                Completion::Received(bytes) => match packet::decode(bytes) {
                    Some((header, body)) if !on_packet(header, body) => {
                        Deferred::Packet(bytes.to_vec())
                    }
                    _ => return,
                },
                Completion::Sent(Tag::Packet(link, peer), result) => {
                    Deferred::Sent(link, peer, result)
                }
                Completion::Peeked(Tag::ReadOp(op), result) => {
                    Deferred::SlotRead(op, result.map(SlotCopy::from_bytes))
                }
                Completion::Read(Tag::ReadOp(op), result, landing) => {
                    Deferred::DataRead(op, result, landing)
                }
                _ => unreachable!("each kind of operation has its own tag"),
            };
            self.0.push_back(deferred);
        });
        count > 0
    }

    pub fn pop_deferred(&mut self) -> Option<Deferred> {
        self.0.pop_front()
    }
}
