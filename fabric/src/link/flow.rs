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
//! - The memory is locked and its key checked for each step, and never between steps.

use super::frame::{Control, FlowId};
use super::outbox::Outbox;
use crate::error::Fault;
use crate::memory::{Intent, Locked};
use crate::transport::{Cursor, RemoteRead, Step, Transport};
use crate::{Domain, LinkId, Place};

pub(super) struct Flow {
    pub id: FlowId,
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
    has_written: bool,
}

pub(super) enum Phase {
    /// Copying from the peer's memory.
    Read(RemoteRead),
    Send,
    Receive,
    /// A push that the owner reads by itself, unless it asks for the bytes.
    Offered,
    /// A push whose bytes are out.
    Sent,
}

/// What one step of a flow came to.
pub(super) enum FlowStatus {
    Unfinished,
    Finished,
}

impl Phase {
    pub fn read(source: Place, left: u64) -> Self {
        Self::Read(RemoteRead::new(source, left, Cursor::Start))
    }
}

impl Flow {
    pub fn new(id: FlowId, local: Place, left: u64, phase: Phase) -> Self {
        let is_wanted = matches!(id, FlowId::Ours(_));
        Self {
            id,
            local,
            left,
            phase,
            fault: None,
            is_wanted,
            is_patient: false,
            has_written: false,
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
            Phase::Read(RemoteRead { cursor: Cursor::Device(result), .. }) => {
                self.fault.is_some() || result.get().is_some()
            }
            Phase::Read(_) => true,
            Phase::Send => !outbox.has_chunk(),
            Phase::Receive | Phase::Offered | Phase::Sent => false,
        }
    }

    /// Gives the flow up, and tells the peer if it is the one at work.
    pub fn fail(&mut self, fault: Fault, outbox: &mut Outbox) {
        if self.fault.is_none() {
            self.fault = Some(fault);
            if matches!(self.phase, Phase::Receive | Phase::Offered) {
                outbox.control(Control::Stop { flow: self.id });
            }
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
        domain
            .lock(self.local, self.left, self.intent())
            .and_then(|target| target.check_backed(1))
            .inspect_err(|fault| self.fail(*fault, outbox))
            .ok()
    }

    /// Call before letting go of a lock under which something may have been written.
    pub fn note_writes(&mut self, target: &mut Locked<'_>) {
        if !self.has_written
            && target.offset() != self.local.offset
            && self.intent() == Intent::Push
        {
            self.has_written = true;
            target.begin_push();
        }
    }

    pub fn advance(&mut self, bytes: usize) {
        self.local.advance(bytes as u64);
        self.left -= bytes as u64;
    }

    /// Returns the flow's result. A push that succeeded leaves its target undamaged.
    pub fn conclude(&mut self, domain: &Domain) -> Option<Fault> {
        if self.has_written && self.fault.is_none() {
            self.fault =
                domain.lock(self.local, 0, Intent::Push).map(|mut target| target.end_push()).err();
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
            Phase::Send => self.send(domain, outbox),
            _ => self.read(transport, link, domain, outbox),
        }
    }

    fn send(&mut self, domain: &Domain, outbox: &mut Outbox) -> FlowStatus {
        self.fault = self.fault.or(outbox.take_fault(self.id));
        self.fault = self.fault.or_else(|| domain.lock(self.local, self.left, Intent::Read).err());
        let len = if self.fault.is_some() { 0 } else { self.left.min(outbox.next_chunk_len()) };
        if len == 0 {
            outbox.control(Control::End { flow: self.id, fault: self.fault });
        } else {
            outbox.chunk(self.id, self.local, len as u32, len == self.left);
            self.advance(len as usize);
        }
        if len == 0 || self.left == 0 {
            match self.id {
                FlowId::Ours(_) => self.phase = Phase::Sent,
                FlowId::Theirs(_) => return FlowStatus::Finished,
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
        let Some(mut target) = self.lock(domain, outbox) else { return FlowStatus::Finished };
        let Phase::Read(read) = &mut self.phase else { return FlowStatus::Unfinished };
        // With nothing to copy, the owner still has to say whether the key is good.
        let step = if read.left == 0 {
            Step::Unavailable
        } else {
            transport.read_remote(link, read, &mut target)
        };
        if let Step::Copied(bytes) = step {
            read.source.advance(bytes as u64);
            read.left -= bytes as u64;
        }
        let source = read.source;
        self.note_writes(&mut target);
        match step {
            Step::Copied(bytes) => {
                self.advance(bytes);
                if self.left == 0 { FlowStatus::Finished } else { FlowStatus::Unfinished }
            }
            Step::Pending => FlowStatus::Unfinished,
            Step::Unavailable => {
                outbox.control(match self.id {
                    FlowId::Ours(serial) => Control::Pull { serial, source, len: self.left },
                    FlowId::Theirs(serial) => Control::Resume { serial, left: self.left },
                });
                self.phase = Phase::Receive;
                FlowStatus::Unfinished
            }
            Step::Failed(fault) => {
                self.fault = Some(fault);
                FlowStatus::Finished
            }
        }
    }
}
