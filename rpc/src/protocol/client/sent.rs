//! The calls of one open link that are sent or held, and the credit that they take.

use caloris_fabric::{LinkId, Time};

use super::call::{CallPlace, CallState, ClientOutput, NewCall};
use super::table::Table;
use crate::protocol::credits::Credits;
use crate::protocol::{LargeValue, OpId, Output, Violation};
use crate::wire::{
    self, CallId, Features, Fingerprints, Limits, Message, Nesting, Options, Received, ReplyFlags,
    RequestHeader, Resource, RpcId, Text, TimeLeft,
};
use crate::{Error, Result};

const PING: RequestHeader = RequestHeader {
    call: CallId(u32::MAX),
    rpc: RpcId::of(wire::PING),
    fingerprints: Fingerprints::new(0, 0),
    time_left: TimeLeft::UNLIMITED,
    is_one_way: false,
    nesting: Nesting::LAST,
    is_large: false,
    options: Options::NONE,
};
const PING_VALUE: [u8; 8] = [0; 8];

pub(super) struct SentCalls {
    link: LinkId,
    pub credits: Credits,
    features: Features,
    calls: Table<Call>,
    /// A ping is on its way. It has an id that no call has, and no entry.
    is_pinged: bool,
}

struct Call {
    op: OpId,
    rpc: Text,
    began: Time,
    cost: usize,
    nesting: Nesting,
    large: Option<Box<LargeValue>>,
    is_one_way: bool,
    is_awaited: bool,
    /// The answer, if the call is held.
    held: Option<ReplyFlags>,
    /// What the server has said that it waits for.
    waits_for: Option<Resource>,
}

/// The call that the server is done with, if an event has come to that. Hand it to `remove`.
pub(super) type Settled = Option<CallId>;

impl Call {
    fn end(&mut self, reply: impl FnOnce() -> Result<Received>, out: &mut impl ClientOutput) {
        if std::mem::take(&mut self.is_awaited) {
            out.ended(self.op, reply());
        }
    }

    #[inline]
    fn drop_exposure(&mut self, out: &mut impl Output) {
        if let Some(large) = self.large.take() {
            out.discard(large);
        }
    }
}

impl SentCalls {
    pub fn new(link: LinkId, limits: Limits, features: Features) -> Self {
        let credits = Credits::new(limits, features);
        Self { link, credits, features, calls: Table::default(), is_pinged: false }
    }

    pub fn len(&self) -> usize {
        self.calls.len()
    }

    /// Whether the call may be sent now. An error means that it never will be.
    #[inline(always)]
    pub fn admits(&self, call: &NewCall, payload: &[u8]) -> Result<bool> {
        if call.header.options.has(Options::FEATURES) {
            call.header.options.check(self.features)?;
        }
        self.credits.admits(call.header.cost(payload), call.size(payload), call.header.nesting)
    }

    /// For a call that it [admits](Self::admits). It takes all that the call owns.
    #[inline(always)]
    pub fn send(
        &mut self,
        call: &mut NewCall,
        payload: &[u8],
        now: Time,
        out: &mut impl ClientOutput,
    ) {
        let NewCall { op, header, began, deadline, .. } = *call;
        let (rpc, large) = (std::mem::take(&mut call.rpc), call.large.take());
        let (link, cost, is_one_way) = (self.link, header.cost(payload), header.is_one_way);
        let is_awaited = !is_one_way || header.is_large;
        let (held, waits_for, nesting) = (None, None, self.credits.level_of(header.nesting));
        let call =
            Call { op, rpc, began, cost, nesting, large, is_one_way, is_awaited, held, waits_for };
        let (id, time_left) = (self.calls.insert(call), TimeLeft::until(deadline, now));
        out.send(
            link,
            Message::Request(RequestHeader { call: id, time_left, nesting, ..header }, payload),
        );
        self.credits.spend(cost, nesting);
        match is_awaited {
            true => out.moved(op, CallPlace { link, id: Some(id) }),
            false => out.ended(op, Ok(Received::empty())),
        }
    }

    /// Does nothing if the last ping has no answer yet, or there is no credit at all.
    pub fn ping(&mut self, out: &mut impl Output) {
        if !self.is_pinged && self.credits.has_room(PING.cost(&PING_VALUE), PING.nesting) {
            self.is_pinged = true;
            self.credits.spend(PING.cost(&PING_VALUE), PING.nesting);
            out.send(self.link, Message::Request(PING, &PING_VALUE));
        }
    }

    /// Takes an answer that fits no call.
    #[cold]
    fn on_pong(&mut self, id: CallId, out: &mut impl ClientOutput) -> Result<Settled, Violation> {
        if id != PING.call || !std::mem::take(&mut self.is_pinged) {
            return Err(Violation);
        }
        self.credits.refund(PING.cost(&PING_VALUE), PING.nesting);
        out.pong(self.link);
        Ok(Some(id))
    }

    /// Frees a call's id and its credit. Returns false for the ping's.
    #[inline(always)]
    pub fn remove(&mut self, id: CallId, out: &mut impl Output) -> bool {
        let Some(call) = self.calls.get_mut(id) else { return false };
        self.credits.refund(call.cost, call.nesting);
        call.drop_exposure(out);
        self.calls.remove(id);
        true
    }

    #[inline]
    pub fn shrink_if_empty(&mut self) {
        self.calls.shrink_if_empty();
    }

    /// The call that a peer names, which has to be one that it owes an answer.
    #[inline]
    fn unanswered(&mut self, id: CallId) -> Result<&mut Call, Violation> {
        self.calls.get_mut(id).filter(|call| call.held.is_none()).ok_or(Violation)
    }

    /// The call of `op`, unless its id has gone to another since.
    fn find(&mut self, op: OpId, id: CallId) -> Option<&mut Call> {
        self.calls.get_mut(id).filter(|call| call.op == op)
    }

    #[inline(always)]
    pub fn on_reply(
        &mut self,
        id: CallId,
        flags: ReplyFlags,
        payload: &[u8],
        out: &mut impl ClientOutput,
    ) -> Result<Settled, Violation> {
        if flags != ReplyFlags::default() {
            return self.on_rare_reply(id, flags, payload, out);
        }
        let Ok(call) = self.unanswered(id) else { return self.on_pong(id, out) };
        if call.is_awaited {
            out.ended(call.op, Ok(Received::copy(payload)));
        }
        Ok(Some(id))
    }

    #[inline(never)]
    fn on_rare_reply(
        &mut self,
        id: CallId,
        flags: ReplyFlags,
        payload: &[u8],
        out: &mut impl ClientOutput,
    ) -> Result<Settled, Violation> {
        let (link, call) = (self.link, self.unanswered(id)?);
        if !flags.needs_release() {
            if call.is_awaited {
                out.replied(call.op, Received::copy(payload), link, flags);
            }
            return Ok(Some(id));
        }
        let call = Some(call).filter(|call| !call.is_one_way).ok_or(Violation)?;
        call.held = Some(flags);
        match (call.op, call.is_awaited) {
            (op, false) => return Ok(self.release(op, id, out)),
            (op, true) if flags.is_large => out.large_reply(op, self.link, payload),
            (op, true) => {
                call.is_awaited = false;
                out.replied(op, Received::copy(payload), link, flags);
            }
        }
        Ok(None)
    }

    pub fn on_reply_pulled(
        &mut self,
        op: OpId,
        id: CallId,
        reply: Result<Received>,
        out: &mut impl ClientOutput,
    ) -> Settled {
        let (link, call) = (self.link, self.find(op, id)?);
        let flags = call.held.unwrap_or_default();
        let is_lease = reply.is_ok() && flags.lends;
        call.is_awaited = false;
        match reply {
            Ok(reply) => out.replied(op, reply, link, flags),
            failure => out.ended(op, failure),
        }
        if !is_lease {
            return self.release(op, id, out);
        }
        // The reply itself can go, while what it lends is still in use.
        out.send(self.link, Message::Cancel(id));
        None
    }

    pub fn on_failure(
        &mut self,
        id: CallId,
        error: &Error,
        out: &mut impl ClientOutput,
    ) -> Result<Settled, Violation> {
        let Ok(call) = self.unanswered(id) else { return self.on_pong(id, out) };
        call.end(|| Err(error.clone()), out);
        Ok(Some(id))
    }

    pub fn on_waiting(&mut self, id: CallId, resource: Option<Resource>) -> Result<(), Violation> {
        self.unanswered(id).map(|call| call.waits_for = resource)
    }

    pub fn waits_for(&self, id: CallId) -> Option<Resource> {
        self.calls.get(id)?.waits_for
    }

    /// The operation of a call that waits for its answer.
    pub fn awaited(&self, id: CallId) -> Option<OpId> {
        self.calls.get(id).filter(|call| call.is_awaited).map(|call| call.op)
    }

    pub fn is_one_way(&self, id: CallId) -> bool {
        self.calls.get(id).is_some_and(|call| call.is_one_way)
    }

    pub fn on_fetched(&mut self, id: CallId, out: &mut impl ClientOutput) -> Result<(), Violation> {
        let call = self.unanswered(id)?;
        call.drop_exposure(out);
        if call.is_one_way {
            call.end(|| Ok(Received::empty()), out);
        }
        Ok(())
    }

    pub fn release(&mut self, op: OpId, id: CallId, out: &mut impl Output) -> Settled {
        self.find(op, id)?.held?;
        out.send(self.link, Message::Release(id));
        Some(id)
    }

    pub fn withdraw(&mut self, op: OpId, id: CallId, out: &mut impl Output) -> Settled {
        let call = self.find(op, id)?;
        call.is_awaited = false;
        call.drop_exposure(out);
        if call.held.is_none() {
            out.send(self.link, Message::Cancel(id));
        }
        self.release(op, id, out)
    }

    pub fn fail_all(self, why: &Error, out: &mut impl ClientOutput) {
        for mut call in self.calls.into_values() {
            if call.is_one_way {
                tracing::warn!(%why, "a one-way call may not have run");
            }
            call.drop_exposure(out);
            call.end(|| Err(why.clone().ran(true)), out);
        }
    }

    pub fn states(&self) -> impl Iterator<Item = CallState<'_>> {
        self.calls.values().map(|&Call { op, ref rpc, began, is_one_way, is_awaited, .. }| {
            CallState { op, rpc, link: self.link, began, is_one_way, is_queued: false, is_awaited }
        })
    }
}
