//! The protocol of one connection, the same on every back end.
//!
//! A link starts as `Opening`, where its [`Handshake`] takes the peer's bytes. If that admits the
//! peer, the link is `Open` for the rest of its life, and carries messages and the frames of
//! transfers, each of which is a [`flow`].
//!
//! It ends, in either state, when [`Link::poll`] fails: because the stream has ended or broken the protocol, the
//! handshake took too long, or the user closed it. A failed write ends it only once nothing is left
//! to read, so that the peer's last messages or its refusal are not lost.
//!
//! - Before `Open` no message is sent or accepted, and transfers only wait.
//! - `Opened` is a link's first event and `Closed` its last, after the ends of its transfers. An
//!   accepted link that never opens has no events.
//! - A link counts against `max_peers` exactly while it is `Open`.
//! - While it [has only messages](Link::has_only_messages), it has no work of its own and no
//!   deadline, and both directions stand between two frames. So the endpoint may move messages past it.

mod events;
mod flow;
mod flows;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod greeting;
mod handshake;
mod outbox;
mod proof;
mod receive;
mod staging;
mod transfer;
mod waiting;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub use self::events::{Event, Events};
pub use self::frame::MAX_MESSAGE;
pub(crate) use self::frame::message_header;
pub use self::greeting::PeerInfo;
pub(crate) use self::greeting::{Greeting, MAX_HELLO, Role};
pub(crate) use self::handshake::Handshake;
pub use self::transfer::{Direction, RangeIter, Traffic, Transfer};

use self::flows::Flows;
pub(crate) use self::outbox::Mark;
use self::outbox::Outbox;
use self::receive::Inbox;
use crate::address::Route;
use crate::transport::{Capabilities, Kind, Transport};
use crate::{Domain, Error, ErrorKind, LinkId, Settings, Time, TransferId};

/// Copying a message of up to this length costs less than having the kernel gather its parts.
const MAX_COPIED: usize = 512;

pub(crate) struct Link {
    pub kind: Kind,
    pub capabilities: Capabilities,
    state: State,
    inbox: Inbox,
    outbox: Outbox,
    flows: Flows,
    /// The user wants to hear when this is written.
    drain_mark: Option<Mark>,
    /// Its peer reads library buffers with a plain copy.
    maps_arenas: bool,
    /// Reported only when nothing is left to read.
    write_error: Option<Error>,
    /// The user has closed the link.
    close_reason: Option<Error>,
}

enum State {
    Opening(Box<Handshake>),
    Open(Arc<PeerInfo>),
}

/// This side of every link. The shards of an endpoint each have a clone.
#[derive(Clone)]
pub(crate) struct Local {
    pub settings: Settings,
    pub greeting: Greeting,
    pub domain: Domain,
    pub open_links: Arc<AtomicUsize>,
}

/// What a poll of a link came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    None,
    Worked,
    /// Bytes came from the peer, too.
    Received,
}

/// What a link borrows from its endpoint for one poll.
pub(crate) struct Context<'a> {
    pub link: LinkId,
    pub now: Time,
    pub transport: &'a mut dyn Transport,
    pub local: &'a Local,
    pub events: &'a mut Events,
    pub traffic: &'a mut Traffic,
    /// How many more bytes this poll may copy.
    pub budget: &'a mut usize,
}

impl Context<'_> {
    pub fn has_budget(&self) -> bool {
        *self.budget > 0 && self.events.has_room()
    }

    /// Even a tiny step costs something.
    fn charge(&mut self, bytes: usize) {
        *self.budget = self.budget.saturating_sub(bytes.max(4 << 10));
    }

    fn report(&mut self, serial: u64, result: Result<(), Error>) {
        self.events.push_transferred(TransferId { link: self.link, serial }, result);
    }
}

impl Link {
    pub fn new(
        kind: Kind,
        capabilities: Capabilities,
        mut handshake: Handshake,
        local: &Local,
    ) -> Self {
        let mut outbox = Outbox::starting_with(greeting::preamble());
        let close_reason = handshake.start(local, &mut outbox).err();
        Self {
            kind,
            capabilities,
            state: State::Opening(Box::new(handshake)),
            inbox: Inbox::default(),
            outbox,
            flows: Flows::default(),
            drain_mark: None,
            maps_arenas: false,
            write_error: None,
            close_reason,
        }
    }

    /// Carries on over another route what `failed` was asked to do.
    pub fn inherit_transfers(&mut self, failed: Self) {
        self.flows = failed.flows;
    }

    /// The routes that an opening link has yet to try, last first.
    pub fn take_untried(&mut self) -> Vec<Route> {
        match &mut self.state {
            State::Opening(handshake) => std::mem::take(&mut handshake.untried),
            State::Open(_) => Vec::new(),
        }
    }

    pub fn has_untried(&self) -> bool {
        matches!(&self.state, State::Opening(handshake) if !handshake.untried.is_empty())
    }

    #[inline]
    pub fn peer(&self) -> Option<&Arc<PeerInfo>> {
        match &self.state {
            State::Open(peer) => Some(peer),
            State::Opening(_) => None,
        }
    }

    pub fn label(&self) -> &str {
        match &self.state {
            State::Opening(handshake) => &handshake.origin.label,
            State::Open(peer) => &peer.label,
        }
    }

    /// Whether it is open, and has nothing to write and no transfer, drain mark, failure or
    /// half-read frame.
    pub fn has_only_messages(&self) -> bool {
        self.flows.is_empty()
            && self.outbox.is_empty()
            && self.inbox.is_empty()
            && self.drain_mark.is_none()
            && self.peer().is_some()
            && !self.has_failed()
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.close_reason.is_some() || self.write_error.is_some()
    }

    #[inline(always)]
    pub fn queue(&mut self, parts: &[&[u8]], len: usize) {
        if !self.flows.is_empty() {
            self.outbox.make_way_for_messages();
        }
        self.outbox.message(parts, len);
    }

    /// Queues a message and flushes. If nothing is queued, a long one is written from where it lies.
    pub fn send(
        &mut self,
        transport: &mut dyn Transport,
        link: LinkId,
        domain: &Domain,
        (parts, len): (&[&[u8]], usize),
    ) {
        if len <= MAX_COPIED || self.is_writing() || self.has_transfers() || self.has_failed() {
            self.queue(parts, len);
            self.flush(transport, link, domain);
        } else {
            self.write_error = self.outbox.write_through(transport, link, parts, len).err();
        }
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

    /// The end of what is queued now.
    pub fn mark(&self) -> Mark {
        self.outbox.mark()
    }

    pub fn has_written(&self, mark: Mark) -> bool {
        self.outbox.has_written(mark)
    }

    pub fn watch_drain(&mut self) {
        self.drain_mark.get_or_insert(self.outbox.mark());
    }

    pub fn submit(&mut self, transfer: Transfer, ranges: Option<RangeIter>) -> u64 {
        self.flows.submit(transfer, ranges, self.peer().map(|peer| peer.id))
    }

    pub fn cancel(&mut self, serial: u64) {
        self.flows.cancel(serial, &mut self.outbox);
    }

    pub fn close(&mut self, why: Error) {
        self.close_reason.get_or_insert(why);
        self.take_untried();
    }

    /// Whether [`Link::poll`] would do something even if the peer did nothing.
    pub fn has_work(&self) -> bool {
        self.has_failed()
            || self.drain_mark.is_some_and(|mark| self.outbox.has_written(mark))
            || self.peer().is_some() && self.flows.has_work(&self.outbox)
    }

    pub fn deadline(&self, settings: &Settings) -> Time {
        match &self.state {
            State::Open(_) => self.flows.stalls_at(settings.stall_timeout),
            State::Opening(handshake) => handshake.deadline,
        }
    }

    pub fn shrink(&mut self) {
        self.inbox.shrink();
        self.outbox.shrink();
    }

    /// For a link that had only messages before those that are queued: offers them to `write` in
    /// one piece, and returns whether that took them.
    #[inline(always)]
    pub fn flush_messages(&mut self, write: impl FnOnce(&[u8]) -> bool) -> bool {
        self.write_error.is_none() && self.outbox.flush_whole(write)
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

    /// Does a bounded amount of work. An error ends the link.
    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Result<Activity, Error> {
        if let Some(reason) = self.close_reason.take() {
            return Err(reason);
        }
        let mut activity = if self.transmit(cx) { Activity::Worked } else { Activity::None };
        let (could_read, events) = (cx.has_budget(), cx.events.len());
        if self.receive(cx).map_err(|error| self.write_error.take().unwrap_or(error))? {
            // What has come is handed over before anything more is copied.
            if cx.events.len() == events {
                self.transmit(cx);
            } else {
                self.flush(cx.transport, cx.link, &cx.local.domain);
            }
            activity = Activity::Received;
        } else if let Some(error) = self.write_error.take_if(|_| could_read) {
            return Err(error);
        }
        if self.drain_mark.take_if(|mark| self.outbox.has_written(*mark)).is_some() {
            cx.events.push(Event::Drained(cx.link));
        }
        if could_read && cx.now >= self.deadline(&cx.local.settings) {
            self.time_out(cx)?;
        }
        Ok(activity)
    }

    fn transmit(&mut self, cx: &mut Context<'_>) -> bool {
        !(self.flows.is_empty() && self.outbox.is_empty()) && self.advance_and_flush(cx)
    }

    fn advance_and_flush(&mut self, cx: &mut Context<'_>) -> bool {
        let mut worked = false;
        if let (false, State::Open(peer)) = (self.flows.is_empty(), &self.state) {
            self.flows.start_waiting(peer.id, self.capabilities, &mut self.outbox, cx);
            // Half of the budget is left for reading, so that a long transfer delays no message.
            let floor = *cx.budget / 2;
            loop {
                if self.outbox.has_chunk() {
                    worked |= self.flush(cx.transport, cx.link, &cx.local.domain);
                }
                if *cx.budget <= floor || !self.flows.run_next(&mut self.outbox, cx) {
                    break;
                }
                worked = true;
            }
            *cx.budget = floor.max(*cx.budget);
        }
        self.flush(cx.transport, cx.link, &cx.local.domain) | worked
    }

    #[cold]
    fn time_out(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        if self.peer().is_none() {
            let message =
                format_args!("no greeting came within {:?}", cx.local.settings.greeting_timeout);
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        let message =
            format!("the transfer made no progress for {:?}", cx.local.settings.stall_timeout);
        let error = Error::new(ErrorKind::Stalled, message);
        self.flows.fail(|is_patient| !is_patient, &error, &mut self.outbox, cx);
        Ok(())
    }

    /// Reports the link's end, and that of its transfers.
    pub fn end(&mut self, error: Error, cx: &mut Context<'_>) {
        if self.peer().is_some() {
            cx.local.open_links.fetch_sub(1, Relaxed);
            cx.local.domain.links(self.maps_arenas).fetch_sub(1, Relaxed);
        }
        let error = match (error.kind(), self.peer()) {
            (ErrorKind::PeerLost | ErrorKind::Forgotten, None) => {
                error.recast(ErrorKind::Unreachable, "cannot connect")
            }
            _ => error,
        };
        self.flows.fail(|_| true, &error, &mut self.outbox, cx);
        if !matches!(&self.state, State::Opening(handshake) if handshake.role == Role::Listener) {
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
