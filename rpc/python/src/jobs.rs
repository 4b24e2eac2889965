//! The requests that wait for Python to run their handlers.
//!
//! They count against their callers' windows and the engine's budget, which bounds the queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use caloris::raw::{self, Dynamic, Shape};
use futures_channel::oneshot;
use parking_lot::Mutex;

pub struct Job {
    /// Python's number for the handler.
    pub handler: usize,
    pub request: caloris::Request,
    pub arguments: Dynamic,
    pub returns: Arc<Shape>,
    pub answer: Answer,
    pub halves: Option<(raw::Sender, raw::Receiver)>,
}

pub enum Answer {
    Reply(raw::Responder),
    /// How a channel's handler has ended.
    End(oneshot::Sender<caloris::Result<()>>),
}

#[derive(Default)]
pub struct Jobs(Mutex<Queues>);

#[derive(Default)]
struct Queues {
    plain: VecDeque<Job>,
    /// Only an event loop can run these.
    coroutines: VecDeque<Job>,
    wakers: Vec<Waker>,
}

impl Jobs {
    pub fn push(&self, job: Job, is_coroutine: bool) {
        let mut queues = self.0.lock();
        if is_coroutine { &mut queues.coroutines } else { &mut queues.plain }.push_back(job);
        let wakers = std::mem::take(&mut queues.wakers);
        drop(queues);
        wakers.into_iter().for_each(Waker::wake);
    }

    pub fn poll_plain(&self, cx: &mut Context<'_>) -> Poll<Job> {
        let mut queues = self.0.lock();
        let job = queues.plain.pop_front();
        job.map_or_else(|| (queues.register(cx.waker()), Poll::Pending).1, Poll::Ready)
    }

    /// Takes all, and has `waker` woken for the next.
    pub fn take_all(&self, waker: &Waker) -> Vec<Job> {
        let queues = &mut *self.0.lock();
        queues.register(waker);
        queues.plain.drain(..).chain(queues.coroutines.drain(..)).collect()
    }
}

impl Queues {
    fn register(&mut self, waker: &Waker) {
        if !self.wakers.iter().any(|known| known.will_wake(waker)) {
            // Those of threads and loops that have ended would pile up while no job comes.
            if self.wakers.len() >= 1024 {
                self.wakers.drain(..).for_each(Waker::wake);
            }
            self.wakers.push(waker.clone());
        }
    }
}
