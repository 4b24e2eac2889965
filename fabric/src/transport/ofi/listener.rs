//! Peers that have asked to connect, until they are admitted.
//!
//! A `Connect` puts its sender in the backlog. Accepting makes a connection of it, which counts
//! against the same limit until it is admitted or closed.

use std::collections::VecDeque;

use super::packet::ConnectionId;

/// No limit on descriptors bounds them here.
const MAX_UNADMITTED: usize = 4096;

#[derive(Default)]
pub(super) struct Listener {
    pub is_listening: bool,
    /// With the names of those who ask.
    backlog: VecDeque<(ConnectionId, Vec<u8>)>,
    /// Connections that await admission.
    accepted: usize,
}

impl Listener {
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn is_queued(&self, id: ConnectionId) -> bool {
        self.backlog.iter().any(|(queued, _)| *queued == id)
    }

    /// Returns whether there was room. If not, the dialler will ask again.
    pub fn push(&mut self, id: ConnectionId, name: &[u8]) -> bool {
        let has_room = self.backlog.len() + self.accepted < MAX_UNADMITTED;
        self.backlog.extend(has_room.then(|| (id, name.to_vec())));
        has_room
    }

    pub fn pop(&mut self) -> Option<(ConnectionId, Vec<u8>)> {
        self.backlog.pop_front()
    }

    pub fn on_accepted(&mut self) {
        self.accepted += 1;
    }

    /// A connection that awaited admission has been admitted or closed.
    pub fn on_settled(&mut self) {
        self.accepted -= 1;
    }
}
