//! What a shard's lock guards, and the poll that moves it on.

use std::sync::{Arc, Weak};
use std::time::Duration;

use caloris_bulk::__private::{Account, Monitor};
use caloris_fabric::__private::Sent;
use caloris_fabric::{
    self as fabric, Endpoint, Event, Events, LinkId, PeerId, PeerInfo, Time, Wait,
};

use super::channels::{CallKey, Channels};
use super::driver::DriverState;
use super::election::Election;
use super::incoming::{Incoming, proceed};
use super::io::{Io, Work};
use super::operations::Kind;
use super::outgoing::Outgoing;
use super::{Handler, Route, Shard, Target, shapes};
use crate::Error;
use crate::node::Node;
use crate::protocol::{OpId, Output, Serial, Violation};
use crate::wire::{CallId, Features, Limits, Message, ReplyFlags, Side, remote_error};

pub(crate) struct State {
    pub io: Io,
    pub incoming: Incoming,
    pub outgoing: Outgoing,
    pub(super) channels: Channels,
    pub(super) election: Election<Box<DriverState>>,
    node: Arc<Node>,
    monitor: Arc<Monitor>,
    index: usize,
    /// When the peers of which something is expected are next probed.
    pub(super) next_probe: Time,
    /// What pulls have copied by themselves since the last poll.
    pub(super) copied_directly: u64,
    /// The last request of the latest step. No other reply will follow its own.
    pub(super) last_request: Option<(LinkId, CallId)>,
    /// The driver is doing a poll's work. Nothing else tells of an inline handler that runs.
    pub(super) is_working: bool,
    /// The messages that a shutdown waits for, once they are all that it does.
    pub undelivered: Option<Sent>,
}

/// Something that has begun and not ended, with its RPC if it has one.
pub(crate) enum Activity<'a> {
    QueuedCall(&'a str),
    Call(&'a str),
    EndedCall(&'a str),
    Request(&'a str),
    Transfer,
}

impl State {
    pub(super) fn new(
        node: &Arc<Node>,
        index: usize,
        shard: Weak<Shard>,
        endpoint: Endpoint,
    ) -> Self {
        Self {
            io: Io::new(endpoint),
            incoming: Incoming::new(node, shard),
            outgoing: Outgoing::new(node, index),
            channels: Channels::default(),
            election: Election::new(DriverState::new(node.settings.wait_strategy)),
            node: Arc::clone(node),
            monitor: Arc::clone(&node.shares.monitor),
            index,
            // A simulated network tells of every death.
            next_probe: if node.settings.network.is_some() { Time::NEVER } else { Time::ZERO },
            copied_directly: 0,
            last_request: None,
            is_working: false,
            undelivered: None,
        }
    }

    /// Polls the endpoint and acts on what it tells. Returns whether anything happened.
    pub(super) fn poll(&mut self, now: Time, events: &mut Events, work: &mut Vec<Work>) -> bool {
        let has_moved = self.io.endpoint.poll(now, events);
        self.copied_directly = 0;
        if self.incoming.next_retry() <= now {
            self.incoming.retry_early(now, &mut self.io, work);
        }
        if has_moved {
            self.on_events(events, now, work);
        }
        if now >= self.next_probe {
            self.probe_busy_links(now);
        }
        let on_pong = |link| _ = self.incoming.account(link).inspect(|it| it.on_answer(now));
        self.outgoing.after_events(now, on_pong, &mut self.io);
        if now >= self.monitor.due() {
            work.push(Work::ReviewShares);
        }
        if !self.io.scheduled.is_empty() {
            work.append(&mut self.io.scheduled);
        }
        self.outgoing.expire(now, &mut self.io) || has_moved || !work.is_empty()
    }

    #[inline(always)]
    fn on_events(&mut self, events: &mut Events, now: Time, work: &mut Vec<Work>) {
        for index in 0..events.len() {
            let Some((link, bytes)) = events.message(index) else {
                self.on_link_event(events, index, now);
                continue;
            };
            if self.on_message((link, index), bytes, now, work).is_err() {
                self.io.expel(link, "a message is malformed, fits no call, or exceeds the window");
            }
        }
        self.incoming.after_events(work);
        if let Some(released) = events.take_released() {
            self.io.discard(Box::new(released));
        }
    }

    #[inline(always)]
    fn on_message(
        &mut self,
        (link, event): (LinkId, usize),
        bytes: &[u8],
        now: Time,
        work: &mut Vec<Work>,
    ) -> Result<(), Violation> {
        if let Some((call, payload)) = Message::plain_reply(bytes) {
            let (client, mut events) = self.outgoing.client(&mut self.io);
            return client.on_reply(link, call, ReplyFlags::default(), payload, &mut events);
        }
        if let Some((header, payload)) = Message::plain_request(bytes)
            && self.incoming.on_plain_request((link, event), header, payload, now, work)?
        {
            return Ok(());
        }
        self.on_rare_message((link, event), bytes, now, work)
    }

    #[inline(never)]
    fn on_rare_message(
        &mut self,
        (link, event): (LinkId, usize),
        bytes: &[u8],
        now: Time,
        work: &mut Vec<Work>,
    ) -> Result<(), Violation> {
        let (client, mut events) = self.outgoing.client(&mut self.io);
        match Message::decode(bytes).ok_or(Violation)? {
            Message::Request(header, payload) => {
                self.incoming.on_request((link, event), header, payload, now, &mut self.io, work)?
            }
            Message::Reply(call, flags, payload) => {
                client.on_reply(link, call, flags, payload, &mut events)?
            }
            Message::Fetched(call) => client.on_fetched(link, call, &mut events)?,
            Message::Failure { call, kind, may_have_run, text } => {
                let error = remote_error(kind, may_have_run, text);
                if client.on_failure(link, call, &error, &mut events)? {
                    let peer = self.io.endpoint.label(link);
                    tracing::warn!(peer, %error, "a one-way call failed");
                }
            }
            Message::Cancel(call) => self.incoming.on_cancel(link, call, work.len(), &mut self.io),
            Message::Release(call) => self.incoming.server.on_release(link, call, &mut self.io)?,
            Message::Waiting(call, resource) => {
                client.on_waiting(link, call, resource, &mut events)?
            }
            Message::ShapeWanted(fingerprint) => {
                shapes::send(link, fingerprint, &mut self.io)?;
            }
            Message::Shape(fingerprint, shape) => {
                let waiting = shapes::on_shape(link, fingerprint, shape, &mut self.io);
                waiting.into_iter().for_each(|request| proceed(request, &mut self.io, work));
            }
            Message::Channel(call, from, message) => {
                let key = match from {
                    Side::Caller => Some(CallKey::Handler(link, call)),
                    Side::Handler => {
                        client.awaited(link, call).map(|op| CallKey::Caller(op.serial))
                    }
                };
                if let Some(key) = key {
                    self.channels.on_message(key, (link, call), message, &mut self.io)?;
                }
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn on_link_event(&mut self, events: &Events, index: usize, now: Time) {
        match events.get(index).expect("the caller counted them") {
            Event::Opened(link, peer) => self.on_opened(link, peer, now),
            Event::Quiet(link) => self.probe_if_busy(link, now),
            Event::Confirmed(link) => {
                let (client, mut events) = self.outgoing.client(&mut self.io);
                client.on_confirmed(link, now, &mut events);
            }
            Event::Drained(link) => {
                self.incoming.server.review_congestion(link, &mut self.io);
                self.channels.on_drained(link, &mut self.io);
            }
            Event::Transferred(transfer, result) => {
                self.outgoing.on_transferred(transfer, result, &mut self.io);
            }
            Event::Closed(link, why) => self.on_closed(link, why),
            _ => {}
        }
    }

    fn on_opened(&mut self, link: LinkId, peer: &Arc<PeerInfo>, now: Time) {
        let Some(limits) = Limits::decode(&peer.hello) else {
            return self.io.expel(link, "it is a bare endpoint, not an engine");
        };
        tracing::debug!(peer = peer.label, "connected");
        self.node.directory.add(peer.id, self.index);
        self.incoming.on_opened(link, peer);
        let (client, mut events) = self.outgoing.client(&mut self.io);
        client.on_opened(link, (limits, Features(peer.features)), now, &mut events);
    }

    fn on_closed(&mut self, link: LinkId, why: &fabric::Error) {
        let peer = self.incoming.server.peer(link).map(|caller| Arc::clone(&caller.peer));
        let label = peer.as_ref().map(|peer| peer.label.as_str());
        match why.kind() {
            fabric::ErrorKind::Protocol => tracing::warn!(peer = label, %why, "disconnected"),
            _ => tracing::debug!(peer = label, %why, "disconnected"),
        }
        let address = peer.as_ref().and_then(|peer| peer.address.as_ref());
        self.outgoing.on_closed(link, address, why, &mut self.io);
        self.incoming.on_closed(link, &mut self.io);
        shapes::on_closed(link, &mut self.io);
        if let Some(peer) = peer {
            self.node.directory.remove(peer.id, self.index);
            self.io.scheduled.push(Work::LinkClosed(peer.id));
        }
    }

    fn probe_if_busy(&mut self, link: LinkId, now: Time) {
        if self.outgoing.client.is_busy(link) || self.incoming.server.is_busy(link) {
            self.io.endpoint.probe(link, now);
        }
    }

    #[cold]
    fn probe_busy_links(&mut self, now: Time) {
        self.next_probe = now + self.node.settings.silence_timeout / 4;
        for (link, _) in self.outgoing.client.links().collect::<Vec<_>>() {
            self.probe_if_busy(link, now);
        }
    }

    pub(super) fn prepare_wait(&mut self, now: Time) -> Wait {
        let expects_peer =
            self.outgoing.client.has_unsettled() || self.incoming.server.has_large_replies();
        let probe = if expects_peer { self.next_probe } else { Time::NEVER };
        let until = self.outgoing.operations.next_deadline(now).min(self.incoming.next_retry());
        let own = match self.outgoing.client.has_unblocked() {
            true => Wait::Busy,
            false => Wait::Until(until.min(probe).min(self.monitor.due())),
        };
        self.io.prepare_wait(own, now)
    }

    /// Returns the route that it replaces, to be dropped outside the lock.
    pub fn add_route(&mut self, handler: &Arc<Handler>, now: Time) -> Option<Arc<Route>> {
        let replaced = self.incoming.add_route(handler, now);
        self.io.wake_by(self.incoming.next_retry());
        replaced
    }

    /// From now on, a request that has no handler is refused.
    pub fn set_ready(&mut self) {
        self.incoming.set_ready();
        self.io.wake_by(self.incoming.next_retry());
    }

    /// Fails an operation whose request is cancelled, unless it has ended.
    pub(super) fn cancel(&mut self, op: OpId) {
        self.outgoing.abort(op, Error::cancelled(), &mut self.io);
    }

    pub(super) fn ping(&mut self, peer: PeerId, now: Time) {
        if let Some(link) = self.io.endpoint.link_to(peer, now) {
            self.outgoing.client.ping(link, &mut self.io);
        }
    }

    pub fn is_connected(&mut self, target: &Target, now: Time) -> bool {
        self.outgoing.is_connected(target, now, &mut self.io)
    }

    /// From now on, new requests are refused.
    pub fn begin_draining(&mut self) {
        self.incoming.begin_draining();
    }

    /// Sets the operations begun so far apart from later ones.
    pub fn mark(&self) -> Serial {
        self.outgoing.operations.last_serial()
    }

    /// Whether closing now would cut nothing short, leaving aside calls made after `mark`.
    ///
    /// It waits for the messages that had been sent when only delivery was left, so that later
    /// refusals do not hold it up.
    pub fn is_drained(&mut self, mark: Serial) -> bool {
        let holds_up = |(op, kind): (OpId, Kind)| op.serial <= mark && !matches!(kind, Kind::Timer);
        let is_idle = !self.is_working
            && !self.incoming.server.has_open()
            && !self.incoming.server.has_large_replies()
            && !self.outgoing.operations.pending().any(holds_up)
            && !self.has_one_way_calls_since(Serial::default());
        if std::mem::take(&mut self.incoming.has_continued) || !is_idle {
            self.undelivered = None;
        }
        let endpoint = &mut self.io.endpoint;
        is_idle
            && endpoint
                .has_delivered(self.undelivered.get_or_insert_with(|| endpoint.sent_so_far()))
    }

    /// Whether a one-way call that was made after `mark` has yet to run.
    pub fn has_one_way_calls_since(&self, mark: Serial) -> bool {
        self.outgoing.client.calls().any(|call| call.is_one_way && call.op.serial > mark)
    }

    /// Frees the address, fails whatever remains, and lets go of the handlers.
    pub fn close(&mut self) {
        self.incoming.begin_draining();
        self.outgoing.close(&mut self.io);
        let mut events = Events::new();
        let why = fabric::Error::new(fabric::ErrorKind::PeerLost, Error::shut_down());
        self.io.endpoint.shutdown(&why, &mut events);
        (0..events.len()).for_each(|index| self.on_link_event(&events, index, Time::ZERO));
        let unserved = std::mem::take(&mut self.io.scheduled);
        self.io.discard(Box::new((events, unserved)));
        self.incoming.close(&mut self.io);
        self.io.wake_sleepers();
    }

    /// How many operations it has, counting the calls that nobody waits for.
    pub fn operation_count(&self) -> usize {
        let unawaited = self.outgoing.client.calls().filter(|call| !call.is_awaited);
        self.outgoing.operations.len() + unawaited.count()
    }

    /// For each link, what this side has spent of the peer's window.
    pub fn credit_by_link(&self) -> impl Iterator<Item = usize> {
        self.outgoing.client.links().map(|(_, spent)| spent)
    }

    /// For each open link: its peer, its requests, the bytes of its replies, and those of the calls
    /// that wait for its window.
    pub fn holdings(&self) -> impl Iterator<Item = (&Arc<Account>, usize, usize, usize)> {
        self.incoming.server.links().map(|(link, caller, requests, replies)| {
            (&caller.account, requests, replies, self.outgoing.client.queued_bytes(link))
        })
    }

    /// What is in flight, with its peer and its age.
    pub fn in_flight(&self, now: Time) -> impl Iterator<Item = (Activity<'_>, &str, Duration)> {
        let calls = self.outgoing.client.calls().map(|call| {
            let activity = match (call.is_queued, call.is_awaited) {
                (true, _) => Activity::QueuedCall(call.rpc),
                (_, true) => Activity::Call(call.rpc),
                _ => Activity::EndedCall(call.rpc),
            };
            (activity, call.link, call.began)
        });
        let transfers = self.outgoing.transfers.iter();
        let transfers = transfers.map(|(id, it)| (Activity::Transfer, id.link(), it.began));
        let requests = self.incoming.server.open_requests().map(|request| {
            (Activity::Request(&request.meter.rpc), request.envelope.link, request.envelope.arrived)
        });
        calls.chain(transfers).chain(requests).map(move |(activity, link, began)| {
            (activity, self.io.endpoint.label(link).unwrap_or_default(), now - began)
        })
    }
}
