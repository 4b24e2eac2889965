//! One link on `sm`: its rings, its socket, and what is known of its peer.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::remote::PeerMemory;
use super::ring::{Moved, Rings, WriterState};
use super::socket::{self, Packet};
use crate::memory::Share;
use crate::{Credentials, Domain, Error, ErrorKind, Time, sys};

/// How long after a sign of life a peer is taken to be alive, if it says in the rings when it
/// closes. Only one that is killed does not, and its successor takes longer than this to start.
const TRUST_IF_IT_TELLS: Duration = Duration::from_micros(500);
/// The same for a peer of release 0.1.0, which may close and listen again without a word.
const TRUST_OTHERWISE: Duration = Duration::from_micros(25);

#[repr(align(64))]
pub(crate) struct Connection {
    pub(super) socket: OwnedFd,
    /// The listener's side has none until the dialler's first packet.
    pub(super) rings: Option<Rings>,
    pub(super) peer: Credentials,
    /// What the peer has shared, and how many shares it has been sent: `None` until it is trusted.
    pub(super) remote: Arc<PeerMemory>,
    pub(super) shares_sent: Option<usize>,
    /// Reported once the ring is empty.
    pub(super) ended: Option<Error>,
    /// Its place in the list of armed links.
    pub(super) armed_at: Option<usize>,
    /// The endpoint reads and writes its messages without the link. It has rings then, and if it
    /// ends, its socket is readable.
    is_fast: bool,
    /// Whether bytes have gone either way since this was last taken.
    has_moved: bool,
    /// The peer is known to have been there at this time.
    alive_at: Time,
}

impl Connection {
    pub(super) fn new(socket: OwnedFd, rings: Option<Rings>, peer: Credentials) -> Self {
        Self {
            socket,
            rings,
            peer,
            remote: Arc::new(PeerMemory::new(peer.pid)),
            shares_sent: None,
            ended: None,
            armed_at: None,
            is_fast: false,
            has_moved: false,
            alive_at: Time::ZERO,
        }
    }

    #[inline]
    pub fn is_fast(&self) -> bool {
        self.is_fast
    }

    /// Returns false if it has ended.
    pub fn enter_fast_path(&mut self) -> bool {
        (self.is_fast, self.has_moved) = (self.ended.is_none(), true);
        self.is_fast
    }

    pub fn leave_fast_path(&mut self) {
        self.is_fast = false;
    }

    pub fn take_has_moved(&mut self) -> bool {
        std::mem::take(&mut self.has_moved)
    }

    /// Bytes have come since the poll at `last_polled`. A ring keeps what a dead peer wrote, so
    /// they say no more than that the peer was alive then.
    #[inline]
    pub fn on_received(&mut self, last_polled: Time) {
        (self.alive_at, self.has_moved) = (last_polled, true);
    }

    /// Whether the peer can be taken to be alive without asking the kernel.
    #[inline]
    pub fn is_trusted(&self, now: Time) -> bool {
        let silence = now.as_nanos().saturating_sub(self.alive_at.as_nanos());
        match self.rings.as_ref().map(Rings::peer) {
            Some(WriterState::Open) => silence < TRUST_IF_IT_TELLS.as_nanos() as u64,
            Some(WriterState::Unknown) => silence < TRUST_OTHERWISE.as_nanos() as u64,
            Some(WriterState::Closed) | None => false,
        }
    }

    pub fn is_alive(&mut self, now: Time) -> bool {
        if self.ended.is_none() && self.is_trusted(now) {
            return true;
        }
        let is_alive = !self.is_broken();
        if is_alive {
            self.alive_at = now;
        }
        is_alive
    }

    pub(super) fn is_broken(&self) -> bool {
        self.rings.as_ref().is_some_and(|rings| rings.peer() == WriterState::Closed)
            || sys::has_hung_up(self.socket.as_fd())
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        self.rings.as_ref().is_some_and(Rings::has_record)
    }

    pub(super) fn read(&mut self, into: &mut [u8]) -> Result<usize, Error> {
        let moved = self.rings.as_mut().map(|rings| rings.read(into)).transpose()?;
        match (moved.map_or(0, |moved| self.wake_if_asked(moved)), &self.ended) {
            (0, Some(error)) => Err(error.clone()),
            (bytes, _) => Ok(bytes),
        }
    }

    /// A read that may also change bytes after those that it has read.
    #[inline(always)]
    pub fn read_loosely(&mut self, into: &mut [u8]) -> Result<usize, Error> {
        match self.rings.as_mut().and_then(|rings| rings.read_line(into.first_chunk_mut()?)) {
            Some(len) => Ok(len),
            None => self.read(into),
        }
    }

    pub(super) fn write(&mut self, domain: &Domain, parts: &[IoSlice<'_>]) -> Result<usize, Error> {
        self.share(domain);
        self.has_moved = true;
        let moved = self.rings.as_mut().map(|rings| rings.write(parts)).transpose()?;
        Ok(moved.map_or(0, |moved| self.wake_if_asked(moved)))
    }

    #[inline(always)]
    pub(super) fn write_small(
        &mut self,
        domain: &Domain,
        header: &[u8],
        parts: &[&[u8]],
        len: usize,
    ) -> bool {
        self.share(domain);
        self.has_moved = true;
        let moved = self.rings.as_mut().and_then(|rings| rings.write_small(header, parts, len));
        moved.map(|moved| self.wake_if_asked(moved)).is_some()
    }

    /// Takes one packet, and returns it.
    pub(super) fn receive(&mut self) -> Option<Packet> {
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

    pub(super) fn receive_until(&mut self, is_last: impl Fn(Packet) -> bool) {
        for _ in 0..2 * Share::MAX {
            if self.receive().is_none_or(&is_last) {
                break;
            }
        }
    }

    /// Runs before each write, so that memory is shared before a key that names it arrives.
    #[inline]
    pub(super) fn share(&mut self, domain: &Domain) {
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
