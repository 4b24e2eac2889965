//! The owner of a stream, as its holder sees it.
//!
//! An owner is not driven while its reader or writer blocks. So the transfers of a stream are not
//! subject to `stall_timeout`, and its turns have no deadline: [`Watch`] keeps the stream's own.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use caloris_bulk::__private::Outstanding;
use caloris_fabric::{Address, PeerId, Time};

use super::{RemoteStream, TURN, Turn};
use crate::node::{Serving, is_worker, is_worker_wanted};
use crate::shard::Target;
use crate::{BufferPool, Engine, Error, ErrorKind, Peer, PendingCall, RemoteBulk, Request, Sleep};

pub(super) struct Lender {
    peer: Peer,
    /// The stream's limit on time without progress.
    timeout: Duration,
    stream: u64,
    /// The calls that ask for pieces, oldest first.
    pub turns: VecDeque<PendingCall<RemoteBulk>>,
}

/// The clock of one wait for the owner. It starts afresh whenever the owner answers a turn.
#[derive(Default)]
pub(super) struct Watch {
    tick: Option<Sleep>,
    /// How many turns had been answered at the last tick, and since when.
    answered: Option<(usize, Time)>,
    /// A worker that waits counts as held up by its caller, as it would in a transfer.
    outstanding: Option<Outstanding>,
}

impl Lender {
    pub fn new(engine: &Engine, remote: &RemoteStream) -> Self {
        let (owner, address) = (PeerId::from_bits(remote.owner), Address::of_peer(&remote.address));
        Self {
            peer: Peer::new(
                engine.clone(),
                Target::owner(owner, address.ok(), engine.node().shard_count),
            ),
            timeout: Duration::from_nanos(remote.patience),
            stream: remote.stream,
            turns: VecDeque::new(),
        }
    }

    /// Asks for another piece.
    pub fn turn(&mut self, returned: Option<u64>, parent: Option<&Request>) {
        let call = self.peer.call(TURN, &Turn { stream: self.stream, returned });
        let call = if let Some(parent) = parent { call.within(parent) } else { call };
        self.turns.push_back(call.timeout(None).into_future());
    }
}

impl Watch {
    /// Ready when the wait has to fail. If the waiter has buffers `of_pool` in flight, that is
    /// already when no byte has moved for `stall_timeout` while others wait for them; and
    /// likewise if it is a worker.
    pub fn poll(
        &mut self,
        lender: &Lender,
        of_pool: Option<&BufferPool>,
        cx: &mut Context<'_>,
    ) -> Poll<Error> {
        /// A peer chooses the timeout, and must not make this side spin.
        const SHORTEST_TICK: Duration = Duration::from_millis(1);
        let engine = lender.peer.engine();
        let stall_timeout = engine.common().config.stall_timeout;
        if self.tick.is_none() && is_worker() {
            self.outstanding = Serving::account().map(|account| account.begin_transfer(true));
        }
        loop {
            if let Some(tick) = &mut self.tick
                && let Err(closed) = ready!(Pin::new(tick).poll(cx))
            {
                return Poll::Ready(closed);
            }
            let (count, now) =
                (lender.turns.iter().filter(|turn| turn.has_ended()).count(), engine.node().now());
            self.answered.take_if(|(known, _)| *known != count);
            let waited = now - self.answered.get_or_insert((count, now)).1;
            let is_wanted = |pool: &BufferPool| pool.statistics().iter().any(|it| it.waiting > 0);
            let why = if waited >= lender.timeout {
                format!("{:?}", lender.timeout)
            } else if of_pool.is_some_and(is_wanted)
                && let owner = lender.peer.for_this_thread()
                && owner.target.has_stalled(owner.shard())
            {
                format!("{stall_timeout:?}, while others wait for the buffers that it holds")
            } else if waited >= stall_timeout && is_worker_wanted() {
                format!("{stall_timeout:?}, while other callers wait for the thread that it holds")
            } else {
                let span = (lender.timeout.min(stall_timeout) / 4).max(SHORTEST_TICK);
                self.tick = Some(engine.sleep(span));
                continue;
            };
            self.outstanding.take().into_iter().for_each(|it| it.fail(true));
            let message = format_args!("the stream made no progress for {why}");
            return Poll::Ready(Error::new(ErrorKind::TimedOut, message));
        }
    }
}
