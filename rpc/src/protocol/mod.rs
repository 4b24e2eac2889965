//! The RPC protocol as a state machine: everything that an engine's one lock guards.
//!
//! It takes the time as an argument and never runs user code. Whatever might (a waker, a handler,
//! a `Drop`) is handed to the caller, who deals with it after unlocking.

mod budget;
mod calls;
mod dump;
mod early;
mod large;
mod links;
mod message;
mod operations;
mod registry;
mod replies;
mod requests;
mod target;

use std::any::TypeId;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::Waker;
use std::time::Duration;

use caloris_fabric::__private::{ByLink, CatchDrop, Deadlines, catch_panic};
use caloris_fabric::{
    self as fabric, Address, Endpoint, Event, Events, LinkId, Time, TransferId, Wait,
};
use slab::Slab;

pub(crate) use self::calls::{Admission, NewCall};
pub(crate) use self::message::{CallId, Limits, MAX_INLINE, Message, ReplyFlags, RequestHeader};
pub(crate) use self::operations::{OpId, Serial};
pub(crate) use self::replies::Response;
pub(crate) use self::requests::{Arguments, Arrival, Envelope, Ticket};
pub(crate) use self::target::Target;

use self::budget::Budget;
use self::early::Early;
use self::links::LinkState;
use self::operations::Op;
use self::registry::Registry;
use crate::codec::{Fingerprints, Spares};
use crate::{Config, Error, PeerId, RemoteBulk};

pub(crate) struct Core {
    pub endpoint: Endpoint,
    pub registry: Registry,
    pub fingerprints: foldhash::HashMap<TypeId, Fingerprints>,
    pub phase: Phase,
    pub later: Later,
    limits: Limits,
    max_queued_bytes: usize,
    budget: Budget,
    links: ByLink<LinkState>,
    links_per_peer: BTreeMap<PeerId, usize>,
    early: Early,
    /// How many threads or event loops are between `prepare_wait` and `finish_wait`.
    sleepers: usize,
    sleep_until: Time,
    /// When the peers of which something is expected are next probed, and how often that is.
    next_checkup: Time,
    checkup_every: Duration,
    sent_calls: usize,

    ops: Slab<Op>,
    last_serial: Serial,
    deadlines: Deadlines,
    transfers: BTreeMap<TransferId, OpId>,
    spares: Spares,
    queued_bytes: usize,
    /// Links whose queued calls may fit now.
    refilled: Vec<LinkId>,
    /// Calls that waited on a link whose peer turned out to have restarted, and its address.
    stranded: Vec<(Address, BTreeMap<Serial, OpId>)>,

    /// Requests that have a ticket and no response yet.
    serving: usize,
    /// The calls without a ticket that were cancelled in this poll, and how much work it had then.
    withdrawn: foldhash::HashMap<(LinkId, CallId), usize>,
    /// Work for the next step that did not arise in a poll.
    ready: Vec<Work>,
    /// Large values that wait for the budget before they are pulled.
    unfetched_arguments: VecDeque<Arrival>,
    unfetched_replies: VecDeque<(OpId, RemoteBulk)>,
    /// How many links are congested. It is read without the lock.
    pub congested: Arc<AtomicUsize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Running,
    Draining,
    Closed,
}

/// What has to wait until the lock is released.
#[derive(Default)]
pub(crate) struct Later {
    pub wakers: Vec<Waker>,
    pub garbage: Vec<Box<dyn Send>>,
}

/// What the driver has to do after a poll.
pub(crate) enum Work {
    Serve(Arrival),
    FetchReply(OpId, Box<RemoteBulk>),
    ReportGone(PeerId),
}

impl Later {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.garbage.is_empty()
    }

    #[inline]
    pub fn run(&mut self) {
        if !self.garbage.is_empty() {
            self.drop_garbage();
        }
        if !self.wakers.is_empty() {
            self.wakers.drain(..).for_each(|waker| drop(catch_panic("a waker", || waker.wake())));
        }
    }

    #[inline(never)]
    fn drop_garbage(&mut self) {
        self.garbage.drain(..).for_each(|thing| drop(CatchDrop::new(thing)));
    }

    fn discard(&mut self, thing: impl Send + 'static) {
        self.garbage.push(Box::new(thing));
    }
}

impl Core {
    pub fn new(endpoint: Endpoint, config: &Config) -> Self {
        Self {
            early: Early::until_ready(endpoint.address().is_some()),
            links_per_peer: BTreeMap::new(),
            endpoint,
            registry: Registry::default(),
            fingerprints: Default::default(),
            phase: Phase::Running,
            later: Later::default(),
            limits: config.limits(),
            max_queued_bytes: config.max_queued_bytes,
            budget: Budget::new(config.max_buffered_bytes),
            links: ByLink::default(),
            sleepers: 0,
            sleep_until: Time::ZERO,
            next_checkup: Time::ZERO,
            sent_calls: 0,
            // A simulated network tells of every death.
            checkup_every: if config.network.is_some() {
                Duration::MAX
            } else {
                config.silence_timeout / 4
            },
            ops: Slab::new(),
            last_serial: Serial::default(),
            deadlines: Deadlines::default(),
            transfers: BTreeMap::new(),
            spares: Spares::default(),
            queued_bytes: 0,
            refilled: Vec::new(),
            stranded: Vec::new(),
            serving: 0,
            withdrawn: Default::default(),
            ready: Vec::new(),
            unfetched_arguments: VecDeque::new(),
            unfetched_replies: VecDeque::new(),
            congested: Arc::default(),
        }
    }

    /// Polls the endpoint and acts on what it tells. Returns whether anything happened.
    #[inline]
    pub fn poll(&mut self, now: Time, events: &mut Events, work: &mut Vec<Work>) -> bool {
        let has_moved = self.endpoint.poll(now, events);
        if self.early.next_retry() <= now {
            self.retry_early(now, work);
        }
        self.absorb(events, now, work);
        if !self.withdrawn.is_empty() {
            self.mark_withdrawn(work);
        }
        if !self.stranded.is_empty() {
            self.redial(now);
        }
        if now >= self.next_checkup {
            self.check_up(now);
        }
        self.send_queued(now);
        if !self.ready.is_empty() {
            work.append(&mut self.ready);
        }
        self.expire(now) || has_moved || !work.is_empty()
    }

    #[inline]
    fn absorb(&mut self, events: &Events, now: Time, work: &mut Vec<Work>) {
        for (index, event) in events.iter().enumerate() {
            match event {
                Event::Message(link, bytes) => {
                    let why = "a message is malformed, fits no call, or exceeds the window";
                    self.hear(link, index, bytes, now, work)
                        .unwrap_or_else(|| self.expel(link, why));
                }
                Event::Opened(link, peer) => self.open(link, peer, now),
                Event::Quiet(link) => self.probe_if_busy(link, now),
                Event::Confirmed(link) => self.confirm(link, now),
                Event::Drained(link) => self.review_congestion(link),
                Event::Transferred(transfer, result) => self.end_transfer(transfer, result),
                Event::Closed(link, why) => self.lose(link, why),
                _ => {}
            }
        }
    }

    /// `None` means that the peer broke the protocol.
    #[inline]
    fn hear(
        &mut self,
        link: LinkId,
        event: usize,
        bytes: &[u8],
        now: Time,
        work: &mut Vec<Work>,
    ) -> Option<()> {
        match Message::decode(bytes)? {
            Message::Request(header, payload) => {
                self.admit(link, header, event, payload, now, work)
            }
            Message::Cancel(call) => self.hear_cancel(link, call, work.len()),
            Message::Release(call) => self.hear_release(link, call),
            Message::Reply(call, flags, payload) => self.hear_reply(link, call, flags, payload),
            Message::Fetched(call) => self.hear_fetched(link, call),
            Message::Failure { call, kind, may_have_run, text } => {
                self.hear_failure(link, call, message::remote_error(kind, may_have_run, text))
            }
        }
    }

    /// A message for a link that has closed is dropped: its end tells everyone concerned.
    #[inline(always)]
    fn send(&mut self, link: LinkId, message: Message<'_>) {
        let _ = message.encode(|parts| self.endpoint.send(link, parts));
    }

    #[cold]
    fn expel(&mut self, link: LinkId, why: &str) {
        let why = fabric::Error::new(
            fabric::ErrorKind::Protocol,
            format_args!("the peer broke the protocol: {why}"),
        );
        self.endpoint.close(link, why);
    }

    fn schedule(&mut self, work: Work) {
        self.ready.push(work);
        self.wake_sleepers();
    }

    #[inline]
    fn wake_by(&mut self, deadline: Time) {
        if self.sleepers > 0 && deadline < self.sleep_until {
            self.sleep_until = deadline;
            self.wake_sleepers();
        }
    }

    pub fn wake_sleepers(&self) {
        if self.sleepers > 0 {
            self.endpoint.bell().ring();
        }
    }

    pub fn prepare_wait(&mut self, now: Time) -> Wait {
        let own = if self.ready.is_empty() && self.refilled.is_empty() {
            let checkup = if self.sent_calls + self.budget.replies > 0 {
                self.next_checkup
            } else {
                Time::NEVER
            };
            Wait::Until(self.next_deadline().min(self.early.next_retry()).min(checkup))
        } else {
            Wait::Busy
        };
        let wait = self.endpoint.prepare_wait(now).min(own);
        let until = if let Wait::Until(until) = wait { until } else { Time::ZERO };
        self.sleep_until = if self.sleepers == 0 { until } else { self.sleep_until.max(until) };
        self.sleepers += 1;
        wait
    }

    pub fn finish_wait(&mut self) {
        self.sleepers = self.sleepers.saturating_sub(1);
        self.endpoint.finish_wait();
    }

    /// Whether closing now would cut nothing short, leaving aside calls made after `mark`.
    pub fn is_drained(&mut self, mark: Serial) -> bool {
        self.serving == 0
            && self.budget.replies == 0
            && !self.ops.iter().any(|(_, op)| op.holds_up_shutdown(mark))
            && self.endpoint.is_flushed()
    }

    /// Whether a one-way call that was made after `mark` has yet to run.
    pub fn has_one_way_calls_since(&self, mark: Serial) -> bool {
        self.ops.iter().any(|(_, op)| op.serial > mark && op.holds_up_shutdown(mark))
    }

    /// The mark that sets the operations begun so far apart from later ones.
    pub fn mark(&self) -> Serial {
        self.last_serial
    }

    /// Frees the address, fails whatever remains, and lets go of the handlers.
    pub fn close(&mut self) {
        self.phase = Phase::Closed;
        self.fail_all(&Error::shut_down());
        let mut events = Events::new();
        let why = fabric::Error::new(fabric::ErrorKind::PeerLost, Error::shut_down());
        self.endpoint.shutdown(&why, &mut events);
        self.absorb(&events, Time::ZERO, &mut Vec::new());
        let unserved =
            (std::mem::take(&mut self.ready), std::mem::take(&mut self.unfetched_arguments));
        self.later.discard((events, unserved, std::mem::take(&mut self.registry)));
        self.wake_sleepers();
    }
}
