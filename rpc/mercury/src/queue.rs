//! The callbacks of one class that wait for `HG_Trigger`.
//!
//! Its lock is the innermost: wakers take it, and nothing is taken or dropped under it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Poll, Waker};
use std::time::Instant;

use caloris::{Error, raw};
use parking_lot::{Condvar, Mutex};

use crate::address::Address;
use crate::message::Message;
use crate::registry::Registration;

/// A call or a transfer, which is queued whenever it may have ended.
pub trait Completion: Send + Sync {
    /// Runs the callback if it has ended, and returns whether it had.
    fn trigger(self: Arc<Self>) -> bool;
}

/// Drops it out of line, since that may use the engine.
#[inline(never)]
pub fn discard(completion: Arc<impl Completion>) {
    drop(completion);
}

/// A request that no handler has seen.
pub struct Arrival {
    pub registration: Arc<Registration>,
    pub caller: Arc<Address>,
    pub arguments: Message,
    pub responder: raw::Responder,
    pub is_one_way: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ContextId(pub u64);

pub enum Entry {
    /// It is for any context.
    Request(Arrival),
    Completion(ContextId, Arc<dyn Completion>),
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    /// That of the entries, so that finding none takes no lock.
    len: AtomicUsize,
    /// For the threads that wait in `HG_Trigger`.
    has_grown: Condvar,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    /// The threads that wait in `HG_Progress`.
    wakers: Vec<Waker>,
}

impl Arrival {
    pub fn refuse(self, why: Error) {
        self.responder.send(Err(raw::Failure::before_running(why)));
    }
}

impl State {
    fn find(&self, context: ContextId) -> Option<usize> {
        let is_for = |entry: &Entry| !matches!(entry, Entry::Completion(id, _) if *id != context);
        self.entries.iter().position(is_for)
    }
}

impl Queue {
    pub fn push(&self, entry: Entry) {
        let mut state = self.state.lock();
        state.entries.push_back(entry);
        self.len.store(state.entries.len(), Release);
        let wakers = (!state.wakers.is_empty()).then(|| std::mem::take(&mut state.wakers));
        drop(state);
        self.has_grown.notify_all();
        wakers.into_iter().flatten().for_each(Waker::wake);
    }

    pub fn has_any(&self, context: ContextId) -> bool {
        self.len.load(Acquire) > 0 && self.state.lock().find(context).is_some()
    }

    pub fn poll_any(&self, context: ContextId, waker: &Waker) -> Poll<()> {
        let mut state = self.state.lock();
        if state.find(context).is_some() {
            return Poll::Ready(());
        }
        if !state.wakers.iter().any(|known| known.will_wake(waker)) {
            state.wakers.push(waker.clone());
        }
        Poll::Pending
    }

    /// Waits for one until the `deadline`, if there is one.
    #[inline(never)]
    pub fn pop(&self, context: ContextId, deadline: Option<Instant>) -> Option<Entry> {
        if deadline.is_none() && self.len.load(Acquire) == 0 {
            return None;
        }
        let mut state = self.state.lock();
        loop {
            if let Some(index) = state.find(context) {
                self.len.store(state.entries.len() - 1, Release);
                return match index {
                    0 => state.entries.pop_front(),
                    _ => state.entries.remove(index),
                };
            }
            if self.has_grown.wait_until(&mut state, deadline?).timed_out() {
                return None;
            }
        }
    }

    pub fn take_all(&self) -> VecDeque<Entry> {
        let mut state = self.state.lock();
        self.len.store(0, Release);
        std::mem::take(&mut state.entries)
    }
}
