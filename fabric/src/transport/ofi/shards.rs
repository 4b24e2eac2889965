//! Several libfabric endpoints behind one address.
//!
//! Each shard has an endpoint on the one domain. The address is that of the first, its *home*.
//!
//! ```text
//! dialler                        home                    another shard
//!    | -- Connect, announcing -->  |                           |
//!    | <-- Redirect(name, life) -- |                           |
//!    | -- Connect, under a new id ---------------------------> |
//! ```
//!
//! - The home accepts a dialler itself if it is its turn, or if the dialler announced nothing.
//! - A dialler follows one `Redirect`, and only while it is connecting. It then has a new id, so
//!   whatever the home made of its repeated `Connect`s cannot reach it.
//! - Another shard's name does not outlive the process, so after a restart nothing there would
//!   answer `Unknown`. A peer whose probe goes unanswered therefore also probes the home, naming the
//!   shard's *life*, a random number. The home keeps silent while that shard lives. Any other
//!   endpoint at that address, of whichever release, answers `Unknown`.
//! - A shard that dials tells its peer of its home with `Home`, to the same end.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::packet::ConnectionId;

/// Beyond these, a repeated `Connect` may be dealt again, which only upsets the balance.
const REMEMBERED: usize = 4096;

/// Where to ask whether a shard still lives.
#[derive(Clone)]
pub(super) struct Home {
    pub name: Arc<[u8]>,
    pub life: u64,
}

/// Deals diallers out to the shards in turn. Only the home's knows any other shard.
#[derive(Default)]
pub(super) struct Redirector {
    /// The life and name of each. The name goes when the shard does.
    others: Vec<(u64, Weak<[u8]>)>,
    /// Zero is the home's, and the rest are those of `others`.
    next_turn: usize,
    /// The turns of the diallers that were last redirected, the newest first.
    recent: VecDeque<(ConnectionId, usize)>,
}

impl Redirector {
    pub fn add_shard(&mut self, life: u64, name: &Arc<[u8]>) {
        self.others.push((life, Arc::downgrade(name)));
    }

    pub fn is_alive(&self, life: u64) -> bool {
        self.others.iter().any(|(known, name)| *known == life && name.strong_count() > 0)
    }

    /// The life and name of the shard that gets this dialler, unless the home does.
    pub fn deal(&mut self, id: ConnectionId) -> Option<(u64, Arc<[u8]>)> {
        let earlier = self.recent.iter().find(|(known, _)| *known == id);
        if let Some(shard) = earlier.and_then(|(_, turn)| self.shard(*turn)) {
            return Some(shard);
        }
        loop {
            let turn = self.next_turn;
            self.next_turn = (turn + 1) % (self.others.len() + 1);
            if turn == 0 {
                return None;
            }
            if let Some(shard) = self.shard(turn) {
                self.recent.truncate(REMEMBERED - 1);
                self.recent.push_front((id, turn));
                return Some(shard);
            }
        }
    }

    fn shard(&self, turn: usize) -> Option<(u64, Arc<[u8]>)> {
        let (life, name) = &self.others[turn - 1];
        Some((*life, name.upgrade()?))
    }
}
