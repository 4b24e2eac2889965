//! A thread that waits on an engine: it drives when it can, and stands by when it cannot.
//!
//! It has one *home* shard. While it drives that, it also looks after the shards that have no thread
//! of their own. With `n` servers, each of those has every `n`th shard. With none, any waiter takes a
//! turn at whichever shards are free.

use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use caloris_fabric::__private::preemptions;
use caloris_fabric::{Time, Wait};
use parking_lot::MutexGuard;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::driver::DriverGuard;
use super::operation::start_call;
use super::signal::Signal;
use super::spin::Pause;
use super::wake_queue::Ticket;
use super::{Batch, CallRequest, Locked, Outcome, Role, Shard};
use crate::Result;
use crate::node::{
    Driving, Node, end_waiting_for_call, is_simulated_job, is_worker, pause_simulated_job,
};
use crate::protocol::OpId;

/// A waiter looks after idle shards only this often, so that waiters seldom meet.
const ROUND_EVERY: Duration = Duration::from_micros(100);

/// What a thread waits for.
#[derive(Clone, Copy)]
enum Goal<'a> {
    /// The end of an operation on its home shard. That needs no waker unless the thread sleeps.
    Operation(OpId),
    /// Its signal, which wakes a future.
    Signal(&'a Signal),
    /// Any work, or the engine's close.
    Work,
}

impl Goal<'_> {
    /// Sees to it that reaching it, which has not happened, raises `signal` through `waker`.
    fn arm(self, signal: &Signal, waker: &Waker, locked: &mut Locked<'_>) {
        if let Self::Operation(_) | Self::Work = self {
            signal.lower();
        }
        if let Self::Operation(op) = self
            && let Some(old) = locked.outgoing.operations.waker(op).replace(waker.clone())
            && !old.will_wake(waker)
        {
            locked.io.deferred.discard(Box::new(old));
        }
    }
}

struct Waiter<'a> {
    home: DriverGuard<'a>,
    /// A thread that only drives needs none of this.
    rare: Option<Rare>,
}

struct Rare {
    signal: Rc<Signal>,
    /// The engine's shards, once the thread has had to look after others.
    shards: Vec<Arc<Shard>>,
}

/// The role of a thread that wants to wait.
#[inline]
fn role(node: &Node) -> Role {
    match () {
        _ if is_worker() || node.has_progress_threads() => Role::Passive,
        #[cfg(feature = "tokio")]
        _ if node.runtime.may_depend_on_this_thread() => Role::InRuntime,
        _ => Role::Waiter,
    }
}

/// The short way: starts a call and waits for it, holding the lock from one to the other.
#[inline(always)]
pub(crate) fn call_and_wait(shard: &Arc<Shard>, call: CallRequest<'_>) -> Result<Outcome> {
    let _driving = Driving::begin()?;
    let (locked, op, now) = start_call(shard, call, true)?;
    Ok(until_ended(shard, locked, op, now))
}

pub(super) fn for_operation(shard: &Arc<Shard>, op: OpId) -> Result<Outcome> {
    shard.node.check_process()?;
    let _driving = Driving::begin()?;
    Ok(until_ended(shard, shard.lock(), op, shard.node.now()))
}

#[inline(always)]
fn until_ended(shard: &Arc<Shard>, locked: Locked<'_>, op: OpId, now: Time) -> Outcome {
    // Declared first, so that after a panic it is dropped once the lock is free: it takes that again.
    let mut waiter;
    let mut locked = locked;
    if !locked.outgoing.operations.has_ended(op) {
        waiter = Waiter::new(shard, role(&shard.node));
        waiter.run(&mut locked, Goal::Operation(op), Time::NEVER, now);
        waiter.home.leave(&mut locked);
        if waiter.rare.is_none() {
            // It never slept, so it owns nothing, and saying so spares the code to drop it.
            std::mem::forget(waiter);
        }
        if shard.wake_queue.has_sleepers() {
            give_way_if_due(shard, &mut locked, now);
        }
    }
    locked.outgoing.operations.take(op)
}

/// For a thread whose wait is over while others sleep.
#[cold]
fn give_way_if_due(shard: &Shard, locked: &mut Locked<'_>, began: Time) {
    if shard.wake_queue.on_call_ended(began, Time::now()) {
        let signal = Signal::of_this_thread();
        signal.lower();
        locked.unlocked(|| {
            let ticket = shard.wake_queue.ticket(signal.waker());
            ticket.waker().wake();
            signal.park(None);
        });
    }
}

/// Blocks until `future` is ready. If that is not allowed, it has not been polled.
pub(crate) fn block_on<F: Future>(shard: &Arc<Shard>, future: Pin<&mut F>) -> Result<F::Output> {
    shard.node.check_process()?;
    let _driving = Driving::begin()?;
    let role = role(&shard.node);
    let output = until_ready(shard, role, future);
    if role == Role::Passive {
        end_waiting_for_call();
    }
    Ok(output)
}

/// Drives this thread's part of the shards until `closed` is ready.
pub(crate) fn serve<F: Future>(any: &Arc<Shard>, closed: F) -> Result<F::Output> {
    any.node.check_process()?;
    let _driving = Driving::begin()?;
    let rank = any.node.servers.fetch_add(1, Relaxed);
    any.all().for_each(|shard| shard.lock().count_drivers(Role::Server, 1));
    let output = until_ready(&any.at(rank % any.node.shard_count), Role::Server, pin!(closed));
    any.all().for_each(|shard| shard.lock().count_drivers(Role::Server, -1));
    Ok(output)
}

fn until_ready<F: Future>(shard: &Arc<Shard>, role: Role, mut future: Pin<&mut F>) -> F::Output {
    let mut waiter = Waiter::new(shard, role);
    let signal = Rc::clone(&waiter.rare().signal);
    loop {
        signal.lower();
        let batch = Batch::begin(shard);
        let context = &mut Context::from_waker(signal.waker());
        if let Poll::Ready(output) = future.as_mut().poll(context) {
            return output;
        }
        waiter.until_raised(batch, &signal);
    }
}

/// Does the work that is ready, waiting up to `timeout` for some. Returns whether there was any.
pub(crate) fn progress(shard: &Arc<Shard>, timeout: Duration) -> Result<bool> {
    let _driving = Driving::begin()?;
    let now = shard.node.now();
    let mut waiter = Waiter::new(shard, role(&shard.node));
    let mut locked = shard.lock();
    let has_worked = waiter.run(&mut locked, Goal::Work, now + timeout, now);
    waiter.home.leave(&mut locked);
    Ok(has_worked)
}

impl<'a> Waiter<'a> {
    #[inline]
    fn new(shard: &'a Arc<Shard>, role: Role) -> Self {
        Self { home: DriverGuard::new(shard, role), rare: None }
    }

    fn rare(&mut self) -> &mut Rare {
        let new = || Rare { signal: Signal::of_this_thread(), shards: Vec::new() };
        self.rare.get_or_insert_with(new)
    }

    /// `batch` has the messages of the poll before.
    fn until_raised(&mut self, batch: Batch<'_>, signal: &Signal) {
        let shard = self.home.shard;
        let mut locked = shard.lock();
        batch.end_locked();
        self.run(&mut locked, Goal::Signal(signal), Time::NEVER, shard.node.now());
        // The future may take its time.
        shard.mailbox.close(&mut locked);
    }

    /// Goes on until the goal is reached or it is `until`. Returns whether its last turn did work.
    #[inline(always)]
    fn run(&mut self, locked: &mut Locked<'_>, goal: Goal, until: Time, mut now: Time) -> bool {
        let (node, mut is_clock_stale) = (&*self.home.shard.node, false);
        loop {
            if !self.home.try_drive(locked) {
                if self.is_reached(goal, locked, false) {
                    return false;
                }
                self.stand_by(locked, goal, until);
                now = node.now();
                if now >= until || self.is_reached(goal, locked, false) {
                    return false;
                }
                continue;
            }
            let mut has_worked = self.home.step(locked, now);
            if node.shard_count > 1 {
                has_worked |= self.look_after_others(locked, goal, now);
            }
            let is_done = self.is_reached(goal, locked, has_worked) || now >= until;
            let spin = &mut self.home.state.as_mut().expect("it has just driven").spin;
            match (has_worked, is_done) {
                (true, _) => spin.found_work(),
                (false, true) => spin.interrupt(),
                (false, false) if !locked.election.may_drive(self.home.role) => {}
                (false, false) if locked.io.deferred.is_empty() => {
                    let has_message = self.idle(locked, goal, now, until);
                    // Reading the clock would delay the message, so once it is left out.
                    is_clock_stale = has_message && !is_clock_stale;
                    if is_clock_stale {
                        continue;
                    }
                }
                (false, false) => {}
            }
            if is_done {
                return has_worked;
            }
            if !locked.io.deferred.is_empty() {
                self.home.pause(locked);
                locked.settle();
            } else if has_worked {
                // A transfer's steps leave nothing to do without the lock, but others want it too.
                MutexGuard::bump(&mut locked.state);
            }
            now = node.now();
        }
    }

    #[inline(always)]
    fn is_reached(&self, goal: Goal, locked: &Locked<'_>, has_worked: bool) -> bool {
        match goal {
            Goal::Operation(op) => locked.outgoing.operations.has_ended(op),
            Goal::Signal(signal) => signal.is_raised(),
            Goal::Work => has_worked || self.home.shard.node.lifecycle.is_closed(),
        }
    }

    #[inline(never)]
    fn stand_by(&mut self, locked: &mut Locked<'_>, goal: Goal, mut until: Time) {
        let (shard, signal) = (self.home.shard, Rc::clone(&self.rare().signal));
        if shard.node.settings.network.is_some() && is_simulated_job() {
            goal.arm(&signal, signal.waker(), locked);
            locked.io.endpoint.flush();
            return locked.unlocked(|| pause_simulated_job(|| signal.is_raised()));
        }
        // Only threads that would drive for their own calls gain by taking turns.
        let takes_turns =
            matches!(goal, Goal::Operation(_)) && locked.election.may_drive(self.home.role);
        let ticket = takes_turns.then(|| shard.wake_queue.ticket(signal.waker()));
        let waker = ticket.as_ref().map_or_else(|| signal.waker().clone(), Ticket::waker);
        goal.arm(&signal, &waker, locked);
        self.home.stand_by(locked, &signal, waker);
        let (now, is_undriven) = (shard.node.now(), locked.election.is_undriven());
        locked.io.endpoint.flush();
        locked.unlocked(|| {
            // If nobody drives, the call of a thread that must not do so still has to time out.
            for shard in shard.all().take_while(|_| is_undriven) {
                let state = &mut *shard.lock();
                state.outgoing.expire(now, &mut state.io);
                until = until.min(state.outgoing.operations.next_deadline(now));
            }
            signal.park(until.left(now));
            drop(ticket);
        });
    }

    /// Spins, yields or sleeps after a step that found nothing. Returns whether it saw a message.
    #[inline(never)]
    fn idle(&mut self, locked: &mut Locked<'_>, goal: Goal, now: Time, until: Time) -> bool {
        let (shard, Some(state)) = (self.home.shard, &mut self.home.state) else { return false };
        let has_workers = locked.incoming.server.has_open() && shard.node.pools.exist();
        let pause = match shard.node.settings.network {
            // A virtual clock moves only during sleep.
            Some(_) => Pause::Sleep,
            None => state.spin.pause(now, locked.outgoing.expects_answer(), has_workers),
        };
        if has_workers && pause != Pause::Sleep && shard.node.shard_count <= self.servers().max(1) {
            shard.mailbox.open();
        }
        let Some(state) = &mut self.home.state else { return false };
        match pause {
            Pause::Spin => {
                locked.io.endpoint.post(&mut state.lookout);
                return locked.unlocked(|| state.lookout.watch());
            }
            Pause::Yield => locked.unlocked(|| {
                let before = Time::now();
                std::thread::yield_now();
                state.spin.yielded(before, Time::now(), preemptions);
            }),
            Pause::Sleep => {
                state.lookout.dismiss();
                state.next_round = Time::ZERO;
                self.sleep(locked, goal, now, until);
                self.home.state.iter_mut().for_each(|it| it.spin.slept(shard.node.now() - now));
            }
        }
        false
    }

    fn servers(&self) -> usize {
        self.home.shard.node.servers.load(Relaxed)
    }

    #[inline(never)]
    fn sleep(&mut self, locked: &mut Locked<'_>, goal: Goal, now: Time, until: Time) {
        let (home, signal) = (self.home.shard, Rc::clone(&self.rare().signal));
        goal.arm(&signal, signal.waker(), locked);
        let mut wait = locked.prepare_wait(now).min(Wait::Until(until));
        locked.unlocked(|| {
            // It keeps the tokens that it gets, so that it is the one who is woken for those shards.
            let mut others: Vec<_> = self.others().collect();
            for other in &mut others {
                let mut locked = other.shard.lock();
                match other.try_drive(&mut locked) {
                    true => wait = wait.min(locked.prepare_wait(now)),
                    false => other.stand_by(&mut locked, &signal, signal.waker().clone()),
                }
            }
            let driven = || others.iter().filter(|it| it.state.is_some()).map(|it| &**it.shard);
            match (wait, &home.node.settings.network) {
                (Wait::Busy, _) => {}
                (Wait::Until(time), Some(network)) if time < Time::NEVER => {
                    network.advance(time - now)
                }
                (Wait::Until(time), _) => {
                    signal.sleep_on(&home.bell, || sleep_on_bells(home, driven(), time.left(now)))
                }
            }
            driven().for_each(|shard| shard.lock().finish_wait());
        });
        locked.finish_wait();
    }

    /// A guard for each of the other shards that this thread has to look after.
    fn others(&mut self) -> impl Iterator<Item = DriverGuard<'_>> {
        let DriverGuard { shard: home, role, .. } = self.home;
        let stride = if role == Role::Server { self.servers() } else { 1 };
        let shards = &mut self.rare().shards;
        if shards.is_empty() && home.node.shard_count > stride {
            shards.extend(home.all());
        }
        let others = shards.iter().skip(home.index % stride).step_by(stride);
        let others = others.filter(move |shard| !Arc::ptr_eq(shard, home));
        others.map(move |shard| DriverGuard::new(shard, role))
    }

    /// Gives each of those one step, if that is due. Returns whether any had work.
    #[inline(never)]
    fn look_after_others(&mut self, locked: &mut Locked<'_>, goal: Goal, now: Time) -> bool {
        let is_due = match (self.home.role, goal, &self.home.state) {
            (Role::Server, ..) => self.servers() < self.home.shard.node.shard_count,
            (_, Goal::Operation(_) | Goal::Signal(_), Some(state)) => now >= state.next_round,
            _ => true,
        };
        if !is_due {
            return false;
        }
        let step = |mut other: DriverGuard<'_>| {
            // The handlers of the shard before may have taken a while.
            let (now, mut locked) = (other.shard.node.now(), other.shard.lock());
            let has_worked = other.try_drive(&mut locked) && other.step(&mut locked, now);
            other.leave(&mut locked);
            has_worked
        };
        let has_worked = locked.unlocked(|| self.others().fold(false, |any, it| step(it) | any));
        let next_round = if has_worked { now } else { now + ROUND_EVERY };
        self.home.state.iter_mut().for_each(|state| state.next_round = next_round);
        has_worked
    }
}

fn sleep_on_bells<'a>(
    home: &'a Shard,
    others: impl Iterator<Item = &'a Shard>,
    timeout: Option<Duration>,
) {
    let watch = |shard: &'a Shard| PollFd::new(&shard.bell, PollFlags::IN);
    let mut bells: Vec<_> = others.map(watch).collect();
    if bells.is_empty() {
        return home.bell.sleep(timeout);
    }
    bells.push(watch(home));
    let _ = poll(&mut bells, timeout.and_then(|span| Timespec::try_from(span).ok()).as_ref());
}
