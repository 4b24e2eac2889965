//! Shared memory between processes on one host.

mod connection;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod remote;
mod ring;
mod socket;
#[cfg(test)]
mod tests;

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::net::{self, Shutdown};

use self::connection::Connection;
use self::remote::Miss;
pub(crate) use self::remote::PeerMemory;
pub(crate) use self::ring::RingWatch;
use self::ring::Rings;
use self::socket::Packet;
use super::dealer::{Dealer, accept, cannot_accept};
use super::{Capabilities, KNOWN, Kind, Origin, Polling, Ready, RemoteRead, Step, Transport};
use crate::address::Route;
use crate::memory::Locked;
use crate::{Bell, ByLink, Domain, Error, ErrorKind, LinkId, Settings, Time, Wait, sys};

/// Looking at more rings than this would cost more than a scan of the descriptors.
const MAX_SWEPT: usize = 128;

#[repr(align(128))]
pub(crate) struct Sm {
    allow_other_users: bool,
    domain: Domain,
    bell: Bell,
    listener: Option<(OwnedFd, String)>,
    dealer: Dealer<OwnedFd>,
    connections: ByLink<Connection>,
    /// The links that are armed.
    armed: Vec<LinkId>,
}

impl Sm {
    pub fn new(settings: &Settings, domain: &Domain, bell: &Bell, dealer: Dealer<OwnedFd>) -> Self {
        Self {
            allow_other_users: settings.allow_other_users,
            domain: domain.clone(),
            bell: bell.clone(),
            listener: None,
            dealer,
            connections: ByLink::default(),
            armed: Vec::new(),
        }
    }

    pub fn new_shard(&mut self, settings: &Settings, bell: &Bell) -> Self {
        Self::new(settings, &self.domain, bell, self.dealer.new_shard(bell))
    }

    /// Writes `header` and `parts`, `len` bytes in all, if the link is fast, the bytes are few
    /// and there is room at hand.
    #[inline(always)]
    pub fn write_fast(&mut self, link: LinkId, header: &[u8], parts: &[&[u8]], len: usize) -> bool {
        let fast = self.connections.get_mut(link).filter(|connection| connection.is_fast());
        fast.is_some_and(|connection| connection.write_small(&self.domain, header, parts, len))
    }

    /// Whether the link is fast, and its peer can be taken to be alive.
    #[inline]
    pub fn is_fast_and_trusted(&self, link: LinkId, now: Time) -> bool {
        self.connections.get(link).is_some_and(|it| it.is_fast() && it.is_trusted(now))
    }

    /// Points the watch at `index` of `watches`, or a new last one, at the link's next record.
    /// Returns false if that has arrived.
    #[inline]
    pub fn watch(&self, link: LinkId, watches: &mut Vec<RingWatch>, index: usize) -> bool {
        let Some(Connection { rings: Some(rings), .. }) = self.connections.get(link) else {
            return false;
        };
        if index == watches.len() {
            watches.push(rings.new_watch());
        }
        rings.aim(&mut watches[index])
    }

    /// Whether [`Sm::sweep`] looks at every armed link.
    pub fn can_sweep(&self) -> bool {
        self.armed.len() <= MAX_SWEPT
    }

    /// Names the armed links whose peers have rung, as a scan would, but without a system call.
    #[inline]
    pub fn sweep(&self, ready: &mut Vec<Ready>) {
        for &link in self.armed.iter().take(MAX_SWEPT) {
            let rings = self.connections.get(link).and_then(|it| it.rings.as_ref());
            if rings.is_some_and(Rings::was_woken) {
                ready.push(Ready::Link(link));
            }
        }
    }

    fn remove_from_armed(&mut self, link: LinkId) {
        let Some(at) = self.connection(link).armed_at.take() else { return };
        self.armed.swap_remove(at);
        if let Some(&moved) = self.armed.get(at) {
            self.connection(moved).armed_at = Some(at);
        }
    }

    /// What the peer has shared, if `link` is one of this back end's.
    pub fn peer_memory(&self, link: LinkId) -> Option<Weak<PeerMemory>> {
        Some(Arc::downgrade(&self.connections.get(link)?.remote))
    }

    fn adopt(
        &mut self,
        link: LinkId,
        socket: OwnedFd,
        rings: Option<Rings>,
    ) -> io::Result<&mut Connection> {
        let peer = sys::credentials(socket.as_fd())?;
        self.bell.watch(socket.as_fd(), Ready::Link(link).into())?;
        Ok(self.connections.insert(link, Connection::new(socket, rings, peer)))
    }

    #[inline]
    pub fn connection(&mut self, link: LinkId) -> &mut Connection {
        self.connections.get_mut(link).expect(KNOWN)
    }
}

impl Transport for Sm {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            polling: Polling::Load,
            // Writes are cheap, so the peer gets to start on a batch while the rest is made.
            batch_bytes: 256,
            max_eager_push: 8 << 10,
            trusted_for: Duration::ZERO,
        }
    }

    fn listen(&mut self, route: &Route) -> Result<Route, Error> {
        let Route::Sm(name) = route else { unreachable!("routes are sorted by kind") };
        let name = name
            .clone()
            .unwrap_or_else(|| format!("{}-{:?}", std::process::id(), self.domain.id()));
        let socket = socket::listen(&name, self.allow_other_users).map_err(|cause| {
            Error::os(ErrorKind::InvalidAddress, format_args!("cannot listen on {route}"), cause)
        })?;
        self.listener = Some((socket, name.clone()));
        Ok(Route::Sm(Some(name)))
    }

    fn listener(&self) -> Option<BorrowedFd<'_>> {
        self.listener.as_ref().map(|(socket, _)| socket.as_fd())
    }

    fn dial(&mut self, link: LinkId, route: &Route) -> Result<Origin, Error> {
        let Route::Sm(Some(name)) = route else {
            unreachable!("routes are checked before dialling")
        };
        let failed = |cause| Error::os(ErrorKind::Unreachable, "cannot connect", cause);
        let socket = socket::connect(name).map_err(failed)?;
        // Any user can take a free name, and must get neither the rings nor a proof of the key.
        let peer = sys::credentials(socket.as_fd()).map_err(failed)?;
        if let Some(why) = peer.refusal_reason(self.allow_other_users) {
            return Err(Error::new(ErrorKind::Denied, why));
        }
        let (rings, file) = Rings::create().map_err(failed)?;
        socket::send(&socket, Packet::Rings, Some(file.as_fd())).map_err(failed)?;
        self.adopt(link, socket, Some(rings)).map_err(failed)?;
        Ok(Origin { label: route.to_string(), credentials: Some(peer) })
    }

    fn accept(&mut self, link: LinkId) -> Result<Option<Origin>, Error> {
        let listener = self.listener.as_ref().map(|(socket, _)| socket);
        let Some(socket) = self.dealer.next(|| accept(listener))? else { return Ok(None) };
        let connection = self.adopt(link, socket, None).map_err(cannot_accept)?;
        connection.receive();
        let label = format!("process {} on sm", connection.peer.pid);
        Ok(Some(Origin { label, credentials: Some(connection.peer) }))
    }

    fn admit(&mut self, link: LinkId) {
        let connection = self.connections.get_mut(link).expect(KNOWN);
        // Descriptors that wait in a socket count against every process of their sender's user,
        // and this side may not be driven again for long.
        connection.receive_until(|_| false);
        connection.shares_sent = connection.peer.is_own_user().then_some(0);
        connection.share(&self.domain);
    }

    fn close(&mut self, link: LinkId) {
        self.remove_from_armed(link);
        let connection = self.connections.remove(link).expect(KNOWN);
        connection.remote.close();
        self.bell.unwatch(connection.socket.as_fd());
        connection.rings.iter().for_each(Rings::close);
        let _ = net::shutdown(&connection.socket, Shutdown::Both);
    }

    fn disown(mut self: Box<Self>) {
        self.listener = None;
    }

    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Error> {
        self.connection(link).read(into)
    }

    fn write(&mut self, link: LinkId, parts: &[IoSlice<'_>]) -> Result<usize, Error> {
        self.connections.get_mut(link).expect(KNOWN).write(&self.domain, parts)
    }

    fn read_remote(&mut self, link: LinkId, read: &mut RemoteRead, into: &mut Locked<'_>) -> Step {
        let connection = self.connection(link);
        let mut outcome = connection.remote.read(read, into, true);
        if let Err(Miss::NotMapped) = outcome {
            connection.receive_until(|_| false);
            outcome = connection.remote.read(read, into, false);
        }
        outcome.map_or_else(Step::from, Step::Copied)
    }

    fn is_broken(&mut self, link: LinkId) -> bool {
        self.connection(link).is_broken()
    }

    fn arm(&mut self, link: LinkId, writing: bool) -> bool {
        let connection = self.connections.get_mut(link).expect(KNOWN);
        connection.armed_at.get_or_insert_with(|| {
            self.armed.push(link);
            self.armed.len() - 1
        });
        connection.ended.is_none()
            && connection.rings.as_mut().is_none_or(|rings| rings.arm(writing))
    }

    fn disarm(&mut self, link: LinkId) {
        self.remove_from_armed(link);
        if let Some(rings) = &mut self.connection(link).rings {
            rings.disarm();
        }
    }

    fn on_readable(&mut self, link: LinkId) {
        // Stopping at a doorbell spares a system call; whatever is left keeps the socket readable.
        self.connection(link).receive_until(|packet| matches!(packet, Packet::Doorbell));
    }

    #[inline]
    fn poll(&mut self, _now: Time, ready: &mut Vec<Ready>) {
        if self.dealer.has_waiting() {
            ready.push(Ready::Listener(Kind::Sm));
        }
    }

    fn prepare_wait(&mut self, _now: Time) -> Wait {
        if self.dealer.has_waiting() { Wait::Busy } else { Wait::Until(Time::NEVER) }
    }
}

impl Drop for Sm {
    fn drop(&mut self) {
        if let Some((socket, name)) = &self.listener {
            self.bell.unwatch(socket.as_fd());
            // Refuses diallers even if a forked child holds a copy of the descriptor.
            let _ = net::shutdown(socket, Shutdown::Both);
            if socket::is_path(name) {
                let _ = std::fs::remove_file(name);
            }
        }
    }
}
