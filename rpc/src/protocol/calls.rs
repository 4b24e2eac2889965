//! The caller's side: waiting for credit, sending, and hearing the reply.

use std::collections::BTreeMap;

use caloris_fabric::{LinkId, Time};

use super::links::LinkState;
use super::operations::Activity;
use super::{CallId, Core, Message, OpId, ReplyFlags, RequestHeader, Serial, Target, Ticket};
use crate::codec::Encoded;
use crate::{Error, ErrorKind, InFlightKind, Result};

pub(crate) struct NewCall<'a> {
    pub rpc: &'static str,
    pub target: &'a Target,
    /// Its `call` and `time_left` are filled in when it is sent.
    pub header: RequestHeader,
    pub payload: &'a [u8],
    /// The length of the arguments, which a large call's payload only describes.
    pub size: usize,
    pub deadline: Time,
    pub parent: Option<&'a Ticket>,
    pub admission: Admission,
}

/// What to do when the peer's window is full.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    /// Queue it. A caller that waits for each call bounds the queue by itself.
    Wait,
    /// Queue it if there is room in the engine's queue.
    IfRoom,
}

pub(super) struct CallState {
    pub rpc: &'static str,
    pub link: LinkId,
    cost: usize,
    stage: Stage,
    /// Its key in its link's `sent`, once it is that.
    key: u32,
    pub is_one_way: bool,
    pub outlives_handle: bool,
    /// Large arguments, exposed until the server has pulled them.
    arguments: Option<Box<dyn Send>>,
}

enum Stage {
    Queued(Box<Queued>),
    Sent,
    /// The server keeps something for this call until it is released.
    Answered {
        lends: bool,
    },
}

struct Queued {
    header: RequestHeader,
    payload: Vec<u8>,
    size: usize,
    deadline: Time,
}

impl CallState {
    #[inline]
    pub fn is_lease(&self) -> bool {
        matches!(self.stage, Stage::Answered { lends: true })
    }

    pub fn kind(&self, is_pending: bool) -> InFlightKind {
        match self.stage {
            Stage::Queued(_) => InFlightKind::QueuedCall,
            _ if is_pending => InFlightKind::Call,
            _ => InFlightKind::EndedCall,
        }
    }
}

impl Queued {
    fn weight(&self) -> usize {
        self.size + size_of::<Self>() + size_of::<super::Op>()
    }
}

impl LinkState {
    /// Whether a request may be sent now. An error means that it never will be.
    #[inline(always)]
    fn admits(&self, header: &RequestHeader, cost: usize, size: usize) -> Result<bool> {
        let Some((_, limits)) = self.peer.as_ref().filter(|_| !self.is_suspect) else {
            return Ok(false);
        };
        if size > limits.max_value {
            let limit = limits.max_value;
            let message =
                format!("arguments of {size} bytes are over the peer's `max_value_bytes`, {limit}");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        match self.spent + cost <= limits.credit(header.is_nested) {
            // Waiting could deadlock: the calls that fill the window may be waiting for this one.
            false if header.is_nested => Err(Error::new(
                ErrorKind::Overloaded,
                "the peer's reserve for calls made by handlers is used up",
            )),
            fits => Ok(fits),
        }
    }
}

impl Core {
    /// Takes the exposure of large `arguments` only if it succeeds.
    #[inline(always)]
    pub fn begin_call(
        &mut self,
        call: NewCall<'_>,
        arguments: &mut Option<Box<dyn Send>>,
        now: Time,
    ) -> Result<OpId> {
        let NewCall { rpc, target, header, payload, size, deadline, parent, admission } = call;
        self.may_begin(parent, deadline, now)?;
        let link = self.link_for(target, now)?;
        let (cost, state) =
            (header.cost(payload), self.links.get(link).expect("a usable link has a state"));
        let stage = if state.admits(&header, cost, size)?
            && (state.queue.is_empty() || header.is_nested)
        {
            Stage::Sent
        } else {
            self.enqueue(Queued { header, payload: payload.to_vec(), size, deadline }, admission)?
        };
        let (is_sent, is_one_way) = (matches!(stage, Stage::Sent), header.is_one_way);
        let outlives_handle = is_one_way && admission == Admission::IfRoom;
        let state = CallState {
            rpc,
            link,
            cost,
            stage,
            key: 0,
            is_one_way,
            outlives_handle,
            arguments: arguments.take(),
        };
        // A one-way call has no caller who could lose interest.
        let id = self.begin(Activity::Call(state), deadline, parent.filter(|_| !is_one_way), now);
        if is_sent {
            self.transmit(
                id.index,
                link,
                RequestHeader { time_left: deadline.left(now), ..header },
                payload,
            );
        } else if let Some(state) = self.links.get_mut(link) {
            state.queue.insert(id.serial, id);
        }
        Ok(id)
    }

    #[inline(never)]
    fn enqueue(&mut self, queued: Queued, admission: Admission) -> Result<Stage> {
        let total = self.queued_bytes + queued.weight();
        if admission == Admission::IfRoom && self.queued_bytes > 0 && total > self.max_queued_bytes
        {
            let message = "the calls that wait for room fill `max_queued_bytes`; use `wait` or `.await` to wait too";
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        self.queued_bytes = total;
        Ok(Stage::Queued(Box::new(queued)))
    }

    #[inline(always)]
    fn transmit(&mut self, index: usize, link: LinkId, header: RequestHeader, payload: &[u8]) {
        if let (Some(state), Activity::Call(call)) =
            (self.links.get_mut(link), &mut self.ops[index].activity)
        {
            state.spent += call.cost;
            call.key = state.sent.insert(index) as u32;
        }
        self.sent_calls += 1;
        self.wake_by(self.next_checkup);
        self.send(
            link,
            Message::Request(RequestHeader { call: CallId(index as u32), ..header }, payload),
        );
        if header.is_one_way && !header.is_large {
            self.complete(index, Ok(Encoded::default()));
        }
    }

    #[inline]
    fn call_state(&mut self, index: usize) -> Option<&mut CallState> {
        match &mut self.ops.get_mut(index)?.activity {
            Activity::Call(state) => Some(state),
            _ => None,
        }
    }

    /// Sends a queued call or fails it, and returns false if it has to go on waiting.
    fn try_queued(&mut self, id: OpId, now: Time) -> bool {
        let Activity::Call(call) = &mut self.ops[id.index].activity else { return true };
        let (Stage::Queued(queued), Some(state)) = (&call.stage, self.links.get_mut(call.link))
        else {
            return true;
        };
        match state.admits(&queued.header, call.cost, queued.size) {
            Ok(false) => return false,
            Ok(true) if queued.deadline <= now => self.abort(id.index, Error::timed_out()),
            Ok(true) => {
                state.queue.remove(&id.serial);
                let link = call.link;
                if let Stage::Queued(queued) = std::mem::replace(&mut call.stage, Stage::Sent) {
                    self.queued_bytes -= queued.weight();
                    let header =
                        RequestHeader { time_left: queued.deadline.left(now), ..queued.header };
                    self.transmit(id.index, link, header, &queued.payload);
                }
            }
            Err(error) => self.abort(id.index, error),
        }
        true
    }

    pub(super) fn requeue(&mut self, link: LinkId, mut calls: BTreeMap<Serial, OpId>) {
        calls.retain(|_, id| self.is_pending(*id));
        for id in calls.values() {
            self.call_state(id.index).into_iter().for_each(|call| call.link = link);
        }
        self.links.get_mut(link).into_iter().for_each(|state| state.queue.append(&mut calls));
        self.review_queue(link);
    }

    /// Every call gets a try, since a nested one must not wait behind the others.
    pub(super) fn send_queued_on_opening(&mut self, link: LinkId, now: Time) {
        let queue =
            self.links.get(link).into_iter().flat_map(|state| state.queue.values().copied());
        for id in queue.collect::<Vec<_>>() {
            self.try_queued(id, now);
        }
    }

    /// The server is done with a call, so its credit is back. The next poll spends it.
    #[inline(always)]
    fn settle(&mut self, index: usize) {
        let Activity::Call(call) =
            std::mem::replace(&mut self.ops[index].activity, Activity::Nothing)
        else {
            return;
        };
        self.sent_calls -= 1;
        if let Some(arguments) = call.arguments {
            self.later.garbage.push(arguments);
        }
        if let Some(state) = self.links.get_mut(call.link) {
            state.spent -= call.cost;
            state.sent.remove(call.key as usize);
            if !state.queue.is_empty() {
                self.review_queue(call.link);
            }
        }
    }

    fn review_queue(&mut self, link: LinkId) {
        if self.refilled.last() != Some(&link) {
            self.refilled.push(link);
            self.wake_sleepers();
        }
    }

    #[inline]
    pub(super) fn send_queued(&mut self, now: Time) {
        while let Some(link) = self.refilled.pop() {
            while let Some((_, &next)) =
                self.links.get(link).and_then(|state| state.queue.first_key_value())
            {
                if !self.try_queued(next, now) {
                    break;
                }
            }
        }
    }

    /// The call that a peer names, if it is one that was sent to that peer.
    #[inline]
    fn sent_call(&mut self, link: LinkId, call: CallId) -> Option<&mut CallState> {
        self.call_state(call.0 as usize)
            .filter(|state| state.link == link && matches!(state.stage, Stage::Sent))
    }

    #[inline(always)]
    pub(super) fn hear_reply(
        &mut self,
        link: LinkId,
        call: CallId,
        flags: ReplyFlags,
        payload: &[u8],
    ) -> Option<()> {
        let index = call.0 as usize;
        let state = self
            .sent_call(link, call)
            .filter(|state| !(state.is_one_way && flags.needs_release()))?;
        if flags.needs_release() {
            state.stage = Stage::Answered { lends: flags.lends };
        } else {
            self.settle(index);
        }
        let op = &self.ops[index];
        if !op.is_pending() {
            self.release_reply(index);
            self.free_if_unneeded(index);
        } else if flags.is_large {
            self.queue_fetch(OpId { index, serial: op.serial }, payload);
        } else {
            let reply = self.spares.copy(payload);
            self.complete(index, Ok(reply));
        }
        Some(())
    }

    pub(super) fn hear_failure(&mut self, link: LinkId, call: CallId, error: Error) -> Option<()> {
        if self.sent_call(link, call)?.is_one_way {
            let peer = self.endpoint.peer(link).map(|peer| peer.label.as_str());
            tracing::warn!(peer, %error, "a one-way call failed");
        }
        self.settle(call.0 as usize);
        self.complete(call.0 as usize, Err(error));
        Some(())
    }

    pub(super) fn hear_fetched(&mut self, link: LinkId, call: CallId) -> Option<()> {
        let state = self.sent_call(link, call)?;
        let (arguments, is_one_way) = (state.arguments.take(), state.is_one_way);
        self.later.garbage.extend(arguments);
        if is_one_way {
            self.complete(call.0 as usize, Ok(Encoded::default()));
        }
        Some(())
    }

    /// Tells the server that a large reply has been pulled, while what it lends is still in use.
    pub(super) fn release_large_reply(&mut self, index: usize) {
        if let Some(&mut CallState { link, .. }) = self.call_state(index) {
            self.send(link, Message::Cancel(CallId(index as u32)));
        }
    }

    /// Tells the server that it need keep nothing more for the call, if it does.
    pub(super) fn release_reply(&mut self, index: usize) {
        if let Some(&mut CallState { link, stage: Stage::Answered { .. }, .. }) =
            self.call_state(index)
        {
            self.send(link, Message::Release(CallId(index as u32)));
            self.settle(index);
        }
    }

    /// Stops the work for a call that is given up, and returns whether its handler may have run.
    pub(super) fn withdraw_call(&mut self, index: usize) -> bool {
        let serial = self.ops[index].serial;
        let Some(call) = self.call_state(index) else { return false };
        let (link, arguments) = (call.link, call.arguments.take());
        let may_have_run = match &call.stage {
            Stage::Queued(queued) => {
                self.queued_bytes -= queued.weight();
                self.links.get_mut(link).map(|state| state.queue.remove(&serial));
                // A smaller call behind it may fit.
                self.review_queue(link);
                self.ops[index].activity = Activity::Nothing;
                false
            }
            Stage::Sent => {
                self.send(link, Message::Cancel(CallId(index as u32)));
                true
            }
            Stage::Answered { .. } => {
                self.release_reply(index);
                true
            }
        };
        self.later.garbage.extend(arguments);
        may_have_run
    }

    /// Ends the calls on a link that has been removed.
    pub(super) fn fail_calls(&mut self, state: &LinkState, why: &Error) {
        for id in state.queue.values() {
            self.abort(id.index, why.clone());
        }
        for (_, &index) in &state.sent {
            if self.call_state(index).is_some_and(|call| call.is_one_way) {
                tracing::warn!(%why, "a one-way call may not have run");
            }
            self.settle(index);
            self.complete(index, Err(why.clone().ran(true)));
        }
    }
}
