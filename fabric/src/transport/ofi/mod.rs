//! Cluster networks through libfabric.
//!
//! A provider gives reliable datagrams and remote reads, but no connections and no word of a dead
//! peer. This back end makes streams out of the datagrams, and probes peers that fall silent.

mod connection;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod housemates;
mod libfabric;
mod names;
mod open;
mod packet;
mod peers;
mod reads;
mod traffic;

use std::collections::{BTreeMap, VecDeque};
use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use slab::Slab;

pub(crate) use self::names::Purpose;
pub(crate) use self::open::{Opened, providers};

use self::connection::Connection;
use self::libfabric::{MIN_READ, PeerIndex, Port};
use self::packet::{Body, ConnectionId};
use self::peers::Peers;
use self::reads::Errand;
use self::traffic::Deferred;
use super::{Habits, KNOWN, Kind, Origin, Polling, Ready, RemoteRead, Step, Transport};
use crate::address::Route;
use crate::memory::{Locked, Region};
use crate::sys::{ForeignListener, Interest};
use crate::{Bell, ByLink, Deadlines, Domain, Error, ErrorKind, LinkId, Settings, Time, Wait, sys};

/// After this much silence the peer may have restarted, and is probed before it is called.
const SUSPECT_AFTER: Duration = Duration::from_millis(50);
/// The pauses between polls of a provider that has nothing to sleep on.
const NAP: std::ops::Range<Duration> = Duration::from_micros(20)..Duration::from_millis(5);
/// An injected packet has no completion, so it is given this long to leave.
const TIME_TO_LEAVE: Duration = Duration::from_millis(2);

pub(super) struct Ofi {
    /// First, so that the provider is closed before anything that it may refer to is dropped.
    port: Port<Tag>,
    /// The `tcp` provider listens even on a side that only dials.
    _provider_socket: Option<ForeignListener>,
    domain: Domain,
    bell: Bell,
    silence_timeout: Duration,
    name: Vec<u8>,
    is_listening: bool,
    peers: Peers,
    connections: ByLink<Connection>,
    by_id: foldhash::HashMap<ConnectionId, LinkId>,
    /// Those who have asked to connect, and their names.
    callers: VecDeque<(ConnectionId, Vec<u8>)>,
    /// How many of the connections are those of strangers.
    strangers: usize,
    sweeping: VecDeque<LinkId>,
    /// The registered pages of the table of slots.
    pages: BTreeMap<usize, Option<Region>>,
    errands: Slab<Errand>,
    last_packets: usize,
    retries: Deadlines,
    watches: Deadlines,
    next_chores: Time,
    nap: Duration,
    /// How often it has been about to sleep since anything completed.
    futile_waits: u32,
    is_starved: bool,
    sleepers: usize,
    packet: Vec<u8>,
    deferred: Vec<Deferred>,
    ready: Vec<Ready>,
}

#[derive(Clone, Copy)]
enum Tag {
    Packet(Option<LinkId>, PeerIndex),
    Errand(usize),
}

impl Ofi {
    pub fn new(
        Opened { port, .. }: Opened,
        settings: &Settings,
        domain: &Domain,
        bell: &Bell,
    ) -> Result<Self, Error> {
        let name = port.name().map_err(|code| {
            Error::new(ErrorKind::Io, format_args!("fi_getname: {}", port.describe(code)))
        })?;
        if port.terms().quirks.is_shm {
            housemates::move_in(&name);
        }
        if let Some(wait_fd) = port.wait_fd() {
            let watched = bell.watch(wait_fd, Ready::Listener(Kind::Ofi).into());
            watched
                .map_err(|cause| Error::os(ErrorKind::Io, "cannot watch the provider", cause))?;
        }
        let provider_socket = match port.terms().quirks.leaks_listener {
            // SAFETY: the socket with this name is the provider's, and lives as long as the port.
            true => unsafe { ForeignListener::find(&name) },
            false => None,
        };
        Ok(Self {
            port,
            _provider_socket: provider_socket,
            domain: domain.clone(),
            bell: bell.clone(),
            silence_timeout: settings.silence_timeout,
            name,
            is_listening: false,
            peers: Peers::default(),
            connections: ByLink::default(),
            by_id: Default::default(),
            callers: VecDeque::new(),
            strangers: 0,
            sweeping: VecDeque::new(),
            pages: BTreeMap::new(),
            errands: Slab::new(),
            last_packets: 0,
            retries: Deadlines::default(),
            watches: Deadlines::default(),
            next_chores: Time::ZERO,
            nap: Duration::ZERO,
            futile_waits: 0,
            is_starved: false,
            sleepers: 0,
            packet: Vec::new(),
            deferred: Vec::new(),
            ready: Vec::new(),
        })
    }

    fn add(&mut self, link: LinkId, id: ConnectionId, name: &[u8]) -> Option<&mut Connection> {
        let (peer, now) = (self.peers.enter(name, &mut self.port)?, Time::now());
        self.sweep(now);
        self.sweeping.push_back(link);
        self.by_id.insert(id, link);
        let connection = self.connections.insert(link, Connection::new(id, peer, now));
        connection.life = names::Life::of(name);
        connection.only_injects = self.port.terms().major_version >= 2 && housemates::is_here(name);
        Some(connection)
    }

    /// A provider that is out of descriptors cannot accept, and its own stays readable. Meanwhile
    /// it is polled between naps.
    fn review_starvation(&mut self) {
        self.futile_waits = self.futile_waits.saturating_add(1);
        let is_starved =
            (self.is_starved || self.futile_waits > 16) && self.bell.check_descriptors().is_err();
        if let Some(wait_fd) = self.port.wait_fd().filter(|_| is_starved != self.is_starved) {
            let interest = if is_starved { Interest::Nothing } else { Interest::Read };
            let _ = self.bell.rewatch(wait_fd, Ready::Listener(Kind::Ofi).into(), interest);
        }
        self.is_starved = is_starved;
    }

    fn connection(&mut self, link: LinkId) -> &mut Connection {
        self.connections.get_mut(link).expect(KNOWN)
    }
}

impl Transport for Ofi {
    fn habits(&self) -> Habits {
        Habits {
            polling: Polling::Needless,
            batch_bytes: self.port.max_packet(),
            carried_push: 2 * MIN_READ as u64,
            trusted_for: Duration::from_micros(100),
        }
    }

    fn listen(&mut self, _: &Route) -> Result<Route, Error> {
        self.is_listening = true;
        Ok(Route::Ofi(names::route_of(&self.name, self.port.terms())))
    }

    fn listener(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn dial(&mut self, link: LinkId, route: &Route) -> Result<Origin, Error> {
        let Route::Ofi(to) = route else { unreachable!("routes are sorted by kind") };
        let name = names::name_of(to, self.port.terms())?;
        let id =
            sys::random().map_err(|cause| Error::os(ErrorKind::Io, "cannot connect", cause))?;
        let is_plausible = names::is_plausible(&name, &self.name, self.port.terms());
        if is_plausible && self.port.terms().quirks.is_shm {
            self.peers.refresh(&name, &mut self.port);
        }
        if !is_plausible || self.add(link, ConnectionId(id), &name).is_none() {
            return Err(Error::new(
                ErrorKind::Unreachable,
                "cannot connect: the provider refuses the address",
            ));
        }
        self.start_probing(link, Time::now());
        Ok(Origin { label: route.to_string(), credentials: None })
    }

    fn accept(&mut self, link: LinkId) -> Result<Option<Origin>, Error> {
        while let Some((id, name)) = self.callers.pop_front() {
            let Some(connection) = self.add(link, id, &name) else { continue };
            (connection.is_established, connection.is_stranger) = (true, true);
            self.strangers += 1;
            return Ok(Some(Origin {
                label: names::route_of(&name, self.port.terms()).to_string(),
                credentials: None,
            }));
        }
        Ok(None)
    }

    fn admit(&mut self, link: LinkId) {
        self.strangers -= usize::from(std::mem::take(&mut self.connection(link).is_stranger));
        self.connection(link).shares_sent = Some(0);
        self.pay_debts(link);
    }

    fn close(&mut self, link: LinkId) {
        let connection = self.connections.remove(link).expect(KNOWN);
        self.by_id.remove(&connection.id);
        self.strangers -= usize::from(connection.is_stranger);
        self.retries.set(link.index(), Time::NEVER);
        self.watches.set(link.index(), Time::NEVER);
        if connection.is_established && connection.ended.is_none() {
            self.post_last_packet(connection.peer, connection.header(), Body::Close);
        }
        self.peers.release(connection.peer);
        connection.unposted.into_iter().for_each(|errand| self.post_errand(errand));
    }

    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Error> {
        let connection = self.connection(link);
        let len = connection.read(into)?;
        if connection.owes_ack {
            self.pay_debts(link);
        }
        Ok(len)
    }

    fn write(&mut self, link: LinkId, parts: &[IoSlice<'_>]) -> Result<usize, Error> {
        let (mut rest, mut part) = (parts.iter(), &[][..]);
        let (mut written, total) = (0, parts.iter().map(|part| part.len()).sum::<usize>());
        while written < total && self.pay_debts(link) {
            let connection = self.connections.get_mut(link).expect(KNOWN);
            let longest = self.port.max_packet().min(if connection.only_injects {
                self.port.terms().inject_size
            } else {
                usize::MAX
            });
            let len = (total - written).min(connection.room()).min(longest - packet::HEADER);
            packet::encode(connection.header(), Body::Data(&[]), &mut self.packet);
            while let missing @ 1.. = packet::HEADER + len - self.packet.len() {
                while part.is_empty() {
                    part = rest.next().expect("the parts add up to `total`");
                }
                self.packet.extend(part.split_off(..missing.min(part.len())).unwrap_or_default());
            }
            if len == 0 || !self.post_packet(link) {
                break;
            }
            self.connection(link).note_sent(len);
            written += len;
        }
        if written > 0 {
            let (now, quiet_after) = (Time::now(), self.quiet_after());
            let connection = self.connection(link);
            connection.last_sent = now;
            if !connection.is_probing() && now >= connection.last_heard + quiet_after {
                self.watches.set_if_earlier(link.index(), now + quiet_after);
            }
        }
        Ok(written)
    }

    fn read_remote(&mut self, link: LinkId, read: &mut RemoteRead, into: &mut Locked<'_>) -> Step {
        self.read_directly(link, read, into)
    }

    fn is_broken(&mut self, link: LinkId) -> bool {
        // A farewell may be waiting in the provider.
        if (0..8).take_while(|_| self.drain(Time::now())).count() > 0 {
            self.note_posted();
        }
        self.connection(link).ended.is_some()
    }

    fn is_confirmed(&mut self, link: LinkId, now: Time) -> bool {
        let is_confirmed = now < self.connection(link).last_heard + SUSPECT_AFTER;
        if !is_confirmed {
            self.start_probing(link, now);
        }
        is_confirmed
    }

    fn probe(&mut self, link: LinkId, now: Time) {
        self.start_probing(link, now);
    }

    fn is_delivered(&mut self, link: LinkId) -> bool {
        let connection = self.connection(link);
        connection.sends_in_flight == 0 && Time::now() >= connection.last_sent + TIME_TO_LEAVE
    }

    fn arm(&mut self, link: LinkId, _writing: bool) -> bool {
        !self.connection(link).has_news()
    }

    fn poll(&mut self, now: Time, ready: &mut Vec<Ready>) {
        if self.drain(now) {
            (self.nap, self.futile_waits) = (Duration::ZERO, 0);
        }
        self.run_timers(now);
        ready.append(&mut self.ready);
    }

    fn prepare_wait(&mut self, now: Time) -> Wait {
        self.sleepers += 1;
        self.review_starvation();
        if !self.ready.is_empty()
            || !self.callers.is_empty()
            || !self.is_starved && !self.port.may_sleep()
        {
            self.ready.extend((!self.callers.is_empty()).then_some(Ready::Listener(Kind::Ofi)));
            return Wait::Busy;
        }
        self.next_chores = self.chores_due();
        self.nap = (self.nap + self.nap / 8).clamp(NAP.start, NAP.end);
        let nap_until =
            if self.port.can_wake() && !self.is_starved { Time::NEVER } else { now + self.nap };
        let until = nap_until
            .min(self.retries.earliest())
            .min(self.watches.earliest())
            .min(self.next_chores);
        self.next_chores = self.next_chores.min(now + Duration::from_secs(1));
        Wait::Until(until)
    }

    fn finish_wait(&mut self) {
        self.sleepers = self.sleepers.saturating_sub(1);
    }
}

impl Drop for Ofi {
    fn drop(&mut self) {
        // Farewells spare the peers a wait, but nothing waits long for them.
        let until = Time::now() + TIME_TO_LEAVE;
        while self.last_packets > 0 && Time::now() < until {
            self.drain(until);
        }
        if self.port.terms().quirks.chokes_on_leftovers {
            self.drain_until_quiet();
        }
        self.port.wait_fd().into_iter().for_each(|wait_fd| self.bell.unwatch(wait_fd));
        if self.port.terms().quirks.is_shm {
            housemates::move_out(&self.name, Box::new(self.port.hand_over()));
        }
    }
}
