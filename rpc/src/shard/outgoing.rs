//! This side's calls, transfers and timers, from their start to their end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use caloris_bulk::__private::{Account, Outstanding};
use caloris_bulk::Memory;
use caloris_fabric::{self as fabric, Address, LinkId, Time, TransferId};
use futures_channel::oneshot;

use super::client_events::{ClientEvents, News};
use super::io::{Io, LargeReply, Work};
use super::operations::{Handle, Kind, Operations, Outcome};
use super::request::Child;
use super::{Meter, RequestState, Target};
use crate::node::Node;
use crate::protocol::{
    Admission, CallPlace, Client, LargeValue, NewCall, OpId, Output, QueuedCall, Serial,
};
use crate::wire::{
    CallId, Fingerprints, Name, Nesting, Options, Payload, Received, RequestHeader, RpcId, TimeLeft,
};
use crate::{Bytes, Error, RemoteBulk, Result};

pub(crate) struct Outgoing {
    node: Arc<Node>,
    shard: usize,
    pub(super) client: Client,
    pub(super) operations: Operations,
    pub(super) transfers: BTreeMap<TransferId, RunningTransfer>,
    news: Vec<News>,
    /// The calls whose large replies wait for the budget. Dropping one's sender ends that wait.
    unfetched: BTreeMap<Serial, (OpId, oneshot::Sender<()>)>,
    /// Dropping one's sender tells its task that nobody waits for it.
    relays: BTreeMap<Serial, oneshot::Sender<()>>,
    /// With `call_statistics`, one for each RPC that has been called.
    meters: foldhash::HashMap<RpcId, Arc<Meter>>,
    /// Calls that waited on a link whose peer turned out to have restarted, and its address.
    stranded: Vec<(Address, Vec<QueuedCall>)>,
    is_closed: bool,
}

pub(super) struct RunningTransfer {
    op: OpId,
    pub began: Time,
    outstanding: Option<Outstanding>,
}

/// A call as its user asks for it.
pub(crate) struct CallRequest<'a> {
    pub name: &'a Name,
    pub fingerprints: Fingerprints,
    pub options: Options,
    pub target: &'a Target,
    pub arguments: &'a mut Payload,
    pub timeout: Option<Duration>,
    pub parent: Option<&'a RequestState>,
    pub is_one_way: bool,
    pub admission: Admission,
}

impl Outgoing {
    pub(super) fn new(node: &Arc<Node>, shard: usize) -> Self {
        Self {
            node: Arc::clone(node),
            shard,
            client: Client::new(Arc::clone(&node.shares.queued_calls)),
            operations: Operations::default(),
            transfers: BTreeMap::new(),
            news: Vec::new(),
            unfetched: BTreeMap::new(),
            relays: BTreeMap::new(),
            meters: Default::default(),
            stranded: Vec::new(),
            is_closed: false,
        }
    }

    /// The client, and where its events go.
    #[inline(always)]
    pub(super) fn client<'a>(&'a mut self, io: &'a mut Io) -> (&'a mut Client, ClientEvents<'a>) {
        let Self { client, operations, news, node, .. } = self;
        (client, ClientEvents { io, operations, news, node })
    }

    /// Fails if no operation may begin.
    #[inline]
    pub(super) fn check(
        &self,
        parent: Option<&RequestState>,
        deadline: Time,
        now: Time,
    ) -> Result<()> {
        if self.is_closed {
            Err(Error::shut_down())
        } else if parent.is_some_and(RequestState::is_cancelled) {
            Err(Error::cancelled())
        } else if deadline <= now {
            Err(Error::timed_out())
        } else {
            Ok(())
        }
    }

    /// Has `op` cancelled with its parent.
    fn adopt(&mut self, parent: &RequestState, op: OpId, io: &mut Io) {
        let (child, is_pending) = (Child { shard: self.shard, op }, |op| self.is_pending(op));
        if !parent.adopt(self.node.domain.id(), child, is_pending) {
            self.abort(op, Error::cancelled(), io);
        }
    }

    fn is_pending(&self, op: OpId) -> bool {
        self.operations.kind(op).is_some()
    }

    /// `call.arguments` is the descriptor of `large` ones. This takes those only to send them.
    #[inline(always)]
    pub(super) fn start_call(
        &mut self,
        call: &CallRequest<'_>,
        large: &mut Option<Box<LargeValue>>,
        now: Time,
        io: &mut Io,
    ) -> Result<OpId> {
        let CallRequest { name, fingerprints, options, parent, is_one_way, admission, .. } = *call;
        let deadline = RequestState::deadline_within(parent, call.timeout, now);
        self.check(parent, deadline, now)?;
        let link = self.link_for(call.target, now, io)?;
        let is_detached = is_one_way && admission == Admission::IfRoom;
        let handle = if is_detached { Handle::Detaches } else { Handle::Cancels };
        let op = self.operations.begin(Kind::Timer, handle, deadline);
        let header = RequestHeader {
            call: CallId(0),
            rpc: name.id,
            fingerprints,
            time_left: TimeLeft::UNLIMITED,
            is_one_way,
            nesting: parent.map_or(Nesting::NONE, |parent| parent.envelope.nesting.deeper()),
            is_large: large.is_some(),
            options,
        };
        let payload = call.arguments.tail();
        let (rpc, large) = (name.text.clone(), large.take());
        let new = NewCall { op, rpc, header, began: now, deadline, large };
        let (client, mut events) = self.client(io);
        if let Err(why) = client.start(link, new, payload, admission, &mut events) {
            self.operations.abandon(op);
            return Err(why);
        }
        io.wake_by(deadline);
        // A one-way call has no caller who could lose interest.
        if let Some(parent) = parent.filter(|_| !is_one_way) {
            self.adopt(parent, op, io);
        }
        Ok(op)
    }

    #[inline(always)]
    fn link_for(&mut self, target: &Target, now: Time, io: &mut Io) -> Result<LinkId> {
        let mut link = target.last_link(self.shard);
        if !io.endpoint.is_usable(link, now) {
            link = target.relink(self.shard, &mut io.endpoint, now)?;
            self.client.add_link(link);
        }
        if !io.endpoint.is_confirmed(link, now) {
            self.client.suspect(link);
        }
        Ok(link)
    }

    /// Whether a call would go over a link that is open, to a peer that is known to be there.
    pub(super) fn is_connected(&self, target: &Target, now: Time, io: &mut Io) -> bool {
        let link = target.last_link(self.shard);
        io.endpoint.is_usable(link, now) && self.client.is_connected(link)
    }

    /// A timer succeeds at its deadline, and fails if its parent is cancelled first.
    pub(super) fn start_timer(
        &mut self,
        deadline: Time,
        parent: Option<&RequestState>,
        io: &mut Io,
    ) -> Result<OpId> {
        self.check(parent, Time::NEVER, Time::ZERO)?;
        let op = self.operations.begin(Kind::Timer, Handle::Cancels, deadline);
        io.wake_by(deadline);
        parent.inspect(|parent| self.adopt(parent, op, io));
        Ok(op)
    }

    pub(super) fn start_relay(
        &mut self,
        awaited: oneshot::Sender<()>,
        handle: Handle,
        deadline: Time,
        io: &mut Io,
    ) -> Result<OpId> {
        self.check(None, Time::NEVER, Time::ZERO)?;
        let op = self.operations.begin(Kind::Relay, handle, deadline);
        self.relays.insert(op.serial, awaited);
        io.wake_by(deadline);
        Ok(op)
    }

    /// Gives the outcome back if it comes too late.
    pub(super) fn end_relay(&mut self, op: OpId, outcome: Outcome, io: &mut Io) -> Option<Outcome> {
        if self.relays.remove(&op.serial).is_none() {
            return Some(outcome);
        }
        self.operations.end(op, outcome.value, outcome.extras, &mut io.deferred);
        None
    }

    /// Counts a call that has ended. `received` is the length of its reply, unless it has failed.
    pub fn count(&mut self, rpc: &Name, began: Time, sent: usize, received: Option<usize>) {
        let meter = self.meters.entry(rpc.id).or_insert_with(|| Arc::new(Meter::new(rpc, true)));
        meter.end_timing(began, meter.begin_timing(began), self.node.now());
        meter.count(sent, received);
    }

    pub fn meters(&self) -> impl Iterator<Item = &Arc<Meter>> {
        self.meters.values()
    }

    /// Returns `None` if the transfer is done already. `account` tells whose it is, given its link.
    pub(super) fn start_transfer<M: Memory>(
        &mut self,
        transfer: &caloris_bulk::Transfer<M>,
        deadline: Time,
        parent: Option<&RequestState>,
        now: Time,
        account: impl FnOnce(LinkId) -> Option<Arc<Account>>,
        io: &mut Io,
    ) -> Result<Option<OpId>> {
        self.check(parent, deadline, now)?;
        let is_patient = transfer.is_patient();
        let Some(transfer) = transfer.start(&mut io.endpoint, now)? else { return Ok(None) };
        let op = self.operations.begin(Kind::Transfer(transfer), Handle::Cancels, deadline);
        let outstanding =
            account(transfer.link()).map(|account| account.begin_transfer(is_patient));
        self.transfers.insert(transfer, RunningTransfer { op, began: now, outstanding });
        io.wake_by(deadline);
        parent.inspect(|parent| self.adopt(parent, op, io));
        Ok(Some(op))
    }

    pub(super) fn on_transferred(
        &mut self,
        transfer: TransferId,
        result: &Result<(), fabric::Error>,
        io: &mut Io,
    ) {
        if let Some(RunningTransfer { op, outstanding, .. }) = self.transfers.remove(&transfer) {
            if let (Some(outstanding), Err(why)) = (outstanding, result) {
                outstanding.fail(why.kind() == fabric::ErrorKind::Stalled);
            }
            let result = result.clone().map(|()| Received::empty()).map_err(Error::from);
            self.operations.end(op, result, None, &mut io.deferred);
        }
    }

    /// Ends an operation early if it is pending, and stops the work that is done for it.
    pub(super) fn abort(&mut self, op: OpId, why: Error, io: &mut Io) {
        if let Some(kind) = self.operations.kind(op) {
            let why = why.ran(self.stop(op, kind, io));
            self.operations.end(op, Err(why), None, &mut io.deferred);
        }
    }

    /// Stops the work for a pending operation, and returns whether a handler may have run.
    fn stop(&mut self, op: OpId, kind: Kind, io: &mut Io) -> bool {
        match kind {
            Kind::Call(place) => {
                let may_have_run = self.client.withdraw(op, place, io);
                self.unfetched.remove(&op.serial);
                self.wake_if_unblocked(io);
                return may_have_run;
            }
            Kind::Transfer(transfer) => {
                let running = self.transfers.remove(&transfer);
                running.and_then(|it| it.outstanding).into_iter().for_each(|it| it.fail(false));
                io.endpoint.cancel(transfer);
            }
            Kind::Relay => return self.relays.remove(&op.serial).is_some(),
            Kind::Timer => {}
        }
        false
    }

    /// The handle has gone. Returns what has to be dropped outside the lock.
    pub(super) fn drop_handle(
        &mut self,
        op: OpId,
        io: &mut Io,
    ) -> (Option<Waker>, Option<Outcome>) {
        if self.operations.has_ended(op) {
            let outcome = self.operations.take(op);
            let held = outcome.extras.as_ref().and_then(|extras| extras.held);
            held.inspect(|(op, place)| self.release(*op, *place, io));
            return (None, Some(outcome));
        }
        let waker = self.operations.waker(op).take();
        if self.operations.drop_handle(op) == Handle::Cancels
            && let Some(kind) = self.operations.kind(op)
        {
            self.stop(op, kind, io);
            self.operations.abandon(op);
        }
        (waker, None)
    }

    /// Lets the peer drop what it lends.
    pub(super) fn release(&mut self, op: OpId, place: CallPlace, io: &mut Io) {
        self.client.release(op, place, io);
        self.wake_if_unblocked(io);
    }

    /// The next poll spends the credit that has come back.
    fn wake_if_unblocked(&self, io: &Io) {
        if self.client.has_unblocked() {
            io.wake_sleepers();
        }
    }

    /// Ends the operations whose deadline has come, and returns whether there were any.
    #[inline(always)]
    pub(super) fn expire(&mut self, now: Time, io: &mut Io) -> bool {
        let mut has_expired = false;
        while let Some(op) = self.operations.pop_expired(now) {
            has_expired = true;
            self.time_out(op, io);
        }
        has_expired
    }

    #[inline(never)]
    pub(super) fn time_out(&mut self, op: OpId, io: &mut Io) {
        match self.operations.kind(op) {
            Some(Kind::Timer) => {
                self.operations.end(op, Ok(Received::empty()), None, &mut io.deferred)
            }
            Some(Kind::Call(place)) => {
                let own = self.unfetched.contains_key(&op.serial);
                let own =
                    own.then(|| "room for the reply in this side's `max_buffered_bytes`".into());
                let obstacle = own.or_else(|| self.client.obstacle(place));
                self.abort(op, obstacle.map_or_else(Error::timed_out, Error::timed_out_waiting), io)
            }
            _ => self.abort(op, Error::timed_out(), io),
        }
    }

    /// Has a large reply fetched when there is room for it, unless its call has ended.
    pub(super) fn queue_fetch(&mut self, op: OpId, link: LinkId, remote: RemoteBulk, io: &mut Io) {
        if self.is_pending(op) {
            let (pending, ended) = oneshot::channel();
            self.unfetched.insert(op.serial, (op, pending));
            io.schedule(Work::FetchReply(Some(Box::new(LargeReply { op, link, remote, ended }))));
        }
    }

    /// A large reply has got its room from the budget.
    pub(super) fn on_fetch_admitted(&mut self, op: OpId) {
        self.unfetched.remove(&op.serial);
    }

    /// A large reply has been pulled, or could not be.
    pub(super) fn end_with_pulled(&mut self, op: OpId, reply: Result<Bytes>, io: &mut Io) {
        let Some(Kind::Call(place)) = self.operations.kind(op) else {
            return io.discard(Box::new(reply));
        };
        let reply = reply.map_err(|error| error.during("fetching the reply").ran(true));
        let (client, mut events) = self.client(io);
        client.on_reply_pulled(op, place, reply.map(Received::Pulled), &mut events);
        self.wake_if_unblocked(io);
    }

    /// `address` is where the link's peer listens.
    pub(super) fn on_closed(
        &mut self,
        link: LinkId,
        address: Option<&Address>,
        why: &fabric::Error,
        io: &mut Io,
    ) {
        if let Some(address) = address.filter(|_| why.kind() == fabric::ErrorKind::Forgotten) {
            let calls = Some(self.client.take_suspended(link)).filter(|calls| !calls.is_empty());
            self.stranded.extend(calls.map(|calls| (address.clone(), calls)));
        }
        let (client, mut events) = self.client(io);
        client.on_closed(link, &why.clone().into(), &mut events);
        self.unfetched.retain(|_, (op, _)| self.operations.kind(*op).is_some());
    }

    /// Sends and pulls what a poll's events have made possible.
    #[inline(always)]
    pub(super) fn after_events(&mut self, now: Time, on_pong: impl Fn(LinkId), io: &mut Io) {
        if self.client.has_unblocked() || !self.news.is_empty() || !self.stranded.is_empty() {
            self.resume_waiting(now, on_pong, io);
        }
    }

    /// Redialling waits until here, since a new link may reuse the index of one that has closed.
    #[inline(never)]
    fn resume_waiting(&mut self, now: Time, on_pong: impl Fn(LinkId), io: &mut Io) {
        for (address, calls) in std::mem::take(&mut self.stranded) {
            let link = io.endpoint.connect(&address, now).map_err(Error::from);
            let (client, mut events) = self.client(io);
            client.requeue(link, calls, &mut events);
        }
        for news in std::mem::take(&mut self.news) {
            match news {
                News::Pong(link) => on_pong(link),
                News::LargeReply(op, link, Ok(remote)) => self.queue_fetch(op, link, remote, io),
                News::LargeReply(op, _, Err(why)) => self.end_with_pulled(op, Err(why), io),
            }
        }
        let (client, mut events) = self.client(io);
        client.send_unblocked(now, &mut events);
    }

    /// Whether a call or a transfer is under way.
    pub(super) fn expects_answer(&self) -> bool {
        self.client.has_unsettled() || !self.transfers.is_empty()
    }

    /// Fails every operation, now and to come.
    pub(super) fn close(&mut self, io: &mut Io) {
        self.is_closed = true;
        for (op, _) in self.operations.pending().collect::<Vec<_>>() {
            self.abort(op, Error::shut_down(), io);
        }
    }
}
