//! Peers' requests: from a message to work for the driver, and from a response to a message.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use caloris_bulk::__private::Account;
use caloris_fabric::{LinkId, PeerInfo, Time};

use super::context::Context;
use super::early::{Early, EarlyRequest};
use super::io::{Io, Work};
use super::request::{Arguments, Arrival, Caller};
use super::routes::Routes;
use super::{Body, Handler, Observers, RequestState, Route, Shard, large, shapes};
use crate::node::Node;
use crate::protocol::{Envelope, Output, Owned, Response, Server, Violation};
use crate::wire::{
    CallId, Features, Kept, MAX_INLINE, Message, Metadata, Nesting, Options, RequestHeader,
    Resource, RpcId, TRACE_ID,
};
use crate::{Error, ErrorKind};

pub(crate) struct Incoming {
    node: Arc<Node>,
    shard: Weak<Shard>,
    pub(super) server: Server<Arc<Caller>, Arc<RequestState>, Arrival>,
    routes: Routes,
    early: Early,
    /// The calls without a state that were cancelled in this poll, and how much work it had then.
    withdrawn: foldhash::HashMap<(LinkId, CallId), usize>,
    observers: Option<Arc<Observers>>,
    is_draining: bool,
    /// It has admitted a request while draining: a turn of a stream that was under way.
    pub(super) has_continued: bool,
    /// No request can take the short way: it is draining, or each gets a span or is observed.
    admits_all_in_full: bool,
}

impl Incoming {
    pub(super) fn new(node: &Arc<Node>, shard: Weak<Shard>) -> Self {
        Self {
            node: Arc::clone(node),
            shard,
            server: Server::new(node.settings.limits, Arc::clone(&node.shares.replies)),
            routes: Routes::default(),
            early: Early::until_ready(node.address.is_some(), &node.shares.early_requests),
            withdrawn: Default::default(),
            observers: None,
            is_draining: false,
            has_continued: false,
            admits_all_in_full: node.settings.spans,
        }
    }

    pub(super) fn congested_links(&self) -> Arc<AtomicUsize> {
        self.server.congested_links()
    }

    /// Returns the route that it replaces, to be dropped outside the lock.
    pub(super) fn add_route(&mut self, handler: &Arc<Handler>, now: Time) -> Option<Arc<Route>> {
        self.early.note_registration(now);
        self.routes.insert(handler, self.node.settings.statistics)
    }

    /// Drop the route outside the lock.
    pub fn remove_route(&mut self, id: RpcId) -> Option<Arc<Route>> {
        self.routes.remove(id)
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.routes.iter()
    }

    pub(super) fn on_opened(&mut self, link: LinkId, peer: &Arc<PeerInfo>) {
        let Node { directory, shares, .. } = &*self.node;
        let account = directory.account(peer.id, || Account::new(peer, &shares.monitor));
        let caller = Caller { peer: Arc::clone(peer), account, shard: self.shard.clone() };
        self.server.on_opened(link, Arc::new(caller), Features(peer.features));
    }

    /// That of an open link's peer.
    pub(super) fn account(&self, link: LinkId) -> Option<&Arc<Account>> {
        self.server.peer(link).map(|caller| &caller.account)
    }

    pub(super) fn set_ready(&mut self) {
        self.early.set_ready();
    }

    /// From now on, new requests are refused.
    pub(super) fn begin_draining(&mut self) {
        (self.is_draining, self.admits_all_in_full) = (true, true);
    }

    pub fn observers(&self) -> Option<Arc<Observers>> {
        self.observers.clone()
    }

    pub(super) fn set_observers(&mut self, new: Option<Arc<Observers>>) -> Option<Arc<Observers>> {
        self.admits_all_in_full = new.is_some() || self.is_draining || self.node.settings.spans;
        std::mem::replace(&mut self.observers, new)
    }

    /// How many requests it has yet to answer, or keeps something for.
    pub fn request_count(&self) -> usize {
        self.server.count() + self.early.len()
    }

    /// The short way for a plain request. Returns false, and does nothing, if it has to be looked at.
    ///
    /// `event` is the index of the message in the step's events.
    #[inline(always)]
    pub(super) fn on_plain_request(
        &mut self,
        (link, event): (LinkId, usize),
        header: RequestHeader,
        payload: &[u8],
        now: Time,
        work: &mut Vec<Work>,
    ) -> Result<bool, Violation> {
        let route = match self.routes.get(header.rpc) {
            _ if self.admits_all_in_full => return Ok(false),
            Some(route) if route.handler.fingerprints == header.fingerprints => Arc::clone(route),
            _ => return Ok(false),
        };
        let envelope = || Envelope::new(link, &header, payload, now);
        let state = match *route.handler.body {
            Body::Inline(_) => None,
            Body::Deferred(_) if self.node.shares.orphans.crowd(header.rpc) => return Ok(false),
            Body::Deferred(_) => Some(self.open(&route, envelope(), None)?),
        };
        let arguments = Arguments::InEvent(event);
        work.push(Work::Serve(Arrival { route, envelope: envelope(), state, arguments }));
        Ok(true)
    }

    pub(super) fn on_request(
        &mut self,
        (link, event): (LinkId, usize),
        header: RequestHeader,
        payload: &[u8],
        now: Time,
        io: &mut Io,
        work: &mut Vec<Work>,
    ) -> Result<(), Violation> {
        let envelope = Envelope::new(link, &header, payload, now);
        self.admit(envelope, (header, payload), Arguments::InEvent(event), now, io, work)
    }

    /// For any request. It may be refused, or may have to wait for something.
    fn admit(
        &mut self,
        mut envelope: Envelope,
        (header, payload): (RequestHeader, &[u8]),
        mut arguments: Arguments,
        now: Time,
        io: &mut Io,
        work: &mut Vec<Work>,
    ) -> Result<(), Violation> {
        let route = match self.routes.find(&header) {
            Ok(route) if !self.is_draining || route.handler.is_continuation => Arc::clone(route),
            found => {
                let why = found.err().filter(|_| !self.is_draining);
                return self.keep_or_refuse(envelope, header, payload, why, now, io);
            }
        };
        self.has_continued = self.is_draining;
        // One that came early may have outlived its link, which shapes would have to cross.
        let differs = route.handler.fingerprints != header.fingerprints;
        if differs
            && route.handler.evolves_for(&header)
            && self.server.peer(envelope.link).is_none()
        {
            return Ok(());
        }
        let (payload, mut context) = self.context_for(&route.handler, &header, payload)?;
        let mut prepare = || {
            exchange_shapes(&route.handler, &header, &mut envelope, &mut context, io)?;
            let limit = self.node.settings.limits.max_value;
            header.is_large.then(|| large::parse(payload, limit)).transpose()
        };
        let remote = match prepare() {
            Ok(remote) => remote,
            Err(why) => return self.server.refuse(&envelope, &why, io),
        };
        let is_deferred = matches!(*route.handler.body, Body::Deferred(_));
        if is_deferred && !header.is_large && self.node.shares.orphans.crowd(header.rpc) {
            context.get_or_insert_default().is_crowded = true.into();
        }
        envelope.size = remote.as_ref().map_or(payload.len(), |remote| remote.len() as usize);
        if let Some(remote) = remote {
            arguments = Arguments::Remote(Box::new(remote));
        } else if let Some(context) = &context {
            let shape = context.argument_shape.as_ref().map(|(_, shape)| Arc::clone(shape));
            arguments = Arguments::Kept(Box::new(Kept { shape, ..Kept::copy(payload) }));
        }
        let needs_state = is_deferred || header.is_large || context.is_some();
        let state =
            needs_state.then(|| self.open(&route, envelope, context.map(Arc::new))).transpose()?;
        proceed(Arrival { route, envelope, state, arguments }, io, work);
        Ok(())
    }

    /// Takes the metadata off a payload, and makes a context if the request needs one so far.
    fn context_for<'a>(
        &self,
        handler: &Handler,
        header: &RequestHeader,
        mut payload: &'a [u8],
    ) -> Result<(&'a [u8], Option<Context>), Violation> {
        let is_watched = !handler.is_continuation;
        let observers = self.observers.clone().filter(|_| is_watched);
        let has_span = self.node.settings.spans && is_watched;
        if observers.is_none() && !has_span && !header.options.has(Options::FEATURES) {
            return Ok((payload, None));
        }
        let mut context = Context::new(observers);
        context.is_channel = header.options.has(Options::CHANNEL);
        if header.options.has(Options::METADATA) {
            (payload, context.metadata) = Metadata::split_off(payload).ok_or(Violation)?;
        }
        if has_span && context.metadata.get(TRACE_ID).is_none() {
            context.metadata.set(TRACE_ID, &self.node.new_trace_id());
        }
        Ok((payload, Some(context)))
    }

    /// Gives a request its state. Fails if its link has gone, or it is beyond the caller's credit.
    #[inline(never)]
    fn open(
        &mut self,
        route: &Route,
        envelope: Envelope,
        context: Option<Arc<Context>>,
    ) -> Result<Arc<RequestState>, Violation> {
        let engine = self.node.domain.id();
        let new = |caller: &_| RequestState::new(route, envelope, caller, engine, context);
        self.server.open(&envelope, new)
    }

    /// Keeps a request that has no handler if it may yet get one. No `why` means a shutdown.
    #[cold]
    fn keep_or_refuse(
        &mut self,
        envelope: Envelope,
        header: RequestHeader,
        payload: &[u8],
        why: Option<Error>,
        now: Time,
        io: &mut Io,
    ) -> Result<(), Violation> {
        let mut why =
            why.unwrap_or_else(|| Error::new(ErrorKind::ShutDown, "the peer is shutting down"));
        let is_unknown = matches!(why.kind(), ErrorKind::UnknownRpc | ErrorKind::UnknownProvider);
        // An engine that waits for its own call cannot be registering meanwhile.
        let is_foreign = |caller: &Arc<Caller>| caller.peer.id != self.node.domain.id();
        if is_unknown
            && self.server.peer(envelope.link).is_some_and(is_foreign)
            && self.early.is_starting(now)
        {
            if self.early.has_room(&envelope) {
                return self.early.keep(envelope, header, payload).then_some(()).ok_or(Violation);
            }
            why = Error::new(ErrorKind::Overloaded, "the peer is still starting");
        }
        self.server.refuse(&envelope, &why, io)
    }

    #[inline]
    pub(super) fn next_retry(&self) -> Time {
        self.early.next_retry()
    }

    #[cold]
    pub(super) fn retry_early(&mut self, now: Time, io: &mut Io, work: &mut Vec<Work>) {
        for EarlyRequest { envelope, header, payload, .. } in self.early.take_all() {
            let arguments = Arguments::Kept(Box::new(Kept::copy(&payload)));
            if self.admit(envelope, (header, &payload), arguments, now, io, work).is_err() {
                io.expel(envelope.link, "its requests exceed the window, or share an id");
            }
        }
    }

    /// Does nothing if the request has been answered, since its id may be another's by now.
    pub(super) fn tell_waiting(
        &self,
        request: &RequestState,
        resource: Option<Resource>,
        io: &mut Io,
    ) {
        let Envelope { link, call, .. } = request.envelope;
        if self.server.get(link, call).is_some_and(|open| std::ptr::eq(&**open, request)) {
            io.send(link, Message::Waiting(call, resource));
        }
    }

    /// The request may have been answered meanwhile. `work_len` is how much work this poll has.
    pub(super) fn on_cancel(&mut self, link: LinkId, call: CallId, work_len: usize, io: &mut Io) {
        if let Some(request) = self.server.get(link, call) {
            request.cancel(&mut io.deferred);
        } else if let Some(envelope) = self.early.remove(link, call) {
            let _ = self.server.refuse(&envelope, &Error::cancelled(), io);
        } else if !self.server.free_reply(link, call, io) && work_len > 0 {
            self.withdrawn.insert((link, call), work_len);
        }
    }

    /// Call it at the end of a poll.
    #[inline]
    pub(super) fn after_events(&mut self, work: &mut [Work]) {
        if !self.withdrawn.is_empty() {
            self.mark_withdrawn(work);
        }
    }

    #[cold]
    fn mark_withdrawn(&mut self, work: &mut [Work]) {
        let withdrawn = std::mem::take(&mut self.withdrawn);
        for (position, work) in work.iter_mut().enumerate() {
            // A request that came after the cancellation is a new call with the same id.
            if let Work::Serve(Arrival { envelope, state: None, arguments, .. }) = work
                && withdrawn.get(&(envelope.link, envelope.call)).is_some_and(|len| position < *len)
            {
                *arguments = Arguments::Withdrawn;
            }
        }
    }

    /// Takes the request if its caller has to read some replies first, and returns whether it did.
    pub(super) fn park_if_congested(
        &mut self,
        arrival: &mut Arrival,
        in_event: &[u8],
        io: &mut Io,
    ) -> bool {
        let link = arrival.envelope.link;
        if !self.server.is_congested(link) {
            return false;
        }
        arrival.arguments.detach(in_event);
        let state = arrival.state.take();
        arrival.state = state.or_else(|| self.open(&arrival.route, arrival.envelope, None).ok());
        match arrival.state {
            Some(_) => self.server.park(link, arrival.take()),
            None => io.expel(link, "its requests exceed the window, or share an id"),
        }
        true
    }

    /// Stops counting a request against its caller. Follow it with its response.
    #[inline(always)]
    pub(super) fn close_request(&mut self, request: &RequestState) {
        self.server.close(&request.envelope);
        request.drop_charge();
    }

    pub(super) fn respond(
        &mut self,
        envelope: &Envelope,
        mut response: Response<'_>,
        mut lent: Vec<Owned>,
        io: &mut Io,
    ) {
        if !lent.is_empty() || matches!(response, Response::Large(..)) {
            self.charge_reply(envelope, &mut response, &mut lent);
        }
        self.server.respond(envelope, response, lent, io);
    }

    /// Notes in its caller's account that a reply is kept.
    #[cold]
    fn charge_reply(
        &self,
        envelope: &Envelope,
        response: &mut Response<'_>,
        lent: &mut Vec<Owned>,
    ) {
        let Some(account) = self.account(envelope.link) else { return };
        match response {
            // A caller of release 0.1.0 does not tell when it has fetched a reply that also lends.
            Response::Large(_, reply) if lent.is_empty() => {
                reply.outstanding = Some(account.begin_transfer(false))
            }
            _ => lent.push(Box::new(account.begin_transfer(true))),
        }
        // It may keep a pool's buffer.
        self.node.shares.watch_buffer_pools();
    }

    /// The caller has gone. Its one-way requests still run, unless they wait for room; the rest are
    /// cancelled. Until they end, they take room from a budget in place of the window.
    pub(super) fn on_closed(&mut self, link: LinkId, io: &mut Io) {
        for request in self.server.on_closed(link, io) {
            let (envelope, is_held) = (&request.envelope, request.is_held.load(Relaxed));
            if !envelope.is_one_way || is_held {
                request.cancel(&mut io.deferred);
            }
            // Large arguments keep their charge, and so does a nested request that has waited for room.
            let is_charged = envelope.size > MAX_INLINE
                || envelope.nesting != Nesting::NONE && request.is_charged();
            if !is_held && !is_charged {
                let (orphans, account) = (&self.node.shares.orphans, &request.caller.account);
                request.set_charge(Box::new(orphans.add(request.meter.id, account, envelope.cost)));
            }
            request.finish().into_iter().for_each(|lent| io.discard(lent));
        }
    }

    /// Lets go of the handlers.
    pub(super) fn close(&mut self, io: &mut Io) {
        io.discard(Box::new((std::mem::take(&mut self.routes), self.observers.take())));
    }
}

/// Sees to it that each side gets the other's shape, where the types of an evolving RPC differ.
fn exchange_shapes(
    handler: &Handler,
    request: &RequestHeader,
    envelope: &mut Envelope,
    context: &mut Option<Context>,
    io: &mut Io,
) -> Result<(), Error> {
    let (link, ours, theirs) = (envelope.link, handler.fingerprints, request.fingerprints);
    if !handler.evolves_for(request) {
        return Ok(());
    }
    if ours.reply != theirs.reply && !request.is_one_way {
        let sent = shapes::send(link, ours.reply, io);
        envelope.shape = sent.expect("an evolving RPC has published its shapes");
    }
    let mut ask =
        |fingerprint| shapes::ask(link, fingerprint, io).map(|it| Some((fingerprint, it)));
    if ours.arguments != theirs.arguments {
        context.get_or_insert_default().argument_shape = ask(theirs.arguments)?;
    }
    if ours.reply != theirs.reply && request.options.has(Options::CHANNEL) {
        context.get_or_insert_default().channel_shape = ask(theirs.reply)?;
    }
    Ok(())
}

/// Hands an admitted request to the driver, unless it has to wait for a shape.
pub(super) fn proceed(arrival: Arrival, io: &mut Io, work: &mut Vec<Work>) {
    let Some(state) = &arrival.state else { return work.push(Work::Serve(arrival)) };
    let missing = state.context.as_ref().and_then(|context| context.missing_shape());
    let is_large = matches!(arrival.arguments, Arguments::Remote(_));
    let is_crowded = state.context.as_ref().is_some_and(|it| it.is_crowded.load(Relaxed));
    state.is_held.store(missing.is_some() || is_large || is_crowded, Relaxed);
    match missing {
        Some(fingerprint) => io.shapes.keep(fingerprint, arrival),
        None => work.push(Work::Serve(arrival)),
    }
}
