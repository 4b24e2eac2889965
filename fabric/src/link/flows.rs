//! All the transfers on one link: which may start, which goes next, and when they have stalled.

use std::collections::VecDeque;
use std::time::Duration;

use super::flow::{Flow, FlowStatus, Phase};
use super::frame::{Control, FlowId};
use super::outbox::{Mark, Outbox};
use super::staging::MIN_STAGED;
use super::waiting::Waiting;
use super::{Context, RangeIter};
use crate::error::Fault;
use crate::transport::Capabilities;
use crate::{Direction, Error, ErrorKind, PeerId, Time, Transfer};

/// How many transfers each side may have running on a link. It bounds what a peer can cost.
const WINDOW: usize = 64;
/// How often an owner that reads a long push says so.
const REPORT_EVERY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Flows {
    running: VecDeque<Flow>,
    waiting: Waiting,
    next_serial: u64,
    ours_running: usize,
    /// The user waits for a transfer whose clock the next poll has to start.
    has_new: bool,
    /// A peer's flow counts against its window until its `End` is out.
    unsent_ends: VecDeque<Mark>,
    /// `None` while the user waits for nothing.
    last_progress: Option<Time>,
    /// Only patient transfers are left after a stall, and nothing has moved since.
    pub has_stalled: bool,
    last_report: Time,
}

impl Flows {
    /// `peer` is that of the link, once it is open.
    pub fn submit(
        &mut self,
        transfer: Transfer,
        ranges: Option<RangeIter>,
        peer: Option<PeerId>,
    ) -> u64 {
        self.next_serial += 1;
        self.has_new = true;
        // A pull sends nothing before its first step, so it need not wait for a poll to start.
        let can_start = transfer.direction == Direction::Pull
            && Some(transfer.owner) == peer
            && self.ours_running < WINDOW
            && self.waiting.is_empty()
            && ranges.is_none();
        let number = self.next_serial;
        if can_start {
            self.start((number, number), &transfer, Phase::read(transfer.remote, transfer.len));
        } else {
            self.waiting.insert(number, transfer, ranges);
        }
        number
    }

    fn start(&mut self, (serial, number): (u64, u64), transfer: &Transfer, phase: Phase) {
        self.ours_running += 1;
        let flow = Flow::new(FlowId::Ours(serial), transfer.local, transfer.len, phase);
        let flow = self.running.push_back_mut(flow);
        (flow.number, flow.is_patient) = (number, transfer.is_patient);
    }

    pub fn cancel(&mut self, number: u64, outbox: &mut Outbox) {
        self.waiting.remove(number);
        for flow in self.running.iter_mut().filter(|flow| flow.number == number) {
            flow.is_wanted = false;
            flow.fail(Fault::Cancelled, outbox);
        }
        self.rest_if_idle();
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn has_work(&self, outbox: &Outbox) -> bool {
        let has_waiting = !self.waiting.is_empty();
        has_waiting && (self.ours_running < WINDOW || self.last_progress.is_none())
            || self.running.iter().any(|flow| flow.has_work(outbox))
    }

    pub fn expects_data(&self) -> bool {
        self.running
            .iter()
            .any(|flow| matches!(flow.phase, Phase::Receive(None)) && flow.left > 32 << 10)
    }

    pub fn find(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.running.iter_mut().find(|flow| flow.id == id)
    }

    pub fn progressed(&mut self, now: Time) {
        if std::mem::take(&mut self.has_stalled) || self.last_progress.is_some() {
            self.last_progress = Some(now);
        }
    }

    fn rest_if_idle(&mut self) {
        if self.waiting.is_empty() && !self.running.iter().any(|flow| flow.is_wanted) {
            (self.last_progress, self.has_stalled, self.has_new) = (None, false, false);
        }
    }

    pub fn stalls_at(&self, timeout: Duration) -> Time {
        self.last_progress.map_or(Time::NEVER, |last| last + timeout)
    }

    /// Ends the transfers that the user waits for, if `ends` says so of their `is_patient`.
    pub fn fail(
        &mut self,
        ends: fn(bool) -> bool,
        error: &Error,
        outbox: &mut Outbox,
        cx: &mut Context<'_>,
    ) {
        let is_ended = |flow: &&Flow| flow.is_wanted && ends(flow.is_patient);
        while let Some(number) = self.running.iter().find(is_ended).map(|flow| flow.number) {
            self.cancel(number, outbox);
            cx.report(number, Err(error.clone()));
        }
        for number in self.waiting.remove_if(|transfer| ends(transfer.is_patient)) {
            cx.report(number, Err(error.clone()));
        }
        (self.last_progress, self.has_stalled) = (None, true);
        self.rest_if_idle();
    }

    pub fn start_waiting(
        &mut self,
        peer: PeerId,
        capabilities: Capabilities,
        outbox: &mut Outbox,
        cx: &mut Context<'_>,
    ) {
        if !std::mem::take(&mut self.has_new) && self.waiting.is_empty() {
            return;
        }
        self.last_progress.get_or_insert(cx.now);
        while self.ours_running < WINDOW && !self.waiting.is_empty() {
            let Some((transfer, number, is_part)) = self.waiting.pop() else { break };
            self.next_serial += u64::from(is_part);
            let serial = if is_part { self.next_serial } else { number };
            let Transfer { direction, local, remote, owner, len, .. } = transfer;
            if owner != peer {
                let message = "the memory was revoked: its owner has restarted";
                cx.report(number, Err(Error::new(ErrorKind::Revoked, message)));
                self.cancel(number, outbox);
                continue;
            }
            let phase = match direction {
                Direction::Pull => Phase::read(remote, len),
                Direction::Push => {
                    let is_long = len > capabilities.max_eager_push;
                    let is_for_device = is_long && cx.transport.has_device(cx.link);
                    let hint = is_for_device.then(|| cx.local.domain.hint(local.key)).flatten();
                    // An offer of what can be neither read nor staged would only cost a trip.
                    let is_futile = len < MIN_STAGED && hint.is_some_and(|it| it.at.is_none());
                    let source = (is_long && !is_futile).then_some(local);
                    let hint = source.and(hint);
                    outbox.control(Control::Push { serial, target: remote, len, source, hint });
                    if source.is_some() { Phase::Offered } else { Phase::Send(None) }
                }
            };
            self.start((serial, number), &transfer, phase);
        }
    }

    /// Runs one step of the next flow that has work. Returns false if none has.
    pub fn run_next(&mut self, outbox: &mut Outbox, cx: &mut Context<'_>) -> bool {
        let Some(index) = self.running.iter().position(|flow| flow.has_work(outbox)) else {
            return false;
        };
        let flow = &mut self.running[index];
        let (before, is_reading) = (flow.left, !matches!(flow.phase, Phase::Send(_)));
        let status = flow.run(cx.transport, cx.link, &cx.local.domain, outbox);
        let moved = before - flow.left;
        cx.charge(moved as usize);
        *if is_reading { &mut cx.traffic.read_bytes } else { &mut cx.traffic.sent_bytes } += moved;
        let is_push = matches!((&flow.phase, flow.id), (Phase::Read(_), FlowId::Theirs(_)));
        if moved > 0 {
            self.progressed(cx.now);
        }
        let flow = if index == 0 { self.running.pop_front() } else { self.running.remove(index) };
        let flow = flow.expect("the index was just found");
        if matches!(status, FlowStatus::Finished) {
            self.finish(flow, outbox, cx);
            return true;
        }
        if is_push && moved > 0 && outbox.is_empty() && cx.now >= self.last_report + REPORT_EVERY {
            self.last_report = cx.now;
            outbox.control(Control::Progress);
        }
        self.running.push_back(flow);
        true
    }

    fn finish(&mut self, mut flow: Flow, outbox: &mut Outbox, cx: &mut Context<'_>) {
        let fault = flow.conclude(&cx.local.domain);
        match flow.id {
            FlowId::Ours(serial) => {
                let number = flow.number;
                self.ours_running -= 1;
                self.progressed(cx.now);
                self.rest_if_idle();
                if serial != number && fault.is_some() {
                    self.cancel(number, outbox);
                } else if serial != number && self.has_more_of(number) {
                    return;
                }
                if flow.is_wanted {
                    cx.report(number, fault.map_or(Ok(()), |fault| Err(fault.into())));
                }
            }
            FlowId::Theirs(_) => {
                // A sender's `End` went out with its last chunk.
                if !matches!(flow.phase, Phase::Send(_)) {
                    outbox.control(Control::End { flow: flow.id, fault });
                }
                self.unsent_ends.push_back(outbox.mark());
            }
        }
    }

    /// Whether other ranges of that transfer run or wait.
    fn has_more_of(&self, number: u64) -> bool {
        self.running.iter().any(|flow| flow.number == number) || self.waiting.contains(number)
    }

    /// Acts on a frame from the peer, other than the bytes after a `Data`.
    pub fn on_control(
        &mut self,
        control: Control,
        outbox: &mut Outbox,
        cx: &mut Context<'_>,
    ) -> Result<(), Error> {
        let misplaced = || Error::protocol(format_args!("{control:?} fits no transfer"));
        match control {
            Control::Pull { serial, source, len, may_stage } => {
                let phase = Phase::send(may_stage);
                self.admit(Flow::new(FlowId::Theirs(serial), source, len, phase), outbox)?;
            }
            Control::Push { serial, target, len, source, hint } => {
                if let Some((source, hint)) = source.zip(hint) {
                    cx.transport.on_hint(cx.link, source.key, hint);
                }
                let phase = source.map_or(Phase::Receive(None), |source| Phase::read(source, len));
                let mut flow = Flow::new(FlowId::Theirs(serial), target, len, phase);
                flow.check(&cx.local.domain, outbox);
                self.admit(flow, outbox)?;
            }
            Control::Resume { serial, left, may_stage } => {
                let flow = self.find(FlowId::Ours(serial));
                let flow =
                    flow.filter(|flow| matches!(flow.phase, Phase::Offered) && left <= flow.left);
                let flow = flow.ok_or_else(misplaced)?;
                flow.advance((flow.left - left) as usize);
                flow.phase = Phase::send(may_stage);
            }
            Control::Data { flow, len } => {
                let fits = |flow: &&mut Flow| {
                    matches!(flow.phase, Phase::Receive(_))
                        && u64::from(len) <= flow.left
                        && flow.staged_bytes() == 0
                };
                self.find(flow).filter(fits).ok_or_else(misplaced)?;
            }
            Control::End { flow: id, fault } => {
                let can_end = |flow: &Flow| match flow.phase {
                    Phase::Receive(_) => fault.is_some() || flow.left == 0,
                    Phase::Offered | Phase::Sent { .. } => true,
                    Phase::Read(_) | Phase::Send(_) => false,
                };
                let index = self.running.iter().position(|flow| flow.id == id && can_end(flow));
                let mut flow =
                    index.and_then(|index| self.running.remove(index)).ok_or_else(misplaced)?;
                // A pusher that was only asked to stop learns the cause now.
                flow.fault = if matches!(flow.phase, Phase::Receive(_)) {
                    flow.fault.or(fault)
                } else {
                    fault.or(flow.fault)
                };
                self.finish(flow, outbox, cx);
            }
            // The flow may have ended meanwhile.
            Control::Stop { flow } => {
                if let Some(flow) = self
                    .find(flow)
                    .filter(|flow| matches!(flow.phase, Phase::Send(_) | Phase::Read(_)))
                {
                    flow.fail(Fault::Cancelled, outbox);
                }
            }
            Control::Progress => self.progressed(cx.now),
            Control::Staged { flow, at, len } => {
                if !self.find(flow).is_some_and(|flow| flow.on_staged(at, len.into())) {
                    return Err(misplaced());
                }
            }
            // A sender that has failed ends without waiting for these two.
            Control::Taken { flow } => {
                if let Some(Flow { phase: Phase::Send(Some(staging)), .. }) = self.find(flow)
                    && staging.on_taken()
                {
                    self.progressed(cx.now);
                }
            }
            Control::Unstage { flow, left } => {
                if self.find(flow).is_some_and(|flow| !flow.on_unstage(left)) {
                    return Err(misplaced());
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, flow: Flow, outbox: &Outbox) -> Result<(), Error> {
        while self.unsent_ends.pop_front_if(|end| outbox.has_written(*end)).is_some() {}
        let theirs = self.running.len() - self.ours_running + self.unsent_ends.len();
        if theirs >= WINDOW || self.find(flow.id).is_some() {
            return Err(Error::protocol("it started too many transfers, or one twice"));
        }
        self.running.push_back(flow);
        Ok(())
    }
}
