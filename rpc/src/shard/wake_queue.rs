//! Waking the threads that wait on one shard one after another, while calls are quick.
//!
//! If a call takes less than a context switch, one thread that keeps its CPU gets more done than
//! several that each sleep for every call. So while that is seen to be the case, a thread whose wait
//! is over joins a queue. Only the first is woken, and it wakes the next as soon as it runs. A thread
//! that has gone on calling for a [`TURN`] gives way, and joins the queue too.
//!
//! Invariant: the first in the queue has been woken, and still holds its [`Ticket`]. So the queue
//! moves without any timer, and whatever the thread that drives does next.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Wake, Waker};
use std::time::Duration;

use caloris_fabric::Time;
use parking_lot::Mutex;

/// About what it costs to put a thread to sleep and wake it.
const QUICK_CALL: Duration = Duration::from_micros(4);
/// For so long after a quick call, threads are woken in turn. It is longer than a time slice.
const QUICK_FOR: Duration = Duration::from_millis(10);
/// So long a thread may go on calling while others are queued.
const TURN: Duration = Duration::from_micros(150);

thread_local!(static LAST_WOKEN: Cell<Time> = const { Cell::new(Time::ZERO) });

#[derive(Default)]
pub(super) struct WakeQueue {
    tickets: AtomicUsize,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The threads whose wait is over, and that have yet to run.
    ready: VecDeque<Arc<Sleeper>>,
    quick_until: Time,
}

struct Sleeper {
    queue: Arc<Mutex<State>>,
    thread: Waker,
    /// It has been woken or queued, or its ticket has gone. This changes under the queue's lock.
    is_spent: AtomicBool,
}

/// Held by a thread while it sleeps. Dropping it wakes the next.
pub(super) struct Ticket<'a> {
    queue: &'a WakeQueue,
    sleeper: Arc<Sleeper>,
}

impl WakeQueue {
    /// For a thread that is about to sleep, and that `thread` wakes.
    pub fn ticket(&self, thread: &Waker) -> Ticket<'_> {
        self.tickets.fetch_add(1, Relaxed);
        let (queue, thread) = (Arc::clone(&self.state), thread.clone());
        Ticket { queue: self, sleeper: Arc::new(Sleeper { queue, thread, is_spent: false.into() }) }
    }

    #[inline]
    pub fn has_sleepers(&self) -> bool {
        self.tickets.load(Relaxed) > 0
    }

    /// Takes note of a call that has ended. Returns whether its thread should give way.
    pub fn on_call_ended(&self, began: Time, now: Time) -> bool {
        let mut state = self.state.lock();
        if now - began < QUICK_CALL {
            state.quick_until = now + QUICK_FOR;
        }
        // The first is runnable, and so the scheduler sees to it.
        state.ready.len() > 1 && now - LAST_WOKEN.get() > TURN
    }
}

impl Ticket<'_> {
    /// Wakes the thread once, in its turn.
    pub fn waker(&self) -> Waker {
        Arc::clone(&self.sleeper).into()
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        let (now, mut state) = (Time::now(), self.queue.lock());
        if self.is_spent.swap(true, Relaxed) {
            return;
        }
        if now < state.quick_until {
            state.ready.push_back(Arc::clone(&self));
            if state.ready.len() > 1 {
                return;
            }
        }
        drop(state);
        self.thread.wake_by_ref();
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.queue.tickets.fetch_sub(1, Relaxed);
        LAST_WOKEN.set(Time::now());
        let mut state = self.queue.state.lock();
        self.sleeper.is_spent.store(true, Relaxed);
        let position = state.ready.iter().position(|it| Arc::ptr_eq(it, &self.sleeper));
        state.ready.retain(|it| !Arc::ptr_eq(it, &self.sleeper));
        if let (Some(0), Some(next)) = (position, state.ready.front().cloned()) {
            drop(state);
            next.thread.wake_by_ref();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::signal::Signal;
    use super::*;

    /// Wakes three sleepers, and returns their signals and tickets.
    fn wake_three(queue: &WakeQueue) -> ([Signal; 3], [Option<Ticket<'_>>; 3]) {
        let signals = [(); 3].map(|()| Signal::new());
        let tickets = signals.each_ref().map(|signal| Some(queue.ticket(signal.waker())));
        tickets.iter().flatten().for_each(|ticket| ticket.waker().wake());
        (signals, tickets)
    }

    fn with_quick_calls() -> WakeQueue {
        let queue = WakeQueue::default();
        queue.on_call_ended(Time::NEVER, Time::NEVER);
        queue
    }

    #[test]
    fn while_calls_are_slow_all_threads_are_woken_at_once() {
        let queue = WakeQueue::default();
        assert!(!queue.on_call_ended(Time::ZERO, Time::NEVER));
        assert!(wake_three(&queue).0.iter().all(Signal::is_raised));
    }

    #[test]
    fn while_calls_are_quick_each_thread_wakes_the_next_that_still_sleeps() {
        let queue = with_quick_calls();
        let (signals, mut tickets) = wake_three(&queue);
        let raised = || signals.each_ref().map(Signal::is_raised);
        assert!(queue.on_call_ended(Time::NEVER, Time::NEVER), "the caller has to give way");
        tickets[1] = None;
        assert_eq!(raised(), [true, false, false]);
        tickets[0] = None;
        assert_eq!(raised(), [true, false, true]);
    }

    #[test]
    fn a_waker_that_outlives_its_ticket_holds_nobody_up() {
        let queue = with_quick_calls();
        let late = queue.ticket(Waker::noop()).waker();
        late.wake();
        assert!(wake_three(&queue).0[0].is_raised());
    }
}
