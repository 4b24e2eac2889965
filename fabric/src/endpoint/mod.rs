//! The endpoint: its links, and what a user can ask of them.

mod connect;
mod drive;
mod fast_path;
mod listeners;
mod lookout;
mod reader;
mod scan;
mod schedule;
mod table;

use std::fmt;
use std::sync::Arc;

use self::drive::Pass;
use self::listeners::PausedListeners;
pub use self::lookout::Lookout;
use self::reader::Readers;
pub use self::reader::{ReadCursor, Reader};
use self::scan::ScanTimer;
use self::schedule::Schedule;
use self::table::{Entry, LinkTable};
use crate::address::Route;
use crate::link::{Greeting, Link, Local, MAX_HELLO, Mark, RangeIter, message_header};
use crate::memory::{DomainOptions, Hint};
use crate::transport::{Kind, Provider, Purpose, Ready, TransportInfo, Transports};
use crate::{
    Address, Bell, Domain, Error, ErrorKind, Events, Key, LinkId, MAX_MESSAGE, PeerId, PeerInfo,
    Settings, Time, Traffic, Transfer, TransferId, sys,
};

/// One party on the fabric. It starts no thread, and only making one can block.
///
/// Drive it with [`Endpoint::poll`]. To sleep in between, call [`Endpoint::prepare_wait`], wait on
/// the [`Bell`], and call [`Endpoint::finish_wait`]. Dropping it closes its links and revokes its
/// exposures. In a forked child it has no links, and dropping it leaves those of the parent alone.
pub struct Endpoint {
    local: Local,
    /// Each shard has one until it shuts down, and the last to do so revokes the exposures.
    domain_user: Option<Arc<()>>,
    bell: Bell,
    transports: Transports,
    described: Vec<TransportInfo>,
    links: LinkTable,
    schedule: Schedule,
    unflushed: Vec<LinkId>,
    ready: Vec<Ready>,
    scans: ScanTimer,
    paused: PausedListeners,
    /// How many threads are between `prepare_wait` and `finish_wait`.
    sleepers: usize,
    traffic: Traffic,
    readers: Readers,
}

#[inline(always)]
fn entry_to_send(links: &mut LinkTable, link: LinkId, len: usize) -> Result<&mut Entry, Error> {
    if len > MAX_MESSAGE {
        return Err(too_large(len));
    }
    links.get_mut(link).filter(|entry| entry.link.peer().is_some()).ok_or_else(not_open)
}

#[cold]
fn too_large(len: usize) -> Error {
    let message = format_args!("a message of {len} bytes is over the limit of {MAX_MESSAGE}");
    Error::new(ErrorKind::TooLarge, message)
}

#[cold]
fn not_open() -> Error {
    Error::new(ErrorKind::PeerLost, "the connection is not open")
}

/// The messages that had been sent at one moment; see [`Endpoint::sent_so_far`].
#[derive(Debug)]
pub struct Sent(
    /// The links that have yet to deliver theirs, with the marks of outbox and transport.
    Vec<(LinkId, Mark, Option<u64>)>,
);

impl Endpoint {
    /// An endpoint that connects to others and does not listen.
    ///
    /// `transport` is a scheme, or a peer's address. Peers on `sm` and `tcp` can be reached whichever
    /// it is. For libfabric, it chooses the provider and the interface, and opening that blocks.
    pub fn new(transport: &Address, settings: Settings) -> Result<Self, Error> {
        Self::open(&transport.within(settings.subnet)?, Purpose::Dial, settings)
    }

    fn open(transport: &Address, purpose: Purpose, settings: Settings) -> Result<Self, Error> {
        if settings.hello.len() > MAX_HELLO {
            return Err(Error::new(
                ErrorKind::TooLarge,
                format_args!("a hello has at most {MAX_HELLO} bytes"),
            ));
        }
        let failed = |cause| Error::os(ErrorKind::Io, "cannot create an endpoint", cause);
        let random =
            || settings.network.as_ref().map_or_else(sys::random, |network| Ok(network.random()));
        let id = PeerId(random().map_err(failed)?);
        let provider = Provider::for_address(transport, purpose, &settings, id)?;
        let routes = transport.routes.iter();
        let routes = routes.filter(|route| provider.is_some() || !matches!(route, Route::Ofi(_)));
        let routes: Vec<_> = routes.collect();
        let describe = |route: &&Route| match (Kind::of(route), &provider) {
            (Kind::Ofi, Some(provider)) => provider.info.clone(),
            (kind, _) => TransportInfo::built_in(kind),
        };
        let described = routes.iter().map(describe).collect();
        let device = provider.as_ref().map(Provider::device);
        let options = DomainOptions { pin: settings.pin, secrecy: settings.secrecy, device };
        let domain = Domain::new(id, random().map_err(failed)?, options);
        let bell = Bell::new().map_err(failed)?;
        let mut transports = Transports::new(&settings, &domain, &bell, provider)?;
        for route in routes {
            transports.for_route(route)?;
        }
        let greeting = Greeting {
            id,
            address: None,
            hello: settings.hello.clone(),
            features: settings.features,
        };
        let local = Local { settings, greeting, domain, open_links: Arc::default() };
        let mut endpoint = Self::with_parts(local, bell, transports);
        endpoint.described = described;
        Ok(endpoint)
    }

    fn with_parts(local: Local, bell: Bell, transports: Transports) -> Self {
        Self {
            readers: Readers::new(&local.domain),
            local,
            domain_user: Some(Arc::default()),
            bell,
            transports,
            described: Vec::new(),
            links: LinkTable::default(),
            schedule: Schedule::default(),
            unflushed: Vec::new(),
            ready: Vec::new(),
            scans: ScanTimer::default(),
            paused: PausedListeners::default(),
            sleepers: 0,
            traffic: Traffic::default(),
        }
    }

    /// Makes `count` endpoints of a fresh one, this one first, for as many threads to poll.
    ///
    /// They are one peer, with one address, one [`Domain`] and one count of `max_peers`. Each has
    /// its own bell and links, and dials for itself. The first accepts, and deals the connections
    /// out in turn. Shutting it down frees the address, and the last to shut down revokes the
    /// exposures. There are fewer only if a provider allows no more, as its notes then say.
    #[doc(hidden)]
    pub fn into_shards(mut self, count: usize) -> Result<Vec<Self>, Error> {
        self.local.domain.check_process()?;
        let (Local { settings, domain, .. }, mut others) = (&self.local, Vec::new());
        for made in 1..count {
            let bell = Bell::new()
                .map_err(|cause| Error::os(ErrorKind::Io, "cannot create a shard", cause))?;
            let Some(transports) = self.transports.new_shard(settings, domain, &bell)? else {
                let note = format!("it allows only {made} of the {count} shards");
                let providers = self.described.iter_mut().filter(|it| it.name.starts_with("ofi"));
                providers.for_each(|provider| provider.notes.push(note.clone()));
                break;
            };
            let mut shard = Self::with_parts(self.local.clone(), bell, transports);
            shard.domain_user.clone_from(&self.domain_user);
            others.push(shard);
        }
        others.iter_mut().for_each(|shard| shard.described.clone_from(&self.described));
        others.insert(0, self);
        Ok(others)
    }

    /// The address that peers can use, if it listens.
    pub fn address(&self) -> Option<&Address> {
        self.local.greeting.address.as_ref()
    }

    /// The transports that it was created with.
    pub fn transports(&self) -> &[TransportInfo] {
        &self.described
    }

    /// The handle through which memory is exposed.
    pub fn domain(&self) -> &Domain {
        &self.local.domain
    }

    /// The handle to sleep on.
    pub fn bell(&self) -> &Bell {
        &self.bell
    }

    /// What its transfers have moved so far.
    pub fn traffic(&self) -> Traffic {
        Traffic { read_bytes: self.traffic.read_bytes + self.readers.read_bytes(), ..self.traffic }
    }

    /// A way to pull from `owner` without the endpoint, if a usable, open `sm` link leads there.
    #[doc(hidden)]
    pub fn reader(&mut self, owner: PeerId, now: Time) -> Option<Reader> {
        let link = self.link_to(owner, now)?;
        Some(self.readers.reader(owner, self.transports.sm()?.peer_memory(link)?))
    }

    /// The peer of `link`, if it is open.
    pub fn peer(&self, link: LinkId) -> Option<&Arc<PeerInfo>> {
        self.link(link)?.peer()
    }

    /// Names the other side of `link` for people, even before it is open.
    pub fn label(&self, link: LinkId) -> Option<&str> {
        self.link(link).map(Link::label)
    }

    /// Queues one message, made of `parts`, on an open link. It leaves by the next flush or poll.
    ///
    /// The queue has no limit of its own: bound it with [`Endpoint::backlog`] and
    /// [`Endpoint::watch_drain`]. Fails if the link is not open or the message is longer than
    /// [`MAX_MESSAGE`].
    #[inline(always)]
    pub fn send(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Error> {
        let len = parts.iter().map(|part| part.len()).sum();
        self.disown_if_forked();
        let entry = entry_to_send(&mut self.links, link, len)?;
        let before = entry.link.backlog();
        entry.link.queue(parts, len);
        if (before..entry.link.backlog()).contains(&entry.link.capabilities.batch_bytes) {
            entry.link.flush(self.transports.get(entry.link.kind), link, &self.local.domain);
        }
        if !std::mem::replace(&mut entry.is_unflushed, true) {
            self.unflushed.push(link);
        }
        Ok(())
    }

    /// [`Endpoint::send`] and then [`Endpoint::flush`]. If nothing is queued, the message goes
    /// straight to where it is sent from.
    #[doc(hidden)]
    #[inline(always)]
    pub fn send_now(&mut self, link: LinkId, parts: &[&[u8]]) -> Result<(), Error> {
        let len = parts.iter().map(|part| part.len()).sum();
        let header = message_header(len);
        if !self.needs_flush()
            && !self.disown_if_forked()
            && let Some(sm) = self.transports.sm()
            && sm.write_fast(link, &header, parts, header.len() + len)
        {
            return Ok(());
        }
        self.send_through_link(link, parts, len)
    }

    fn send_through_link(
        &mut self,
        link: LinkId,
        parts: &[&[u8]],
        len: usize,
    ) -> Result<(), Error> {
        self.disown_if_forked();
        let entry = entry_to_send(&mut self.links, link, len)?;
        let transport = self.transports.get(entry.link.kind);
        entry.link.send(transport, link, &self.local.domain, (parts, len));
        self.on_written(link);
        self.flush();
        Ok(())
    }

    /// How many bytes of messages `link` has yet to write.
    #[inline]
    pub fn backlog(&self, link: LinkId) -> usize {
        self.link(link).map_or(0, Link::backlog)
    }

    /// Asks for an [`Event::Drained`](crate::Event::Drained) once what is queued on `link` now has been written.
    /// Until that has come, asking again changes nothing.
    pub fn watch_drain(&mut self, link: LinkId) {
        self.with_link(link, Link::watch_drain);
    }

    /// Whether dropping the endpoint now would lose no message that was sent.
    pub fn is_flushed(&mut self) -> bool {
        self.has_delivered(&mut self.sent_so_far())
    }

    /// Unlike [`is_flushed`](Self::is_flushed), waiting for these ends even while peers keep being answered.
    #[doc(hidden)]
    pub fn sent_so_far(&self) -> Sent {
        let open = self.links.iter().filter(|entry| entry.link.peer().is_some());
        Sent(open.map(|entry| (entry.id, entry.link.mark(), None)).collect())
    }

    /// Whether dropping the endpoint now would lose none of those messages.
    #[doc(hidden)]
    pub fn has_delivered(&mut self, sent: &mut Sent) -> bool {
        self.disown_if_forked();
        sent.0.retain_mut(|(id, queued, written)| {
            self.links.get(*id).is_some_and(|entry| {
                entry.link.backlog() > 0 && !entry.link.has_written(*queued)
                    || !self.transports.get(entry.link.kind).is_delivered(*id, written)
            })
        });
        sent.0.is_empty()
    }

    /// Starts a transfer, which ends with an [`Event::Transferred`](crate::Event::Transferred). The link need not be open yet.
    ///
    /// Both sides' memory is checked at each step, so either may be revoked at any time. After a
    /// failed pull, [`Writes::extent`](crate::Writes::extent) tells what may have been written.
    pub fn transfer(&mut self, link: LinkId, transfer: Transfer) -> Result<TransferId, Error> {
        self.transfer_ranges(link, transfer, None)
    }

    /// With `ranges`, which count from the remote place and add up to its length, the transfer's
    /// remote side is those in turn. Each is moved as a transfer of its own would be.
    #[doc(hidden)]
    pub fn transfer_ranges(
        &mut self,
        link: LinkId,
        transfer: Transfer,
        ranges: Option<RangeIter>,
    ) -> Result<TransferId, Error> {
        let serial = self.with_link(link, |link| link.submit(transfer, ranges));
        self.scans.postpone();
        Ok(TransferId { link, serial: serial.ok_or_else(not_open)? })
    }

    /// Passes on what [`Exposure::hint`](crate::Exposure::hint) gave the peer for `key`.
    #[doc(hidden)]
    pub fn take_hint(&mut self, link: LinkId, key: Key, hint: &[u8]) {
        self.disown_if_forked();
        if let Some((kind, hint)) = self.link(link).map(|it| it.kind).zip(Hint::decode(hint)) {
            self.transports.get(kind).on_hint(link, key, hint);
        }
    }

    /// Whether the transfers on `link` have stalled, and only patient ones are left.
    #[doc(hidden)]
    pub fn has_stalled(&self, link: LinkId) -> bool {
        self.link(link).is_some_and(Link::has_stalled)
    }

    /// Gives a transfer up. No later poll reports it.
    pub fn cancel(&mut self, transfer: TransferId) {
        self.with_link(transfer.link, |link| link.cancel(transfer.serial));
    }

    /// Closes a link, for the reason that its [`Event::Closed`](crate::Event::Closed) will give.
    pub fn close(&mut self, link: LinkId, why: Error) {
        self.with_link(link, |link| link.close(why));
    }

    /// Revokes every exposure, closes every link and frees the address, for good.
    ///
    /// Replaces `events` with the ends of the links and transfers, each for the reason `why`.
    pub fn shutdown(&mut self, why: &Error, events: &mut Events) {
        events.clear();
        if self.disown_if_forked() {
            return;
        }
        if self.domain_user.take().and_then(Arc::into_inner).is_some() {
            self.local.domain.revoke_all();
        }
        let pass = &mut Pass { now: Time::ZERO, events, budget: 0, has_worked: false };
        for link in self.links.iter().map(|entry| entry.id).collect::<Vec<_>>() {
            self.links[link].link.take_untried();
            self.end_link(link, why.clone(), pass);
        }
        (self.schedule, self.paused) = Default::default();
        self.transports.close();
        events.released = self.local.domain.take_released();
    }

    /// Whether a message has been sent since the last flush.
    #[inline]
    pub fn needs_flush(&self) -> bool {
        !self.unflushed.is_empty()
    }

    #[inline]
    fn link(&self, link: LinkId) -> Option<&Link> {
        self.links.get(link).map(|entry| &entry.link)
    }

    /// In a forked child, lets go of the links without disturbing them, and returns true.
    #[inline(always)]
    fn disown_if_forked(&mut self) -> bool {
        let has_forked = self.local.domain.has_forked();
        if has_forked {
            self.disown();
        }
        has_forked
    }

    #[cold]
    fn disown(&mut self) {
        self.transports.disown();
        (self.links, self.schedule, self.unflushed, self.paused) = Default::default();
    }

    /// Changes a link in a way that the next poll has to act on.
    fn with_link<T>(&mut self, link: LinkId, change: impl FnOnce(&mut Link) -> T) -> Option<T> {
        self.disown_if_forked();
        let result = change(&mut self.links.get_mut(link)?.link);
        self.activate(link);
        Some(result)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.shutdown(&Error::hung_up(), &mut Events::new());
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut endpoint = f.debug_struct("Endpoint");
        endpoint
            .field("id", &self.local.greeting.id)
            .field("address", &self.address())
            .finish_non_exhaustive()
    }
}
