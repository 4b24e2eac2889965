//! Polling, and the two halves of the wait contract.

use super::Endpoint;
use super::fast_path::{Interruption, LINGER};
use super::table::Mode;
use crate::link::{Activity, Context, Link};
use crate::transport::{Polling, Ready};
use crate::{Event, Events, LinkId, Time, Wait};

/// How much one poll copies for transfers before it returns.
const BUDGET: usize = 1 << 20;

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
        if (self.scans.is_check_due(now)
            || self.schedule.fast.links().is_empty()
            || self.transports.needs_polling())
            && !self.scans.take_postponement()
        {
            self.find_work(now, events);
        }
        let mut has_worked = false;
        if let Some(sm) = self.transports.sm()
            && let Some(interruption) = self.schedule.fast.poll(sm, now, events)
        {
            self.on_interruption(interruption, now, events);
            has_worked = true;
        }
        if !self.schedule.active.is_empty() {
            has_worked |= self.poll_active(now, events);
        }
        if self.local.domain.has_released() {
            events.released = self.local.domain.take_released();
            has_worked = true;
        }
        has_worked || !events.is_empty()
    }

    /// Writes the messages that were sent, as far as there is room. The rest goes with later polls.
    pub fn flush(&mut self) {
        self.disown_if_forked();
        while let Some(link) = self.unflushed.pop() {
            let Some(entry) = self.links.get_mut(link) else { continue };
            entry.is_unflushed = false;
            let is_written = self.transports.sm().is_some_and(|sm| {
                entry.mode == Mode::Fast
                    && entry
                        .link
                        .flush_messages(|bytes| sm.write_fast(link, bytes, &[], bytes.len()))
            });
            if !is_written {
                self.flush_link(link);
            }
        }
    }

    #[inline(never)]
    fn flush_link(&mut self, id: LinkId) {
        let link = &mut self.links[id].link;
        link.flush(self.transports.get(link.kind), id, &self.local.domain);
        self.on_written(id);
    }

    /// Flushes, and says whether the caller may sleep on the [`Bell`](crate::Bell), and until when.
    ///
    /// Whatever the answer, follow it with [`Endpoint::finish_wait`]. Between the two, whatever
    /// leaves work or an earlier deadline rings the bell; only a caller that polls has to ring it.
    pub fn prepare_wait(&mut self, now: Time) -> Wait {
        self.flush();
        let settings = &self.local.settings;
        let all_rest = self.schedule.rest_all(&mut self.links, &mut self.transports, settings, now);
        self.sleepers += 1;
        let own = match all_rest && !self.local.domain.has_released() {
            true => Wait::Until(self.schedule.deadlines.earliest().min(self.paused.due())),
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
    #[inline]
    pub(super) fn on_written(&mut self, id: LinkId) {
        let entry = &mut self.links[id];
        entry.expects_answer = true;
        let link = &entry.link;
        let needs_poll = match entry.mode {
            Mode::Active => false,
            Mode::Fast => link.is_writing() || link.has_failed(),
            Mode::Resting => {
                self.sleepers == 0
                    || link.is_writing()
                    || link.has_work()
                    || self.transports.get(link.kind).check_delivery(id, Time::recent())
                        < self.schedule.deadlines.get(id.index())
            }
        };
        if needs_poll {
            self.activate(id);
        }
    }

    /// Returns whether the link was resting.
    fn add_to_active(&mut self, link: LinkId) -> bool {
        let entry = self.links.get_mut(link);
        entry.is_some_and(|entry| self.schedule.activate(entry, &mut self.transports))
    }

    /// Accepts peers, and activates the resting links that have work.
    #[inline(never)]
    fn find_work(&mut self, now: Time, events: &mut Events) {
        let has_nothing_to_poll = self.schedule.polled() == 0 && !self.transports.has_provider();
        if has_nothing_to_poll || self.scans.is_check_due(now) {
            let needs_scan = has_nothing_to_poll || self.scans.is_scan_due(now);
            if needs_scan {
                self.scan(now);
            }
            if let Some(sm) = self.transports.sm() {
                if !needs_scan {
                    sm.sweep(&mut self.ready);
                }
                self.schedule.activate_quiet(&mut self.links, sm, now);
            }
            self.transports.poll_listeners(now, &mut self.ready);
            self.scans.checked(now);
        }
        self.transports.poll(now, &mut self.ready);
        while let Some(ready) = self.ready.pop() {
            self.on_ready(ready, now, events);
        }
        while let Some(index) = self.schedule.deadlines.pop_expired(now) {
            self.add_to_active(self.links.id_at(index));
        }
    }

    #[inline(never)]
    fn scan(&mut self, now: Time) {
        self.paused.resume_due(&mut self.transports, &self.bell, now);
        self.bell.scan(|token| self.ready.push(token.into()));
        self.scans.scanned(now, self.ready.is_empty() && !self.transports.needs_scans());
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
        let is_socket = entry.link.capabilities.polling == Polling::SystemCall;
        // With several sockets in use, one scan finds them all for less than polling each.
        if self.add_to_active(link) && is_socket && self.schedule.polled() > 1 {
            self.scans.scan_always(now + LINGER);
        }
    }

    #[cold]
    fn on_interruption(&mut self, interruption: Interruption, now: Time, events: &mut Events) {
        let Interruption { link, rest } = interruption;
        let pass = &mut Pass { now, events, budget: BUDGET, has_worked: true };
        self.with_context(link, pass, |link, cx| {
            rest.and_then(|len| link.parse_spare(len, cx)).unwrap_or_else(|error| link.close(error))
        });
        if !events.has_room() {
            // They wait behind the active links, which would otherwise never find room.
            self.schedule.activate_fast(&mut self.links, &mut self.transports);
        }
        self.add_to_active(link);
    }

    /// Returns whether anything moved.
    #[inline(never)]
    fn poll_active(&mut self, now: Time, events: &mut Events) -> bool {
        let (mut pass, mut at) = (Pass { now, events, budget: BUDGET, has_worked: false }, 0);
        while let Some(&link) = self.schedule.active.get(at) {
            if pass.budget == 0 || !pass.events.has_room() {
                // The next poll starts with those that were left out.
                self.schedule.active.rotate_left(at);
                break;
            }
            if self.poll_link(link, &mut pass) {
                at += 1;
            } else {
                self.schedule.active.swap_remove(at);
            }
        }
        pass.has_worked
    }

    /// Polls an active link, and returns whether it stays so.
    fn poll_link(&mut self, id: LinkId, pass: &mut Pass<'_>) -> bool {
        let (was_open, now) = (self.links[id].link.peer().is_some(), pass.now);
        let activity = match self.with_context(id, pass, Link::poll) {
            Ok(activity) => activity,
            Err(error) => return self.end_link(id, error, pass),
        };
        if !was_open {
            self.links.index_by_peer(id);
        }
        pass.has_worked |= activity != Activity::None;
        let (entry, settings) = (&mut self.links[id], &self.local.settings);
        self.schedule.on_polled(entry, activity, &mut self.transports, settings, now)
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
}
