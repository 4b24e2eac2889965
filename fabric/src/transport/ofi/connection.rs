//! One connection's state: its two streams, and whether its peer is alive. It does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::io::Read;
use std::time::Duration;

use super::libfabric::PeerIndex;
use super::names::Life;
use super::packet::{Body, ConnectionId, Header};
use super::reads::Sights;
use crate::{Error, ErrorKind, Time};

/// How many bytes may be sent and not yet consumed.
const WINDOW: u32 = 512 << 10;
/// More than any greeting takes.
const GREETING: usize = 8 << 10;
const FIRST_PROBE: Duration = Duration::from_millis(10);
const SLOWEST_PROBE: Duration = Duration::from_secs(1);

pub(super) struct Connection {
    /// The id on packets for this end.
    pub id: ConnectionId,
    pub peer: PeerIndex,
    pub life: Option<Life>,
    /// See `housemates`.
    pub only_injects: bool,
    /// The peer knows the connection.
    pub is_established: bool,
    /// It was accepted, and has yet to be admitted.
    pub is_stranger: bool,
    pub ended: Option<Error>,
    pub owes_ack: bool,
    pub owes_probe: bool,
    /// How many of the domain's shares have been dealt with; `None` until the peer is trusted.
    pub shares_sent: Option<usize>,
    pub sends_in_flight: usize,
    pub last_sent: Time,
    pub last_heard: Time,
    /// How long to wait after the provider's next "try again".
    pub backoff: Duration,
    pub sights: Sights,
    /// The errands that the provider has refused, until the next retry.
    pub unposted: Vec<usize>,
    probing: Option<Probing>,

    sent: u32,
    peer_consumed: u32,
    inbox: VecDeque<u8>,
    /// Packets that overtook others, by their offsets, and their bytes together.
    early: BTreeMap<u32, Vec<u8>>,
    early_bytes: usize,
    received: u32,
    reported: u32,
    closes_at: Option<u32>,
}

/// The pauses are added up, so that time in which this side was not driven does not count.
struct Probing {
    waited: Duration,
    pause: Duration,
}

impl Connection {
    pub fn new(id: ConnectionId, peer: PeerIndex, now: Time) -> Self {
        Self {
            id,
            peer,
            life: None,
            only_injects: false,
            is_established: false,
            is_stranger: false,
            ended: None,
            owes_ack: false,
            owes_probe: false,
            shares_sent: None,
            sends_in_flight: 0,
            last_sent: now,
            last_heard: now,
            backoff: Duration::ZERO,
            sights: Sights::default(),
            unposted: Vec::new(),
            probing: None,
            sent: 0,
            peer_consumed: 0,
            inbox: VecDeque::new(),
            early: BTreeMap::new(),
            early_bytes: 0,
            received: 0,
            reported: 0,
            closes_at: None,
        }
    }

    fn consumed(&self) -> u32 {
        self.received.wrapping_sub(self.inbox.len() as u32)
    }

    pub fn header(&self) -> Header {
        Header { to: self.id.other_end(), offset: self.sent, consumed: self.consumed() }
    }

    /// A packet with [`Connection::header`] and so many bytes of data has been posted.
    pub fn note_sent(&mut self, data: usize) {
        self.sent = self.sent.wrapping_add(data as u32);
        (self.reported, self.backoff) = (self.consumed(), Duration::ZERO);
    }

    pub fn room(&self) -> usize {
        if self.is_established {
            (WINDOW - self.sent.wrapping_sub(self.peer_consumed)) as usize
        } else {
            0
        }
    }

    pub fn end(&mut self, why: Error) {
        self.ended.get_or_insert(why);
    }

    pub fn has_news(&self) -> bool {
        !self.inbox.is_empty() || self.ended.is_some()
    }

    pub fn read(&mut self, into: &mut [u8]) -> Result<usize, Error> {
        let len = self.inbox.read(into).unwrap_or(0);
        self.owes_ack |= self.consumed().wrapping_sub(self.reported) >= WINDOW / 4;
        self.ended.clone().filter(|_| len == 0).map_or(Ok(len), Err)
    }

    /// An idle connection keeps only a little memory.
    pub fn slim(&mut self) {
        self.inbox.shrink_to(1 << 10);
    }

    /// Returns whether the packet shows that the connection is sound. After a loss none does, and
    /// what comes with a probe never does: its sender may have given up since.
    pub fn hear(&mut self, header: Header, body: Body<'_>) -> bool {
        if body == Body::Unknown {
            self.end(Error::new(
                ErrorKind::Forgotten,
                "the peer has restarted, or has forgotten the connection",
            ));
            return false;
        }
        if header.consumed.wrapping_sub(self.peer_consumed)
            <= self.sent.wrapping_sub(self.peer_consumed)
        {
            self.peer_consumed = header.consumed;
        }
        let is_in_step = header.offset.wrapping_sub(self.received) as i32 <= 0;
        match body {
            Body::Data(bytes) => self.take_data(header.offset, bytes),
            Body::Connect(_) | Body::Probe(_) => self.owes_ack |= is_in_step,
            Body::Page(number, at) => self.sights.learn_page(number.into(), at),
            Body::Close => self.closes_at = Some(header.offset),
            Body::Ack | Body::Unknown => {}
        }
        if self.closes_at == Some(self.received) {
            self.end(Error::hung_up());
        }
        self.is_established = true;
        is_in_step && !matches!(body, Body::Probe(_) | Body::Page(..))
    }

    fn take_data(&mut self, offset: u32, bytes: &[u8]) {
        // Small packets are charged extra, or a peer could fill the map with them.
        let buffered = self.inbox.len() + self.early_bytes + self.early.len() * 16;
        let limit = if self.is_stranger { GREETING } else { 2 * WINDOW as usize };
        if buffered + bytes.len() > limit || offset.wrapping_sub(self.received) > WINDOW {
            return self.end(Error::protocol("it sent more than its window"));
        }
        if offset != self.received {
            self.early_bytes += bytes.len();
            return drop(self.early.insert(offset, bytes.to_vec()));
        }
        self.append(bytes);
        while let Some(next) = self.early.remove(&self.received) {
            self.early_bytes -= next.len();
            self.append(&next);
        }
    }

    fn append(&mut self, bytes: &[u8]) {
        self.inbox.extend(bytes);
        self.received = self.received.wrapping_add(bytes.len() as u32);
    }

    pub fn is_probing(&self) -> bool {
        self.probing.is_some()
    }

    /// Returns whether it was probing.
    pub fn stop_probing(&mut self) -> bool {
        self.owes_probe = false;
        self.probing.take().is_some()
    }

    /// Owes a probe and returns the pause until the next, or else gives the peer up.
    pub fn probe(&mut self, patience: Duration) -> Option<Duration> {
        let probing =
            self.probing.get_or_insert(Probing { waited: Duration::ZERO, pause: FIRST_PROBE });
        if probing.waited >= patience {
            self.end(Error::new(
                ErrorKind::PeerLost,
                format_args!("the peer has answered no probe for {patience:?}"),
            ));
            return None;
        }
        let pause = probing.pause.min(patience - probing.waited);
        (probing.waited, probing.pause) = (probing.waited + pause, (pause * 2).min(SLOWEST_PROBE));
        self.owes_probe = true;
        Some(pause)
    }
}
