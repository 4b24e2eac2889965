//! Dealing accepted connections out to the shards of an endpoint.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::{Bell, Error, ErrorKind};

/// One shard's part in sharing a listener, whose connections are of the type `T`.
///
/// The first shard accepts, and keeps a connection or puts it into another shard's queue, in turn.
/// A back end that has one reports [`Dealer::has_waiting`] from its `poll` and `prepare_wait`.
pub(crate) struct Dealer<T> {
    own: Arc<Queue<T>>,
    /// Only the first shard has any. A queue goes with its shard, and closes what waits in it.
    others: Vec<Weak<Queue<T>>>,
    /// How many turns there have been. The listeners of one endpoint count together.
    turns: Arc<AtomicUsize>,
}

#[repr(align(128))]
struct Queue<T> {
    bell: Bell,
    /// No other lock is taken under this one.
    waiting: Mutex<VecDeque<T>>,
    /// Changes under the lock, and is set before the bell rings. So a shard that silences its bell
    /// and then looks here misses nothing.
    has_waiting: AtomicBool,
}

impl<T> Dealer<T> {
    pub fn new(bell: &Bell) -> Self {
        let queue =
            Queue { bell: bell.clone(), waiting: Mutex::default(), has_waiting: false.into() };
        Self { own: Arc::new(queue), others: Vec::new(), turns: Arc::default() }
    }

    /// The dealer for another listener of the same shard.
    pub fn for_next_listener(&self) -> Self {
        Self { turns: Arc::clone(&self.turns), ..Self::new(&self.own.bell) }
    }

    /// The dealer of a new shard, which gets its share of this one's connections.
    pub fn new_shard(&mut self, bell: &Bell) -> Self {
        let shard = Self::new(bell);
        self.others.push(Arc::downgrade(&shard.own));
        shard
    }

    #[inline]
    pub fn has_waiting(&self) -> bool {
        self.own.has_waiting.load(Acquire)
    }

    /// A connection that was dealt to this shard.
    pub fn take(&self) -> Option<T> {
        let mut waiting = self.has_waiting().then(|| self.own.waiting.lock())?;
        self.own.has_waiting.store(waiting.len() > 1, Release);
        waiting.pop_front()
    }

    /// The next connection for this shard. Those before it that `accept` gives go to the others.
    pub fn next(
        &self,
        mut accept: impl FnMut() -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        if let Some(dealt) = self.take() {
            return Ok(Some(dealt));
        }
        while let Some(connection) = accept()? {
            let Some(queue) = self.next_turn() else { return Ok(Some(connection)) };
            let mut waiting = queue.waiting.lock();
            waiting.push_back(connection);
            queue.has_waiting.store(true, Release);
            drop(waiting);
            queue.bell.ring();
        }
        Ok(None)
    }

    /// `None` is this shard's turn. Those that have shut down are skipped.
    fn next_turn(&self) -> Option<Arc<Queue<T>>> {
        loop {
            let turn = self.turns.fetch_add(1, Relaxed) % (self.others.len() + 1);
            if let Some(queue) = self.others[turn.checked_sub(1)?].upgrade() {
                return Some(queue);
            }
        }
    }
}

/// The next connection of a listening socket, which only the first shard has.
pub(super) fn accept(listener: Option<&OwnedFd>) -> Result<Option<OwnedFd>, Error> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    match listener.map(|listener| accept_with(listener, flags)).transpose() {
        Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
        accepted => accepted.map_err(|cause| cannot_accept(cause.into())),
    }
}

pub(super) fn cannot_accept(cause: io::Error) -> Error {
    Error::os(ErrorKind::Io, "cannot accept a connection", cause)
}
