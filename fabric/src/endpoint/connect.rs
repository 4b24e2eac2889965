//! How links come and go.

use std::ops::Range;
use std::time::Duration;

use super::{Endpoint, Entry, entry};
use crate::address::Route;
use crate::link::{Context, Link, Role};
use crate::sys::Interest;
use crate::transport::{Kind, Origin, Purpose, Ready};
use crate::{Address, Error, ErrorKind, Events, LinkId, PeerId, Settings, Time};

const ACCEPTS_PER_POLL: usize = 64;
/// A listener that cannot accept stays readable, so it has to rest or it would spin.
const LISTENER_PAUSE: Duration = Duration::from_millis(100);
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
        endpoint.greeting.address = Some(Address::of_listener(routes));
        Ok(endpoint)
    }

    /// The link to `address`: the one that was dialled before if it still stands, or a new one.
    ///
    /// An address with a host name must come from [`Address::resolve`]. A new link goes on to an
    /// [`Event::Opened`](crate::Event::Opened) or an [`Event::Closed`](crate::Event::Closed).
    pub fn connect(&mut self, address: &Address, now: Time) -> Result<LinkId, Error> {
        self.domain.check_process()?;
        if let Some(link) = self.link_at(address).filter(|link| self.is_usable(*link, now)) {
            return Ok(link);
        }
        let id = self.next_id();
        let link = self.dial(id, address.routes_from_here()?, now, now)?;
        self.by_address.insert(address.clone(), id);
        self.add(id, link, Some(address.clone()), now);
        Ok(id)
    }

    /// The link that was last dialled to `address`, if it has not ended.
    pub fn link_at(&self, address: &Address) -> Option<LinkId> {
        self.by_address.get(address).copied()
    }

    /// A usable link to that endpoint, whichever side opened it.
    ///
    /// It is the newest, since the peer may have given an older one up unnoticed.
    #[inline]
    pub fn link_to(&mut self, peer: PeerId, now: Time) -> Option<LinkId> {
        let mut before = LinkId::from_bits(u64::MAX);
        loop {
            (_, before) =
                *self.by_peer.range(..(peer, before)).next_back().filter(|(id, _)| *id == peer)?;
            if self.is_usable(before, now) {
                return Some(before);
            }
        }
    }

    /// Whether `link` is open or opening, and its peer is not known to have gone.
    ///
    /// If the link has not been polled just now this asks the system, so that a message for a
    /// restarted peer is not lost on the link to its predecessor.
    #[inline]
    pub fn is_usable(&mut self, link: LinkId, now: Time) -> bool {
        let Some(entry) = entry(&mut self.links, link) else { return false };
        if entry.link.peer().is_none() {
            return !entry.link.is_doomed() || !entry.link.untried.is_empty();
        }
        if now >= entry.last_polled + entry.link.habits.trusted_for {
            if self.domain.has_forked() || self.transports.get(entry.link.kind).is_broken(link) {
                return false;
            }
            entry.last_polled = now;
        }
        !entry.link.is_doomed()
    }

    /// Whether the peer of an open link is known to be the one that opened it.
    ///
    /// libfabric does not tell when a peer goes, so after a silence this probes and returns false.
    /// An [`Event::Confirmed`](crate::Event::Confirmed) or the link's end follows.
    #[inline]
    pub fn is_confirmed(&mut self, link: LinkId, now: Time) -> bool {
        !self.transports.has_provider()
            || entry(&mut self.links, link)
                .is_none_or(|entry| self.transports.get(entry.link.kind).is_confirmed(link, now))
    }

    /// Ends the link if its peer has shown no sign of life for [`Settings::silence_timeout`].
    ///
    /// While something is expected of a peer, call it every few seconds and on each
    /// [`Event::Quiet`](crate::Event::Quiet).
    pub fn probe(&mut self, link: LinkId, now: Time) {
        self.disown_if_forked();
        if let Some(entry) = entry(&mut self.links, link) {
            self.transports.get(entry.link.kind).probe(link, now);
        }
    }

    fn next_id(&mut self) -> LinkId {
        self.next_serial = self.next_serial.checked_add(1).unwrap_or(1);
        LinkId { index: self.links.vacant_key() as u32, serial: self.next_serial }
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
                    let mut link = self.new_link(Kind::of(&route), Role::Dialler, origin, now);
                    link.untried = [postponed, untried].concat();
                    link.flush(self.transports.get(link.kind), id, &self.domain);
                    return Ok(link);
                }
                Err(error)
                    if error.is_transient() && now < created + self.settings.greeting_timeout =>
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
        let mut link = self.new_link(Kind::Unconnected, Role::Dialler, origin, now);
        link.greet_by = now + ((now - created) / 4).clamp(DIAL_PAUSE.start, DIAL_PAUSE.end);
        link.untried = postponed;
        Ok(link)
    }

    fn new_link(&mut self, kind: Kind, role: Role, origin: Origin, now: Time) -> Link {
        let habits = self.transports.get(kind).habits();
        Link::new(kind, habits, role, origin, &self.greeting, &self.settings, now)
    }

    fn add(&mut self, id: LinkId, link: Link, dialled: Option<Address>, now: Time) {
        let (last_polled, last_worked) = (now, now);
        self.links.insert(Entry {
            id,
            link,
            dialled,
            created: now,
            is_active: false,
            is_unflushed: false,
            last_polled,
            last_worked,
        });
        self.activate(id);
    }

    pub(super) fn accept(&mut self, kind: Kind, now: Time) {
        for _ in 0..ACCEPTS_PER_POLL {
            let id = self.next_id();
            match self.transports.get(kind).accept(id) {
                Ok(Some(origin)) => {
                    let link = self.new_link(kind, Role::Listener, origin, now);
                    self.add(id, link, None, now);
                }
                Ok(None) => return,
                Err(error) => {
                    tracing::warn!(%error, "new peers have to wait");
                    self.watch_listener(kind, Interest::Nothing);
                    return self.paused.push((kind, now + LISTENER_PAUSE));
                }
            }
        }
    }

    pub(super) fn resume_listeners(&mut self, now: Time) {
        while let Some((kind, _)) = self.paused.pop_if(|(_, until)| *until <= now) {
            self.watch_listener(kind, Interest::Read);
        }
    }

    fn watch_listener(&mut self, kind: Kind, interest: Interest) {
        if let Some(listener) = self.transports.get(kind).listener() {
            let _ = self.bell.rewatch(listener, Ready::Listener(kind).into(), interest);
        }
    }

    /// Ends a link that failed, unless it was still opening and has another route to try.
    #[cold]
    pub(super) fn retire(&mut self, id: LinkId, mut error: Error, now: Time, events: &mut Events) {
        if error.kind() == ErrorKind::Unreachable
            && let Err(cause) = self.bell.check_descriptors()
        {
            error = Error::os(ErrorKind::Exhausted, error, cause);
        }
        let link = &mut self.links[id.index()].link;
        let (kind, untried) = (link.kind, std::mem::take(&mut link.untried));
        // Last words, such as a refusal, go out if there is room.
        while link.flush(self.transports.get(kind), id, &self.domain) && link.backlog() > 0 {}
        self.transports.get(kind).close(id);
        if !untried.is_empty() {
            match self.dial(id, untried, self.links[id.index()].created, now) {
                Ok(next) => {
                    let link = &mut self.links[id.index()].link;
                    let failed = std::mem::replace(link, next);
                    link.succeed(failed);
                    return self.active.push_back(id);
                }
                Err(last) => error = last,
            }
        }
        let Entry { link, dialled, .. } = self.links.remove(id.index());
        self.deadlines.set(id.index(), Time::NEVER);
        if let Some(peer) = link.peer() {
            self.by_peer.remove(&(peer.id, id));
        }
        if let Some(address) = dialled.filter(|address| self.by_address.get(address) == Some(&id)) {
            self.by_address.remove(&address);
        }
        let (domain, settings, greeting) = (&self.domain, &self.settings, &self.greeting);
        let (transport, open_links, budget) =
            (self.transports.get(kind), self.by_peer.len(), &mut 0);
        link.end(
            error,
            &mut Context {
                link: id,
                now,
                transport,
                domain,
                settings,
                greeting,
                open_links,
                events,
                traffic: &mut self.traffic,
                budget,
            },
        );
    }
}
