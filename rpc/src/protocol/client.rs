//! The caller's side: waiting for credit, sending, and taking the answer.
//!
//! A call is in one of three states:
//!
//! | state | it waits for | then it is |
//! |---|---|---|
//! | queued | its link to open or be confirmed, or for credit | sent |
//! | sent | the server's one answer | held if that is large or lends memory, and otherwise gone |
//! | held | this side to release what the server keeps | gone |
//!
//! Invariants:
//! - Whoever waits for a call is told of its end at most once, and not after withdrawing it.
//! - A withdrawn call that was sent keeps its [`CallId`] and its credit until it is answered. Ids
//!   belong to a link, so a late answer can never reach another call.
//! - Only a queued call ever moves to another link.

use std::sync::Arc;

use caloris_fabric::__private::ByLink;
use caloris_fabric::{LinkId, Time};

use super::call_queue::CallQueue;
use super::credits::Credits;
use super::table::Table;
use super::{Budget, OpId, Output, Owned, Violation};
use crate::wire::{
    CallId, Limits, Message, Received, ReplyFlags, RequestHeader, SmallBytes, Text, TimeLeft,
};
use crate::{Error, ErrorKind, Result};

/// Roughly what a queued call costs besides its arguments.
const QUEUE_OVERHEAD: usize = 200;

/// The events of a [`Client`].
pub(crate) trait ClientOutput: Output {
    /// A queued call is now at `place`.
    fn moved(&mut self, op: OpId, place: CallPlace);
    /// With `is_lease`, the call is held until [`Client::release`].
    fn ended(&mut self, op: OpId, reply: Result<Received>, is_lease: bool);
    /// The reply has to be pulled. Follow that with [`Client::on_reply_pulled`].
    fn large_reply(&mut self, op: OpId, descriptor: &[u8]);
}

pub(crate) struct Client {
    links: ByLink<Link>,
    budget: Arc<Budget>,
    /// The calls that are sent or held, on all links.
    unsettled: usize,
    /// The links whose queued calls may fit now.
    unblocked: Vec<LinkId>,
}

pub(crate) struct NewCall {
    pub op: OpId,
    pub rpc: Text,
    /// Its `call` and `time_left` are filled in when it is sent.
    pub header: RequestHeader,
    /// The length of the arguments, which a large call's payload only describes.
    pub size: usize,
    pub began: Time,
    pub deadline: Time,
    /// Large arguments, exposed until the server has pulled them.
    pub exposure: Option<Owned>,
}

/// What to do when the peer's window is full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    /// Queue it. A caller that waits for each call bounds the queue by itself.
    Wait,
    /// Queue it if there is room in the engine's queue.
    IfRoom,
}

/// Where to find a call. A queued one has no id yet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallPlace {
    pub link: LinkId,
    id: Option<CallId>,
}

/// A call as seen from outside.
pub(crate) struct CallState<'a> {
    pub op: OpId,
    pub rpc: &'a str,
    pub link: LinkId,
    pub began: Time,
    pub is_one_way: bool,
    pub is_queued: bool,
    pub is_awaited: bool,
}

pub(crate) struct QueuedCall {
    call: NewCall,
    payload: SmallBytes,
}

#[derive(Default)]
struct Link {
    /// Known once the link is open.
    credits: Option<Credits>,
    /// The peer has been silent, and calls wait until it answers a probe.
    is_suspect: bool,
    /// Those that are sent or held, by their ids.
    calls: Table<Call>,
    queue: CallQueue<QueuedCall>,
}

struct Call {
    op: OpId,
    rpc: Text,
    began: Time,
    cost: usize,
    exposure: Option<Owned>,
    is_one_way: bool,
    is_awaited: bool,
    /// The answer, if the call is held.
    held: Option<ReplyFlags>,
}

impl Call {
    #[inline]
    fn end(&mut self, reply: impl FnOnce() -> Result<Received>, out: &mut impl ClientOutput) {
        if std::mem::take(&mut self.is_awaited) {
            out.ended(self.op, reply(), self.held.is_some_and(|flags| flags.lends));
        }
    }

    #[inline]
    fn drop_exposure(&mut self, out: &mut impl Output) {
        if let Some(exposure) = self.exposure.take() {
            out.discard(exposure);
        }
    }
}

impl NewCall {
    fn weight(&self) -> usize {
        self.size + QUEUE_OVERHEAD
    }

    #[cold]
    fn fail(self, why: Error, out: &mut impl ClientOutput) {
        self.exposure.into_iter().for_each(|exposure| out.discard(exposure));
        out.ended(self.op, Err(why), false);
    }
}

impl Link {
    /// Whether a request may be sent now. An error means that it never will be.
    #[inline]
    fn admits(&self, call: &NewCall, payload: &[u8]) -> Result<bool> {
        match &self.credits {
            Some(credits) if !self.is_suspect => {
                credits.admits(call.header.cost(payload), call.size, call.header.is_nested)
            }
            _ => Ok(false),
        }
    }

    /// Frees a call's id and its credit, and returns whether others wait for that.
    #[inline(always)]
    fn remove(&mut self, id: CallId, out: &mut impl Output) -> bool {
        if let (Some(call), Some(credits)) = (self.calls.get_mut(id), &mut self.credits) {
            credits.refund(call.cost);
            call.drop_exposure(out);
            self.calls.remove(id);
        }
        !self.queue.is_empty()
    }

    /// Call it only if the link [admits](Self::admits) the call.
    #[inline(always)]
    fn send(
        &mut self,
        link: LinkId,
        call: NewCall,
        payload: &[u8],
        now: Time,
        out: &mut impl ClientOutput,
    ) {
        let NewCall { op, rpc, header, began, deadline, exposure, .. } = call;
        let (cost, is_one_way) = (header.cost(payload), header.is_one_way);
        let is_awaited = !is_one_way || header.is_large;
        let call = Call { op, rpc, began, cost, exposure, is_one_way, is_awaited, held: None };
        let (id, time_left) = (self.calls.insert(call), TimeLeft::until(deadline, now));
        out.send(link, Message::Request(RequestHeader { call: id, time_left, ..header }, payload));
        self.credits.iter_mut().for_each(|credits| credits.spend(cost));
        match is_awaited {
            true => out.moved(op, CallPlace { link, id: Some(id) }),
            false => out.ended(op, Ok(Received::empty()), false),
        }
    }
}

impl Client {
    pub fn new(budget: Arc<Budget>) -> Self {
        Self { links: ByLink::default(), budget, unsettled: 0, unblocked: Vec::new() }
    }

    /// Sends the call or queues it. If it fails, `out` hears nothing of it.
    #[inline(always)]
    pub fn start(
        &mut self,
        link: LinkId,
        call: NewCall,
        payload: &[u8],
        admission: Admission,
        out: &mut impl ClientOutput,
    ) -> Result<()> {
        let state = self.links.get_mut(link).expect("a link is added before its first call");
        match state.admits(&call, payload) {
            Ok(true) if state.queue.is_empty() || call.header.is_nested => {
                let now = call.began;
                state.send(link, call, payload, now, out);
                self.unsettled += 1;
                Ok(())
            }
            verdict => {
                // Put together afresh, so that a call that is sent need never lie in memory.
                let call = NewCall { ..call };
                self.queue_or_refuse(link, call, payload, verdict.map(|_| admission), out)
            }
        }
    }

    #[inline(never)]
    fn queue_or_refuse(
        &mut self,
        link: LinkId,
        call: NewCall,
        payload: &[u8],
        admission: Result<Admission>,
        out: &mut impl ClientOutput,
    ) -> Result<()> {
        const FULL: &str = "the calls that wait for room fill `max_queued_bytes`; use `wait` or `.await` to wait too";
        let why = match admission {
            Ok(how) if self.budget.try_take_for_queue(call.weight(), how == Admission::Wait) => {
                out.moved(call.op, CallPlace { link, id: None });
                let (serial, payload) = (call.op.serial, SmallBytes::from_slice(payload));
                self.link(link).queue.insert(serial, QueuedCall { call, payload });
                return Ok(());
            }
            Ok(_) => Error::new(ErrorKind::Overloaded, FULL),
            Err(why) => why,
        };
        call.exposure.into_iter().for_each(|exposure| out.discard(exposure));
        Err(why)
    }

    /// Whether [`Client::send_unblocked`] has something to try.
    pub fn has_unblocked(&self) -> bool {
        !self.unblocked.is_empty()
    }

    /// Sends the queued calls for which credit has come back.
    pub fn send_unblocked(&mut self, now: Time, out: &mut impl ClientOutput) {
        while let Some(link) = self.unblocked.pop() {
            let Some(state) = self.links.get_mut(link) else { continue };
            let mut freed = 0;
            while let Some(next) = state.queue.front()
                && let verdict @ (Ok(true) | Err(_)) = state.admits(&next.call, &next.payload)
                && let Some(QueuedCall { call, payload }) = state.queue.pop_front()
            {
                freed += call.weight();
                match verdict {
                    Ok(_) if call.deadline <= now => call.fail(Error::timed_out(), out),
                    Ok(_) => {
                        state.send(link, call, &payload, now, out);
                        self.unsettled += 1;
                    }
                    Err(why) => call.fail(why, out),
                }
            }
            self.budget.give_back_queued(freed);
        }
    }

    /// Gives every queued call a try, since a nested one must not wait behind the others.
    fn send_all_that_fit(&mut self, link: LinkId, now: Time, out: &mut impl ClientOutput) {
        for queued in std::mem::take(&mut self.link(link).queue).into_calls() {
            let state = self.links.get_mut(link).expect("it was just found");
            let verdict = state.admits(&queued.call, &queued.payload);
            if let Ok(false) = verdict {
                state.queue.insert(queued.call.op.serial, queued);
                continue;
            }
            self.budget.give_back_queued(queued.call.weight());
            match verdict {
                Ok(_) if queued.call.deadline <= now => queued.call.fail(Error::timed_out(), out),
                Ok(_) => {
                    state.send(link, queued.call, &queued.payload, now, out);
                    self.unsettled += 1;
                }
                Err(why) => queued.call.fail(why, out),
            }
        }
    }

    fn unblock(&mut self, link: LinkId) {
        if self.unblocked.last() != Some(&link) {
            self.unblocked.push(link);
        }
    }

    /// The server is done with a call, so its id and its credit are free.
    #[inline]
    fn settle(&mut self, link: LinkId, id: CallId, out: &mut impl Output) {
        let Some(state) = self.links.get_mut(link) else { return };
        self.unsettled -= 1;
        if state.remove(id, out) {
            self.unblock(link);
        }
    }

    /// The call that a peer names, which has to be one that it owes an answer.
    #[inline]
    fn sent(&mut self, link: LinkId, id: CallId) -> Result<&mut Call, Violation> {
        let call = self.links.get_mut(link).and_then(|state| state.calls.get_mut(id));
        call.filter(|call| call.held.is_none()).ok_or(Violation)
    }

    /// The sent or held call of `op`, unless its link has closed.
    fn find(&mut self, op: OpId, place: CallPlace) -> Option<(CallId, &mut Call)> {
        let call = self.links.get_mut(place.link)?.calls.get_mut(place.id?)?;
        (call.op == op).then_some((place.id?, call))
    }

    #[inline(always)]
    pub fn on_reply(
        &mut self,
        link: LinkId,
        id: CallId,
        flags: ReplyFlags,
        payload: &[u8],
        out: &mut impl ClientOutput,
    ) -> Result<(), Violation> {
        if flags.needs_release() {
            return self.on_held_reply(link, id, flags, payload, out);
        }
        let state = self.links.get_mut(link).ok_or(Violation)?;
        let call = state.calls.get_mut(id).filter(|call| call.held.is_none()).ok_or(Violation)?;
        if call.is_awaited {
            out.ended(call.op, Ok(Received::copy(payload)), false);
        }
        self.unsettled -= 1;
        if state.remove(id, out) {
            self.unblock(link);
        }
        Ok(())
    }

    #[inline(never)]
    fn on_held_reply(
        &mut self,
        link: LinkId,
        id: CallId,
        flags: ReplyFlags,
        payload: &[u8],
        out: &mut impl ClientOutput,
    ) -> Result<(), Violation> {
        let call = Some(self.sent(link, id)?).filter(|call| !call.is_one_way).ok_or(Violation)?;
        call.held = Some(flags);
        if !call.is_awaited {
            out.send(link, Message::Release(id));
            self.settle(link, id, out);
        } else if flags.is_large {
            out.large_reply(call.op, payload);
        } else {
            call.end(|| Ok(Received::copy(payload)), out);
        }
        Ok(())
    }

    /// Ends a call whose large reply has been pulled, or could not be.
    pub fn on_reply_pulled(
        &mut self,
        op: OpId,
        place: CallPlace,
        reply: Result<Received>,
        out: &mut impl ClientOutput,
    ) {
        let Some((id, call)) = self.find(op, place) else { return };
        let is_lease = reply.is_ok() && call.held.is_some_and(|flags| flags.lends);
        call.is_awaited = false;
        match is_lease {
            // The reply itself can go, while what it lends is still in use.
            true => out.send(place.link, Message::Cancel(id)),
            false => self.release(op, place, out),
        }
        out.ended(op, reply, is_lease);
    }

    /// Returns whether it was a one-way call, of whose failure nobody else hears.
    pub fn on_failure(
        &mut self,
        link: LinkId,
        id: CallId,
        error: &Error,
        out: &mut impl ClientOutput,
    ) -> Result<bool, Violation> {
        let call = self.sent(link, id)?;
        let is_one_way = call.is_one_way;
        call.end(|| Err(error.clone()), out);
        self.settle(link, id, out);
        Ok(is_one_way)
    }

    /// The server has pulled a call's large arguments.
    pub fn on_fetched(
        &mut self,
        link: LinkId,
        id: CallId,
        out: &mut impl ClientOutput,
    ) -> Result<(), Violation> {
        let call = self.sent(link, id)?;
        call.drop_exposure(out);
        if call.is_one_way {
            call.end(|| Ok(Received::empty()), out);
        }
        Ok(())
    }

    /// Tells the server that it need keep nothing more for a held call.
    pub fn release(&mut self, op: OpId, place: CallPlace, out: &mut impl Output) {
        if let Some((id, Call { held: Some(_), .. })) = self.find(op, place) {
            out.send(place.link, Message::Release(id));
            self.settle(place.link, id, out);
        }
    }

    /// Gives a call up, and returns whether its handler may have run.
    pub fn withdraw(&mut self, op: OpId, place: CallPlace, out: &mut impl Output) -> bool {
        if let Some((id, call)) = self.find(op, place) {
            call.is_awaited = false;
            call.drop_exposure(out);
            match call.held {
                Some(_) => self.release(op, place, out),
                None => out.send(place.link, Message::Cancel(id)),
            }
        } else if let Some(QueuedCall { call, .. }) =
            self.links.get_mut(place.link).and_then(|state| state.queue.remove(op.serial))
        {
            self.budget.give_back_queued(call.weight());
            call.exposure.into_iter().for_each(|exposure| out.discard(exposure));
            // A smaller call behind it may fit.
            self.unblock(place.link);
        }
        place.id.is_some()
    }

    fn link(&mut self, link: LinkId) -> &mut Link {
        if self.links.get(link).is_none() {
            self.links.insert(link, Link::default());
        }
        self.links.get_mut(link).expect("it was just inserted")
    }

    /// Notes a link that may not be open yet.
    pub fn add_link(&mut self, link: LinkId) {
        self.link(link);
    }

    pub fn on_opened(
        &mut self,
        link: LinkId,
        limits: Limits,
        now: Time,
        out: &mut impl ClientOutput,
    ) {
        self.link(link).credits = Some(Credits::new(limits));
        self.send_all_that_fit(link, now, out);
    }

    /// The peer has been silent, and may have restarted. Calls in flight would show that anyway.
    pub fn suspect(&mut self, link: LinkId) {
        let state = self.link(link);
        state.is_suspect |= state.credits.is_some() && state.calls.is_empty();
    }

    pub fn on_confirmed(&mut self, link: LinkId, now: Time, out: &mut impl ClientOutput) {
        if self.links.get_mut(link).is_some_and(|state| std::mem::take(&mut state.is_suspect)) {
            self.send_all_that_fit(link, now, out);
        }
    }

    /// Takes out the calls that waited for a suspect peer's answer, to [requeue](Self::requeue) them.
    pub fn take_suspended(&mut self, link: LinkId) -> Vec<QueuedCall> {
        let state = self.links.get_mut(link).filter(|state| state.is_suspect);
        state.into_iter().flat_map(|state| std::mem::take(&mut state.queue).into_calls()).collect()
    }

    /// Puts such calls on a new link, or fails them if there is none.
    pub fn requeue(
        &mut self,
        link: Result<LinkId>,
        calls: impl IntoIterator<Item = QueuedCall>,
        out: &mut impl ClientOutput,
    ) {
        for queued in calls {
            match link {
                Ok(link) => {
                    out.moved(queued.call.op, CallPlace { link, id: None });
                    self.link(link).queue.insert(queued.call.op.serial, queued);
                    self.unblock(link);
                }
                Err(ref why) => {
                    self.budget.give_back_queued(queued.call.weight());
                    queued.call.fail(why.clone(), out);
                }
            }
        }
    }

    /// Ends all calls on the link.
    pub fn on_closed(&mut self, link: LinkId, why: &Error, out: &mut impl ClientOutput) {
        let Some(state) = self.links.remove(link) else { return };
        self.requeue(Err(why.clone()), state.queue.into_calls(), out);
        for mut call in state.calls.into_values() {
            if call.is_one_way {
                tracing::warn!(%why, "a one-way call may not have run");
            }
            (self.unsettled, call.held) = (self.unsettled - 1, None);
            call.drop_exposure(out);
            call.end(|| Err(why.clone().ran(true)), out);
        }
    }

    /// Whether the link is open, and its peer not suspect.
    pub fn is_connected(&self, link: LinkId) -> bool {
        self.links.get(link).is_some_and(|state| state.credits.is_some() && !state.is_suspect)
    }

    /// Whether any server owes this side an answer, or holds something for it.
    pub fn has_unsettled(&self) -> bool {
        self.unsettled > 0
    }

    /// Whether the link is open and has calls.
    pub fn is_busy(&self, link: LinkId) -> bool {
        self.links.get(link).is_some_and(|state| {
            state.credits.is_some() && !(state.calls.is_empty() && state.queue.is_empty())
        })
    }

    /// Each link, and what this side has spent of its window.
    pub fn links(&self) -> impl Iterator<Item = (LinkId, usize)> {
        self.links.iter().map(|(link, it)| (link, it.credits.as_ref().map_or(0, Credits::spent)))
    }

    pub fn calls(&self) -> impl Iterator<Item = CallState<'_>> {
        self.links.iter().flat_map(|(link, state)| {
            let sent = state.calls.values().map(move |call| CallState {
                op: call.op,
                rpc: &call.rpc,
                link,
                began: call.began,
                is_one_way: call.is_one_way,
                is_queued: false,
                is_awaited: call.is_awaited,
            });
            sent.chain(state.queue.iter().map(move |QueuedCall { call, .. }| CallState {
                op: call.op,
                rpc: &call.rpc,
                link,
                began: call.began,
                is_one_way: call.header.is_one_way,
                is_queued: true,
                is_awaited: true,
            }))
        })
    }
}
