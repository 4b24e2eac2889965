//! The open libfabric endpoint that the other parts post to, from its first use to its close.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use super::address_vector::AddressVector;
use super::libfabric::{PeerIndex, PollerId, Port};
use super::waiter::Waiter;
use super::{names, notes, shm};
use crate::sys::ForeignListener;
use crate::{Bell, Error, ErrorKind, LinkId, Time, Wait};

/// Another thread may retire a key at any time, so a busy endpoint looks this often.
const CLEANUP_EVERY: Duration = Duration::from_secs(1);

/// Whose operation a completion ends.
#[derive(Clone, Copy)]
pub(super) enum Tag {
    /// Without a link, nothing depends on its arrival.
    Packet(Option<LinkId>, PeerIndex),
    ReadOp(usize),
}

pub(super) struct Io {
    pub port: ManuallyDrop<Port<Tag>>,
    /// What `fi_getname` says.
    pub name: Arc<[u8]>,
    pub peers: AddressVector,
    pub waiter: Waiter,
    poller: PollerId,
    next_cleanup: Time,
    /// The `tcp` provider listens even on a side that only dials.
    provider_socket: Option<ForeignListener>,
    next_stranger_check: Time,
    /// It is told once when its peers exceed this.
    universe: Option<usize>,
}

impl Io {
    pub fn new(port: Port<Tag>, bell: &Bell) -> Result<Self, Error> {
        let name = port.name().map_err(|code| {
            Error::new(ErrorKind::Io, format_args!("fi_getname: {}", port.describe(code)))
        })?;
        let waiter = Waiter::new(bell, port.wait_fd())?;
        if port.attrs().quirks.is_shm {
            shm::register(&name);
        }
        let provider_socket = match port.attrs().quirks.listens_on_tcp {
            // SAFETY: the socket with this name is the provider's, and lives as long as the port.
            true => unsafe { ForeignListener::find(&name) },
            false => None,
        };
        Ok(Self {
            universe: notes::universe_size(port.attrs()),
            poller: port.domain().add_poller(bell),
            port: ManuallyDrop::new(port),
            name: name.into(),
            peers: AddressVector::default(),
            waiter,
            next_cleanup: Time::ZERO,
            provider_socket,
            next_stranger_check: Time::ZERO,
        })
    }

    /// Whether the provider can be given that name, which may have come from anyone.
    pub fn is_plausible(&self, name: &[u8]) -> bool {
        names::is_plausible(name, &self.name, self.port.attrs())
    }

    /// The entry for a plausible name. Release it in [`Io::peers`].
    pub fn acquire_peer(&mut self, name: &[u8]) -> Option<PeerIndex> {
        if let Some(universe) = self.universe.take_if(|it| self.peers.len() > *it) {
            tracing::warn!(
                "there are more peers than the {universe} that libfabric has sized its queue for, \
                 so it may overrun; set FI_UNIVERSE_SIZE to the number of peers"
            );
        }
        self.peers.acquire(name, &mut self.port)
    }

    /// Frees the addresses and keys that have been unused for long enough. Call it after a poll.
    pub fn clean_up(&mut self, now: Time) {
        if now >= self.next_cleanup {
            self.peers.remove_expired(now, &mut self.port);
            self.port.domain().close_one_due(self.poller, now);
            self.schedule_cleanup(now);
        }
        if now >= self.next_stranger_check {
            self.next_stranger_check = now + CLEANUP_EVERY;
            self.drop_strangers();
        }
    }

    /// The `tcp` provider keeps a connection that never greets it for ever, so those go when
    /// descriptors run out.
    fn drop_strangers(&mut self) {
        if let Some(listener) = &self.provider_socket
            && self.waiter.lacks_descriptors()
            && self.port.domain().has_one_poller()
        {
            // SAFETY: only calls on the domain's ports close its sockets. This is the only one, and
            // it is borrowed exclusively.
            unsafe { listener.reset_unanswered(&self.name, CLEANUP_EVERY) };
        }
    }

    /// Returns when something is next due.
    fn schedule_cleanup(&mut self, now: Time) -> Time {
        let due = self.peers.next_expiry().min(self.port.domain().next_closing(self.poller, now));
        self.next_cleanup = due.min(now + CLEANUP_EVERY);
        due
    }

    pub fn prepare_wait(&mut self, has_work: bool, now: Time) -> Wait {
        match self.waiter.prepare_wait(&mut self.port, has_work, now) {
            Wait::Until(until) => Wait::Until(until.min(self.schedule_cleanup(now))),
            Wait::Busy => Wait::Busy,
        }
    }
}

impl Drop for Io {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let port = unsafe { ManuallyDrop::take(&mut self.port) };
        port.domain().remove_poller(self.poller);
        port.wait_fd().into_iter().for_each(|wait_fd| self.waiter.unwatch(wait_fd));
        if port.attrs().quirks.is_shm {
            shm::close(&self.name, Box::new(port));
        }
    }
}
