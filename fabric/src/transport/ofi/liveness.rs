//! When to probe a peer, since a provider does not say that one has gone.
//!
//! Each connection has one timer, whose meaning depends on its state:
//!
//! | state | the timer | when it fires |
//! |---|---|---|
//! | active | set by a sound packet, or by a write after a silence | the link is reported as quiet |
//! | quiet | not set, so that an idle engine sleeps | |
//! | probing | set by each probe | the next probe is due, or the connection ends |
//!
//! The link's user starts the probing, if it expects something of the peer. A sound packet makes
//! any state active, and confirms the link if it was probing.

use std::collections::VecDeque;
use std::time::Duration;

use super::connection::Connection;
use super::connections::Connections;
use crate::transport::Ready;
use crate::{Deadlines, LinkId, Time};

pub(super) struct Liveness {
    silence_timeout: Duration,
    /// How long a link is silent before its user is asked whether to probe.
    quiet_after: Duration,
    timers: Deadlines,
    /// Every link, and some that have closed, in the order in which they are swept.
    sweep_order: VecDeque<LinkId>,
}

impl Liveness {
    pub fn new(silence_timeout: Duration) -> Self {
        Self {
            silence_timeout,
            quiet_after: (silence_timeout / 4).min(Duration::from_secs(1)),
            timers: Deadlines::default(),
            sweep_order: VecDeque::new(),
        }
    }

    pub fn insert(&mut self, link: LinkId) {
        self.sweep_order.push_back(link);
    }

    pub fn remove(&mut self, link: LinkId) {
        self.timers.set(link.index(), Time::NEVER);
    }

    /// A sound packet has arrived. Returns whether that answers a probe.
    pub fn on_heard(&mut self, link: LinkId, connection: &mut Connection, now: Time) -> bool {
        (connection.last_heard, connection.injects) = (now, 0);
        self.timers.set(link.index(), now + self.quiet_after);
        connection.stop_probing()
    }

    pub fn on_written(&mut self, link: LinkId, connection: &mut Connection, now: Time) {
        connection.last_sent = now;
        if !connection.is_probing() && now >= connection.last_heard + self.quiet_after {
            self.timers.set_if_earlier(link.index(), now + self.quiet_after);
        }
    }

    /// Makes a probe due, or ends the connection if it has had its last.
    pub fn probe(&mut self, link: LinkId, connections: &mut Connections, now: Time) {
        match connections.open(link).probe(self.silence_timeout) {
            Some(pause) => self.timers.set(link.index(), now + pause),
            None => connections.report(link),
        }
    }

    /// Runs the timers that have come, up to the first that makes a probe due, and returns its link.
    pub fn run_timers(&mut self, connections: &mut Connections, now: Time) -> Option<LinkId> {
        loop {
            let link = connections.pop_expired(&mut self.timers, now)?;
            let connection = connections.open(link);
            if connection.is_probing() {
                self.probe(link, connections, now);
                return Some(link);
            }
            connection.stream.shrink();
            connections.ready.push(Ready::Quiet(link));
        }
    }

    pub fn next_timer(&mut self) -> Time {
        self.timers.earliest()
    }

    /// Looks at the next link in turn, and returns it if it has been silent for very long.
    pub fn sweep(&mut self, connections: &mut Connections, now: Time) -> Option<LinkId> {
        let link = self.sweep_order.pop_front()?;
        let last_heard = connections.get(link)?.last_heard;
        self.sweep_order.push_back(link);
        (now >= last_heard + self.silence_timeout).then_some(link)
    }
}
