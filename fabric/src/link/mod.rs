//! The protocol of one connection, the same on every back end.

mod flow;
mod flows;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod greeting;
mod key;
mod open;
mod outbox;
mod receive;
mod transfer;

use std::sync::Arc;

pub use self::frame::MAX_MESSAGE;
pub use self::greeting::{Credentials, PeerInfo};
pub(crate) use self::greeting::{Greeting, MAX_HELLO, Role};
pub use self::key::SharedKey;
pub(crate) use self::receive::ROOM_TO_READ;
pub use self::transfer::{Direction, Traffic, Transfer};

use self::flows::Flows;
use self::open::Expected;
use self::outbox::{Mark, Outbox};
use self::receive::Inbox;
use crate::address::Route;
use crate::transport::{Habits, Kind, Origin, Transport};
use crate::{Domain, Error, ErrorKind, Event, Events, LinkId, Settings, Time, TransferId};

pub(crate) struct Link {
    pub kind: Kind,
    pub habits: Habits,
    role: Role,
    origin: Origin,
    /// If it is not open by then, it fails or goes on to its next route.
    pub greet_by: Time,
    stage: Stage,
    /// The routes to try if this one fails, last first.
    pub untried: Vec<Route>,
    inbox: Inbox,
    outbox: Outbox,
    flows: Flows,
    /// The user wants to hear when this is written.
    drain_mark: Option<Mark>,
    /// Reported only when nothing is left to read.
    write_error: Option<Error>,
    /// The user has closed the link.
    verdict: Option<Error>,
}

enum Stage {
    Preamble(Box<Expected>),
    Greeting(Box<Expected>),
    Open(Arc<PeerInfo>),
}

/// What a link borrows from its endpoint for one turn.
pub(crate) struct Context<'a> {
    pub link: LinkId,
    pub now: Time,
    pub transport: &'a mut dyn Transport,
    pub domain: &'a Domain,
    pub settings: &'a Settings,
    pub greeting: &'a Greeting,
    pub open_links: usize,
    pub events: &'a mut Events,
    pub traffic: &'a mut Traffic,
    /// How many more bytes this poll may copy.
    pub budget: &'a mut usize,
}

impl Context<'_> {
    #[inline]
    pub fn has_budget(&self) -> bool {
        *self.budget > 0 && self.events.has_room()
    }

    /// Even a tiny step costs something.
    #[inline]
    fn charge(&mut self, bytes: usize) {
        *self.budget = self.budget.saturating_sub(bytes.max(4 << 10));
    }

    fn report(&mut self, serial: u64, result: Result<(), Error>) {
        self.events.push_transferred(TransferId { link: self.link, serial }, result);
    }
}

impl Link {
    #[inline]
    pub fn peer(&self) -> Option<&Arc<PeerInfo>> {
        match &self.stage {
            Stage::Open(peer) => Some(peer),
            _ => None,
        }
    }

    pub fn label(&self) -> &str {
        self.peer().map_or(&self.origin.label, |peer| &peer.label)
    }

    pub fn is_doomed(&self) -> bool {
        self.verdict.is_some() || self.write_error.is_some()
    }

    #[inline(always)]
    pub fn queue(&mut self, parts: &[&[u8]], len: usize) {
        if !self.flows.is_empty() {
            self.outbox.make_way_for_messages();
        }
        self.outbox.message(parts, len);
    }

    #[inline]
    pub fn backlog(&self) -> usize {
        self.outbox.backlog()
    }

    #[inline]
    pub fn is_writing(&self) -> bool {
        !self.outbox.is_empty()
    }

    pub fn has_transfers(&self) -> bool {
        !self.flows.is_empty()
    }

    pub fn has_stalled(&self) -> bool {
        self.flows.has_stalled
    }

    pub fn watch_drain(&mut self) {
        self.drain_mark.get_or_insert(self.outbox.mark());
    }

    pub fn submit(&mut self, transfer: Transfer) -> u64 {
        self.flows.submit(transfer)
    }

    pub fn cancel(&mut self, serial: u64) {
        self.flows.cancel(serial, &mut self.outbox);
    }

    pub fn condemn(&mut self, why: Error) {
        self.verdict.get_or_insert(why);
        self.untried.clear();
    }

    /// Whether [`Link::serve`] would do something even if the peer did nothing.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.is_doomed()
            || self.drain_mark.is_some_and(|mark| self.outbox.has_written(mark))
            || self.peer().is_some() && self.flows.has_work(&self.outbox)
    }

    #[inline]
    pub fn deadline(&self, settings: &Settings) -> Time {
        match self.stage {
            Stage::Open(_) => self.flows.stalls_at(settings.stall_timeout),
            _ => self.greet_by,
        }
    }

    pub fn slim(&mut self) {
        self.inbox.slim();
        self.outbox.slim();
    }

    /// Returns whether anything was written.
    #[inline(always)]
    pub fn flush(&mut self, transport: &mut dyn Transport, link: LinkId, domain: &Domain) -> bool {
        if self.outbox.is_empty() || self.write_error.is_some() {
            return false;
        }
        self.outbox
            .flush(transport, link, domain)
            .map_err(|error| self.write_error = Some(error))
            .is_ok_and(|bytes| bytes > 0)
    }

    /// Does a bounded amount of work, and returns whether there was any. An error ends the link.
    #[inline]
    pub fn serve(&mut self, cx: &mut Context<'_>) -> Result<bool, Error> {
        if let Some(verdict) = self.verdict.take() {
            return Err(verdict);
        }
        let mut worked = self.transmit(cx);
        let (could_read, events) = (cx.has_budget(), cx.events.len());
        let heard = self.receive(cx).map_err(|error| self.write_error.take().unwrap_or(error))?;
        if heard {
            // What was heard is handed over before anything more is copied.
            if cx.events.len() == events {
                self.transmit(cx);
            } else {
                self.flush(cx.transport, cx.link, cx.domain);
            }
            worked = true;
        } else if let Some(error) = self.write_error.take_if(|_| could_read) {
            return Err(error);
        }
        if self.drain_mark.take_if(|mark| self.outbox.has_written(*mark)).is_some() {
            cx.events.push(Event::Drained(cx.link));
        }
        if could_read && cx.now >= self.deadline(cx.settings) {
            self.time_out(cx)?;
        }
        Ok(worked)
    }

    #[inline(always)]
    fn transmit(&mut self, cx: &mut Context<'_>) -> bool {
        !(self.flows.is_empty() && self.outbox.is_empty()) && self.advance_and_flush(cx)
    }

    fn advance_and_flush(&mut self, cx: &mut Context<'_>) -> bool {
        let mut worked = false;
        if let (false, Stage::Open(peer)) = (self.flows.is_empty(), &self.stage) {
            self.flows.start_waiting(peer.id, self.habits, &mut self.outbox, cx);
            // Half of the budget is left for reading, so that a long transfer delays no message.
            let floor = *cx.budget / 2;
            loop {
                if self.outbox.has_chunk() {
                    worked |= self.flush(cx.transport, cx.link, cx.domain);
                }
                if *cx.budget <= floor || !self.flows.turn(&mut self.outbox, cx) {
                    break;
                }
                worked = true;
            }
            *cx.budget = floor.max(*cx.budget);
        }
        self.flush(cx.transport, cx.link, cx.domain) | worked
    }

    #[cold]
    fn time_out(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        if self.peer().is_none() {
            let message =
                format_args!("no greeting came within {:?}", cx.settings.greeting_timeout);
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        let message = format!("the transfer made no progress for {:?}", cx.settings.stall_timeout);
        let error = Error::new(ErrorKind::Stalled, message);
        self.flows.fail(|is_patient| !is_patient, &error, &mut self.outbox, cx);
        Ok(())
    }

    /// Reports the link's end, and that of its transfers.
    pub fn end(mut self, error: Error, cx: &mut Context<'_>) {
        let error = match (error.kind(), self.peer()) {
            (ErrorKind::PeerLost | ErrorKind::Forgotten, None) => {
                error.recast(ErrorKind::Unreachable, "cannot connect")
            }
            _ => error,
        };
        self.flows.fail(|_| true, &error, &mut self.outbox, cx);
        if self.peer().is_some() || self.role == Role::Dialler {
            cx.events.push_closed(cx.link, error);
        } else {
            match (self.label(), error.kind()) {
                (peer, ErrorKind::Exhausted) => {
                    tracing::warn!(peer, %error, "a peer was turned away")
                }
                (peer, _) => {
                    tracing::info!(peer, %error, "a connection was dropped before it opened")
                }
            }
        }
    }
}
