//! One connection's state. It does no I/O: packets come in, and flags say which are due to go out.
//!
//! ```text
//! dial ---> connecting --any packet--> established --admit--> admitted
//! accept -> awaiting admission ------------------------admit--^          any state --> ended
//! ```
//!
//! - *Connecting* has no room for data. Its probes go out as `Connect`, until something answers. A
//!   `Redirect` starts that afresh, with another peer; see `shards`.
//! - *Awaiting admission* is established, but the peer has proved nothing, so it may make this side
//!   buffer only a greeting.
//! - Only an *admitted* peer is told where the table of slots can be read.
//! - It is *ended* by `Unknown`, by `Close` once the bytes before that have arrived, by a failed
//!   send, by a breach of the window, when the probes run out or keep failing, or when its port is closed. The first cause stays, and the
//!   reader gets it after the bytes that had arrived.
//!
//! In each of these it may also be *probing*, from the first probe until a packet shows that the
//! connection is sound.

use std::net::SocketAddr;
use std::time::Duration;

use super::libfabric::PeerIndex;
use super::packet::{Body, ConnectionId, Header};
use super::port_check::PortCheck;
use super::shards::Home;
use super::shm;
use super::stream::{Stream, WINDOW};
use crate::{Error, ErrorKind, Time};

/// More than any greeting takes.
const GREETING: usize = 8 << 10;
const FIRST_PROBE: Duration = Duration::from_millis(10);
const SLOWEST_PROBE: Duration = Duration::from_millis(500);
/// A peer that is driven has nearly always answered by then, so its port is not tried before.
const CHECK_PORT_AFTER: Duration = Duration::from_millis(100);
/// After the provider has failed a probe, a peer that has restarted has this long to say so.
const AFTER_FAILURE: Duration = Duration::from_millis(1500);

pub(super) struct Connection {
    /// The id on packets for this end.
    pub id: ConnectionId,
    pub peer: PeerIndex,
    /// If the peer is a shard that does not have its endpoint's address.
    pub home: Option<Home>,
    pub shm_file: Option<shm::PeerFile>,
    /// Longer packets would crash the provider; see `shm`.
    pub only_injects: bool,
    /// The peer knows the connection.
    pub is_established: bool,
    pub awaits_admission: bool,
    pub ended: Option<Error>,
    pub is_ack_due: bool,
    pub is_probe_due: bool,
    pub is_home_probe_due: bool,
    /// This side's own home, until the peer has been told of it.
    pub untold_home: Option<Home>,
    /// How many of the domain's shares have been dealt with; `None` until the peer is admitted.
    pub shares_sent: Option<usize>,
    pub sends_in_flight: usize,
    /// Since the peer was last heard. They have no completions, but may hold the provider's buffers.
    pub injects: usize,
    pub last_sent: Time,
    pub last_heard: Time,
    /// How long it waits after the provider's "try again". Zero once a packet has been posted.
    pub backoff: Duration,
    pub stream: Stream,
    probing: Option<Probing>,
    /// Where the peer's stream ends.
    closes_at: Option<u32>,
}

/// The pauses are added up, so that time in which this side was not driven does not count.
struct Probing {
    waited: Duration,
    pause: Duration,
    /// The first failure that the provider reported, and how long had been waited then.
    failure: Option<(Error, Duration)>,
    ports: Vec<PortCheck>,
}

impl Connection {
    pub fn new(id: ConnectionId, peer: PeerIndex, now: Time) -> Self {
        Self {
            id,
            peer,
            home: None,
            shm_file: None,
            only_injects: false,
            is_established: false,
            awaits_admission: false,
            ended: None,
            is_ack_due: false,
            is_probe_due: false,
            is_home_probe_due: false,
            untold_home: None,
            shares_sent: None,
            sends_in_flight: 0,
            injects: 0,
            last_sent: now,
            last_heard: now,
            backoff: Duration::ZERO,
            stream: Stream::default(),
            probing: None,
            closes_at: None,
        }
    }

    pub fn header(&self) -> Header {
        let (offset, consumed) = (self.stream.sent(), self.stream.consumed());
        let header = Header { to: self.id.other_end(), offset, consumed };
        // All that it sends meanwhile is `Connect`.
        if self.may_be_redirected() { header.announcing_redirects() } else { header }
    }

    pub fn is_admitted(&self) -> bool {
        self.shares_sent.is_some()
    }

    pub fn may_be_redirected(&self) -> bool {
        !self.is_established && self.home.is_none()
    }

    /// A packet with [`Connection::header`] and so many bytes of data has been posted.
    pub fn on_posted(&mut self, data: usize) {
        self.stream.on_posted(data);
        self.backoff = Duration::ZERO;
    }

    pub fn room(&self) -> usize {
        if self.is_established { self.stream.room() } else { 0 }
    }

    pub fn end(&mut self, why: Error) {
        self.ended.get_or_insert(why);
    }

    /// Whether [`Connection::read`] would give bytes or an error.
    pub fn is_readable(&self) -> bool {
        self.stream.is_readable() || self.ended.is_some()
    }

    pub fn read(&mut self, into: &mut [u8]) -> Result<usize, Error> {
        let len = self.stream.read(into);
        self.is_ack_due |= self.stream.is_report_due();
        self.ended.clone().filter(|_| len == 0).map_or(Ok(len), Err)
    }

    /// Returns whether the packet shows that the connection is sound. After a loss none does, and
    /// what comes with a probe never does: its sender may have given up since.
    pub fn on_packet(&mut self, header: Header, body: Body<'_>) -> bool {
        if body == Body::Unknown {
            self.end(Error::new(
                ErrorKind::Forgotten,
                "the peer has restarted, or has forgotten the connection",
            ));
            return false;
        }
        self.stream.on_report(header.consumed);
        let is_in_step = header.offset.wrapping_sub(self.stream.received()) as i32 <= 0;
        match body {
            Body::Data(bytes) => {
                let limit = if self.awaits_admission { GREETING } else { 2 * WINDOW as usize };
                self.stream.on_data(header.offset, bytes, limit).unwrap_or_else(|why| self.end(why))
            }
            Body::Connect(_) | Body::Probe(_) => self.is_ack_due |= is_in_step,
            Body::Close => self.closes_at = Some(header.offset),
            _ => {}
        }
        if self.closes_at == Some(self.stream.received()) {
            self.end(Error::hung_up());
        }
        self.is_established = true;
        is_in_step && !matches!(body, Body::Probe(_) | Body::Page(..))
    }

    pub fn is_probing(&self) -> bool {
        self.probing.is_some()
    }

    /// Returns whether it was probing.
    pub fn stop_probing(&mut self) -> bool {
        (self.is_probe_due, self.is_home_probe_due) = (false, false);
        self.probing.take().is_some()
    }

    /// The provider has failed a packet. Returns whether that ends the connection at once: a lost
    /// probe is repeated for a while, and may then find the peer restarted.
    pub fn on_failure(&mut self, why: Error) -> bool {
        match &mut self.probing {
            Some(probing) => drop(probing.failure.get_or_insert((why, probing.waited))),
            None => self.end(why),
        }
        self.probing.is_none()
    }

    /// Ends it if the provider cannot post its probe, and all the peer's `ports` are closed. While the
    /// provider has a connection, a closed port may only mean a firewall.
    pub fn check_ports(&mut self, ports: impl Iterator<Item = SocketAddr>) {
        let is_due = |it: &&mut Probing| self.is_probe_due && it.waited > CHECK_PORT_AFTER;
        let Some(probing) = self.probing.as_mut().filter(is_due) else { return };
        if probing.ports.is_empty() {
            probing.ports = ports.map(PortCheck::new).collect();
        }
        if !probing.ports.is_empty() && probing.ports.iter_mut().all(PortCheck::is_refused) {
            self.end(Error::new(ErrorKind::PeerLost, "nobody listens at the peer's port"));
        } else {
            // The kernel's word counts for more than the provider's.
            probing.failure = None;
        }
    }

    /// Makes a probe due and returns the pause until the next, or else gives the peer up.
    pub fn probe(&mut self, timeout: Duration) -> Option<Duration> {
        if self.shm_file.as_ref().is_some_and(shm::PeerFile::is_replaced) {
            self.end(Error::new(ErrorKind::Forgotten, "the peer has restarted"));
            return None;
        }
        // The link above limits the time to connect.
        let timeout = if self.is_established { timeout } else { Duration::MAX };
        let (waited, failure, ports) = Default::default();
        let probing =
            self.probing.get_or_insert(Probing { waited, pause: FIRST_PROBE, failure, ports });
        let waited = probing.waited;
        if let Some((why, _)) = probing.failure.take_if(|(_, at)| waited >= *at + AFTER_FAILURE) {
            self.end(why);
            return None;
        }
        if probing.waited >= timeout {
            self.end(Error::new(
                ErrorKind::PeerLost,
                format_args!("the peer has answered no probe for {timeout:?}"),
            ));
            return None;
        }
        // The first probe is nearly always answered, so the home is spared it.
        self.is_home_probe_due = self.home.is_some() && !probing.waited.is_zero();
        let pause = probing.pause.min(timeout - probing.waited);
        (probing.waited, probing.pause) = (probing.waited + pause, (pause * 2).min(SLOWEST_PROBE));
        self.is_probe_due = true;
        Some(pause)
    }
}
