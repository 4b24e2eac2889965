//! How links come and go.

use std::ops::Range;
use std::time::Duration;

use super::{Endpoint, Pass};
use crate::address::Route;
use crate::link::{Handshake, Link, Role};
use crate::transport::{Kind, Origin, Purpose, Ready};
use crate::{Address, Error, ErrorKind, LinkId, PeerId, Settings, Time};

const ACCEPTS_PER_POLL: usize = 64;
/// The pauses between attempts to connect, which grow with the time that has passed.
const DIAL_PAUSE: Range<Duration> = Duration::from_millis(1)..Duration::from_millis(100);

impl Endpoint {
    /// An endpoint that also accepts peers at `address`.
    ///
    /// Blocks only to resolve a host name, to open libfabric, and for at most 5 s while a child
    /// process holds the `sm` name of a closed endpoint. A name or port that is taken is an error.
    pub fn listen(address: &Address, settings: Settings) -> Result<Self, Error> {
        let address = &address.within(settings.subnet)?;
        let mut endpoint = Self::open(address, Purpose::Listen, settings)?;
        let mut routes = Vec::<Route>::new();
        for route in &address.routes {
            let kind = Kind::of(route);
            if routes.iter().any(|earlier| Kind::of(earlier) == kind) {
                let message =
                    format_args!("cannot listen on {address}: it names one transport twice");
                return Err(Error::new(ErrorKind::InvalidAddress, message));
            }
            let transport = endpoint.transports.for_route(route)?;
            routes.push(transport.listen(route)?);
            if let Some(listener) = transport.listener() {
                let watched = endpoint.bell.watch(listener, Ready::Listener(kind).into());
                watched.map_err(|cause| {
                    Error::os(ErrorKind::Io, "cannot watch the listener", cause)
                })?;
            }
        }
        endpoint.local.greeting.address = Some(Address::of_listener(routes));
        Ok(endpoint)
    }

    /// The link to `address`: the one that was dialled before if it still stands, or a new one.
    ///
    /// An address with a host name must come from [`Address::resolve`]. A new link goes on to an
    /// [`Event::Opened`](crate::Event::Opened) or an [`Event::Closed`](crate::Event::Closed).
    pub fn connect(&mut self, address: &Address, now: Time) -> Result<LinkId, Error> {
        self.local.domain.check_process()?;
        if let Some(link) = self.link_at(address).filter(|link| self.is_usable(*link, now)) {
            return Ok(link);
        }
        let id = self.links.next_id();
        let link = self.dial(id, address.routes_from_here()?, now, now)?;
        self.links.insert(id, link, Some(address), now);
        self.activate(id);
        Ok(id)
    }

    /// The link that was last dialled to `address`, if it has not ended.
    pub fn link_at(&self, address: &Address) -> Option<LinkId> {
        self.links.dialled_to(address)
    }

    /// A usable link to that endpoint, whichever side opened it.
    ///
    /// It is the newest, since the peer may have given an older one up unnoticed.
    pub fn link_to(&mut self, peer: PeerId, now: Time) -> Option<LinkId> {
        let mut link = self.links.newest_to(peer)?;
        while !self.is_usable(link, now) {
            link = self.links.next_older_to(peer, link)?;
        }
        Some(link)
    }

    /// Whether `link` is open or opening, and its peer is not known to have gone.
    ///
    /// If the peer has shown no sign of life just now this asks the system, so that a message for a
    /// restarted peer is not lost on the link to its predecessor.
    #[inline]
    pub fn is_usable(&mut self, link: LinkId, now: Time) -> bool {
        !self.local.domain.has_forked()
            && (self.transports.sm().is_some_and(|sm| sm.is_fast_and_trusted(link, now))
                || self.ask_if_usable(link, now))
    }

    fn ask_if_usable(&mut self, link: LinkId, now: Time) -> bool {
        let Some(entry) = self.links.get_mut(link) else { return false };
        if entry.link.peer().is_none() {
            return !entry.link.has_failed() || entry.link.has_untried();
        }
        if let (Kind::Sm, Some(sm)) = (entry.link.kind, self.transports.sm()) {
            return !entry.link.has_failed() && sm.connection(link).is_alive(now);
        }
        // On the other back ends, a poll would have noticed the end.
        if now >= entry.last_polled + entry.link.capabilities.trusted_for {
            if self.transports.get(entry.link.kind).is_broken(link) {
                return false;
            }
            entry.last_polled = now;
        }
        !entry.link.has_failed()
    }

    /// Whether the peer of an open link is known to be the one that opened it.
    ///
    /// libfabric does not tell when a peer goes, so after a silence this probes and returns false.
    /// An [`Event::Confirmed`](crate::Event::Confirmed) or the link's end follows.
    #[inline]
    pub fn is_confirmed(&mut self, link: LinkId, now: Time) -> bool {
        if !self.transports.has_provider() {
            return true;
        }
        self.disown_if_forked();
        let entry = self.links.get(link);
        entry.is_none_or(|entry| self.transports.get(entry.link.kind).is_confirmed(link, now))
    }

    /// Ends the link if its peer has shown no sign of life for [`Settings::silence_timeout`].
    ///
    /// While something is expected of a peer, call it every few seconds and on each
    /// [`Event::Quiet`](crate::Event::Quiet).
    pub fn probe(&mut self, link: LinkId, now: Time) {
        self.disown_if_forked();
        if let Some(entry) = self.links.get(link) {
            self.transports.get(entry.link.kind).probe(link, now);
        }
    }

    /// Takes the first route that can be dialled. One that fails only for the moment is kept for
    /// later, until `greeting_timeout` after the link was `created`.
    fn dial(
        &mut self,
        id: LinkId,
        mut untried: Vec<Route>,
        created: Time,
        now: Time,
    ) -> Result<Link, Error> {
        let (mut postponed, mut failure) = (Vec::new(), None);
        while let Some(route) = untried.pop() {
            match self.transports.for_route(&route).and_then(|transport| transport.dial(id, &route))
            {
                Ok(origin) => {
                    let mut handshake = Handshake::new(Role::Dialler, origin, &self.local, now);
                    handshake.untried = [postponed, untried].concat();
                    let mut link = self.new_link(Kind::of(&route), handshake);
                    link.flush(self.transports.get(link.kind), id, &self.local.domain);
                    return Ok(link);
                }
                Err(error)
                    if error.is_transient()
                        && now < created + self.local.settings.greeting_timeout =>
                {
                    postponed.insert(0, route)
                }
                Err(error) => failure = Some(error),
            }
        }
        let Some(next) = postponed.last() else {
            let elsewhere = || Error::new(ErrorKind::Unreachable, "its `sm` is on another host");
            return Err(failure.unwrap_or_else(elsewhere));
        };
        let origin = Origin { label: next.to_string(), credentials: None };
        let mut handshake = Handshake::new(Role::Dialler, origin, &self.local, now);
        handshake.deadline = now + ((now - created) / 4).clamp(DIAL_PAUSE.start, DIAL_PAUSE.end);
        handshake.untried = postponed;
        Ok(self.new_link(Kind::Unconnected, handshake))
    }

    fn new_link(&mut self, kind: Kind, handshake: Handshake) -> Link {
        Link::new(kind, self.transports.get(kind).capabilities(), handshake, &self.local)
    }

    pub(super) fn accept(&mut self, kind: Kind, now: Time) {
        for _ in 0..ACCEPTS_PER_POLL {
            let id = self.links.next_id();
            match self.transports.get(kind).accept(id) {
                Ok(Some(origin)) => {
                    let handshake = Handshake::new(Role::Listener, origin, &self.local, now);
                    let link = self.new_link(kind, handshake);
                    self.links.insert(id, link, None, now);
                    self.activate(id);
                }
                Ok(None) => return,
                Err(error) => {
                    tracing::warn!(%error, "new peers have to wait");
                    return self.paused.pause(kind, &mut self.transports, &self.bell, now);
                }
            }
        }
    }

    /// Ends a link that failed. Returns true if it was still opening, and goes on to another route.
    #[cold]
    pub(super) fn end_link(&mut self, id: LinkId, mut error: Error, pass: &mut Pass<'_>) -> bool {
        pass.has_worked = true;
        if error.kind() == ErrorKind::Unreachable
            && let Err(cause) = self.bell.check_descriptors()
        {
            error = Error::os(ErrorKind::Exhausted, error, cause);
        }
        let link = &mut self.links[id].link;
        let (kind, untried) = (link.kind, link.take_untried());
        // Last words, such as a refusal, go out if there is room.
        while link.flush(self.transports.get(kind), id, &self.local.domain) && link.backlog() > 0 {}
        self.transports.get(kind).close(id);
        if !untried.is_empty() {
            match self.dial(id, untried, self.links[id].created, pass.now) {
                Ok(next) => {
                    let link = &mut self.links[id].link;
                    let failed = std::mem::replace(link, next);
                    link.inherit_transfers(failed);
                    return true;
                }
                Err(last) => error = last,
            }
        }
        self.with_context(id, pass, |link, cx| link.end(error, cx));
        self.links.remove(id);
        false
    }
}
