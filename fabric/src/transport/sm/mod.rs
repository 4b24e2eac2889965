//! Shared memory between processes on one host.

#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod remote;
mod ring;
mod socket;
#[cfg(test)]
mod tests;

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, Shutdown};

use self::remote::{Miss, Remote};
pub(crate) use self::ring::RingWatch;
use self::ring::{Moved, Rings, Side};
use self::socket::Packet;
use super::dealer::{Dealer, accept, cannot_accept};
use super::{Habits, KNOWN, Kind, Origin, Polling, Ready, RemoteRead, Step, Transport};
use crate::address::Route;
use crate::memory::{Locked, Share};
use crate::{
    Bell, ByLink, Credentials, Domain, Error, ErrorKind, LinkId, Settings, Time, Wait, sys,
};

/// How long after a sign of life a peer is taken to be alive, if it says in the rings when it
/// closes. Only one that is killed does not, and its successor takes longer than this to start.
const TRUST_IF_IT_TELLS: Duration = Duration::from_micros(500);
/// The same for a peer of release 0.1.0, which may close and listen again without a word.
const TRUST_OTHERWISE: Duration = Duration::from_micros(25);
/// Looking at so many rings costs about as much as a scan of the descriptors.
const RINGS_PER_SWEEP: usize = 64;

#[repr(align(128))]
pub(crate) struct Sm {
    allow_other_users: bool,
    domain: Domain,
    bell: Bell,
    listener: Option<(OwnedFd, String)>,
    dealer: Dealer<OwnedFd>,
    connections: ByLink<Connection>,
    /// The links that are armed, and the one of them at which the next sweep starts.
    armed: Vec<LinkId>,
    next_to_sweep: usize,
}

#[repr(align(64))]
struct Connection {
    socket: OwnedFd,
    /// The listener's side has none until the dialler's first packet.
    rings: Option<Rings>,
    peer: Credentials,
    /// What the peer has shared, and how many shares it has been sent: `None` until it is trusted.
    remote: Remote,
    shares_sent: Option<usize>,
    /// Reported once the ring is empty.
    ended: Option<Error>,
    /// Its place in [`Sm::armed`].
    armed_at: Option<usize>,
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
            next_to_sweep: 0,
        }
    }

    pub fn new_shard(&mut self, settings: &Settings, bell: &Bell) -> Self {
        Self::new(settings, &self.domain, bell, self.dealer.new_shard(bell))
    }

    /// Writes `header` and `parts`, `len` bytes in all, if they are few and there is room at hand.
    #[inline(always)]
    pub fn write_small(
        &mut self,
        link: LinkId,
        header: &[u8],
        parts: &[&[u8]],
        len: usize,
    ) -> bool {
        let connection = self.connections.get_mut(link).expect(KNOWN);
        connection.share(&self.domain);
        let rings = connection.rings.as_mut();
        let moved = rings.and_then(|rings| rings.write_small(header, parts, len));
        moved.map(|moved| connection.wake_if_asked(moved)).is_some()
    }

    /// Until when a peer that was `alive_at` is taken to be alive, unless it is known to be gone.
    #[inline]
    pub fn trusted_until(&mut self, link: LinkId, alive_at: Time) -> Option<Time> {
        let connection = self.connection(link);
        match connection.rings.as_ref().filter(|_| connection.ended.is_none())?.peer() {
            Side::Open => Some(alive_at + TRUST_IF_IT_TELLS),
            Side::Unknown => Some(alive_at + TRUST_OTHERWISE),
            Side::Closed => None,
        }
    }

    /// Points the watch at `index` of `watches`, or a new last one, at the link's next record.
    /// Returns false if that has arrived.
    #[inline]
    pub fn watch(&mut self, link: LinkId, watches: &mut Vec<RingWatch>, index: usize) -> bool {
        let Some(rings) = &self.connection(link).rings else { return false };
        if index == watches.len() {
            watches.push(rings.new_watch());
        }
        rings.aim(&mut watches[index])
    }

    /// Names armed links whose peers have rung, as a scan would, but without a system call. With
    /// many of them it looks at some, and at the next ones the next time.
    pub fn sweep(&mut self, ready: &mut Vec<Ready>) {
        for _ in 0..self.armed.len().min(RINGS_PER_SWEEP) {
            self.next_to_sweep = (self.next_to_sweep + 1) % self.armed.len();
            let link = self.armed[self.next_to_sweep];
            if self.connection(link).rings.as_ref().is_some_and(Rings::was_woken) {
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

    fn adopt(
        &mut self,
        link: LinkId,
        socket: OwnedFd,
        rings: Option<Rings>,
    ) -> io::Result<&mut Connection> {
        let peer = sys::credentials(socket.as_fd())?;
        self.bell.watch(socket.as_fd(), Ready::Link(link).into())?;
        let remote = Remote::new(peer.pid);
        let connection = Connection {
            socket,
            rings,
            peer,
            remote,
            shares_sent: None,
            ended: None,
            armed_at: None,
        };
        Ok(self.connections.insert(link, connection))
    }

    #[inline]
    fn connection(&mut self, link: LinkId) -> &mut Connection {
        self.connections.get_mut(link).expect(KNOWN)
    }
}

impl Connection {
    /// Takes one packet, and returns it.
    fn receive(&mut self) -> Option<Packet> {
        let result = socket::receive(&self.socket).and_then(|received| {
            let Some((packet, file)) = received else { return Ok(None) };
            match (packet, file) {
                (Packet::Rings, file) if self.rings.is_none() => {
                    let file = file.ok_or(io::Error::from(Errno::MFILE));
                    let rings = file.and_then(|file| Rings::join(file.as_fd()));
                    let failed =
                        |cause| Error::os(ErrorKind::Protocol, "cannot map the rings", cause);
                    self.rings = Some(rings.map_err(failed)?);
                }
                (Packet::Share { kind, number, address }, Some(file))
                    if self.peer.is_own_user() =>
                {
                    self.remote.map(kind, number.into(), address, file.as_fd());
                }
                _ => {}
            }
            Ok(Some(packet))
        });
        result.unwrap_or_else(|error| {
            self.ended.get_or_insert(error);
            None
        })
    }

    fn receive_until(&mut self, is_last: impl Fn(Packet) -> bool) {
        for _ in 0..2 * Share::MAX {
            if self.receive().is_none_or(&is_last) {
                break;
            }
        }
    }

    /// Runs before each write, so that memory is shared before a key that names it arrives.
    #[inline]
    fn share(&mut self, domain: &Domain) {
        if self.shares_sent.is_some_and(|sent| sent < domain.share_count()) {
            self.share_new(domain);
        }
    }

    #[cold]
    fn share_new(&mut self, domain: &Domain) {
        let Some(sent) = &mut self.shares_sent else { return };
        while let Some(Share { kind, number, arena }) = domain.nth_share(*sent) {
            if let Some(arena) = arena.upgrade() {
                let packet =
                    Packet::Share { kind, number: number as u16, address: arena.address() as u64 };
                // Too many descriptors may be in flight. Meanwhile the peer asks for the bytes instead.
                if socket::send(&self.socket, packet, arena.file()).is_err() {
                    return;
                }
            }
            *sent += 1;
        }
    }

    #[inline]
    fn wake_if_asked(&self, moved: Moved) -> usize {
        if moved.wake_peer {
            self.ring_doorbell();
        }
        moved.bytes
    }

    #[cold]
    fn ring_doorbell(&self) {
        // A full socket has a doorbell in it already, and a closed one will be noticed.
        let _ = socket::send(&self.socket, Packet::Doorbell, None);
    }
}

impl Transport for Sm {
    fn habits(&self) -> Habits {
        Habits {
            polling: Polling::Load,
            // Writes are cheap, so the peer gets to start on a batch while the rest is made.
            batch_bytes: 256,
            carried_push: 2 << 10,
            trusted_for: TRUST_OTHERWISE,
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
        if let Some(why) = peer.objection(self.allow_other_users) {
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
        self.bell.unwatch(connection.socket.as_fd());
        connection.rings.iter().for_each(Rings::close);
        let _ = net::shutdown(&connection.socket, Shutdown::Both);
    }

    fn disown(mut self: Box<Self>) {
        self.listener = None;
    }

    #[inline(always)]
    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Error> {
        let connection = self.connection(link);
        let moved = connection.rings.as_mut().map(|rings| rings.read(into)).transpose()?;
        match (moved.map_or(0, |moved| connection.wake_if_asked(moved)), &connection.ended) {
            (0, Some(error)) => Err(error.clone()),
            (bytes, _) => Ok(bytes),
        }
    }

    fn write(&mut self, link: LinkId, parts: &[IoSlice<'_>]) -> Result<usize, Error> {
        let connection = self.connections.get_mut(link).expect(KNOWN);
        connection.share(&self.domain);
        let moved = connection.rings.as_mut().map(|rings| rings.write(parts)).transpose()?;
        Ok(moved.map_or(0, |moved| connection.wake_if_asked(moved)))
    }

    fn read_remote(&mut self, link: LinkId, read: &mut RemoteRead, into: &mut Locked<'_>) -> Step {
        let connection = self.connection(link);
        let mut outcome = connection.remote.read(read, into, true);
        if let Err(Miss::NotMapped) = outcome {
            connection.receive_until(|_| false);
            outcome = connection.remote.read(read, into, false);
        }
        match outcome {
            Ok(bytes) => Step::Copied(bytes),
            Err(Miss::NotMapped) => Step::Unavailable,
            Err(Miss::Step(step)) => step,
        }
    }

    fn is_broken(&mut self, link: LinkId) -> bool {
        sys::has_hung_up(self.connection(link).socket.as_fd())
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
