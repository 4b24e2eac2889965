//! The server's side, up to the handler: admission and cancellation.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use caloris_bulk::RemoteBulk;
use caloris_fabric::{LinkId, PeerInfo, Time};

use super::links::LinkState;
use super::{CallId, Core, OpId, Phase, RequestHeader, Response, Work};
use crate::handler::Handler;
use crate::inspect::Meter;
use crate::{Bytes, Error, ErrorKind};

/// What it takes to answer a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub link: LinkId,
    pub call: CallId,
    pub arrived: Time,
    pub deadline: Time,
    pub is_one_way: bool,
    pub cost: usize,
    /// The length of its arguments.
    pub size: usize,
}

/// A request that outlasts the step in which it arrived. It must get exactly one response.
#[derive(Debug)]
pub(crate) struct Ticket {
    pub envelope: Envelope,
    pub caller: Arc<PeerInfo>,
    pub meter: Arc<Meter>,
    /// What its large arguments take of the engine's budget, once they have been granted it.
    pub(super) charge: AtomicUsize,
    is_cancelled: AtomicBool,
}

/// A request on its way to its handler.
pub(crate) struct Arrival {
    pub handler: Arc<Handler>,
    pub envelope: Envelope,
    /// A request for an inline handler gets by without one, and so without allocating.
    pub ticket: Option<Arc<Ticket>>,
    pub arguments: Arguments,
}

pub(crate) enum Arguments {
    /// In the message at this index of the step's events.
    InEvent(usize),
    Copied(Vec<u8>),
    /// Still in the caller's memory.
    Remote(Box<RemoteBulk>),
    Fetched(Box<Bytes>),
    /// The caller gave up before the request got a ticket.
    Withdrawn,
}

/// A request that counts against its caller's window.
pub(super) struct Served {
    pub cost: usize,
    /// `None` once it is answered, and only waits for the caller's release.
    pub ticket: Option<Arc<Ticket>>,
    /// What was begun through the request, and is cancelled with it.
    pub children: Vec<OpId>,
    pub kept: Vec<Box<dyn Send>>,
    pub large_reply: Option<LargeReply>,
}

/// A reply that is exposed until its caller has pulled it.
pub(super) struct LargeReply {
    pub size: usize,
    pub exposure: Box<dyn Send>,
}

impl Ticket {
    /// Nothing outlasts the request that it is done for.
    #[inline]
    pub fn deadline_within(parent: Option<&Self>, timeout: Option<Duration>, now: Time) -> Time {
        let inherited = parent.map_or(Time::NEVER, |parent| parent.envelope.deadline);
        timeout.map_or(Time::NEVER, |timeout| now + timeout).min(inherited)
    }

    #[inline]
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }
}

impl Core {
    #[inline]
    pub(super) fn admit(
        &mut self,
        link: LinkId,
        header: RequestHeader,
        event: usize,
        payload: &[u8],
        now: Time,
        work: &mut Vec<Work>,
    ) -> Option<()> {
        let deadline = header.time_left.map_or(Time::NEVER, |left| now + left);
        let envelope = Envelope {
            link,
            call: header.call,
            deadline,
            is_one_way: header.is_one_way,
            cost: header.cost(payload),
            size: payload.len(),
            arrived: now,
        };
        self.route(envelope, header, payload, Arguments::InEvent(event), now, work)
    }

    #[inline]
    pub(super) fn route(
        &mut self,
        envelope: Envelope,
        header: RequestHeader,
        payload: &[u8],
        arguments: Arguments,
        now: Time,
        work: &mut Vec<Work>,
    ) -> Option<()> {
        let handler = match (self.phase, self.registry.route(&header)) {
            (Phase::Running, found) => found.cloned(),
            (Phase::Draining, Ok(handler)) if handler.serves_during_shutdown() => {
                Ok(Arc::clone(handler))
            }
            _ => Err(Error::new(ErrorKind::ShutDown, "the peer is shutting down")),
        };
        let handler = match handler {
            Ok(handler) => handler,
            Err(why) => return self.keep_or_refuse(envelope, header, payload, &why, now),
        };
        let mut arrival = Arrival { handler, envelope, ticket: None, arguments };
        if header.is_large {
            return self.admit_large(arrival, header.is_nested, payload);
        }
        if !arrival.handler.is_inline() {
            arrival.ticket = Some(self.issue_ticket(&arrival)?);
        }
        work.push(Work::Serve(arrival));
        Some(())
    }

    /// Even refusals cannot pile up for a peer that does not read them.
    #[cold]
    pub(super) fn refuse(&mut self, envelope: Envelope, why: &Error) -> Option<()> {
        tracing::debug!(%why, "a request is refused");
        self.respond(envelope, None, Response::Failure(why));
        let most = self.budget.limit().saturating_add(self.limits.credit(true));
        (self.endpoint.backlog(envelope.link) <= most).then_some(())
    }

    /// `None` if the link has gone, or the request is beyond the caller's credit.
    pub(super) fn issue_ticket(&mut self, arrival: &Arrival) -> Option<Arc<Ticket>> {
        let (envelope, meter) = (arrival.envelope, Arc::clone(&arrival.handler.meter));
        let caller = Arc::clone(&self.links.get(envelope.link)?.peer.as_ref()?.0);
        let ticket = Arc::new(Ticket {
            envelope,
            caller,
            meter,
            charge: AtomicUsize::new(0),
            is_cancelled: AtomicBool::new(false),
        });
        self.enter(envelope)?.ticket = Some(Arc::clone(&ticket));
        self.serving += 1;
        Some(ticket)
    }

    pub(super) fn enter(&mut self, envelope: Envelope) -> Option<&mut Served> {
        let Envelope { link, call, cost, .. } = envelope;
        let state = self.links.get(link)?;
        if state.served_cost + cost > self.limits.credit(true) || state.served.contains_key(&call) {
            self.expel(link, "its requests exceed the window, or share an id");
            return None;
        }
        let state = self.links.get_mut(link)?;
        state.served_cost += cost;
        let served = Served {
            cost,
            ticket: None,
            children: Vec::new(),
            kept: Vec::new(),
            large_reply: None,
        };
        Some(state.served.entry(call).or_insert(served))
    }

    /// The entry of a request that has not been answered.
    pub(super) fn served(&mut self, ticket: &Ticket) -> Option<&mut Served> {
        let served =
            self.links.get_mut(ticket.envelope.link)?.served.get_mut(&ticket.envelope.call)?;
        served.ticket.as_deref().is_some_and(|known| std::ptr::eq(known, ticket)).then_some(served)
    }

    pub(super) fn adopt(&mut self, parent: &Ticket, child: OpId) {
        let Some(served) = self.served(parent) else { return };
        let mut children = std::mem::take(&mut served.children);
        if children.len() == children.capacity() {
            children.retain(|child| self.is_pending(*child));
            children.reserve(children.len());
        }
        children.push(child);
        self.served(parent).expect("it was just found").children = children;
    }

    /// The request may have been answered meanwhile. `work_len` is how much work this poll has.
    pub(super) fn hear_cancel(
        &mut self,
        link: LinkId,
        call: CallId,
        work_len: usize,
    ) -> Option<()> {
        match self.links.get_mut(link)?.served.get_mut(&call) {
            Some(Served { ticket: None, .. }) => self.free_large_reply(link, call),
            Some(served) => {
                let (ticket, children) =
                    (served.ticket.clone(), std::mem::take(&mut served.children));
                self.cancel(ticket.as_deref(), children);
            }
            None => {
                self.cancel_early(link, call);
                self.withdrawn.extend((work_len > 0).then_some(((link, call), work_len)));
            }
        }
        Some(())
    }

    /// A request that came after the cancellation is a new call with the same number.
    #[cold]
    pub(super) fn mark_withdrawn(&mut self, work: &mut [Work]) {
        let withdrawn = std::mem::take(&mut self.withdrawn);
        for (position, work) in work.iter_mut().enumerate() {
            if let Work::Serve(Arrival { envelope, ticket: None, arguments, .. }) = work
                && withdrawn.get(&(envelope.link, envelope.call)).is_some_and(|len| position < *len)
            {
                *arguments = Arguments::Withdrawn;
            }
        }
    }

    fn cancel(&mut self, ticket: Option<&Ticket>, children: Vec<OpId>) {
        ticket.inspect(|ticket| ticket.is_cancelled.store(true, Relaxed));
        for child in children {
            if self.is_pending(child) {
                self.abort(child.index, Error::cancelled());
            }
        }
    }

    /// The caller has gone. Its one-way requests still run; the rest are cancelled.
    pub(super) fn abandon_requests(&mut self, state: &mut LinkState) {
        for served in std::mem::take(&mut state.served).into_values() {
            if let Some(ticket) = served.ticket.filter(|ticket| !ticket.envelope.is_one_way) {
                self.cancel(Some(&ticket), served.children);
            }
            self.later.garbage.extend(served.large_reply.map(|reply| reply.exposure));
            self.later.garbage.extend(served.kept);
        }
        self.budget.replies -= state.large_replies;
        self.budget.backlogs -= state.backlog;
        if state.is_congested {
            self.congested.fetch_sub(1, Relaxed);
        }
        self.ready.extend(state.held.drain(..).map(Work::Serve));
        self.grant_budget();
    }
}
