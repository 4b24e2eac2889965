//! The callbacks of one class that wait for `HG_Trigger`.
//!
//! Its lock is the innermost: wakers take it, and nothing is taken or dropped under it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::{Poll, Waker};
use std::time::Instant;

use caloris::{Error, Request, raw};
use parking_lot::{Condvar, Mutex, MutexGuard};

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
    pub request: Request,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ContextId(u64);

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
    /// How many contexts there have been. Until the second, every entry is for the first.
    contexts_created: AtomicU64,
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
        self.responder.send(Err(why));
    }
}

impl Entry {
    fn is_for(&self, context: ContextId) -> bool {
        !matches!(self, Self::Completion(id, _) if *id != context)
    }
}

impl State {
    #[cold]
    fn find(&self, context: ContextId) -> Option<usize> {
        self.entries.iter().position(|entry| entry.is_for(context))
    }
}

impl Queue {
    pub fn add_context(&self) -> ContextId {
        ContextId(self.contexts_created.fetch_add(1, Relaxed))
    }

    #[inline(always)]
    pub fn push(&self, entry: Entry) {
        let mut state = self.state.lock();
        state.entries.push_back(entry);
        self.len.store(state.entries.len(), Release);
        if state.wakers.is_empty() {
            drop(state);
        } else {
            wake_all(state);
        }
        self.has_grown.notify_all();
    }

    pub fn is_empty(&self) -> bool {
        self.len.load(Acquire) == 0
    }

    pub fn has_any(&self, context: ContextId) -> bool {
        !self.is_empty()
            && (self.contexts_created.load(Relaxed) == 1
                || self.state.lock().find(context).is_some())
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

    #[inline(always)]
    pub fn pop(&self, context: ContextId) -> Option<Entry> {
        let mut state = self.state.lock();
        let is_first = state.entries.front()?.is_for(context);
        let index = if is_first { None } else { Some(state.find(context)?) };
        self.len.store(state.entries.len() - 1, Release);
        match index {
            None => state.entries.pop_front(),
            Some(index) => state.entries.remove(index),
        }
    }

    /// Returns whether an entry has come in time.
    #[cold]
    pub fn wait(&self, context: ContextId, deadline: Instant) -> bool {
        let (mut state, is_idle) = (self.state.lock(), |it: &mut State| it.find(context).is_none());
        !self.has_grown.wait_while_until(&mut state, is_idle, deadline).timed_out()
    }

    pub fn take_all(&self) -> VecDeque<Entry> {
        let mut state = self.state.lock();
        self.len.store(0, Release);
        std::mem::take(&mut state.entries)
    }
}

#[cold]
fn wake_all(mut state: MutexGuard<'_, State>) {
    let wakers = std::mem::take(&mut state.wakers);
    drop(state);
    wakers.into_iter().for_each(Waker::wake);
}
