//! How a pool's worker hands a small reply to a driver that is waiting for work.
//!
//! It takes no lock, and the replies that gather here share one write. The driver opens the mailbox
//! when it has nothing to do, and closes it before anything that may take long: handlers, sleeping,
//! leaving. So a reply never waits here for more than a poll. While it is closed, workers take the
//! lock and send their replies themselves.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use crossbeam::queue::SegQueue;

use super::{RequestState, State};
use crate::wire::SmallBytes;

#[derive(Default)]
pub(super) struct Mailbox {
    replies: SegQueue<(Arc<RequestState>, SmallBytes)>,
    is_open: AtomicBool,
}

impl Mailbox {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// Returns false if the mailbox may have closed first. The caller then has to deliver.
    pub fn post(&self, request: Arc<RequestState>, reply: &[u8]) -> bool {
        self.replies.push((request, SmallBytes::from_slice(reply)));
        // Pairs with the fence in `close`: either the driver sees the reply, or this sees it closed.
        fence(SeqCst);
        self.is_open()
    }

    pub fn open(&self) {
        if !self.is_open() {
            self.is_open.store(true, Relaxed);
        }
    }

    #[inline]
    pub fn close(&self, state: &mut State) {
        if self.is_open() {
            self.is_open.store(false, Relaxed);
            fence(SeqCst);
            self.deliver(state);
        }
    }

    /// Sends what has gathered, and returns whether there was anything.
    #[inline(never)]
    pub fn deliver(&self, state: &mut State) -> bool {
        let count = self.replies.len();
        for (request, reply) in (0..count).map_while(|_| self.replies.pop()) {
            request.meter.count(request.envelope.size, Some(reply.len()));
            state.incoming.close_request(&request);
            state.incoming.server.reply(&request.envelope, &reply, &mut state.io);
        }
        count > 0
    }
}
