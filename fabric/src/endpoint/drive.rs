//! Polling, and the two halves of the wait contract.
//!
//! Each link is either *active* or *resting*. An active link is looked at by every poll. A resting
//! one is armed, so that its peer makes the bell readable, and has its deadline in the endpoint's
//! heap. A link rests once it has no work and polling it does not pay, or when the endpoint is about
//! to sleep. It turns active when its back end names it, its deadline comes, or the user gives it
//! work. While any thread sleeps, whoever makes a link active outside a poll rings the bell.

use std::time::Duration;

use super::Endpoint;
use crate::link::{Activity, Context, Link};
use crate::transport::{Polling, Ready};
use crate::{Error, Event, Events, LinkId, Time, Wait};

/// How much one poll copies for transfers before it returns.
const BUDGET: usize = 1 << 20;
/// How long a link that has gone quiet is still polled directly.
const LINGER: Duration = Duration::from_millis(1);

/// What the links of one poll share.
pub(super) struct Pass<'a> {
    pub now: Time,
    pub events: &'a mut Events,
    pub budget: usize,
    pub has_worked: bool,
}

impl Endpoint {
    /// Does the work that is ready, up to a bound, and replaces `events` with what came of it.
    ///
    /// Returns whether anything moved. Never blocks.
    pub fn poll(&mut self, now: Time, events: &mut Events) -> bool {
        events.clear();
        if self.disown_if_forked() {
            return false;
        }
        if self.needs_flush() {
            self.flush();
        }
        if self.scans.is_check_due(now) || self.active.is_empty() || self.transports.needs_polling()
        {
            self.find_work(now, events);
        }
        let (mut pass, mut at) = (Pass { now, events, budget: BUDGET, has_worked: false }, 0);
        while let Some(&link) = self.active.get(at) {
            if pass.budget == 0 || !pass.events.has_room() {
                // The next poll starts with those that were left out.
                self.active.rotate_left(at);
                break;
            }
            if self.poll_link(link, &mut pass) {
                at += 1;
            } else {
                self.active.swap_remove(at);
            }
        }
        if self.local.domain.has_released() {
            pass.events.released = self.local.domain.take_released();
            return true;
        }
        pass.has_worked || !pass.events.is_empty()
    }

    /// Writes the messages that were sent, as far as there is room. The rest goes with later polls.
    pub fn flush(&mut self) {
        self.disown_if_forked();
        while let Some(link) = self.unflushed.pop() {
            let Some(entry) = self.links.get_mut(link) else { continue };
            entry.is_unflushed = false;
            entry.link.flush(self.transports.get(entry.link.kind), link, &self.local.domain);
            entry.expects_answer = true;
            if !entry.is_active {
                self.activate_after_write(link);
            }
        }
    }

    /// Flushes, and says whether the caller may sleep on the [`Bell`](crate::Bell), and until when.
    ///
    /// Whatever the answer, follow it with [`Endpoint::finish_wait`]. Between the two, whatever
    /// leaves work or an earlier deadline rings the bell; only a caller that polls has to ring it.
    pub fn prepare_wait(&mut self, now: Time) -> Wait {
        self.flush();
        let mut active = std::mem::take(&mut self.active);
        active.retain(|link| !self.try_to_rest(*link, now));
        self.active = active;
        self.sleepers += 1;
        let listeners = self.paused.iter().map(|(_, until)| *until);
        let own = match self.active.is_empty() && !self.local.domain.has_released() {
            true => Wait::Until(listeners.fold(self.deadlines.earliest(), Time::min)),
            false => Wait::Busy,
        };
        self.transports.iter_mut().map(|transport| transport.prepare_wait(now)).fold(own, Wait::min)
    }

    /// Ends the wait that [`Endpoint::prepare_wait`] began. Poll next.
    pub fn finish_wait(&mut self) {
        self.sleepers = self.sleepers.saturating_sub(1);
        self.scans.expire();
        self.transports.iter_mut().for_each(|transport| transport.finish_wait());
    }

    /// Has the next poll look at `link`, and wakes a sleeper to do so.
    pub(super) fn activate(&mut self, link: LinkId) {
        if self.add_to_active(link) && self.sleepers > 0 {
            self.bell.ring();
        }
    }

    /// An answer is likely, and polling for it is faster; but not worth waking a sleeper, unless
    /// that has work to do or a timer to set.
    pub(super) fn activate_after_write(&mut self, id: LinkId) {
        let link = &self.links[id].link;
        if self.sleepers == 0
            || link.is_writing()
            || link.has_work()
            || self.transports.get(link.kind).check_delivery(id, Time::recent())
                < self.deadlines.get(id.index())
        {
            self.activate(id);
        }
    }

    /// Returns whether the link was resting.
    fn add_to_active(&mut self, link: LinkId) -> bool {
        let Some(entry) = self.links.get_mut(link).filter(|entry| !entry.is_active) else {
            return false;
        };
        entry.is_active = true;
        self.transports.get(entry.link.kind).disarm(link);
        self.deadlines.set(link.index(), Time::NEVER);
        self.active.push(link);
        true
    }

    /// Accepts peers, and activates the resting links that have work.
    #[inline(never)]
    fn find_work(&mut self, now: Time, events: &mut Events) {
        let has_nothing_to_poll = self.active.is_empty() && !self.transports.has_provider();
        if has_nothing_to_poll || self.scans.is_check_due(now) {
            if has_nothing_to_poll || self.scans.is_scan_due(now) {
                self.scan(now);
            } else {
                self.transports.sweep(&mut self.ready);
            }
            self.transports.poll_listeners(now, &mut self.ready);
            self.scans.checked(now);
        }
        self.transports.poll(now, &mut self.ready);
        while let Some(ready) = self.ready.pop() {
            self.on_ready(ready, now, events);
        }
        while let Some(index) = self.deadlines.pop_expired(now) {
            self.add_to_active(self.links.id_at(index));
        }
    }

    #[inline(never)]
    fn scan(&mut self, now: Time) {
        self.resume_listeners(now);
        self.bell.scan(|token| self.ready.push(token.into()));
        self.scans.scanned(now, self.ready.is_empty() && !self.transports.has_sockets());
    }

    fn on_ready(&mut self, ready: Ready, now: Time, events: &mut Events) {
        match ready {
            Ready::Listener(kind) => self.accept(kind, now),
            Ready::Link(link) => self.on_readable(link, now),
            Ready::Quiet(link) | Ready::Confirmed(link) if self.peer(link).is_none() => {}
            Ready::Quiet(link) if self.links[link].link.has_transfers() => self.probe(link, now),
            Ready::Quiet(link) => events.push(Event::Quiet(link)),
            Ready::Confirmed(link) => events.push(Event::Confirmed(link)),
        }
    }

    fn on_readable(&mut self, link: LinkId, now: Time) {
        let Some(entry) = self.links.get(link) else { return };
        self.transports.get(entry.link.kind).on_readable(link);
        let is_socket = entry.link.habits.polling == Polling::SystemCall;
        // With several sockets in use, one scan finds them all for less than polling each.
        if self.add_to_active(link) && is_socket && self.active.len() > 1 {
            self.scans.scan_always(now + LINGER);
        }
    }

    /// Polls an active link, and returns whether it stays so.
    #[inline(always)]
    fn poll_link(&mut self, id: LinkId, pass: &mut Pass<'_>) -> bool {
        let activity = match self.read_or_work(id, pass) {
            Ok(activity) => activity,
            Err(error) => return self.end_link(id, error, pass),
        };
        let (entry, now) = (&mut self.links[id], pass.now);
        if activity == Activity::Received {
            // A ring keeps what a dead peer wrote, so the bytes say no more than that the peer was
            // there after the last look.
            entry.alive_at = entry.alive_at.max(entry.last_polled);
        }
        entry.last_polled = now;
        if activity != Activity::None || entry.expects_answer {
            (entry.rests_at, entry.expects_answer) = (now + LINGER, false);
            pass.has_worked |= activity != Activity::None;
        }
        let is_worth_polling = match entry.link.habits.polling {
            Polling::Load => true,
            Polling::SystemCall => self.active.len() == 1,
            Polling::Needless => false,
        };
        is_worth_polling && now < entry.rests_at || !self.try_to_rest(id, now)
    }

    /// The messages of an idle link go straight into the events. It sees only what else comes.
    #[inline(always)]
    fn read_or_work(&mut self, id: LinkId, pass: &mut Pass<'_>) -> Result<Activity, Error> {
        let link = &self.links[id].link;
        if !link.is_idle() {
            return self.work(id, pass);
        }
        match pass.events.read_messages(id, |into| self.transports.read(link.kind, id, into))? {
            None => Ok(Activity::None),
            Some(0) => Ok(Activity::Received),
            Some(rest) => self.with_context(id, pass, |link, cx| link.on_read(rest, cx)),
        }
    }

    #[inline(never)]
    fn work(&mut self, id: LinkId, pass: &mut Pass<'_>) -> Result<Activity, Error> {
        let was_open = self.links[id].link.peer().is_some();
        let activity = self.with_context(id, pass, Link::poll)?;
        if !was_open {
            self.links.index_by_peer(id);
        }
        Ok(activity)
    }

    pub(super) fn with_context<T>(
        &mut self,
        id: LinkId,
        pass: &mut Pass<'_>,
        act: impl FnOnce(&mut Link, &mut Context<'_>) -> T,
    ) -> T {
        let link = &mut self.links[id].link;
        let cx = &mut Context {
            link: id,
            now: pass.now,
            transport: self.transports.get(link.kind),
            local: &self.local,
            events: pass.events,
            traffic: &mut self.traffic,
            budget: &mut pass.budget,
        };
        act(link, cx)
    }

    /// Leaves an active link to the bell, unless it has work. The caller takes it off the list.
    #[inline(never)]
    fn try_to_rest(&mut self, link: LinkId, now: Time) -> bool {
        let entry = &mut self.links[link];
        let transport = self.transports.get(entry.link.kind);
        if entry.link.has_work() {
            return false;
        }
        if !transport.arm(link, entry.link.is_writing()) {
            transport.disarm(link);
            return false;
        }
        entry.is_active = false;
        entry.link.shrink();
        let deadline = entry.link.deadline(&self.local.settings);
        self.deadlines.set(link.index(), deadline.min(transport.check_delivery(link, now)));
        true
    }
}
