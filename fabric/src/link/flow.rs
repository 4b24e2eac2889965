//! One transfer, as either of its two sides sees it.
//!
//! The side that starts a transfer has a flow that is `Ours`, and the owner of the remote memory
//! one that is `Theirs`, unless it never learns of the transfer. A flow goes through these phases:
//!
//! | flow | starts in | goes on | ends |
//! |---|---|---|---|
//! | our pull | `Read` | to `Receive` if it cannot read, and sends `Pull` | with the last byte read, or the owner's `End` |
//! | their pull | `Send` | | when its `End` is queued |
//! | our short push | `Send` | to `Sent` when its `End` is queued | with the owner's `End` |
//! | our long push | `Offered` | to `Send` on `Resume`, then as above | with the owner's `End` |
//! | their short push | `Receive` | | with the pusher's `End`, which it answers |
//! | their long push | `Read` | to `Receive` if it cannot read, and sends `Resume` | with the last byte read, or as above; it sends `End` |
//!
//! - In `Read` and `Send` this side does the work. In the other phases the flow waits for the peer,
//!   and only a frame ends it, so that the peer's frames always find their flow.
//! - A fault is final, and after it the flow touches no memory. A reader then ends at once, a sender
//!   pads its chunk and sends `End`, and a flow that waits sends `Stop` and discards what arrives.
//! - A receiver that can read its peer's memory lets the sender [stage](super::staging) the bytes. It
//!   then works in `Receive` too, while it has chunks to read.
//! - The memory is locked and its key checked for each step, and never between steps.

use std::sync::Arc;

use super::frame::{Control, FlowId};
use super::outbox::Outbox;
use super::staging::{MAX_DEPTH, Staging};
use crate::error::Fault;
use crate::memory::{DeviceKey, Intent, Locked, Push};
use crate::transport::{RemoteRead, Step, Transport};
use crate::{Domain, LinkId, Place};

/// A flow's last bytes are copied into the outbox, if there are no more than these.
const MAX_COPIED: u64 = 8 << 10;

pub(super) struct Flow {
    pub id: FlowId,
    /// The user's number for the transfer that it is, or of which it is one range.
    pub number: u64,
    /// The next byte to read or write in this side's memory.
    pub local: Place,
    pub left: u64,
    pub phase: Phase,
    /// Once set, this side touches its memory no more, and only sees the flow to its end.
    pub fault: Option<Fault>,
    /// Whether the user still expects its result.
    pub is_wanted: bool,
    /// Whether it outlasts a stall.
    pub is_patient: bool,
    /// Of their push, from the first lock on.
    push: Option<Arc<Push>>,
}

pub(super) enum Phase {
    /// Copying from the peer's memory.
    Read(RemoteRead),
    /// With the chunks that are staged, if the receiver allows that.
    Send(Option<Staging>),
    /// With the chunks that the sender has staged, while this side allows that.
    Receive(Option<RemoteRead>),
    /// A push that the owner reads by itself, unless it asks for the bytes.
    Offered,
    /// A push whose bytes are out. If it has failed, the owner may still be reading its staged chunks,
    /// which must not get another transfer's bytes meanwhile.
    Sent { _chunks: Option<Staging> },
}

/// What one step of a flow came to.
pub(super) enum FlowStatus {
    Unfinished,
    Finished,
}

impl Phase {
    pub fn read(source: Place, left: u64) -> Self {
        Self::Read(RemoteRead::new(source, left, None))
    }

    pub fn send(may_stage: bool) -> Self {
        Self::Send(may_stage.then(Staging::default))
    }
}

impl Flow {
    pub fn new(id: FlowId, local: Place, left: u64, phase: Phase) -> Self {
        let is_wanted = matches!(id, FlowId::Ours(_));
        Self {
            id,
            number: 0,
            local,
            left,
            phase,
            fault: None,
            is_wanted,
            is_patient: false,
            push: None,
        }
    }

    fn intent(&self) -> Intent {
        match self.id {
            FlowId::Ours(_) => Intent::Pull,
            FlowId::Theirs(_) => Intent::Push,
        }
    }

    pub fn has_work(&self, outbox: &Outbox) -> bool {
        match &self.phase {
            Phase::Read(read) => self.fault.is_some() || read.is_ready(),
            Phase::Send(Some(staging)) if staging.is_waiting && self.fault.is_none() => false,
            Phase::Send(_) => !outbox.has_chunk(),
            Phase::Receive(Some(staged)) => staged.left > 0 && staged.is_ready(),
            Phase::Receive(None) | Phase::Offered | Phase::Sent { .. } => false,
        }
    }

    /// Gives the flow up, and tells the peer if it is the one at work.
    pub fn fail(&mut self, fault: Fault, outbox: &mut Outbox) {
        if self.fault.is_none() {
            self.fault = Some(fault);
            match &mut self.phase {
                Phase::Receive(staged) => *staged = None,
                Phase::Offered => {}
                _ => return,
            }
            outbox.control(Control::Stop { flow: self.id });
        }
    }

    /// Fails the flow unless its destination allows it.
    pub fn check(&mut self, domain: &Domain, outbox: &mut Outbox) {
        if let Err(fault) = domain.lock(self.local, self.left, self.intent()) {
            self.fail(fault, outbox);
        }
    }

    /// Locks the rest of the destination, to write to its first piece, or fails the flow.
    pub fn lock<'a>(&mut self, domain: &'a Domain, outbox: &mut Outbox) -> Option<Locked<'a>> {
        if self.fault.is_some() {
            return None;
        }
        let target = domain.lock(self.local, self.left, self.intent());
        let target = target.and_then(|target| target.check_backed(1));
        let mut target = target.inspect_err(|fault| self.fail(*fault, outbox)).ok()?;
        if self.intent() == Intent::Push {
            target.join_push(&mut self.push);
        }
        Some(target)
    }

    /// How many bytes the sender has staged that are still to be read.
    pub fn staged_bytes(&self) -> u64 {
        if let Phase::Receive(Some(staged)) = &self.phase { staged.left } else { 0 }
    }

    /// Returns whether the frame fits. It is ignored if this side has given staging up.
    pub fn on_staged(&mut self, at: DeviceKey, len: u64) -> bool {
        match &mut self.phase {
            Phase::Receive(Some(staged)) => {
                (1..=self.left - staged.left).contains(&len) && staged.stage(at, len) <= MAX_DEPTH
            }
            phase => matches!(phase, Phase::Receive(None)),
        }
    }

    /// Goes back to where the receiver stands. Returns whether the frame fits.
    pub fn on_unstage(&mut self, left: u64) -> bool {
        let Phase::Send(staging) = &mut self.phase else { return true };
        let untaken = staging.take().map_or(0, |staging| staging.untaken_bytes());
        let Some(back) = left.checked_sub(self.left).filter(|it| *it <= untaken) else {
            return false;
        };
        (self.local.offset, self.left) = (self.local.offset - back, left);
        true
    }

    pub fn advance(&mut self, bytes: usize) {
        self.local.advance(bytes as u64);
        self.left -= bytes as u64;
    }

    /// Returns the flow's result. A push that succeeded leaves its target undamaged.
    pub fn conclude(&mut self, domain: &Domain) -> Option<Fault> {
        if let Some(push) = self.push.as_ref().filter(|_| self.fault.is_none()) {
            let target = domain.lock(self.local, 0, Intent::Push);
            self.fault = target.map(|mut target| target.end_push(push)).err();
        }
        self.fault
    }

    /// Does one bounded step. Call it only if the flow has work.
    pub fn run(
        &mut self,
        transport: &mut dyn Transport,
        link: LinkId,
        domain: &Domain,
        outbox: &mut Outbox,
    ) -> FlowStatus {
        match self.phase {
            Phase::Send(_) => self.send(domain, outbox),
            _ => self.read(transport, link, domain, outbox),
        }
    }

    fn send(&mut self, domain: &Domain, outbox: &mut Outbox) -> FlowStatus {
        self.fault = self.fault.or(outbox.take_fault(self.id));
        self.fault = self.fault.or_else(|| domain.lock(self.local, self.left, Intent::Read).err());
        if let (Phase::Send(Some(staging)), None) = (&mut self.phase, self.fault) {
            match staging.send((self.id, self.local, self.left), domain, outbox) {
                Ok(Some(len)) => return (self.advance(len as usize), FlowStatus::Unfinished).1,
                Ok(None) => {}
                Err(fault) => self.fault = Some(fault),
            }
        }
        let len = if self.fault.is_some() { 0 } else { self.left.min(outbox.next_chunk_len()) };
        let source = || domain.lock(self.local, len, Intent::Read)?.check_backed(usize::MAX);
        if len == 0 {
            outbox.control(Control::End { flow: self.id, fault: self.fault });
        } else if let Some(Ok(source)) = (self.left <= MAX_COPIED).then(source) {
            outbox.copy_chunk(self.id, &source, len as u32);
            self.advance(len as usize);
        } else {
            outbox.chunk(self.id, self.local, len as u32, len == self.left);
            self.advance(len as usize);
        }
        if len == 0 || self.left == 0 {
            match (self.id, &mut self.phase) {
                (FlowId::Ours(_), Phase::Send(staging)) => {
                    self.phase = Phase::Sent { _chunks: staging.take() }
                }
                _ => return FlowStatus::Finished,
            }
        }
        FlowStatus::Unfinished
    }

    fn read(
        &mut self,
        transport: &mut dyn Transport,
        link: LinkId,
        domain: &Domain,
        outbox: &mut Outbox,
    ) -> FlowStatus {
        // Only a frame ends a flow that receives.
        let is_staged = matches!(self.phase, Phase::Receive(_));
        let after_fault = if is_staged { FlowStatus::Unfinished } else { FlowStatus::Finished };
        let Some(mut target) = self.lock(domain, outbox) else { return after_fault };
        let (Phase::Read(read) | Phase::Receive(Some(read))) = &mut self.phase else {
            return FlowStatus::Unfinished;
        };
        // With nothing to copy, the owner still has to say whether the key is good.
        let step = if read.left == 0 {
            Step::Unavailable
        } else {
            transport.read_remote(link, read, &mut target)
        };
        match step {
            Step::Copied(bytes) => {
                if read.advance(bytes as u64) {
                    outbox.control(Control::Taken { flow: self.id });
                }
                self.advance(bytes);
                if self.left == 0 && !is_staged {
                    return FlowStatus::Finished;
                }
            }
            Step::Pending => {}
            Step::Unavailable if is_staged => {
                outbox.control(Control::Unstage { flow: self.id, left: self.left });
                self.phase = Phase::Receive(None);
            }
            Step::Unavailable => {
                let (source, left, may_stage) =
                    (read.source, self.left, transport.has_device(link));
                outbox.control(match self.id {
                    FlowId::Ours(serial) => Control::Pull { serial, source, len: left, may_stage },
                    FlowId::Theirs(serial) => Control::Resume { serial, left, may_stage },
                });
                self.phase = Phase::Receive(may_stage.then(|| RemoteRead::new(source, 0, None)));
            }
            Step::Failed(fault) => {
                self.fail(fault, outbox);
                return after_fault;
            }
        }
        FlowStatus::Unfinished
    }
}
