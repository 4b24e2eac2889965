//! The server's side, after the handler: responding, and bounding what waits to be sent.

use std::sync::atomic::Ordering::Relaxed;

use caloris_fabric::LinkId;

use super::requests::LargeReply;
use super::{Arguments, Arrival, CallId, Core, Envelope, Message, Phase, ReplyFlags, Ticket, Work};
use crate::{Error, ErrorKind};

/// While more than this waits for a peer, its further requests are held.
const CONGESTED_ABOVE: usize = 4 << 20;

/// So much may wait for each peer even when the engine's budget is used up, so that one peer that
/// does not read fails no other's calls.
const ALLOWANCE: usize = 2 * CONGESTED_ABOVE;

pub(crate) enum Response<'a> {
    Value(&'a [u8]),
    /// A value that the caller has to pull: its descriptor, its length and its exposure.
    Large(&'a [u8], usize, Box<dyn Send>),
    Failure(&'a Error),
}

impl Core {
    /// Keeps `thing` until the caller lets go of the reply. Gives it back if that is too late.
    pub fn keep(&mut self, ticket: &Ticket, thing: Box<dyn Send>) -> Option<Box<dyn Send>> {
        let Some(served) = self.served(ticket) else { return Some(thing) };
        served.kept.push(thing);
        None
    }

    #[inline]
    pub fn respond(&mut self, envelope: Envelope, ticket: Option<&Ticket>, response: Response<'_>) {
        let kept = ticket.map_or_else(Vec::new, |ticket| self.redeem(ticket));
        match response {
            Response::Value(bytes) if kept.is_empty() && bytes.len() <= 1024 => {
                self.send(
                    envelope.link,
                    Message::Reply(envelope.call, ReplyFlags::default(), bytes),
                );
            }
            _ => self.respond_in_full(envelope, kept, response),
        }
        if self.endpoint.backlog(envelope.link) > CONGESTED_ABOVE {
            self.review_congestion(envelope.link);
        }
    }

    /// Closes the books on a request, and returns what its handler asked to keep.
    fn redeem(&mut self, ticket: &Ticket) -> Vec<Box<dyn Send>> {
        self.serving -= 1;
        if let charge @ 1.. = ticket.charge.load(Relaxed) {
            self.budget.arguments -= charge;
            self.grant_budget();
        }
        self.leave(ticket.envelope.link, ticket.envelope.call).unwrap_or_default()
    }

    fn leave(&mut self, link: LinkId, call: CallId) -> Option<Vec<Box<dyn Send>>> {
        let state = self.links.get_mut(link)?;
        let served = state.served.remove(&call)?;
        state.served_cost -= served.cost;
        Some(served.kept)
    }

    fn respond_in_full(
        &mut self,
        envelope: Envelope,
        mut kept: Vec<Box<dyn Send>>,
        response: Response<'_>,
    ) {
        let Envelope { link, call, .. } = envelope;
        let lends = !kept.is_empty() && !envelope.is_one_way;
        let (bytes, mut large_reply) = match response {
            Response::Value(bytes) => (bytes, None),
            Response::Large(descriptor, size, exposure) => {
                (descriptor, Some(LargeReply { size, exposure }))
            }
            Response::Failure(error) => {
                self.later.garbage.append(&mut kept);
                return self.send_failure(envelope, error);
            }
        };
        let large_size = large_reply.as_ref().map_or(0, |reply| reply.size);
        // Holding requests cannot stop the handlers that were running already.
        if self.unsent(link) > ALLOWANCE && !self.budget.admits_reply(bytes.len() + large_size) {
            let why = "the replies that wait for this caller fill the peer's `max_buffered_bytes`";
            self.send_failure(envelope, &Error::new(ErrorKind::Overloaded, why).ran(true));
        } else {
            let flags = ReplyFlags { is_large: large_reply.is_some(), lends };
            if let Some(served) = flags.needs_release().then(|| self.enter(envelope)).flatten() {
                (served.kept, served.large_reply) = (std::mem::take(&mut kept), large_reply.take());
                self.links.get_mut(link).expect("the request was just entered").large_replies +=
                    large_size;
                self.budget.replies += large_size;
                self.review_congestion(link);
            }
            self.send(link, Message::Reply(call, flags, bytes));
        }
        self.later.garbage.extend(large_reply.map(|reply| reply.exposure));
        self.later.garbage.append(&mut kept);
    }

    fn send_failure(&mut self, envelope: Envelope, error: &Error) {
        let (call, kind, may_have_run) = (envelope.call, error.kind(), error.may_have_run());
        self.send(
            envelope.link,
            Message::Failure { call, kind, may_have_run, text: error.to_string().as_bytes() },
        );
    }

    pub(super) fn hear_release(&mut self, link: LinkId, call: CallId) -> Option<()> {
        self.links.get(link)?.served.get(&call).filter(|served| served.ticket.is_none())?;
        self.free_large_reply(link, call);
        let kept = self.leave(link, call)?;
        self.later.garbage.extend(kept);
        Some(())
    }

    /// The caller is done with the reply itself, so it no longer counts as unsent.
    pub(super) fn free_large_reply(&mut self, link: LinkId, call: CallId) {
        let Some(state) = self.links.get_mut(link) else { return };
        let reply = state.served.get_mut(&call).and_then(|served| served.large_reply.take());
        if let Some(LargeReply { size, exposure }) = reply {
            state.large_replies -= size;
            self.budget.replies -= size;
            self.later.garbage.push(exposure);
        }
        self.review_congestion(link);
        self.grant_budget();
    }

    fn unsent(&self, link: LinkId) -> usize {
        self.endpoint.backlog(link) + self.links.get(link).map_or(0, |state| state.large_replies)
    }

    /// Only what a peer itself has left unread can congest its link, so no peer holds up another.
    pub(super) fn review_congestion(&mut self, link: LinkId) {
        let unsent = self.unsent(link);
        let Some(state) = self.links.get_mut(link) else { return };

        let is_congested =
            unsent > CONGESTED_ABOVE || self.budget.is_overdrawn() && state.large_replies > 0;
        let backlog = if is_congested { unsent - state.large_replies } else { 0 };
        self.budget.backlogs =
            self.budget.backlogs - std::mem::replace(&mut state.backlog, backlog) + backlog;
        if backlog > 0 {
            self.endpoint.watch_drain(link);
        }
        match (std::mem::replace(&mut state.is_congested, is_congested), is_congested) {
            (false, true) => drop(self.congested.fetch_add(1, Relaxed)),
            (true, false) => {
                self.congested.fetch_sub(1, Relaxed);
                self.ready.extend(state.held.drain(..).map(Work::Serve));
                self.wake_sleepers();
            }
            _ => {}
        }
    }

    /// Gives the request back, unless its caller has to read some replies first.
    pub fn hold_if_congested(&mut self, mut arrival: Arrival, arguments: &[u8]) -> Option<Arrival> {
        let link = arrival.envelope.link;
        if self.phase == Phase::Closed
            || !self.links.get(link).is_some_and(|state| state.is_congested)
        {
            return Some(arrival);
        }
        arrival.ticket = arrival.ticket.take().or_else(|| self.issue_ticket(&arrival));
        if let Arguments::InEvent(_) = arrival.arguments {
            arrival.arguments = Arguments::Copied(arguments.to_vec());
        }
        match self.links.get_mut(link).filter(|_| arrival.ticket.is_some()) {
            Some(state) => state.held.push_back(arrival),
            None => self.later.discard(arrival),
        }
        None
    }
}
