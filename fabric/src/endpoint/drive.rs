//! Polling, and the two halves of the wait contract.

use std::time::Duration;

use super::{Endpoint, entry};
use crate::link::Context;
use crate::transport::{Polling, Ready};
use crate::{Event, Events, LinkId, Time, Wait};

/// How much one poll copies before it returns.
const BUDGET: usize = 1 << 20;
/// While links are polled directly, the descriptors are looked at only this often.
const SCAN_EVERY: Duration = Duration::from_micros(50);
/// How long a link that has gone quiet is still polled directly.
const LINGER: Duration = Duration::from_millis(1);

impl Endpoint {
    /// Does the work that is ready, up to a bound, and replaces `events` with what came of it.
    ///
    /// Returns whether anything moved. Never blocks.
    #[inline]
    pub fn poll(&mut self, now: Time, events: &mut Events) -> bool {
        events.clear();
        if self.disown_if_forked() {
            return false;
        }
        if self.needs_flush() {
            self.flush();
        }
        self.find_work(now, events);
        let (mut worked, mut budget) = (false, BUDGET);
        for _ in 0..self.active.len() {
            let Some(link) = self.active.pop_front() else { break };
            worked |= self.serve(link, now, events, &mut budget);
            if budget == 0 || !events.has_room() {
                break;
            }
        }
        if self.domain.has_released() {
            events.released = self.domain.take_released();
            worked = true;
        }
        worked || !events.is_empty()
    }

    /// Writes the messages that were sent, as far as there is room. The rest goes with later polls.
    #[inline]
    pub fn flush(&mut self) {
        self.disown_if_forked();
        while let Some(link) = self.unflushed.pop() {
            let Some(entry) = entry(&mut self.links, link) else { continue };
            entry.is_unflushed = false;
            let transport = self.transports.get(entry.link.kind);
            entry.link.flush(transport, link, &self.domain);
            // An answer is likely, and polling for it is faster; but not worth waking a sleeper,
            // unless that has work to do or a timer to set.
            if self.sleepers == 0
                || entry.link.is_writing()
                || entry.link.has_work()
                || transport.check_delivery(link, Time::recent()) < self.deadlines.get(link.index())
            {
                entry.last_worked = entry.last_polled;
                self.activate(link);
            }
        }
    }

    /// Flushes, and says whether the caller may sleep on the [`Bell`](crate::Bell), and until when.
    ///
    /// Whatever the answer, follow it with [`Endpoint::finish_wait`]. Between the two, whatever
    /// leaves work or an earlier deadline rings the bell; only a caller that polls has to ring it.
    pub fn prepare_wait(&mut self, now: Time) -> Wait {
        self.flush();
        for _ in 0..self.active.len() {
            let Some(link) = self.active.pop_front() else { break };
            self.rest_or_requeue(link, now);
        }
        self.sleepers += 1;
        let listeners = self.paused.iter().map(|(_, until)| *until);
        let own = match self.active.is_empty() && !self.domain.has_released() {
            true => Wait::Until(listeners.fold(self.deadlines.earliest(), Time::min)),
            false => Wait::Busy,
        };
        self.transports.iter_mut().map(|transport| transport.prepare_wait(now)).fold(own, Wait::min)
    }

    /// Ends the wait that [`Endpoint::prepare_wait`] began. Poll next.
    pub fn finish_wait(&mut self) {
        self.sleepers = self.sleepers.saturating_sub(1);
        self.next_scan = Time::ZERO;
        self.transports.iter_mut().for_each(|transport| transport.finish_wait());
    }

    /// Has the next poll look at `link`.
    #[inline]
    pub(super) fn activate(&mut self, link: LinkId) {
        if self.enlist(link) && self.sleepers > 0 {
            self.bell.ring();
        }
    }

    /// Returns whether the link was resting.
    #[inline]
    fn enlist(&mut self, link: LinkId) -> bool {
        let Some(entry) = entry(&mut self.links, link).filter(|entry| !entry.is_active) else {
            return false;
        };
        entry.is_active = true;
        self.transports.get(entry.link.kind).disarm(link);
        self.deadlines.set(link.index(), Time::NEVER);
        self.active.push_back(link);
        true
    }

    #[inline]
    fn find_work(&mut self, now: Time, events: &mut Events) {
        if self.active.is_empty() && !self.transports.has_provider() || now >= self.next_scan {
            self.next_scan = if now < self.scan_always_until { now } else { now + SCAN_EVERY };
            self.resume_listeners(now);
            self.bell.scan(|token| self.ready.push(token.into()));
        }
        for transport in self.transports.self_polling() {
            transport.poll(now, &mut self.ready);
        }
        while let Some(ready) = self.ready.pop() {
            match ready {
                Ready::Listener(kind) => self.accept(kind, now),
                Ready::Link(link) => self.notice(link, now),
                Ready::Quiet(link) | Ready::Confirmed(link) if self.peer(link).is_none() => {}
                Ready::Quiet(link) if self.links[link.index()].link.has_transfers() => {
                    self.probe(link, now)
                }
                Ready::Quiet(link) => events.push(Event::Quiet(link)),
                Ready::Confirmed(link) => events.push(Event::Confirmed(link)),
            }
        }
        while let Some(index) = self.deadlines.pop_expired(now) {
            self.enlist(self.links[index].id);
        }
    }

    fn notice(&mut self, link: LinkId, now: Time) {
        let Some(entry) = entry(&mut self.links, link) else { return };
        self.transports.get(entry.link.kind).notice(link);
        let is_socket = entry.link.habits.polling == Polling::SystemCall;
        // With several sockets in use, one scan finds them all for less than polling each.
        if self.enlist(link) && is_socket && self.active.len() > 1 {
            (self.next_scan, self.scan_always_until) = (now, now + LINGER);
        }
    }

    /// Gives a turn to a link that was taken off the active queue.
    #[inline]
    fn serve(&mut self, link: LinkId, now: Time, events: &mut Events, budget: &mut usize) -> bool {
        let open_links = self.by_peer.len();
        let entry = &mut self.links[link.index()];
        let (domain, settings, greeting) = (&self.domain, &self.settings, &self.greeting);
        let transport = self.transports.get(entry.link.kind);
        let was_open = entry.link.peer().is_some();
        let cx = &mut Context {
            link,
            now,
            transport,
            domain,
            settings,
            greeting,
            open_links,
            events,
            traffic: &mut self.traffic,
            budget,
        };
        let worked = match entry.link.serve(cx) {
            Ok(worked) => worked,
            Err(error) => {
                self.retire(link, error, now, events);
                return true;
            }
        };
        if let Some(peer) = entry.link.peer().filter(|_| !was_open) {
            self.by_peer.insert((peer.id, link));
        }
        entry.last_polled = now;
        if worked {
            entry.last_worked = now;
        }
        let is_worth_polling = match entry.link.habits.polling {
            Polling::Load => true,
            Polling::SystemCall => self.active.is_empty(),
            Polling::Needless => false,
        };
        if is_worth_polling && now < entry.last_worked + LINGER {
            self.active.push_back(link);
        } else {
            self.rest_or_requeue(link, now);
        }
        worked
    }

    /// Leaves a link that was taken off the active queue to the bell, if it has nothing to do.
    fn rest_or_requeue(&mut self, link: LinkId, now: Time) {
        let entry = &mut self.links[link.index()];
        let transport = self.transports.get(entry.link.kind);
        if entry.link.has_work() {
            self.active.push_back(link);
        } else if transport.arm(link, entry.link.is_writing()) {
            entry.is_active = false;
            entry.link.slim();
            let deadline = entry.link.deadline(&self.settings);
            self.deadlines.set(link.index(), deadline.min(transport.check_delivery(link, now)));
        } else {
            transport.disarm(link);
            self.active.push_back(link);
        }
    }
}
