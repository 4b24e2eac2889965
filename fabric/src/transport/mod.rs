//! The back ends. Each gives a link a reliable stream of bytes, and may read a peer's memory.
//!
//! Framing, greeting and transfers are the same on all of them, and live in `link`.

mod dealer;
mod info;
pub mod ofi;
mod remote_read;
pub mod sim;
pub mod sm;
mod tcp;
mod unconnected;

use std::io::IoSlice;
use std::os::fd::BorrowedFd;
use std::time::Duration;

pub use self::info::TransportInfo;
pub(crate) use self::ofi::{Provider, Purpose};
pub(crate) use self::remote_read::{Outcome, RemoteRead, SegmentCursor, Step};
use self::{dealer::Dealer, sim::Node, sm::Sm, tcp::Tcp, unconnected::Unconnected};
use crate::address::Route;
use crate::memory::{Hint, Locked};
use crate::sys::Token;
use crate::{Bell, Credentials, Domain, Error, ErrorKind, Key, LinkId, Settings, Time, Wait};

/// A back end. No method blocks. Every `link` is one that it dialled or accepted and has not closed.
pub(crate) trait Transport: Send {
    fn capabilities(&self) -> Capabilities;

    /// For a provider: the back end of another shard, which sleeps on `bell`, or `None` if it allows
    /// no more. It is called on the first shard's, after `listen` and before there is any link.
    /// The back ends see to it that accepted peers are spread evenly among them.
    fn sibling(
        &mut self,
        _settings: &Settings,
        _domain: &Domain,
        _bell: &Bell,
    ) -> Result<Option<Box<dyn Transport>>, Error> {
        Ok(None)
    }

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
    /// Whether a device does the reading on this link, so that hints and staged chunks are of use.
    fn has_device(&mut self, _link: LinkId) -> bool {
        false
    }
    /// The peer is said to have made `hint` for its exposure `key`, which is about to be read.
    fn on_hint(&mut self, _link: LinkId, _key: Key, _hint: Hint) {}
    /// Whether the peer is known to have gone, even if bytes are left to read.
    fn is_broken(&mut self, link: LinkId) -> bool;
    /// For back ends that are not told when a peer goes: whether a packet came from it just now.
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
    /// Whether closing the link now would lose nothing that was written before `mark`. If there is no
    /// mark yet, that means now, and it may set one.
    fn is_delivered(&mut self, _link: LinkId, _mark: &mut Option<u64>) -> bool {
        true
    }

    /// The link is about to go unpolled: have the bell tell of bytes, and of room if `writing`.
    /// Returns false if there is work already.
    fn arm(&mut self, link: LinkId, writing: bool) -> bool;
    /// The link is polled again.
    fn disarm(&mut self, _link: LinkId) {}
    /// The link's own descriptor is ready.
    fn on_readable(&mut self, _link: LinkId) {}

    /// Names the work that no descriptor tells of. A back end whose links have no descriptors is
    /// asked at each poll, and the others now and then.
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

/// What a back end can do cheaply, and so how to drive it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capabilities {
    pub polling: Polling,
    /// Messages are written without waiting for a flush once they add up to this.
    pub batch_bytes: usize,
    /// A longer push asks the owner to read it, rather than sending the bytes.
    pub max_eager_push: u64,
    /// How long after a poll a link is still taken to be alive without asking. On `sm`, each
    /// connection decides that.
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
        match Kind::ALL.get(token.0 as usize - 1) {
            Some(kind) => Self::Listener(*kind),
            None => Self::Link(LinkId::from_bits(token.0)),
        }
    }
}

/// The back ends of one shard. They are known by type, so that the way of a message on `sm` needs
/// no indirect call.
#[derive(Default)]
pub(crate) struct Transports {
    unconnected: Unconnected,
    sm: Option<Box<Sm>>,
    tcp: Option<Box<Tcp>>,
    sim: Option<Box<Node>>,
    provider: Option<Box<dyn Transport>>,
}

impl Transports {
    pub fn new(
        settings: &Settings,
        domain: &Domain,
        bell: &Bell,
        provider: Option<Provider>,
    ) -> Result<Self, Error> {
        let mut all = Self::default();
        if let Some(network) = &settings.network {
            all.sim = Some(Box::new(Node::new(network, domain, bell)));
        } else {
            let dealer = Dealer::new(bell);
            all.tcp = Some(Box::new(Tcp::new(settings, bell, dealer.for_next_listener())));
            all.sm = Some(Box::new(Sm::new(settings, domain, bell, dealer)));
        }
        if let Some(provider) = provider {
            all.provider = Some(Box::new(ofi::Ofi::new(provider, settings, domain, bell)?));
        }
        Ok(all)
    }

    /// The back ends of another shard, unless the provider allows no more.
    pub fn new_shard(
        &mut self,
        settings: &Settings,
        domain: &Domain,
        bell: &Bell,
    ) -> Result<Option<Self>, Error> {
        let provider = self.provider.as_mut().map(|it| it.sibling(settings, domain, bell));
        let provider = match provider.transpose()? {
            Some(None) => return Ok(None),
            sibling => sibling.flatten(),
        };
        Ok(Some(Self {
            unconnected: Unconnected,
            sm: self.sm.as_mut().map(|sm| Box::new(sm.new_shard(settings, bell))),
            tcp: self.tcp.as_mut().map(|tcp| Box::new(tcp.new_shard(settings, bell))),
            sim: self.sim.as_mut().map(|node| Box::new(node.new_shard(bell))),
            provider,
        }))
    }

    /// Whether a back end finds its own work, so that an empty poll need not look at descriptors.
    #[inline]
    pub fn has_provider(&self) -> bool {
        self.provider.is_some()
    }

    pub fn for_route(&mut self, route: &Route) -> Result<&mut dyn Transport, Error> {
        let is_closed = self.iter_mut().next().is_none();
        match self.find(Kind::of(route)) {
            Some(transport) => Ok(transport),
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
                    "cannot use `{route}`: with the setting `network`, a simulated network serves `sim` addresses, and only those"
                ),
            )),
        }
    }

    #[inline]
    fn find(&mut self, kind: Kind) -> Option<&mut dyn Transport> {
        Some(match kind {
            Kind::Unconnected => &mut self.unconnected,
            Kind::Sm => self.sm.as_deref_mut()?,
            Kind::Tcp => self.tcp.as_deref_mut()?,
            Kind::Sim => self.sim.as_deref_mut()?,
            Kind::Ofi => self.provider.as_deref_mut()?,
        })
    }

    #[inline]
    pub fn get(&mut self, kind: Kind) -> &mut dyn Transport {
        self.find(kind).expect(PRESENT)
    }

    #[inline]
    pub fn sm(&mut self) -> Option<&mut Sm> {
        self.sm.as_deref_mut()
    }

    /// Whether there are links whose bytes only a scan of the descriptors can find.
    pub fn needs_scans(&self) -> bool {
        self.tcp.as_ref().is_some_and(|tcp| tcp.has_links())
            || self.sm.as_ref().is_some_and(|sm| !sm.can_sweep())
    }

    /// Whether a back end has links without descriptors, and has to be asked at each poll.
    #[inline]
    pub fn needs_polling(&self) -> bool {
        self.sim.is_some() || self.provider.is_some()
    }

    /// Asks the back ends of which [`Transports::needs_polling`] speaks.
    #[inline]
    pub fn poll(&mut self, now: Time, ready: &mut Vec<Ready>) {
        self.sim.iter_mut().for_each(|node| node.poll(now, ready));
        self.provider.iter_mut().for_each(|provider| provider.poll(now, ready));
    }

    /// Asks the other back ends.
    #[inline]
    pub fn poll_listeners(&mut self, now: Time, ready: &mut Vec<Ready>) {
        self.sm.iter_mut().for_each(|sm| sm.poll(now, ready));
        self.tcp.iter_mut().for_each(|tcp| tcp.poll(now, ready));
    }

    pub fn close(&mut self) {
        *self = Self::default();
    }

    pub fn disown(&mut self) {
        let Self { unconnected: _, sm, tcp, sim, provider } = std::mem::take(self);
        sm.into_iter().for_each(Transport::disown);
        tcp.into_iter().for_each(Transport::disown);
        sim.into_iter().for_each(Transport::disown);
        provider.into_iter().for_each(Transport::disown);
    }

    #[inline]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut dyn Transport> {
        let all: [Option<&mut dyn Transport>; 4] = [
            self.sm.as_deref_mut().map(|it| it as _),
            self.tcp.as_deref_mut().map(|it| it as _),
            self.sim.as_deref_mut().map(|it| it as _),
            self.provider.as_deref_mut().map(|it| it as _),
        ];
        all.into_iter().flatten()
    }
}

const PRESENT: &str = "links and listeners come from a back end";
const KNOWN: &str = "the endpoint names only links that the back end holds";
