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
use self::ring::{Moved, Rings};
use self::socket::Note;
use super::{Habits, KNOWN, Origin, Polling, Ready, RemoteRead, Step, Transport, Tripwire};
use crate::address::Route;
use crate::memory::{Locked, Share};
use crate::{Bell, ByLink, Credentials, Domain, Error, ErrorKind, LinkId, Settings, sys};

pub(super) struct Sm {
    allow_other_users: bool,
    domain: Domain,
    bell: Bell,
    listener: Option<(OwnedFd, String)>,
    connections: ByLink<Connection>,
}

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
}

impl Sm {
    pub fn new(settings: &Settings, domain: &Domain, bell: &Bell) -> Self {
        Self {
            allow_other_users: settings.allow_other_users,
            domain: domain.clone(),
            bell: bell.clone(),
            listener: None,
            connections: ByLink::default(),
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
        let connection = Connection { socket, rings, peer, remote, shares_sent: None, ended: None };
        Ok(self.connections.insert(link, connection))
    }

    #[inline]
    fn connection(&mut self, link: LinkId) -> &mut Connection {
        self.connections.get_mut(link).expect(KNOWN)
    }
}

impl Connection {
    /// Takes one packet, and returns it.
    fn take_note(&mut self) -> Option<Note> {
        let result = socket::receive(&self.socket).and_then(|packet| {
            let Some((note, file)) = packet else { return Ok(None) };
            match (note, file) {
                (Note::Rings, file) if self.rings.is_none() => {
                    let file = file.ok_or(io::Error::from(Errno::MFILE));
                    let rings = file.and_then(|file| Rings::join(file.as_fd()));
                    let failed =
                        |cause| Error::os(ErrorKind::Protocol, "cannot map the rings", cause);
                    self.rings = Some(rings.map_err(failed)?);
                }
                (Note::Share { kind, number, address }, Some(file)) if self.peer.is_own_user() => {
                    self.remote.map(kind, number.into(), address, file.as_fd());
                }
                _ => {}
            }
            Ok(Some(note))
        });
        result.unwrap_or_else(|error| {
            self.ended.get_or_insert(error);
            None
        })
    }

    fn take_notes_until(&mut self, is_last: impl Fn(Note) -> bool) {
        for _ in 0..2 * Share::MAX {
            if self.take_note().is_none_or(&is_last) {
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
                let note =
                    Note::Share { kind, number: number as u16, address: arena.address() as u64 };
                // Too many descriptors may be in flight. Meanwhile the peer asks for the bytes instead.
                if socket::send(&self.socket, note, arena.file()).is_err() {
                    return;
                }
            }
            *sent += 1;
        }
    }

    #[inline]
    fn wake_if_asked(&self, moved: Moved) -> usize {
        if moved.wake_peer {
            // A full socket has a doorbell in it already, and a closed one will be noticed.
            let _ = socket::send(&self.socket, Note::Doorbell, None);
        }
        moved.bytes
    }
}

impl Transport for Sm {
    fn habits(&self) -> Habits {
        Habits {
            polling: Polling::Load,
            // Writes are cheap, so the peer gets to start on a batch while the rest is made.
            batch_bytes: 256,
            carried_push: 2 << 10,
            trusted_for: Duration::from_micros(25),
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
        socket::send(&socket, Note::Rings, Some(file.as_fd())).map_err(failed)?;
        self.adopt(link, socket, Some(rings)).map_err(failed)?;
        Ok(Origin { label: route.to_string(), credentials: Some(peer) })
    }

    fn accept(&mut self, link: LinkId) -> Result<Option<Origin>, Error> {
        let Some((listener, _)) = &self.listener else { return Ok(None) };
        let accepted = match net::accept_with(listener, socket::FLAGS) {
            Ok(socket) => self.adopt(link, socket, None),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return Ok(None),
            Err(cause) => Err(cause.into()),
        };
        let connection = accepted
            .map_err(|cause| Error::os(ErrorKind::Io, "cannot accept a connection", cause))?;
        connection.take_note();
        let label = format!("process {} on sm", connection.peer.pid);
        Ok(Some(Origin { label, credentials: Some(connection.peer) }))
    }

    fn admit(&mut self, link: LinkId) {
        let connection = self.connections.get_mut(link).expect(KNOWN);
        // Descriptors that wait in a socket count against every process of their sender's user,
        // and this side may not be driven again for long.
        connection.take_notes_until(|_| false);
        connection.shares_sent = connection.peer.is_own_user().then_some(0);
        connection.share(&self.domain);
    }

    fn close(&mut self, link: LinkId) {
        let connection = self.connections.remove(link).expect(KNOWN);
        self.bell.unwatch(connection.socket.as_fd());
        let _ = net::shutdown(&connection.socket, Shutdown::Both);
    }

    fn disown(mut self: Box<Self>) {
        self.listener = None;
    }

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
            connection.take_notes_until(|_| false);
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
        let connection = self.connection(link);
        connection.ended.is_none()
            && connection.rings.as_mut().is_none_or(|rings| rings.arm(writing))
    }

    fn disarm(&mut self, link: LinkId) {
        if let Some(rings) = &mut self.connection(link).rings {
            rings.disarm();
        }
    }

    fn tripwire(&mut self, link: LinkId) -> Option<Tripwire> {
        self.connection(link).rings.as_ref()?.tripwire()
    }

    fn notice(&mut self, link: LinkId) {
        // Stopping at a doorbell spares a system call; whatever is left keeps the socket readable.
        self.connection(link).take_notes_until(|note| matches!(note, Note::Doorbell));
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
