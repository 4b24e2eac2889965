//! The table of connections: finding one, and which of them need attention now or later.

use std::ops::Range;
use std::time::Duration;

use super::connection::Connection;
use super::packet::ConnectionId;
use crate::transport::{KNOWN, Ready};
use crate::{ByLink, Deadlines, LinkId, Time};

const BACKOFF: Range<Duration> = Duration::from_micros(5)..Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Connections {
    by_link: ByLink<Connection>,
    by_id: foldhash::HashMap<ConnectionId, LinkId>,
    /// When to post what the provider has refused, or what has become due during a poll.
    retries: Deadlines,
    /// What the next poll reports.
    pub ready: Vec<Ready>,
}

impl Connections {
    pub fn insert(&mut self, link: LinkId, connection: Connection) -> &mut Connection {
        self.by_id.insert(connection.id, link);
        self.by_link.insert(link, connection)
    }

    pub fn remove(&mut self, link: LinkId) -> Connection {
        let connection = self.by_link.remove(link).expect(KNOWN);
        self.by_id.remove(&connection.id);
        self.retries.set(link.index(), Time::NEVER);
        connection
    }

    pub fn change_id(&mut self, link: LinkId, id: ConnectionId) {
        let old = std::mem::replace(&mut self.open(link).id, id);
        self.by_id.remove(&old);
        self.by_id.insert(id, link);
    }

    /// For a link that the endpoint names.
    pub fn open(&mut self, link: LinkId) -> &mut Connection {
        self.get(link).expect(KNOWN)
    }

    /// For a link that may have been closed since.
    pub fn get(&mut self, link: LinkId) -> Option<&mut Connection> {
        self.by_link.get_mut(link)
    }

    pub fn find(&mut self, id: ConnectionId) -> Option<(LinkId, &mut Connection)> {
        let link = *self.by_id.get(&id)?;
        Some((link, self.by_link.get_mut(link)?))
    }

    /// Takes a link whose deadline in `timers` has come.
    pub fn pop_expired(&self, timers: &mut Deadlines, now: Time) -> Option<LinkId> {
        self.by_link.id_at(timers.pop_expired(now)?)
    }

    pub fn report(&mut self, link: LinkId) {
        self.ready.push(Ready::Link(link));
    }

    pub fn retry_at(&mut self, link: LinkId, at: Time) {
        self.retries.set(link.index(), at);
    }

    /// Retries after a pause that grows for as long as the provider refuses.
    pub fn back_off(&mut self, link: LinkId) {
        let backoff = &mut self.open(link).backoff;
        *backoff = (*backoff + *backoff / 4).clamp(BACKOFF.start, BACKOFF.end);
        let at = Time::now() + *backoff;
        self.retry_at(link, at);
    }

    pub fn next_retry(&mut self) -> Time {
        self.retries.earliest()
    }

    pub fn pop_retry(&mut self, now: Time) -> Option<LinkId> {
        self.by_link.id_at(self.retries.pop_expired(now)?)
    }
}
