//! The server's side: which requests count against each window, answering them, and bounding what
//! waits to be sent.
//!
//! A request that is answered in the step that brought it needs no entry. Any other is:
//!
//! | state | from | until |
//! |---|---|---|
//! | open | [`Server::open`] | its one response |
//! | held | a reply that is large or lends memory | the caller's release |
//!
//! A link is *congested* while its peer leaves too much unread. Its further requests are then
//! parked rather than run. Only what a peer itself has left unread can congest its link.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use caloris_fabric::__private::ByLink;
use caloris_fabric::{LinkId, Time};

use super::credits::Credits;
use super::request_table::RequestTable;
use super::{LargeValue, Output, Owned, ReplyBudget, Violation};
use crate::wire::{
    CallId, Features, Limits, Message, Nesting, ReplyFlags, RequestHeader, ShapeNumber,
};
use crate::{Error, ErrorKind};

/// While more than this waits for a peer, its link is congested.
const CONGESTED_ABOVE: usize = 4 << 20;
/// So much may wait for each peer even when the engine's budget is used up, so that one peer that
/// does not read fails no other's calls.
const ALLOWANCE: usize = 2 * CONGESTED_ABOVE;
/// A reply up to this length is sent whatever waits already, since a failure would be no shorter.
pub(crate) const ALWAYS_SENT: usize = 1024;

/// What a [`Server`] asks of its caller. `P` is a request that has been parked.
pub(crate) trait ServerOutput<P>: Output {
    /// The bytes of messages that the link has yet to write.
    fn backlog(&self, link: LinkId) -> usize;
    /// Asks for [`Server::review_congestion`] once those are written.
    fn watch_drain(&mut self, link: LinkId);
    fn resume(&mut self, request: P);
    fn violated(&mut self, link: LinkId, why: &str);
}

/// `C` is the caller's record of a link's peer, and `T` its handle to an open request.
pub(crate) struct Server<C, T, P> {
    limits: Limits,
    budget: Arc<ReplyBudget>,
    links: ByLink<Link<C, T, P>>,
    /// The requests that were opened and have no response yet, even if their link has closed.
    open: usize,
    /// The bytes of the large replies on all links.
    large_replies: usize,
    /// How many links are congested. Other threads may read it.
    congested: Arc<AtomicUsize>,
}

/// What it takes to answer a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Envelope {
    pub link: LinkId,
    pub call: CallId,
    pub arrived: Time,
    pub deadline: Time,
    pub is_one_way: bool,
    pub nesting: Nesting,
    /// That of its reply.
    pub shape: ShapeNumber,
    pub cost: usize,
    /// The length of its arguments.
    pub size: usize,
}

impl Envelope {
    #[inline(always)]
    pub fn new(link: LinkId, header: &RequestHeader, payload: &[u8], now: Time) -> Self {
        Self {
            link,
            call: header.call,
            arrived: now,
            deadline: header.time_left.deadline(now),
            is_one_way: header.is_one_way,
            nesting: header.nesting,
            shape: ShapeNumber::default(),
            cost: header.cost(payload),
            size: payload.len(),
        }
    }
}

pub(crate) enum Response<'a> {
    Value(&'a [u8]),
    /// The descriptor of a value that the caller has to pull.
    Large(&'a [u8], Box<LargeValue>),
    Failure(&'a Error),
}

struct Link<C, T, P> {
    peer: C,
    credits: Credits,
    requests: RequestTable<Request<T>>,
    large_replies: usize,
    /// What its unsent messages take of the budget. It is zero unless the link is congested.
    backlog: usize,
    is_congested: bool,
    parked: VecDeque<P>,
}

struct Request<T> {
    cost: usize,
    state: Phase<T>,
}

enum Phase<T> {
    Open(T),
    Held(Box<Held>),
}

struct Held {
    lent: Vec<Owned>,
    reply: Option<Box<LargeValue>>,
}

impl<C, T, P> Link<C, T, P> {
    /// Whether a request is within the caller's credit, and its id is free.
    #[inline]
    fn admits(&self, envelope: &Envelope) -> bool {
        self.requests.get(envelope.call).is_none() && self.credits.allows(envelope.cost)
    }

    #[inline]
    fn insert(&mut self, envelope: &Envelope, state: Phase<T>) {
        self.credits.spend(envelope.cost, Nesting::NONE);
        self.requests.insert(envelope.call, Request { cost: envelope.cost, state });
    }

    #[inline]
    fn remove(&mut self, call: CallId) -> Option<Phase<T>> {
        let request = self.requests.remove(call)?;
        self.credits.refund(request.cost, Nesting::NONE);
        Some(request.state)
    }
}

impl<C, T, P> Server<C, T, P> {
    pub fn new(limits: Limits, budget: Arc<ReplyBudget>) -> Self {
        let (links, open, large_replies, congested) = Default::default();
        Self { limits, budget, links, open, large_replies, congested }
    }

    pub fn congested_links(&self) -> Arc<AtomicUsize> {
        Arc::clone(&self.congested)
    }

    pub fn on_opened(&mut self, link: LinkId, peer: C, features: Features) {
        let (requests, large_replies, backlog, is_congested, parked) = Default::default();
        let credits = Credits::new(self.limits, features);
        let state = Link { peer, credits, requests, large_replies, backlog, is_congested, parked };
        self.links.insert(link, state);
    }

    pub fn peer(&self, link: LinkId) -> Option<&C> {
        self.links.get(link).map(|state| &state.peer)
    }

    /// Counts a request against its caller's window until it is [closed](Self::close).
    #[inline]
    pub fn open(&mut self, envelope: &Envelope, new: impl FnOnce(&C) -> T) -> Result<T, Violation>
    where
        T: Clone,
    {
        let state = self
            .links
            .get_mut(envelope.link)
            .filter(|state| state.admits(envelope))
            .ok_or(Violation)?;
        let handle = new(&state.peer);
        state.insert(envelope, Phase::Open(handle.clone()));
        self.open += 1;
        Ok(handle)
    }

    /// Ends an open request. Follow it with its response.
    #[inline]
    pub fn close(&mut self, envelope: &Envelope) {
        self.open -= 1;
        self.links.get_mut(envelope.link).and_then(|state| state.remove(envelope.call));
    }

    /// The short way for a reply of up to [`ALWAYS_SENT`] bytes that lends nothing.
    #[inline(always)]
    pub fn reply(&mut self, envelope: &Envelope, value: &[u8], out: &mut impl ServerOutput<P>) {
        let flags = ReplyFlags { shape: envelope.shape, ..ReplyFlags::default() };
        out.send(envelope.link, Message::Reply(envelope.call, flags, value));
        self.watch_backlog(envelope.link, out);
    }

    /// For any other response. `lent` is kept until the caller releases the reply.
    pub fn respond(
        &mut self,
        envelope: &Envelope,
        response: Response<'_>,
        lent: Vec<Owned>,
        out: &mut impl ServerOutput<P>,
    ) {
        self.send_response(envelope, response, lent, out);
        self.watch_backlog(envelope.link, out);
    }

    #[inline(always)]
    fn watch_backlog(&mut self, link: LinkId, out: &mut impl ServerOutput<P>) {
        if out.backlog(link) > CONGESTED_ABOVE {
            self.review_congestion(link, out);
        }
    }

    fn send_response(
        &mut self,
        envelope: &Envelope,
        response: Response<'_>,
        lent: Vec<Owned>,
        out: &mut impl ServerOutput<P>,
    ) {
        let (link, lends) = (envelope.link, !lent.is_empty() && !envelope.is_one_way);
        let (bytes, reply) = match response {
            Response::Value(bytes) => (bytes, None),
            Response::Large(descriptor, reply) => (descriptor, Some(reply)),
            Response::Failure(error) => {
                Held { lent, reply: None }.discard(out);
                return send_failure(envelope, error, out);
            }
        };
        let flags = ReplyFlags { is_large: reply.is_some(), lends, shape: envelope.shape };
        let (size, held) = (reply.as_ref().map_or(0, |reply| reply.size), Held { lent, reply });
        // Parking requests cannot stop the handlers that were running already.
        let unsent = self.unsent(link, out);
        if unsent > ALLOWANCE && !self.budget.admits_reply(unsent, bytes.len() + size) {
            let why = "the replies that wait for this caller fill the peer's `max_buffered_bytes`";
            send_failure(envelope, &Error::new(ErrorKind::Overloaded, why).ran(true), out);
            return held.discard(out);
        }
        match self.links.get_mut(link).filter(|_| flags.needs_release()) {
            Some(state) if state.admits(envelope) => {
                state.insert(envelope, Phase::Held(Box::new(held)));
                state.large_replies += size;
                self.large_replies += size;
                self.budget.take_for_reply(size);
                self.review_congestion(link, out);
            }
            Some(_) => {
                out.violated(link, "its requests exceed the window, or share an id");
                held.discard(out);
            }
            None => held.discard(out),
        }
        out.send(link, Message::Reply(envelope.call, flags, bytes));
    }

    /// Fails a request that was not opened. Even refusals cannot pile up for a peer that does not
    /// read them.
    #[cold]
    pub fn refuse(
        &mut self,
        envelope: &Envelope,
        why: &Error,
        out: &mut impl ServerOutput<P>,
    ) -> Result<(), Violation> {
        tracing::debug!(%why, "a request is refused");
        self.respond(envelope, Response::Failure(why), Vec::new(), out);
        let most = self.budget.limit.saturating_add(self.limits.window.saturating_mul(2));
        if out.backlog(envelope.link) <= most { Ok(()) } else { Err(Violation) }
    }

    /// The handle of an open request.
    pub fn get(&self, link: LinkId, call: CallId) -> Option<&T> {
        match &self.links.get(link)?.requests.get(call)?.state {
            Phase::Open(handle) => Some(handle),
            Phase::Held(_) => None,
        }
    }

    /// Frees the large reply of a held request, but not what that lends. Returns whether it is held.
    pub fn free_reply(
        &mut self,
        link: LinkId,
        call: CallId,
        out: &mut impl ServerOutput<P>,
    ) -> bool {
        let Some(state) = self.links.get_mut(link) else { return false };
        let Some(Request { state: Phase::Held(held), .. }) = state.requests.get_mut(call) else {
            return false;
        };
        if let Some(reply) = held.reply.take() {
            let size = reply.size;
            state.large_replies -= size;
            self.large_replies -= size;
            self.budget.give_back_replies(size);
            out.discard(reply);
        }
        self.review_congestion(link, out);
        true
    }

    pub fn on_release(
        &mut self,
        link: LinkId,
        call: CallId,
        out: &mut impl ServerOutput<P>,
    ) -> Result<(), Violation> {
        if !self.free_reply(link, call, out) {
            return Err(Violation);
        }
        self.links.get_mut(link).and_then(|state| state.remove(call)?.into_open(out));
        Ok(())
    }

    /// Lets go of what was held for the link, and returns its open requests.
    pub fn on_closed(&mut self, link: LinkId, out: &mut impl ServerOutput<P>) -> Vec<T> {
        let Some(state) = self.links.remove(link) else { return Vec::new() };
        self.large_replies -= state.large_replies;
        self.budget.give_back_replies(state.large_replies);
        self.budget.replace_backlog(state.backlog, 0);
        for count in [&*self.congested, &self.budget.congested] {
            count.fetch_sub(state.is_congested.into(), Relaxed);
        }
        state.parked.into_iter().for_each(|request| out.resume(request));
        state.requests.into_values().filter_map(|request| request.state.into_open(out)).collect()
    }

    fn unsent(&self, link: LinkId, out: &impl ServerOutput<P>) -> usize {
        out.backlog(link) + self.links.get(link).map_or(0, |state| state.large_replies)
    }

    pub fn review_congestion(&mut self, link: LinkId, out: &mut impl ServerOutput<P>) {
        let unsent = self.unsent(link, out);
        let Some(state) = self.links.get_mut(link) else { return };
        let is_congested =
            unsent > CONGESTED_ABOVE || state.large_replies > 0 && self.budget.is_overdrawn();
        let backlog = if is_congested { unsent - state.large_replies } else { 0 };
        self.budget.replace_backlog(std::mem::replace(&mut state.backlog, backlog), backlog);
        if backlog > 0 {
            out.watch_drain(link);
        }
        let counts = [&*self.congested, &self.budget.congested];
        match (std::mem::replace(&mut state.is_congested, is_congested), is_congested) {
            (false, true) => counts.iter().for_each(|count| _ = count.fetch_add(1, Relaxed)),
            (true, false) => {
                counts.iter().for_each(|count| _ = count.fetch_sub(1, Relaxed));
                state.parked.drain(..).for_each(|request| out.resume(request));
            }
            _ => {}
        }
    }

    pub fn is_congested(&self, link: LinkId) -> bool {
        self.links.get(link).is_some_and(|state| state.is_congested)
    }

    /// Keeps an open request until its link is no longer [congested](Self::is_congested).
    pub fn park(&mut self, link: LinkId, request: P) {
        self.links.get_mut(link).expect("a congested link has a state").parked.push_back(request);
    }

    pub fn has_open(&self) -> bool {
        self.open > 0
    }

    pub fn has_large_replies(&self) -> bool {
        self.large_replies > 0
    }

    pub fn is_busy(&self, link: LinkId) -> bool {
        self.links.get(link).is_some_and(|state| state.requests.len() > 0)
    }

    /// How many requests are open or held.
    pub fn count(&self) -> usize {
        self.open + self.requests().filter(|it| matches!(it, Phase::Held(_))).count()
    }

    /// The open requests whose callers are still there.
    pub fn open_requests(&self) -> impl Iterator<Item = &T> {
        self.requests().filter_map(|it| if let Phase::Open(it) = it { Some(it) } else { None })
    }

    /// The large replies that wait to be fetched, with their callers.
    pub fn large_replies(&self) -> impl Iterator<Item = (&C, &LargeValue)> {
        let links = self.links.iter().filter(|(_, state)| state.large_replies > 0);
        links.flat_map(|(_, state)| {
            state.requests.values().filter_map(|request| match &request.state {
                Phase::Held(held) => Some((&state.peer, held.reply.as_deref()?)),
                Phase::Open(_) => None,
            })
        })
    }

    /// For each link: its peer, its requests that are open or held, and the bytes of its replies.
    pub fn links(&self) -> impl Iterator<Item = (LinkId, &C, usize, usize)> {
        self.links
            .iter()
            .map(|(link, it)| (link, &it.peer, it.requests.len(), it.large_replies + it.backlog))
    }

    fn requests(&self) -> impl Iterator<Item = &Phase<T>> {
        self.links.iter().flat_map(|(_, state)| state.requests.values()).map(|it| &it.state)
    }
}

impl<T> Phase<T> {
    /// Discards what a held request keeps.
    fn into_open(self, out: &mut impl Output) -> Option<T> {
        match self {
            Self::Open(handle) => return Some(handle),
            Self::Held(held) => held.discard(out),
        }
        None
    }
}

impl Held {
    fn discard(self, out: &mut impl Output) {
        let exposure = self.reply.map(|reply| reply as Owned);
        exposure.into_iter().chain(self.lent).for_each(|thing| out.discard(thing));
    }
}

fn send_failure(envelope: &Envelope, error: &Error, out: &mut impl Output) {
    let (call, kind, may_have_run) = (envelope.call, error.kind(), error.may_have_run());
    let text = error.to_string();
    out.send(envelope.link, Message::Failure { call, kind, may_have_run, text: text.as_bytes() });
}
