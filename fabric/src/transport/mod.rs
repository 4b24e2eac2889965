//! The back ends. Each gives a link a reliable stream of bytes, and may read a peer's memory.
//!
//! Framing, greeting and transfers are the same on all of them, and live in `link`.

mod info;
pub mod ofi;
pub mod sim;
pub mod sm;
mod tcp;
mod unconnected;

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use self::info::{TransportInfo, survey};
pub(crate) use self::ofi::{Device, DeviceKey, MIN_READ, Opened, Purpose, Region};
use crate::address::Route;
use crate::error::Fault;
use crate::memory::{Locked, SlotIndex};
use crate::sys::{Mapping, Token};
use crate::{Bell, Credentials, Domain, Error, ErrorKind, LinkId, Place, Settings, Time, Wait};

/// A back end. No method blocks. Every `link` is one that it dialled or accepted and has not closed.
pub(crate) trait Transport: Send {
    fn habits(&self) -> Habits;

    /// Returns the route that peers can use.
    fn listen(&mut self, route: &Route) -> Result<Route, Error>;
    /// A descriptor that is readable when there is a peer to accept.
    fn listener(&self) -> Option<BorrowedFd<'_>>;
    fn dial(&mut self, link: LinkId, route: &Route) -> Result<Origin, Error>;
    fn accept(&mut self, link: LinkId) -> Result<Option<Origin>, Error>;
    /// The peer has greeted and is trusted from now on.
    fn admit(&mut self, _link: LinkId) {}
    fn close(&mut self, link: LinkId);
    /// For a forked child: lets go of what it can without the parent or its peers noticing.
    fn disown(self: Box<Self>) {
        std::mem::forget(self);
    }

    /// Returns 0 when nothing has arrived. The end of the stream is an error.
    ///
    /// Here and in `write`, [`ErrorKind::OutOfRange`] is a fault in the caller's memory, which
    /// leaves the stream as it was.
    fn read(&mut self, link: LinkId, into: &mut [u8]) -> Result<usize, Error>;
    /// Takes less than all only when it has no room.
    fn write(&mut self, link: LinkId, parts: &[IoSlice<'_>]) -> Result<usize, Error>;
    /// Copies the next part of a peer's exposure into `into`, without the peer's help.
    fn read_remote(
        &mut self,
        _link: LinkId,
        _read: &mut RemoteRead,
        _into: &mut Locked<'_>,
    ) -> Step {
        Step::Unavailable
    }
    /// Whether the peer is known to have gone, even if bytes are left to read.
    fn is_broken(&mut self, link: LinkId) -> bool;
    /// For back ends that are not told when a peer goes: whether it has been heard from just now.
    /// If not, it is probed, and [`Ready::Confirmed`] or the link's end follows.
    fn is_confirmed(&mut self, _link: LinkId, _now: Time) -> bool {
        true
    }
    /// The link ends unless the peer shows that it is alive.
    fn probe(&mut self, _link: LinkId, _now: Time) {}
    /// Has the link end if what was written stays unacknowledged for too long. It is called as the
    /// link goes unpolled, and returns when to call it again.
    fn check_delivery(&mut self, _link: LinkId, _now: Time) -> Time {
        Time::NEVER
    }
    /// Whether closing the link now would lose nothing that was written.
    fn is_delivered(&mut self, _link: LinkId) -> bool {
        true
    }

    /// The link is about to go unpolled: have the bell tell of bytes, and of room if `writing`.
    /// Returns false if there is work already.
    fn arm(&mut self, link: LinkId, writing: bool) -> bool;
    /// The link is polled again.
    fn disarm(&mut self, _link: LinkId) {}
    /// A word that changes when bytes arrive, unless some have.
    fn tripwire(&mut self, _link: LinkId) -> Option<Tripwire> {
        None
    }
    /// The link's own descriptor is ready.
    fn notice(&mut self, _link: LinkId) {}

    /// For back ends whose links have no descriptors of their own.
    fn poll(&mut self, _now: Time, _ready: &mut Vec<Ready>) {}
    fn prepare_wait(&mut self, _now: Time) -> Wait {
        Wait::Until(Time::NEVER)
    }
    fn finish_wait(&mut self) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Unconnected,
    Sm,
    Tcp,
    Sim,
    Ofi,
}

impl Kind {
    const ALL: [Self; 5] = [Self::Unconnected, Self::Sm, Self::Tcp, Self::Sim, Self::Ofi];

    pub fn of(route: &Route) -> Self {
        match route {
            Route::Sm(_) => Self::Sm,
            Route::Tcp(..) => Self::Tcp,
            Route::Sim(_) => Self::Sim,
            Route::Ofi(_) => Self::Ofi,
        }
    }
}

/// How a back end likes to be driven.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Habits {
    pub polling: Polling,
    /// Messages are written without waiting for a flush once they add up to this.
    pub batch_bytes: usize,
    /// A longer push asks the owner to read it, rather than sending the bytes.
    pub carried_push: u64,
    /// How long after a poll a link is still taken to be alive without asking.
    pub trusted_for: Duration,
}

/// What it costs to look at a link that has nothing to say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Polling {
    Load,
    SystemCall,
    /// [`Transport::poll`] names the links that have work.
    Needless,
}

#[derive(Debug)]
pub(crate) struct Tripwire {
    pub mapping: Arc<Mapping>,
    pub offset: usize,
    pub at_rest: u64,
}

/// What a back end knows of a peer before it has greeted.
#[derive(Debug)]
pub(crate) struct Origin {
    pub label: String,
    pub credentials: Option<Credentials>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Ready {
    Listener(Kind),
    Link(LinkId),
    Quiet(LinkId),
    Confirmed(LinkId),
}

impl From<Ready> for Token {
    fn from(ready: Ready) -> Self {
        match ready {
            Ready::Listener(kind) => Self(kind as u64 + 1),
            Ready::Link(link) | Ready::Quiet(link) | Ready::Confirmed(link) => Self(link.to_bits()),
        }
    }
}

impl From<Token> for Ready {
    fn from(token: Token) -> Self {
        match LinkId::from_bits(token.0) {
            LinkId { serial: 0, index } => Self::Listener(Kind::ALL[index as usize - 1]),
            link => Self::Link(link),
        }
    }
}

/// What is left of a direct read.
#[derive(Debug)]
pub(crate) struct RemoteRead {
    pub source: Place,
    pub left: u64,
    pub cursor: Cursor,
}

/// A back end's note of how far it has got.
#[derive(Debug)]
pub(crate) enum Cursor {
    Start,
    Segment(SegmentCursor),
    /// A device is at work, and will leave its result here.
    Device(Arc<OnceLock<Step>>),
}

/// The slot of the segment that begins at `start`, which is `hops` along the chain.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SegmentCursor {
    slot: SlotIndex,
    start: u64,
    hops: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Copied(usize),
    /// The back end will report the link as ready when there is more to tell.
    Pending,
    /// The owner has to send the rest.
    Unavailable,
    Failed(Fault),
}

/// The back ends of one endpoint.
pub(crate) struct Transports([Option<Box<dyn Transport>>; Kind::ALL.len()]);

impl Transports {
    pub fn new(
        settings: &Settings,
        domain: &Domain,
        bell: &Bell,
        provider: Option<Opened>,
    ) -> Result<Self, Error> {
        let mut all = Self(Default::default());
        let mut add =
            |kind: Kind, transport: Box<dyn Transport>| all.0[kind as usize] = Some(transport);
        add(Kind::Unconnected, Box::new(unconnected::Unconnected));
        if let Some(network) = &settings.network {
            add(Kind::Sim, Box::new(network.attach(domain, bell)));
        } else {
            add(Kind::Sm, Box::new(sm::Sm::new(settings, domain, bell)));
            add(Kind::Tcp, Box::new(tcp::Tcp::new(settings, bell)));
        }
        if let Some(provider) = provider {
            add(Kind::Ofi, Box::new(ofi::Ofi::new(provider, settings, domain, bell)?));
        }
        Ok(all)
    }

    /// Whether a back end finds its own work, so that an empty poll need not look at descriptors.
    #[inline]
    pub fn has_provider(&self) -> bool {
        self.0[Kind::Ofi as usize].is_some()
    }

    pub fn for_route(&mut self, route: &Route) -> Result<&mut dyn Transport, Error> {
        let is_closed = self.0.iter().all(Option::is_none);
        match &mut self.0[Kind::of(route) as usize] {
            Some(transport) => Ok(&mut **transport),
            None if is_closed => {
                Err(Error::new(ErrorKind::Unreachable, "the endpoint has shut down"))
            }
            None if matches!(route, Route::Ofi(_)) => Err(Error::new(
                ErrorKind::InvalidAddress,
                format_args!(
                    "cannot use `{route}`: this side has to be created with an `ofi+` address too"
                ),
            )),
            None => Err(Error::new(
                ErrorKind::InvalidAddress,
                format_args!(
                    "cannot use `{route}`: a simulated network serves `sim` addresses, and only those"
                ),
            )),
        }
    }

    #[inline]
    pub fn get(&mut self, kind: Kind) -> &mut dyn Transport {
        &mut **self.0[kind as usize].as_mut().expect("links and listeners come from a back end")
    }

    /// Those that have a [`Transport::poll`] of their own.
    #[inline]
    pub fn self_polling(&mut self) -> impl Iterator<Item = &mut Box<dyn Transport>> {
        self.0[Kind::Sim as usize..].iter_mut().flatten()
    }

    pub fn close(&mut self) {
        self.0 = Default::default();
    }

    pub fn disown(&mut self) {
        self.0.iter_mut().filter_map(Option::take).for_each(Transport::disown);
    }

    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Box<dyn Transport>> {
        self.0.iter_mut().flatten()
    }
}

const KNOWN: &str = "the endpoint names only links that the back end holds";
