//! Building packets and posting them.
//!
//! Nothing is queued here. What the provider refuses stays due in its connection, or stays with the
//! writer, and is built again at the retry.

use std::collections::BTreeMap;
use std::io::{IoSlice, Write};

use super::connections::Connections;
use super::io::{Io, Tag};
use super::libfabric::{Code, Packet, PeerIndex, PostError};
use super::packet::{self, Body, Header};
use crate::memory::{DeviceKey, Region, Share, ShareKind};
use crate::{Domain, Error, ErrorKind, LinkId};

/// A peer that takes nothing can tie up only so many buffers, and as many again with injected packets.
const MAX_SENDS_IN_FLIGHT: usize = 40;
/// A longer write ends with a packet whose completion tells that all of it has left.
const MAX_UNTRACKED: usize = 8 << 10;
/// The same for packets that belong to no connection.
const MAX_UNLINKED_IN_FLIGHT: usize = 16;

pub(super) struct Sender {
    domain: Domain,
    /// The registered pages of the table of slots.
    pages: BTreeMap<usize, Option<Region>>,
    /// For each peer that has any.
    unlinked_in_flight: foldhash::HashMap<PeerIndex, usize>,
}

impl Sender {
    pub fn new(domain: &Domain) -> Self {
        let domain = domain.clone();
        Self { domain, pages: BTreeMap::new(), unlinked_in_flight: Default::default() }
    }

    /// Sends as much of `parts` as the window and the provider take, and returns how much that is.
    pub fn write(
        &mut self,
        link: LinkId,
        parts: &[IoSlice<'_>],
        connections: &mut Connections,
        io: &mut Io,
    ) -> usize {
        let (mut rest, mut part) = (parts.iter(), &[][..]);
        let (mut written, total) = (0, parts.iter().map(|part| part.len()).sum::<usize>());
        while written < total && self.flush_control(link, connections, io) {
            let connection = connections.open(link);
            let longest = match connection.only_injects {
                true => io.port.max_packet().min(io.port.attrs().inject_size),
                false => io.port.max_packet(),
            };
            let len = (total - written).min(connection.room()).min(longest - packet::HEADER);
            let is_last = len == total - written || len == connection.room();
            let is_tracked = is_last && total > MAX_UNTRACKED && !connection.only_injects;
            let header = connection.header();
            let build = |out: &mut [u8]| {
                let start = packet::encode(header, Body::Data(&[]), out);
                let mut room = &mut out[start..start + len];
                while !room.is_empty() {
                    while part.is_empty() {
                        part = rest.next().expect("the parts add up to `total`");
                    }
                    let count = room.write(part).unwrap_or(0);
                    part = &part[count..];
                }
                start + len
            };
            let packet = (len > 0).then(|| io.port.build(build));
            if !packet.is_some_and(|packet| post(link, packet, is_tracked, connections, io)) {
                break;
            }
            connections.open(link).on_posted(len);
            written += len;
        }
        written
    }

    /// Sends the control packets that are due, and returns whether all have gone.
    pub fn flush_control(
        &mut self,
        link: LinkId,
        connections: &mut Connections,
        io: &mut Io,
    ) -> bool {
        if connections.open(link).is_home_probe_due {
            self.probe_home(link, connections, io);
        }
        loop {
            let connection = connections.open(link);
            let share = connection.shares_sent.and_then(|sent| self.domain.nth_share(sent));
            let body = match share {
                _ if connection.is_probe_due && connection.is_established => Body::Probe(&io.name),
                _ if connection.is_probe_due => Body::Connect(&io.name),
                _ if connection.is_ack_due => Body::Ack,
                _ if let Some(home) = &connection.untold_home => Body::Home(home.life, &home.name),
                None => return true,
                Some(share) => match self.page_key(&share, io) {
                    Some(at) => Body::Page(share.number as u8, at),
                    None => {
                        connection.shares_sent = connection.shares_sent.map(|sent| sent + 1);
                        continue;
                    }
                },
            };
            let packet = io.port.build(|out| packet::encode(connection.header(), body, out));
            if !post(link, packet, false, connections, io) {
                return false;
            }
            let connection = connections.open(link);
            connection.on_posted(0);
            if !std::mem::take(&mut connection.is_probe_due)
                && !std::mem::take(&mut connection.is_ack_due)
                && connection.untold_home.take().is_none()
            {
                connection.shares_sent = connection.shares_sent.map(|sent| sent + 1);
            }
        }
    }

    /// It goes to another peer than the connection's packets, so neither waits for the other.
    #[cold]
    fn probe_home(&mut self, link: LinkId, connections: &mut Connections, io: &mut Io) {
        let (connection, name) = (connections.open(link), io.name.clone());
        let Some(home) = &connection.home else { return };
        let header = connection.header().naming_life(home.life);
        connection.is_home_probe_due = !self.post_to(&home.name, header, Body::Probe(&name), io);
        if connection.is_home_probe_due {
            connections.back_off(link);
        }
    }

    /// Where peers can read `share`, if it is a page of the table and the provider takes it.
    fn page_key(&mut self, share: &Share, io: &Io) -> Option<DeviceKey> {
        let page = share.arena.upgrade().filter(|_| share.kind == ShareKind::TablePage)?;
        let region = self.pages.entry(share.number).or_insert_with(|| io.port.publish(&page));
        region.as_ref()?.key_at(page.address())
    }

    /// Tries once to send a packet whose loss ends no connection. Returns whether it was posted.
    pub fn post_unlinked(
        &mut self,
        to: PeerIndex,
        header: Header,
        body: Body<'_>,
        io: &mut Io,
    ) -> bool {
        let has_room =
            self.unlinked_in_flight.get(&to).is_none_or(|it| *it < MAX_UNLINKED_IN_FLIGHT);
        let packet = has_room.then(|| io.port.build(|out| packet::encode(header, body, out)));
        let send = |packet| io.port.send(to, packet, Tag::Packet(None, to)).is_ok();
        let is_posted = packet.and_then(Result::ok).is_some_and(send);
        if is_posted {
            *self.unlinked_in_flight.entry(to).or_default() += 1;
            io.peers.retain(to);
        }
        // Even a refused post may have made progress inside the provider.
        io.waiter.wake();
        is_posted
    }

    /// Likewise, to an endpoint that has no connection here. The name must be plausible.
    pub fn post_to(&mut self, name: &[u8], header: Header, body: Body<'_>, io: &mut Io) -> bool {
        let Some(peer) = io.acquire_peer(name) else { return false };
        let is_posted = self.post_unlinked(peer, header, body, io);
        io.peers.release(peer);
        is_posted
    }

    pub fn has_unlinked_in_flight(&self) -> bool {
        !self.unlinked_in_flight.is_empty()
    }

    pub fn on_sent(
        &mut self,
        link: Option<LinkId>,
        peer: PeerIndex,
        result: Result<(), Code>,
        connections: &mut Connections,
        io: &mut Io,
    ) {
        io.peers.release(peer);
        let Some(link) = link else {
            return match self.unlinked_in_flight.get_mut(&peer) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.unlinked_in_flight.remove(&peer)),
            };
        };
        let Some(connection) = connections.get(link) else { return };
        connection.sends_in_flight -= 1;
        // A writer that was refused may find room now.
        if !connection.backoff.is_zero() {
            connections.report(link);
        }
        result.unwrap_or_else(|code| fail(link, code, connections, io));
    }
}

/// If it cannot, a retry or the connection's end follows.
fn post(
    link: LinkId,
    packet: Result<Packet, PostError>,
    is_tracked: bool,
    connections: &mut Connections,
    io: &mut Io,
) -> bool {
    let (connection, is_fragile) = (connections.open(link), io.port.attrs().quirks.is_fragile);
    let peer = connection.peer;
    let result = packet.and_then(|packet| {
        // Only completions tell how much is in flight.
        let may_inject = connection.injects < MAX_SENDS_IN_FLIGHT || connection.only_injects;
        if may_inject && !is_fragile && !is_tracked && packet.len <= io.port.attrs().inject_size {
            return io.port.inject(peer, packet).inspect(|()| connection.injects += 1);
        }
        if connection.sends_in_flight >= if is_fragile { 4 } else { MAX_SENDS_IN_FLIGHT } {
            io.port.discard(packet);
            return Err(PostError::TryAgain);
        }
        io.port.send(peer, packet, Tag::Packet(Some(link), peer))?;
        connection.sends_in_flight += 1;
        io.peers.retain(peer);
        Ok(())
    });
    match result {
        Ok(()) => io.waiter.wake(),
        Err(PostError::TryAgain) => {
            connections.back_off(link);
            io.waiter.wake();
        }
        Err(PostError::Failed(code)) => fail(link, code, connections, io),
    }
    result.is_ok()
}

fn fail(link: LinkId, code: Code, connections: &mut Connections, io: &Io) {
    let message = format_args!("the connection failed: {}", io.port.describe(code));
    if connections.open(link).on_failure(Error::new(ErrorKind::PeerLost, message)) {
        connections.report(link);
    }
}
