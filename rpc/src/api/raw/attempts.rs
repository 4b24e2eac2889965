//! A call that a task looks after: one that may be repeated, opens a channel, or has a span or a hook.
//!
//! Its first attempt starts at once. Its user waits for a [`Relay`], which the task ends.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use caloris_fabric::{Printable, Time};
use futures_util::future::{Either, select};
use tracing::{Instrument, Span};

use super::{Payload, Rpc};
use crate::protocol::Admission;
use crate::shard::{
    CallRequest, ChannelEnd, Lease, Observers, Operation, Outcome, Relay, RequestState, Shard,
    Target,
};
use crate::wire::{Metadata, Options, TRACE_ID, stable_hash};
use crate::{CallEnd, Error, ErrorKind, Result, Retry, Sleep};

/// The task has this long after the deadline to say how the last attempt went.
const GRACE: Duration = Duration::from_millis(100);

/// It holds no `Peer`, which would keep the engine that holds the task open.
pub(super) struct Attempts {
    pub rpc: Rpc,
    pub arguments: Result<Payload>,
    pub metadata: Metadata,
    pub parent: Option<Arc<RequestState>>,
    pub is_one_way: bool,
    /// The call's own comes first.
    pub peers: Vec<Candidate>,
    pub retry: Retry,
    pub began: Time,
    pub deadline: Time,
}

/// A peer that the call may go to.
pub(super) struct Candidate {
    pub shard: Arc<Shard>,
    pub target: Arc<Target>,
    /// It gets these values in place of the call's.
    pub metadata: Metadata,
}

struct Attempt {
    operation: Operation,
    channel: Option<Arc<ChannelEnd>>,
    /// That of a channel's call which has ended before the task saw it open.
    answer: Option<Outcome>,
}

struct Task {
    call: Attempts,
    /// How many attempts have failed.
    failures: u32,
    /// The peer knows no metadata, and a trace id is not worth failing for.
    omits_metadata: bool,
    /// The handler of an earlier attempt may have run.
    may_have_run: bool,
    /// Why the last attempt that reached its peer has failed, as text.
    earlier_cause: Option<String>,
    observers: Option<Arc<Observers>>,
    channel: Option<Arc<ChannelEnd>>,
    has_ended: bool,
}

impl Attempts {
    /// `holder` keeps the first peer's shard alive for the user's operation.
    pub fn begin<H: AsRef<Shard>>(mut self, holder: H, admission: Admission) -> Operation<H> {
        let shard = Arc::clone(&self.peers[0].shard);
        // A one-way call that was `start`ed goes on when its handle is dropped.
        let is_detached = self.is_one_way && admission == Admission::IfRoom;
        let (operation, relay) = Relay::begin((holder, &shard), self.deadline + GRACE, is_detached);
        let Ok(relay) = relay else { return operation };
        let span = if shard.node.settings.spans { self.open_span() } else { Span::none() };
        let observers = shard.lock().incoming.observers();
        let (failures, omits_metadata, may_have_run, channel, has_ended) = Default::default();
        let mut task = Task {
            call: self,
            failures,
            omits_metadata,
            may_have_run,
            earlier_cause: None,
            observers,
            channel,
            has_ended,
        };
        let first = task.start(admission);
        // Waiting for room would lift the bound on what `start` may queue.
        let is_full =
            |why: &Error| admission == Admission::IfRoom && why.kind() == ErrorKind::Overloaded;
        let may_pass = |why: &Error| Retry::is_transient(why) && !is_full(why);
        let is_final = |why: &Error| {
            !(task.call.retry.attempts > 1 && may_pass(why) || task.can_omit_metadata(why))
        };
        if let Some(why) = first.operation.refusal().filter(is_final) {
            span.in_scope(|| task.end(Err(&why)));
            relay.finish(Outcome::of(Ok(())));
            return operation.refused(why);
        }
        shard.tasks.spawn(task.run(first, relay).instrument(span));
        operation
    }

    fn open_span(&mut self) -> Span {
        let Candidate { shard, target: peer, .. } = &self.peers[0];
        if self.metadata.get(TRACE_ID).is_none() {
            self.metadata.set(TRACE_ID, &shard.node.new_trace_id());
        }
        let (rpc, provider) = (self.rpc.name(), self.rpc.name.id.provider.0);
        let trace_id = Printable(self.metadata.get(TRACE_ID).unwrap_or_default());
        tracing::info_span!("call", rpc, provider, %peer, %trace_id)
    }
}

impl Task {
    fn peer(&self) -> &Candidate {
        &self.call.peers[self.failures as usize % self.call.peers.len()]
    }

    fn start(&mut self, admission: Admission) -> Attempt {
        let shard = Arc::clone(&self.peer().shard);
        self.try_start(admission).unwrap_or_else(|why| Attempt {
            operation: Operation::new(shard, Err(why)),
            channel: None,
            answer: None,
        })
    }

    fn try_start(&mut self, admission: Admission) -> Result<Attempt> {
        let Candidate { shard, target, metadata } = self.peer();
        let (shard, target, mut own) = (Arc::clone(shard), Arc::clone(target), metadata.clone());
        let call = &mut self.call;
        let mut arguments = call.arguments.as_mut().map_err(|why| why.clone())?.duplicate();
        let mut options = call.rpc.options;
        let metadata = if own.is_empty() {
            &call.metadata
        } else {
            own.fill_from(&call.metadata);
            &own
        };
        if !metadata.is_empty() && !self.omits_metadata {
            metadata.append_to(arguments.tail_mut())?;
            options = options.with(Options::METADATA);
        }
        let is_channel = options.has(Options::CHANNEL);
        // A channel's call outlasts its opening, so `answer_to` limits that instead.
        let attempt_timeout = call.retry.attempt_timeout.filter(|_| !is_channel);
        let request = CallRequest {
            name: &call.rpc.name,
            fingerprints: call.rpc.fingerprints,
            options,
            target: &target,
            arguments: &mut arguments,
            timeout: call.deadline.left(shard.node.now()).into_iter().chain(attempt_timeout).min(),
            parent: call.parent.as_deref(),
            is_one_way: call.is_one_way,
            admission,
        };
        if !is_channel {
            return Ok(Attempt {
                operation: Operation::call(shard, request),
                channel: None,
                answer: None,
            });
        }
        let (operation, end) = ChannelEnd::open(&shard, request)?;
        Ok(Attempt { operation, channel: Some(end), answer: None })
    }

    async fn run(mut self, mut attempt: Attempt, mut relay: Relay) {
        let outcome = match select(&mut relay.abandoned, pin!(self.repeat(&mut attempt))).await {
            Either::Left(_) => None,
            Either::Right((outcome, _)) => Some(outcome),
        };
        let outcome = outcome.unwrap_or_else(|| Outcome::of(Err(self.why_abandoned())));
        let Some(end) = attempt.channel.take().filter(|_| outcome.value.is_ok()) else {
            drop(attempt);
            return relay.finish(self.conclude(outcome));
        };
        self.channel = Some(Arc::clone(&end));
        let ends = Box::new(super::channel::Ends::new(&end));
        let mut opened = Outcome::of(Ok(()));
        opened.extras.get_or_insert_default().channel = Some(ends);
        relay.finish(opened);
        let outcome = poll_fn(|cx| match attempt.operation.poll(cx) {
            answer if answer.is_ready() => answer,
            _ => end.poll_unused(cx).map(|()| Outcome::of(Err(Error::cancelled().ran(true)))),
        });
        let mut outcome = if let Some(answer) = attempt.answer { answer } else { outcome.await };
        outcome.extras.iter_mut().for_each(|extras| drop(Lease::take(extras, &end.shard)));
        let _ = end.finish(self.conclude(outcome).value.map(drop));
    }

    /// Goes on until an attempt succeeds, or opens its channel, or no more are allowed.
    async fn repeat(&mut self, attempt: &mut Attempt) -> Outcome {
        loop {
            let outcome = self.answer_to(attempt).await;
            let Err(why) = &outcome.value else { return outcome };
            if self.can_omit_metadata(why) {
                self.omits_metadata = true;
            } else if self.pause_after(why).await {
                tracing::debug!(rpc = self.call.rpc.name(), %why, "a call is made again");
                self.may_have_run |= why.may_have_run();
                if why.kind() != ErrorKind::Unreachable {
                    self.earlier_cause = Some(format!("{}: {why}", self.peer().target));
                }
                (self.failures, self.omits_metadata) = (self.failures + 1, false);
            } else {
                return outcome;
            }
            *attempt = self.start(Admission::Wait);
        }
    }

    fn why_abandoned(&self) -> Error {
        let is_closing = self.peer().shard.node.lifecycle.is_closing();
        if is_closing { Error::shut_down() } else { Error::cancelled() }.ran(true)
    }

    fn can_omit_metadata(&self, why: &Error) -> bool {
        why.kind() == ErrorKind::Unsupported
            && !self.omits_metadata
            && self.peer().metadata.is_empty()
            && self.call.metadata.has_only_trace_id()
    }

    async fn answer_to(&self, Attempt { operation, channel, answer }: &mut Attempt) -> Outcome {
        let shard = &self.peer().shard;
        let limit = self.call.retry.attempt_timeout.filter(|_| channel.is_some());
        let mut timer = limit.map(|limit| Sleep::until(shard, shard.node.now() + limit, None));
        let mut outcome = poll_fn(|cx| {
            if timer.take_if(|timer| pin!(timer).poll(cx).is_ready()).is_some() {
                operation.time_out();
            }
            let Some(end) = channel else { return operation.poll(cx) };
            // What a channel has brought is read even if its call has ended since.
            if answer.is_none()
                && let Poll::Ready(ended) = operation.poll(cx)
            {
                *answer = Some(ended);
            }
            match end.poll_opened(cx) {
                Poll::Ready(()) => Poll::Ready(Outcome::of(Ok(()))),
                Poll::Pending => {
                    answer.take().map_or(Poll::Pending, |it| Poll::Ready(unopened(it)))
                }
            }
        })
        .await;
        // Memory that the reply lends is released through the shard of this attempt, not of the first.
        if let Some(extras) = &mut outcome.extras {
            extras.lease = Lease::take(extras, shard);
        }
        outcome
    }

    /// Returns whether there is to be another attempt.
    async fn pause_after(&self, why: &Error) -> bool {
        let (Attempts { rpc, retry, peers, parent, deadline, .. }, next) =
            (&self.call, self.failures + 1);
        let is_safe = !why.may_have_run() || rpc.is_idempotent;
        if !is_safe || !Retry::is_transient(why) || next >= retry.attempts {
            return false;
        }
        let (shard, count) = (&peers[0].shard, peers.len() as u32);
        let now = shard.node.now();
        let random =
            stable_hash(&(now.as_nanos() ^ shard.node.domain.id().to_bits()).to_be_bytes());
        let end = match next % count {
            0 => now + retry.pause(next / count - 1, random as u8),
            _ => now,
        };
        end < *deadline && Sleep::until(shard, end, parent.as_deref()).await.is_ok()
    }

    /// Names the call in its error, and tells the hooks.
    fn conclude(&mut self, Outcome { value, extras }: Outcome) -> Outcome {
        let value = value.map_err(|why| {
            let may_have_run = self.may_have_run || why.may_have_run();
            // That the last peer is down says less than what an earlier one has answered.
            let cause =
                self.earlier_cause.as_ref().filter(|_| why.kind() == ErrorKind::Unreachable);
            let why = match (self.failures + 1, cause) {
                (1, _) => why,
                (number, None) => why.during(format_args!("attempt {number}")),
                (number, Some(it)) => why.during(format_args!("attempt {number}, after [{it}]")),
            };
            why.ran(may_have_run).in_call(&self.call.rpc.name, &self.peer().target)
        });
        self.end(value.as_ref().map(|reply| reply.len()));
        Outcome { value, extras }
    }

    /// `outcome` is the length of the reply.
    fn end(&mut self, outcome: Result<usize, &Error>) {
        self.has_ended = true;
        let Attempts { rpc, metadata, began, arguments, peers, .. } = &self.call;
        let (shard, error) = (&peers[0].shard, outcome.err());
        tracing::debug!(error = error.map(tracing::field::display), "a call has ended");
        if shard.node.settings.call_statistics {
            let sent = arguments.as_ref().map_or(0, Payload::len);
            shard.lock().outgoing.count(&rpc.name, *began, sent, outcome.ok());
        }
        let Some(observers) = &self.observers else { return };
        observers.report(&CallEnd {
            rpc: rpc.name(),
            provider: rpc.name.id.provider,
            peer: self.peer().target.label(),
            is_incoming: false,
            duration: shard.node.now() - *began,
            error,
            metadata,
        });
    }
}

/// A call that was to open a channel has been answered first.
fn unopened(Outcome { value, extras }: Outcome) -> Outcome {
    let why = || Error::new(ErrorKind::Protocol, "the peer has opened no channel").ran(true);
    Outcome { value: value.and_then(|_| Err(why())), extras }
}

/// A task is dropped unfinished only when its engine closes.
impl Drop for Task {
    fn drop(&mut self) {
        if !self.has_ended {
            let why = self.conclude(Outcome::of(Err(Error::shut_down().ran(true)))).value.map(drop);
            self.channel.iter().for_each(|end| drop(end.finish(why.clone())));
        }
    }
}
