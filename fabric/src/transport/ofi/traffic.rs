//! Sending packets, acting on those that arrive, and the timers that watch silent peers.

use std::time::Duration;

use super::connection::Connection;
use super::libfabric::{Code, Completion, PeerIndex, Refusal};
use super::names::Life;
use super::packet::{self, Body, ConnectionId, Header};
use super::{Ofi, TIME_TO_LEAVE, Tag, names};
use crate::memory::{Hold, ShareKind, SlotCopy};
use crate::transport::{Kind, Ready};
use crate::{Error, ErrorKind, LinkId, Time};

/// A peer that takes nothing can tie up only so many buffers.
pub(super) const MAX_SENDS_IN_FLIGHT: usize = 40;
/// Those who have not been admitted yet. No limit on descriptors bounds them here.
const MAX_CALLERS: usize = 4096;
const BACKOFF: std::ops::Range<Duration> = Duration::from_micros(5)..Duration::from_millis(20);
/// Peers that never stop sending hold up a close for this long.
const PATIENCE_FOR_QUIET: Duration = Duration::from_secs(1);

/// A completion that needs the port, and so has to wait until the poll is over.
pub(super) enum Deferred {
    Stranger { id: ConnectionId, name: Vec<u8>, wants_to_connect: bool },
    Sent(Option<LinkId>, PeerIndex, Result<(), Code>),
    Peeked(usize, Result<SlotCopy, Code>),
    Read(usize, Result<(), Code>, Hold),
}

impl Ofi {
    /// Posts the packet that is in `self.packet`.
    pub(super) fn post_packet(&mut self, link: LinkId) -> bool {
        let Some(connection) = self.connections.get_mut(link) else { return false };
        // Only completions tell how much is in flight.
        let is_fragile = self.port.terms().quirks.is_fragile;
        let injected =
            if is_fragile { None } else { self.port.inject(connection.peer, &self.packet) };
        let result = injected.unwrap_or_else(|| {
            if connection.sends_in_flight >= if is_fragile { 4 } else { MAX_SENDS_IN_FLIGHT } {
                return Err(Refusal::NotNow);
            }
            self.port.send(
                connection.peer,
                &self.packet,
                Tag::Packet(Some(link), connection.peer),
            )?;
            connection.sends_in_flight += 1;
            self.peers.retain(connection.peer);
            Ok(())
        });
        match result {
            Ok(()) => self.note_posted(),
            Err(Refusal::NotNow) => self.retry_later(link),
            Err(Refusal::Failed(code)) => self.fail(link, code),
        }
        result.is_ok()
    }

    /// For a connection that is no more. Nothing depends on its arrival.
    pub(super) fn post_last_packet(&mut self, to: PeerIndex, header: Header, body: Body<'_>) {
        packet::encode(header, body, &mut self.packet);
        if self.port.send(to, &self.packet, Tag::Packet(None, to)).is_ok() {
            self.last_packets += 1;
            self.peers.retain(to);
            self.note_posted();
        }
    }

    /// A provider that is not driven may sit on what was posted.
    pub(super) fn note_posted(&mut self) {
        self.nap = Duration::ZERO;
        if self.sleepers > 0 {
            self.bell.ring();
        }
    }

    pub(super) fn retry_later(&mut self, link: LinkId) {
        if let Some(connection) = self.connections.get_mut(link) {
            connection.backoff =
                (connection.backoff + connection.backoff / 4).clamp(BACKOFF.start, BACKOFF.end);
            self.retries.set(link.index(), Time::now() + connection.backoff);
            self.note_posted();
        }
    }

    fn fail(&mut self, link: LinkId, code: Code) {
        let cause = self.port.describe(code);
        // A lost probe is repeated, and may then find the peer restarted.
        if let Some(connection) =
            self.connections.get_mut(link).filter(|connection| !connection.is_probing())
        {
            connection.end(Error::new(
                ErrorKind::PeerLost,
                format_args!("the connection failed: {cause}"),
            ));
            self.ready.push(Ready::Link(link));
        }
    }

    /// Sends the control packets that are due, and returns whether all have gone.
    pub(super) fn pay_debts(&mut self, link: LinkId) -> bool {
        loop {
            let Some(connection) = self.connections.get_mut(link) else { return false };
            let share = connection.shares_sent.and_then(|sent| self.domain.nth_share(sent));
            let body = match share {
                _ if connection.owes_probe && connection.is_established => Body::Probe(&self.name),
                _ if connection.owes_probe => Body::Connect(&self.name),
                _ if connection.owes_ack => Body::Ack,
                None => return true,
                Some(share) => {
                    let page = share.arena.upgrade().filter(|_| share.kind == ShareKind::TablePage);
                    let at = page.and_then(|page| {
                        let region = self
                            .pages
                            .entry(share.number)
                            .or_insert_with(|| self.port.publish(&page));
                        region.as_ref()?.key_at(page.address())
                    });
                    let Some(at) = at else {
                        connection.shares_sent = connection.shares_sent.map(|sent| sent + 1);
                        continue;
                    };
                    Body::Page(share.number as u8, at)
                }
            };
            packet::encode(connection.header(), body, &mut self.packet);
            if !self.post_packet(link) {
                return false;
            }
            let Some(connection) = self.connections.get_mut(link) else { return false };
            connection.note_sent(0);
            if !std::mem::take(&mut connection.owes_probe)
                && !std::mem::take(&mut connection.owes_ack)
            {
                connection.shares_sent = connection.shares_sent.map(|sent| sent + 1);
            }
        }
    }

    /// Drives the provider once, and returns whether anything completed.
    #[inline]
    pub(super) fn drain(&mut self, now: Time) -> bool {
        let quiet_at = now + self.quiet_after();
        let count = self.port.poll(|completion| match completion {
            Completion::Received(bytes) => {
                let Some((header, body)) = packet::decode(bytes) else { return };
                let known = self
                    .by_id
                    .get(&header.to)
                    .and_then(|link| Some((*link, self.connections.get_mut(*link)?)));
                match (known, body) {
                    (Some((link, connection)), _) => {
                        if connection.hear(header, body) {
                            connection.last_heard = now;
                            self.watches.set(link.index(), quiet_at);
                            self.ready.extend(
                                connection.stop_probing().then_some(Ready::Confirmed(link)),
                            );
                        }
                        if connection.owes_ack {
                            self.retries.set(link.index(), now);
                        }
                        self.ready.push(Ready::Link(link));
                    }
                    (None, Body::Connect(name) | Body::Probe(name)) => {
                        let wants_to_connect = matches!(body, Body::Connect(_));
                        self.deferred.push(Deferred::Stranger {
                            id: header.to,
                            name: name.to_vec(),
                            wants_to_connect,
                        });
                    }
                    (None, _) => {}
                }
            }
            Completion::Sent(Tag::Packet(link, peer), result) => {
                self.deferred.push(Deferred::Sent(link, peer, result))
            }
            Completion::Peeked(Tag::Errand(errand), result) => {
                self.deferred.push(Deferred::Peeked(errand, result.map(SlotCopy::from_bytes)));
            }
            Completion::Read(Tag::Errand(errand), result, hold) => {
                self.deferred.push(Deferred::Read(errand, result, hold))
            }
            _ => unreachable!("each kind of operation has its own tag"),
        });
        while let Some(deferred) = self.deferred.pop() {
            match deferred {
                Deferred::Stranger { id, name, wants_to_connect } => {
                    self.meet(id, name, wants_to_connect)
                }
                Deferred::Sent(link, peer, result) => self.hear_sent(link, peer, result),
                Deferred::Peeked(errand, result) => self.hear_peek(errand, result),
                Deferred::Read(errand, result, hold) => self.hear_read(errand, result, hold),
            }
        }
        count > 0
    }

    /// Takes what has arrived, and what peers send before they hear the farewells.
    pub(super) fn drain_until_quiet(&mut self) {
        let started = Time::now();
        let mut last_busy = started;
        while last_busy < started + PATIENCE_FOR_QUIET {
            let now = Time::now();
            if self.drain(now) {
                last_busy = Time::now();
            } else if now >= last_busy + TIME_TO_LEAVE {
                return;
            }
        }
    }

    fn hear_sent(&mut self, link: Option<LinkId>, peer: PeerIndex, result: Result<(), Code>) {
        self.peers.release(peer);
        let Some(link) = link else { return self.last_packets -= 1 };
        if let Some(connection) = self.connections.get_mut(link) {
            connection.sends_in_flight -= 1;
            self.ready.extend((!connection.backoff.is_zero()).then_some(Ready::Link(link)));
        }
        result.unwrap_or_else(|code| self.fail(link, code));
    }

    fn meet(&mut self, id: ConnectionId, name: Vec<u8>, wants_to_connect: bool) {
        let is_waiting = self.callers.iter().any(|(waiting, _)| *waiting == id);
        if is_waiting || !names::is_plausible(&name, &self.name, self.port.terms()) {
            return;
        }
        if wants_to_connect && self.is_listening {
            if self.callers.len() + self.strangers < MAX_CALLERS {
                self.callers.push_back((id, name));
                self.ready.push(Ready::Listener(Kind::Ofi));
            }
        } else if let Some(peer) = self.peers.enter(&name, &mut self.port) {
            self.post_last_packet(
                peer,
                Header { to: id.other_end(), offset: 0, consumed: 0 },
                Body::Unknown,
            );
            self.peers.release(peer);
        }
    }

    /// How long a link is silent before its user is asked whether to probe.
    pub(super) fn quiet_after(&self) -> Duration {
        (self.silence_timeout / 4).min(Duration::from_secs(1))
    }

    pub(super) fn start_probing(&mut self, link: LinkId, now: Time) {
        if self.connections.get(link).is_some_and(|connection| !connection.is_probing()) {
            self.probe_again(link, now);
        }
    }

    fn probe_again(&mut self, link: LinkId, now: Time) {
        let Some(connection) = self.connections.get_mut(link) else { return };
        if connection.life.as_ref().is_some_and(Life::is_over) {
            connection.end(Error::new(ErrorKind::Forgotten, "the peer has restarted"));
            return self.ready.push(Ready::Link(link));
        }
        // The link above limits the time to connect.
        match connection.probe(if connection.is_established {
            self.silence_timeout
        } else {
            Duration::MAX
        }) {
            Some(pause) => self.watches.set(link.index(), now + pause),
            None => self.ready.push(Ready::Link(link)),
        }
        self.pay_debts(link);
    }

    #[inline]
    pub(super) fn run_timers(&mut self, now: Time) {
        while let Some(link) =
            self.retries.pop_expired(now).and_then(|index| self.connections.id_at(index))
        {
            self.pay_debts(link);
            self.ready.push(Ready::Link(link));
            let unposted = std::mem::take(&mut self.connection(link).unposted);
            unposted.into_iter().for_each(|errand| self.post_errand(errand));
        }
        while let Some(link) =
            self.watches.pop_expired(now).and_then(|index| self.connections.id_at(index))
        {
            if self.connections.get(link).is_some_and(Connection::is_probing) {
                self.probe_again(link, now);
            } else {
                self.connections.get_mut(link).into_iter().for_each(Connection::slim);
                self.ready.push(Ready::Quiet(link));
            }
        }
        if now >= self.next_chores {
            self.peers.forget_expired(now, &mut self.port);
            self.port.domain().close_one_due(now);
            self.next_chores = self.chores_due().min(now + Duration::from_secs(1));
        }
    }

    pub(super) fn chores_due(&self) -> Time {
        self.peers.next_expiry().min(self.port.domain().next_closing())
    }

    /// An idle engine probes nobody. So each new peer has two old ones checked, and the dead cannot
    /// pile up.
    pub(super) fn sweep(&mut self, now: Time) {
        for _ in 0..2 {
            let Some(link) = self.sweeping.pop_front() else { return };
            let Some(connection) = self.connections.get(link) else { continue };
            if now >= connection.last_heard + self.silence_timeout {
                self.start_probing(link, now);
            }
            self.sweeping.push_back(link);
        }
    }
}
