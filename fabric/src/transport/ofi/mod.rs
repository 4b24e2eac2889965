//! Cluster networks through libfabric.
//!
//! A provider gives reliable datagrams and remote reads, but no connections and no word of a dead
//! peer. This back end makes streams out of the datagrams, and probes peers that fall silent.
//!
//! [`Ofi`] only routes: each call of the endpoint, packet, completion and timer goes to the part
//! that owns its state.

mod address_vector;
mod completions;
mod connection;
mod connections;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod io;
mod libfabric;
mod listener;
mod liveness;
mod names;
mod notes;
mod open;
mod packet;
mod port_check;
mod reads;
mod sender;
mod shards;
mod shm;
mod slot_cache;
mod stream;
#[cfg(test)]
mod tests;
mod waiter;

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::names::Purpose;
pub(crate) use self::open::{Provider, providers};

use self::completions::{Completions, Deferred};
use self::connection::Connection;
use self::connections::Connections;
use self::io::{Io, Tag};
use self::libfabric::{MIN_READ, Port, with_library};
use self::listener::Listener;
use self::liveness::Liveness;
use self::packet::{Body, ConnectionId, Header};
use self::reads::Reads;
use self::sender::Sender;
use self::shards::{Home, Redirector};
use super::{Capabilities, Kind, Origin, Polling, Ready, RemoteRead, Step, Transport};
use crate::address::Route;
use crate::memory::{Hint, Locked};
use crate::{Bell, Domain, Error, ErrorKind, Key, LinkId, Settings, Time, Wait, sys};

/// After this much silence the peer may have restarted, and is probed before it is called.
const SUSPECT_AFTER: Duration = Duration::from_millis(50);
/// An injected packet has no completion, so it is given this long to leave.
const TIME_TO_LEAVE: Duration = Duration::from_millis(2);
/// Peers that never stop sending hold up a close for this long.
const MAX_DRAIN: Duration = Duration::from_secs(1);

pub(super) struct Ofi {
    /// First, so that the provider is closed before anything that it may refer to is dropped.
    io: Io,
    completions: Completions,
    connections: Connections,
    listener: Listener,
    liveness: Liveness,
    sender: Sender,
    reads: Reads,
    redirector: Redirector,
    /// Of a shard that is not the first, if they listen.
    home: Option<Home>,
    domain: Domain,
}

impl Ofi {
    pub fn new(
        provider: Provider,
        settings: &Settings,
        domain: &Domain,
        bell: &Bell,
    ) -> Result<Self, Error> {
        Self::on_port(provider.port, settings, domain, bell)
    }

    fn on_port(
        port: Port<Tag>,
        settings: &Settings,
        domain: &Domain,
        bell: &Bell,
    ) -> Result<Self, Error> {
        Ok(Self {
            io: Io::new(port, bell)?,
            completions: Completions::default(),
            connections: Connections::default(),
            listener: Listener::default(),
            liveness: Liveness::new(settings.silence_timeout),
            sender: Sender::new(domain),
            reads: Reads::new(domain),
            redirector: Redirector::default(),
            home: None,
            domain: domain.clone(),
        })
    }

    fn new_shard(
        &mut self,
        settings: &Settings,
        domain: &Domain,
        bell: &Bell,
    ) -> Result<Self, Error> {
        // Opening an endpoint, too, makes some providers take signals.
        let port =
            with_library(&settings.libfabric, |_| Port::open(self.io.port.domain().clone()))?;
        let mut shard = Self::on_port(port, settings, domain, bell)?;
        if self.listener.is_listening {
            let failed = |cause| Error::os(ErrorKind::Io, "cannot create a shard", cause);
            let life = sys::random().map_err(failed)?;
            self.redirector.add_shard(life, &shard.io.name);
            shard.home = Some(Home { name: self.io.name.clone(), life });
            shard.listener.is_listening = true;
        }
        Ok(shard)
    }

    fn add(&mut self, link: LinkId, id: ConnectionId, name: &[u8]) -> Option<&mut Connection> {
        let (peer, now) = (self.io.acquire_peer(name)?, Time::now());
        // An idle engine probes nobody. So each new peer has two old ones checked, and the dead
        // cannot pile up.
        for _ in 0..2 {
            if let Some(silent) = self.liveness.sweep(&mut self.connections, now) {
                self.probe(silent, now);
            }
        }
        self.liveness.insert(link);
        self.reads.insert(link);
        let connection = self.connections.insert(link, Connection::new(id, peer, now));
        connection.shm_file = shm::PeerFile::of(name);
        connection.only_injects = self.io.port.attrs().major_version >= 2 && shm::is_local(name);
        Some(connection)
    }

    fn flush_control(&mut self, link: LinkId) {
        self.sender.flush_control(link, &mut self.connections, &mut self.io);
    }

    /// Drives the provider once, and returns whether anything completed.
    fn drain(&mut self, now: Time) -> bool {
        let Self { io, completions, connections, liveness, reads, .. } = self;
        let has_completed = completions.poll(&mut io.port, |header, body| {
            let Some((link, connection)) = connections.find(header.to) else {
                return !matches!(body, Body::Connect(_) | Body::Probe(_));
            };
            if matches!(body, Body::Redirect(..) | Body::Home(..) | Body::ClockQuery(_)) {
                return false;
            }
            let is_confirmed =
                connection.on_packet(header, body) && liveness.on_heard(link, connection, now);
            if connection.is_ack_due {
                connections.retry_at(link, now);
            }
            match body {
                Body::Page(number, at) => reads.cache(link).set_page(number.into(), at),
                Body::Clock(asked_at, shown) => {
                    reads.cache(link).set_clock(shown, Time::ZERO.plus_nanos(asked_at).min(now))
                }
                _ => {}
            }
            connections.ready.extend(is_confirmed.then_some(Ready::Confirmed(link)));
            connections.report(link);
            true
        });
        while let Some(deferred) = self.completions.pop_deferred() {
            self.on_deferred(deferred);
        }
        has_completed
    }

    fn on_deferred(&mut self, deferred: Deferred) {
        let Self { io, connections, sender, reads, .. } = self;
        match deferred {
            Deferred::Packet(bytes) => {
                let (header, body) = packet::decode(&bytes).expect("it has been decoded before");
                match body {
                    Body::Connect(name) => self.on_connect(header, name),
                    Body::Probe(name) => self.on_stray_probe(header, name),
                    Body::Redirect(life, name) => self.on_redirect(header.to, life, name),
                    Body::Home(life, name) => self.on_home(header.to, life, name),
                    Body::ClockQuery(asked_at) => self.on_clock_query(header.to, asked_at),
                    _ => unreachable!("the others are handled in place"),
                }
            }
            Deferred::Sent(link, to, result) => sender.on_sent(link, to, result, connections, io),
            Deferred::SlotRead(op, result) => reads.on_slot_read(op, result, connections, io),
            Deferred::DataRead(op, result, landing) => {
                reads.on_data_read(op, result, landing, connections, io)
            }
        }
    }

    fn on_connect(&mut self, header: Header, from: &[u8]) {
        let id = header.to;
        if self.listener.is_queued(id) || !self.io.is_plausible(from) {
            return;
        }
        if !self.listener.is_listening {
            self.sender.post_to(from, header.answer(), Body::Unknown, &mut self.io);
        } else if header.announces_redirects()
            && let Some((life, shard)) = self.redirector.deal(id)
        {
            self.sender.post_to(from, header.answer(), Body::Redirect(life, &shard), &mut self.io);
        } else if self.listener.push(id, from) {
            self.connections.ready.push(Ready::Listener(Kind::Ofi));
        }
    }

    /// A probe for a connection that this shard does not have.
    fn on_stray_probe(&mut self, header: Header, from: &[u8]) {
        let may_exist =
            self.listener.is_queued(header.to) || self.redirector.is_alive(header.life());
        if !may_exist && self.io.is_plausible(from) {
            self.sender.post_to(from, header.answer(), Body::Unknown, &mut self.io);
        }
    }

    fn on_redirect(&mut self, id: ConnectionId, life: u64, shard: &[u8]) {
        let Some((link, connection)) = self.connections.find(id) else { return };
        if !connection.may_be_redirected() || !self.io.is_plausible(shard) {
            return;
        }
        let Some(peer) = self.io.acquire_peer(shard) else { return };
        let home = std::mem::replace(&mut connection.peer, peer);
        connection.home = Some(Home { name: self.io.peers.name(home).into(), life });
        connection.stop_probing();
        self.io.peers.release(home);
        self.connections.change_id(link, id.after_redirect());
        self.probe(link, Time::now());
    }

    fn on_home(&mut self, id: ConnectionId, life: u64, name: &[u8]) {
        if let Some((_, connection)) = self.connections.find(id)
            && connection.is_admitted()
            && self.io.is_plausible(name)
        {
            connection.home = Some(Home { name: name.into(), life });
        }
    }

    fn on_clock_query(&mut self, id: ConnectionId, asked_at: u64) {
        if let Some((_, connection)) = self.connections.find(id).filter(|it| it.1.is_admitted()) {
            let answer = Body::Clock(asked_at, self.domain.hint_clock());
            self.sender.post_unlinked(connection.peer, connection.header(), answer, &mut self.io);
        }
    }

    fn check_ports(&mut self, link: LinkId) {
        let connection = self.connections.open(link);
        let home = connection.home.as_ref().map(|home| Arc::clone(&home.name));
        let names = [self.io.peers.name(connection.peer)].into_iter().chain(home.as_deref());
        connection.check_ports(names.filter_map(names::from_sockaddr));
        if connection.ended.is_some() {
            self.connections.report(link);
        }
    }

    fn run_timers(&mut self, now: Time) {
        while let Some(link) = self.connections.pop_retry(now) {
            self.flush_control(link);
            self.connections.report(link);
            self.reads.retry(link, &mut self.connections, &mut self.io);
        }
        while let Some(link) = self.liveness.run_timers(&mut self.connections, now) {
            self.flush_control(link);
            if self.io.port.attrs().quirks.listens_on_tcp {
                self.check_ports(link);
            }
        }
        self.io.clean_up(now);
    }

    /// Takes what has arrived, and what peers send before they get their `Close`.
    fn drain_until_quiet(&mut self) {
        let started = Time::now();
        let mut last_busy = started;
        while last_busy < started + MAX_DRAIN {
            let now = Time::now();
            if self.drain(now) {
                last_busy = Time::now();
            } else if now >= last_busy + TIME_TO_LEAVE {
                return;
            }
        }
    }
}

impl Transport for Ofi {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            polling: Polling::Needless,
            batch_bytes: self.io.port.max_packet(),
            max_eager_push: MIN_READ as u64,
            trusted_for: Duration::from_micros(100),
        }
    }

    fn sibling(
        &mut self,
        settings: &Settings,
        domain: &Domain,
        bell: &Bell,
    ) -> Result<Option<Box<dyn Transport>>, Error> {
        if self.io.port.attrs().why_one_shard().is_some() {
            return Ok(None);
        }
        Ok(Some(Box::new(self.new_shard(settings, domain, bell)?)))
    }

    fn listen(&mut self, _: &Route) -> Result<Route, Error> {
        self.listener.is_listening = true;
        Ok(Route::Ofi(names::route_of(&self.io.name, self.io.port.attrs())))
    }

    fn listener(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn dial(&mut self, link: LinkId, route: &Route) -> Result<Origin, Error> {
        let Route::Ofi(to) = route else { unreachable!("routes are sorted by kind") };
        let name = names::name_of(to, self.io.port.attrs())?;
        let id =
            sys::random().map_err(|cause| Error::os(ErrorKind::Io, "cannot connect", cause))?;
        let is_plausible = self.io.is_plausible(&name);
        if is_plausible && self.io.port.attrs().quirks.is_shm {
            self.io.peers.remove_if_unused(&name, &mut self.io.port);
        }
        if !is_plausible || self.add(link, ConnectionId(id), &name).is_none() {
            return Err(Error::new(
                ErrorKind::Unreachable,
                "cannot connect: the provider refuses the address",
            ));
        }
        self.probe(link, Time::now());
        Ok(Origin { label: route.to_string(), credentials: None })
    }

    fn accept(&mut self, link: LinkId) -> Result<Option<Origin>, Error> {
        while let Some((id, name)) = self.listener.pop() {
            let Some(connection) = self.add(link, id, &name) else { continue };
            (connection.is_established, connection.awaits_admission) = (true, true);
            self.listener.on_accepted();
            let label = names::route_of(&name, self.io.port.attrs()).to_string();
            return Ok(Some(Origin { label, credentials: None }));
        }
        Ok(None)
    }

    fn admit(&mut self, link: LinkId) {
        let connection = self.connections.open(link);
        if std::mem::take(&mut connection.awaits_admission) {
            self.listener.on_settled();
        } else {
            // A peer that dialled has come by way of the home.
            connection.untold_home.clone_from(&self.home);
        }
        connection.shares_sent = Some(0);
        self.flush_control(link);
    }

    fn close(&mut self, link: LinkId) {
        let connection = self.connections.remove(link);
        if connection.awaits_admission {
            self.listener.on_settled();
        }
        self.liveness.remove(link);
        if connection.is_established && connection.ended.is_none() {
            let (to, header) = (connection.peer, connection.header());
            self.sender.post_unlinked(to, header, Body::Close, &mut self.io);
        }
        self.io.peers.release(connection.peer);
        self.reads.remove(link, &mut self.connections, &mut self.io);
    }

    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Error> {
        let connection = self.connections.open(link);
        let len = connection.read(into)?;
        if connection.is_ack_due {
            self.flush_control(link);
        }
        Ok(len)
    }

    fn write(&mut self, link: LinkId, parts: &[IoSlice<'_>]) -> Result<usize, Error> {
        let written = self.sender.write(link, parts, &mut self.connections, &mut self.io);
        if written > 0 {
            self.liveness.on_written(link, self.connections.open(link), Time::now());
        }
        Ok(written)
    }

    fn read_remote(&mut self, link: LinkId, read: &mut RemoteRead, into: &mut Locked<'_>) -> Step {
        match self.has_device(link) {
            true => self.reads.step(link, read, into, &mut self.connections, &mut self.io),
            false => Step::Unavailable,
        }
    }

    fn has_device(&mut self, link: LinkId) -> bool {
        self.io.port.attrs().can_read && !self.connections.open(link).only_injects
    }

    fn on_hint(&mut self, link: LinkId, key: Key, hint: Hint) {
        let (connection, now) = (self.connections.open(link), Time::now());
        if connection.is_admitted() && self.reads.cache(link).on_hint(key, hint, now) {
            let query = Body::ClockQuery(now.as_nanos());
            self.sender.post_unlinked(connection.peer, connection.header(), query, &mut self.io);
        }
    }

    fn is_broken(&mut self, link: LinkId) -> bool {
        // A `Close` may be waiting in the provider.
        if (0..8).take_while(|_| self.drain(Time::now())).count() > 0 {
            self.io.waiter.wake();
        }
        self.connections.open(link).ended.is_some()
    }

    fn is_confirmed(&mut self, link: LinkId, now: Time) -> bool {
        let is_confirmed = now < self.connections.open(link).last_heard + SUSPECT_AFTER;
        if !is_confirmed {
            self.probe(link, now);
        }
        is_confirmed
    }

    fn probe(&mut self, link: LinkId, now: Time) {
        if self.connections.get(link).is_some_and(|connection| !connection.is_probing()) {
            self.liveness.probe(link, &mut self.connections, now);
            self.flush_control(link);
        }
    }

    fn is_delivered(&mut self, link: LinkId, mark: &mut Option<u64>) -> bool {
        let connection = self.connections.open(link);
        if connection.sends_in_flight == 0 {
            mark.get_or_insert((connection.last_sent + TIME_TO_LEAVE).as_nanos());
        }
        mark.is_some_and(|left_at| Time::now().as_nanos() >= left_at)
    }

    fn arm(&mut self, link: LinkId, _writing: bool) -> bool {
        !self.connections.open(link).is_readable()
    }

    fn poll(&mut self, now: Time, ready: &mut Vec<Ready>) {
        if self.drain(now) {
            self.io.waiter.on_completion();
        }
        self.run_timers(now);
        ready.append(&mut self.connections.ready);
    }

    fn prepare_wait(&mut self, now: Time) -> Wait {
        let ready = &mut self.connections.ready;
        ready.extend(self.listener.has_backlog().then_some(Ready::Listener(Kind::Ofi)));
        let wait = self.io.prepare_wait(!ready.is_empty(), now);
        wait.min(Wait::Until(self.connections.next_retry().min(self.liveness.next_timer())))
    }

    fn finish_wait(&mut self) {
        self.io.waiter.finish_wait();
    }
}

impl Drop for Ofi {
    fn drop(&mut self) {
        // A `Close` spares its peer a wait, but nothing waits long for it to leave.
        let until = Time::now() + TIME_TO_LEAVE;
        while self.sender.has_unlinked_in_flight() && Time::now() < until {
            self.drain(until);
        }
        if self.io.port.attrs().quirks.crashes_on_unread_packets {
            self.drain_until_quiet();
        }
    }
}
