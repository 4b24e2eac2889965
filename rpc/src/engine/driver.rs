//! The driver's seat, which one thread has at a time, and the step that it repeats.

use std::sync::Arc;

use caloris_fabric::__private::{Lookout, catch_panic};
use caloris_fabric::{Events, Time, Wait};

use super::Shared;
use super::patience::{Patience, Pause};
use super::seat::Role;
use super::signal::Signal;
use super::turn::Batch;
use crate::WaitStrategy;
use crate::handler::perform;
use crate::protocol::{Later, Work};

/// What a driver works with. It is kept, so that a step allocates nothing.
pub(super) struct Kit {
    events: Events,
    work: Vec<Work>,
    later: Later,
    lookout: Lookout,
    expects_answer: bool,
    patience: Patience,
}

/// One thread's stay at an engine. It drives when it can, and stands by when it cannot.
pub(super) struct Visit<'a> {
    shared: &'a Arc<Shared>,
    signal: &'a Signal,
    role: Role,
    kit: Option<Box<Kit>>,
    has_stood: bool,
}

impl<'a> Visit<'a> {
    #[inline]
    pub fn new(shared: &'a Arc<Shared>, signal: &'a Signal, role: Role) -> Self {
        if role == Role::Server {
            let mut core = shared.lock();
            core.state().seat.add_server();
            // A waiter that is asleep in the seat has to get up.
            core.wake_sleepers();
        }
        Self { shared, signal, role, kit: None, has_stood: false }
    }

    /// Drives or stands by until something has happened, the signal is raised, or it is `until`.
    ///
    /// Returns whether this thread did any work.
    #[inline]
    pub fn attend(&mut self, until: Time) -> bool {
        if self.kit.is_none() && !self.take_seat_or_stand(until) {
            return false;
        }
        let (mut now, mut has_tripped) = (self.shared.now(), false);
        loop {
            let Some(kit) = &mut self.kit else { return false };
            let (worked, must_leave) = kit.step(self.shared, now, self.role);
            if worked {
                kit.patience.found_work();
            }
            if worked || must_leave || self.signal.is_raised() || now >= until {
                kit.patience.interrupt();
                if must_leave {
                    self.leave();
                }
                return worked;
            }
            // A virtual clock moves only during sleep.
            let pause = match self.shared.config.network {
                Some(_) => Pause::Sleep,
                None => kit.patience.pause(now, kit.expects_answer),
            };
            match pause {
                Pause::Spin => {
                    // Reading the clock would delay the message, so once it is left out.
                    has_tripped = !has_tripped && kit.lookout.watch();
                    if !has_tripped {
                        now = self.shared.now();
                    }
                }
                Pause::Yield => {
                    let before = Time::now();
                    std::thread::yield_now();
                    now = Time::now();
                    kit.patience.yielded(before, now);
                }
                Pause::Sleep => {
                    kit.lookout.dismiss();
                    self.sleep(now, until);
                    let before = std::mem::replace(&mut now, self.shared.now());
                    self.kit.iter_mut().for_each(|kit| kit.patience.slept(now - before));
                }
            }
        }
    }

    #[inline]
    fn take_seat_or_stand(&mut self, until: Time) -> bool {
        let mut core = self.shared.lock();
        let seat = &mut core.state().seat;
        self.kit = seat.take_or_stand(self.role, self.signal);
        if self.kit.is_some() {
            return true;
        }
        // If nobody drives, the call of a thread that must not do so still has to time out.
        let is_undriven = seat.is_undriven();
        self.has_stood = true;
        let (now, mut until) = (self.shared.now(), until);
        if is_undriven {
            core.expire(now);
            until = until.min(core.next_deadline());
        }
        core.endpoint.flush();
        drop(core);
        self.signal.park(until.left(now));
        false
    }

    fn sleep(&self, now: Time, until: Time) {
        if let Wait::Until(deadline) = self.shared.prepare_wait(now) {
            match (&self.shared.config.network, deadline.min(until).left(now)) {
                (Some(network), Some(span)) => network.advance(span),
                // A server that came before the preparation did not ring.
                _ if self.shared.lock().state().seat.must_yield(self.role) => {}
                (_, timeout) => self.signal.sleep_on(&self.shared.bell, timeout),
            }
        }
        self.shared.finish_wait();
    }

    /// Gives the seat up, and tells whoever may want it.
    #[inline]
    fn leave(&mut self) {
        let mut core = self.shared.lock();
        let super::shared::State { core: protocol, seat } = core.state();
        if self.kit.is_some() {
            // An event loop that sleeps meanwhile has to prepare its wait afresh.
            protocol.wake_sleepers();
        }
        seat.leave(self.kit.take(), self.signal, &mut protocol.later.wakers);
    }
}

impl Drop for Visit<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.role == Role::Server {
            self.shared.lock().state().seat.remove_server();
        }
        if self.kit.is_some() || self.has_stood || self.role == Role::Server {
            self.leave();
        }
    }
}

impl Kit {
    pub fn new(strategy: WaitStrategy) -> Box<Self> {
        Box::new(Self {
            events: Events::new(),
            work: Vec::new(),
            later: Later::default(),
            lookout: Lookout::default(),
            expects_answer: false,
            patience: Patience::new(strategy),
        })
    }

    /// One turn of the engine. Returns whether anything happened, and whether to leave the seat.
    #[inline]
    fn step(&mut self, shared: &Arc<Shared>, now: Time, role: Role) -> (bool, bool) {
        let _batch = Batch::begin(shared);
        let mut core = shared.lock();
        let mut worked = core.poll(now, &mut self.events, &mut self.work);
        let must_leave = core.state().seat.must_yield(role);
        if worked {
            std::mem::swap(&mut core.later, &mut self.later);
        } else {
            core.endpoint.post(&mut self.lookout);
            self.expects_answer = core.expects_answer();
        }
        drop(core);
        if worked {
            let events = ClearOnDrop(&mut self.events);
            for (position, work) in self.work.drain(..).enumerate() {
                // The handlers before this one may have taken a while.
                let now = if position == 0 { now } else { shared.now() };
                let _ = catch_panic("serving a request", || perform(shared, work, events.0, now));
            }
            self.later.run();
        }
        worked |= shared.tasks.run_runnable();
        (worked, must_leave)
    }
}

/// Clearing may drop the user's memory, so it must not be left to the next poll, under the lock.
struct ClearOnDrop<'a>(&'a mut Events);

impl Drop for ClearOnDrop<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.clear();
    }
}

impl Shared {
    pub(super) fn prepare_wait(&self, now: Time) -> Wait {
        let wait = self.lock().prepare_wait(now);
        if self.tasks.prepare_wait() { wait } else { Wait::Busy }
    }

    pub(super) fn finish_wait(&self) {
        self.tasks.finish_wait();
        self.lock().finish_wait();
    }
}
