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

mod call;
mod queue;
mod sent;
mod table;
#[cfg(test)]
mod tests;
mod waiting;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use caloris_fabric::__private::ByLink;
use caloris_fabric::{LinkId, Time};

use self::call::CallState;
pub(crate) use self::call::{Admission, CallPlace, ClientOutput, NewCall, QueuedCall};
use self::sent::{SentCalls, Settled};
use self::waiting::WaitingCalls;
use super::{OpId, Output, QueueBudget, Violation};
use crate::wire::{CallId, Features, Limits, Received, ReplyFlags, Resource, SmallBytes};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Client {
    links: ByLink<Link>,
    budget: Arc<QueueBudget>,
    /// The calls that are sent or held, on all links.
    unsettled: usize,
    /// The links whose queued calls may fit now.
    unblocked: Vec<LinkId>,
}

#[derive(Default)]
struct Link {
    /// Present once the link is open.
    sent: Option<SentCalls>,
    /// The peer has been silent, and calls wait until it answers a probe.
    is_suspect: bool,
    queue: WaitingCalls,
}

impl Link {
    /// Where calls go that may be sent now.
    #[inline]
    fn connected(&mut self) -> Option<&mut SentCalls> {
        self.sent.as_mut().filter(|_| !self.is_suspect)
    }
}

impl Client {
    pub fn new(budget: Arc<QueueBudget>) -> Self {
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
        let is_next = !state.queue.has_any_at(call.header.nesting);
        let verdict = match state.connected().map(|sent| (sent.admits(&call, payload), sent)) {
            Some((Ok(true), sent)) if is_next => {
                let now = call.began;
                // Sending takes all that it owns, and saying so spares the code to drop it.
                sent.send(&mut ManuallyDrop::new(call), payload, now, out);
                self.unsettled += 1;
                return Ok(());
            }
            Some((Err(why), _)) => Err(why),
            _ => Ok(admission),
        };
        // Put together afresh, so that a call that is sent need never lie in memory.
        self.queue_or_refuse(link, NewCall { ..call }, payload, verdict, out)
    }

    #[inline(never)]
    fn queue_or_refuse(
        &mut self,
        link: LinkId,
        mut call: NewCall,
        payload: &[u8],
        admission: Result<Admission>,
        out: &mut impl ClientOutput,
    ) -> Result<()> {
        const FULL: &str = "the calls that wait for room fill `max_queued_bytes`; use `wait` or `.await` to wait too";
        let queue = &mut self.links.get_mut(link).expect("the caller found it").queue;
        let why = match admission {
            Ok(how) if queue.try_reserve(call.weight(payload), how, &self.budget) => {
                out.moved(call.op, CallPlace { link, id: None });
                queue.insert(QueuedCall { call, payload: SmallBytes::from_slice(payload) });
                return Ok(());
            }
            Ok(_) => Error::new(ErrorKind::Overloaded, FULL),
            Err(why) => why,
        };
        call.drop_exposure(out);
        Err(why)
    }

    /// Whether [`Client::send_unblocked`] has something to try.
    pub fn has_unblocked(&self) -> bool {
        !self.unblocked.is_empty()
    }

    /// Sends the queued calls for which credit has come back.
    pub fn send_unblocked(&mut self, now: Time, out: &mut impl ClientOutput) {
        while let Some(link) = self.unblocked.pop() {
            self.send_queued(link, now, out);
        }
    }

    fn send_queued(&mut self, link: LinkId, now: Time, out: &mut impl ClientOutput) {
        let Some(Link { sent: Some(sent), is_suspect: false, queue }) = self.links.get_mut(link)
        else {
            return;
        };
        let before = sent.len();
        queue.remove_while(&self.budget, |QueuedCall { call, payload }| {
            match sent.admits(call, payload) {
                Ok(false) => return false,
                Ok(true) if call.deadline <= now => call.fail(Error::timed_out(), out),
                Ok(true) => sent.send(call, payload, now, out),
                Err(why) => call.fail(why, out),
            }
            true
        });
        self.unsettled += sent.len() - before;
    }

    fn unblock(&mut self, link: LinkId) {
        if self.unblocked.last() != Some(&link) {
            self.unblocked.push(link);
        }
    }

    /// Lets `act` work on the sent calls of an open link, and frees the call that this settles.
    #[inline(always)]
    fn update<O: Output>(
        &mut self,
        link: LinkId,
        out: &mut O,
        act: impl FnOnce(&mut SentCalls, &mut O) -> Result<Settled, Violation>,
    ) -> Result<(), Violation> {
        let Some(Link { sent: Some(sent), queue, .. }) = self.links.get_mut(link) else {
            return Err(Violation);
        };
        if let Some(id) = act(sent, out)? {
            self.unsettled -= usize::from(sent.remove(id, out));
            if queue.is_empty() { sent.shrink_if_empty() } else { self.unblock(link) }
        }
        Ok(())
    }

    /// Likewise for the sent call at `place`, whose link may have closed.
    fn update_at<O: Output>(
        &mut self,
        place: CallPlace,
        out: &mut O,
        act: impl FnOnce(&mut SentCalls, CallId, &mut O) -> Settled,
    ) {
        let _ = self
            .update(place.link, out, |sent, out| Ok(place.id.and_then(|id| act(sent, id, out))));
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
        self.update(
            link,
            out,
            #[inline(always)]
            |sent, out| sent.on_reply(id, flags, payload, out),
        )
    }

    /// Ends a call whose large reply has been pulled, or could not be.
    pub fn on_reply_pulled(
        &mut self,
        op: OpId,
        place: CallPlace,
        reply: Result<Received>,
        out: &mut impl ClientOutput,
    ) {
        self.update_at(place, out, |sent, id, out| sent.on_reply_pulled(op, id, reply, out));
    }

    /// Returns whether it was a one-way call, of whose failure nobody else hears.
    pub fn on_failure(
        &mut self,
        link: LinkId,
        id: CallId,
        error: &Error,
        out: &mut impl ClientOutput,
    ) -> Result<bool, Violation> {
        let mut is_one_way = false;
        self.update(link, out, |sent, out| {
            is_one_way = sent.is_one_way(id);
            sent.on_failure(id, error, out)
        })?;
        Ok(is_one_way)
    }

    /// The server has pulled a call's large arguments.
    pub fn on_fetched(
        &mut self,
        link: LinkId,
        id: CallId,
        out: &mut impl ClientOutput,
    ) -> Result<(), Violation> {
        self.update(link, out, |sent, out| sent.on_fetched(id, out).map(|()| None))
    }

    pub fn on_waiting(
        &mut self,
        link: LinkId,
        id: CallId,
        resource: Option<Resource>,
        out: &mut impl Output,
    ) -> Result<(), Violation> {
        self.update(link, out, |sent, _| sent.on_waiting(id, resource).map(|()| None))
    }

    /// The operation of a sent call, unless that has ended or been given up.
    pub fn awaited(&self, link: LinkId, id: CallId) -> Option<OpId> {
        self.links.get(link)?.sent.as_ref()?.awaited(id)
    }

    /// What a call waits for, other than its handler, if that is known.
    pub fn obstacle(&self, place: CallPlace) -> Option<String> {
        match place.id {
            Some(id) => {
                self.links.get(place.link)?.sent.as_ref()?.waits_for(id).map(|it| it.to_string())
            }
            None if self.is_connected(place.link) => {
                Some("room in the server's `window_bytes`".into())
            }
            None => Some("a connection".into()),
        }
    }

    /// Finds out whether the peer drives its engine, unless that is being done.
    pub fn ping(&mut self, link: LinkId, out: &mut impl Output) {
        self.links.get_mut(link).and_then(Link::connected).into_iter().for_each(|it| it.ping(out));
    }

    /// Tells the server that it need keep nothing more for a held call.
    pub fn release(&mut self, op: OpId, place: CallPlace, out: &mut impl Output) {
        self.update_at(place, out, |sent, id, out| sent.release(op, id, out));
    }

    /// Gives a call up, and returns whether its handler may have run.
    pub fn withdraw(&mut self, op: OpId, place: CallPlace, out: &mut impl Output) -> bool {
        if place.id.is_some() {
            self.update_at(place, out, |sent, id, out| sent.withdraw(op, id, out));
        } else if let Some(QueuedCall { mut call, .. }) = self
            .links
            .get_mut(place.link)
            .and_then(|state| state.queue.remove(op.serial, &self.budget))
        {
            call.drop_exposure(out);
            // A smaller call behind it may fit.
            self.unblock(place.link);
        }
        place.id.is_some()
    }

    /// Notes a link that may not be open yet.
    pub fn add_link(&mut self, link: LinkId) {
        self.links.get_or_default(link);
    }

    pub fn on_opened(
        &mut self,
        link: LinkId,
        (limits, features): (Limits, Features),
        now: Time,
        out: &mut impl ClientOutput,
    ) {
        self.links.get_or_default(link).sent = Some(SentCalls::new(link, limits, features));
        self.send_queued(link, now, out);
    }

    /// The peer has been silent, and may have restarted. Calls in flight would show that anyway.
    pub fn suspect(&mut self, link: LinkId) {
        let state = self.links.get_or_default(link);
        state.is_suspect |= state.sent.as_ref().is_some_and(|sent| sent.len() == 0);
    }

    pub fn on_confirmed(&mut self, link: LinkId, now: Time, out: &mut impl ClientOutput) {
        if self.links.get_mut(link).is_some_and(|state| std::mem::take(&mut state.is_suspect)) {
            self.send_queued(link, now, out);
        }
    }

    /// Takes out the calls that waited for a suspect peer's answer, to [requeue](Self::requeue) them.
    pub fn take_suspended(&mut self, link: LinkId) -> Vec<QueuedCall> {
        let state = self.links.get_mut(link).filter(|state| state.is_suspect);
        state.map_or_else(Vec::new, |state| state.queue.take_all(&self.budget))
    }

    /// Puts such calls on a new link, or fails them if there is none.
    pub fn requeue(
        &mut self,
        link: Result<LinkId>,
        calls: impl IntoIterator<Item = QueuedCall>,
        out: &mut impl ClientOutput,
    ) {
        link.iter().for_each(|link| self.add_link(*link));
        for mut queued in calls {
            match link {
                Ok(link) => {
                    out.moved(queued.call.op, CallPlace { link, id: None });
                    let queue = &mut self.links.get_mut(link).expect("it was just added").queue;
                    queue.try_reserve(queued.weight(), Admission::Wait, &self.budget);
                    queue.insert(queued);
                    self.unblock(link);
                }
                Err(ref why) => queued.call.fail(why.clone(), out),
            }
        }
    }

    /// Ends all calls on the link.
    pub fn on_closed(&mut self, link: LinkId, why: &Error, out: &mut impl ClientOutput) {
        let Some(mut state) = self.links.remove(link) else { return };
        self.requeue(Err(why.clone()), state.queue.take_all(&self.budget), out);
        if let Some(sent) = state.sent {
            self.unsettled -= sent.len();
            sent.fail_all(why, out);
        }
    }

    /// Whether the link is open, and its peer not suspect.
    pub fn is_connected(&self, link: LinkId) -> bool {
        self.links.get(link).is_some_and(|state| state.sent.is_some() && !state.is_suspect)
    }

    /// Whether any server owes this side an answer, or holds something for it.
    pub fn has_unsettled(&self) -> bool {
        self.unsettled > 0
    }

    /// Whether the link is open and has calls.
    pub fn is_busy(&self, link: LinkId) -> bool {
        self.links.get(link).is_some_and(|state| {
            state.sent.as_ref().is_some_and(|sent| sent.len() > 0 || !state.queue.is_empty())
        })
    }

    /// Each link, and what this side has spent of its window.
    pub fn links(&self) -> impl Iterator<Item = (LinkId, usize)> {
        self.links
            .iter()
            .map(|(link, it)| (link, it.sent.as_ref().map_or(0, |it| it.credits.spent())))
    }

    /// What the calls that wait on a link take of `max_queued_bytes`.
    pub fn queued_bytes(&self, link: LinkId) -> usize {
        self.links.get(link).map_or(0, |state| state.queue.bytes())
    }

    pub fn calls(&self) -> impl Iterator<Item = CallState<'_>> {
        self.links.iter().flat_map(|(link, state)| {
            let sent = state.sent.iter().flat_map(SentCalls::states);
            sent.chain(state.queue.iter().map(move |queued| queued.state(link)))
        })
    }
}
