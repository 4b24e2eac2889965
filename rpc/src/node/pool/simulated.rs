//! Running a pool's jobs in a simulation, so that a seed replays.
//!
//! Each job has a thread, since it may block. But only one thread runs at a time: the simulation gives
//! a job its turn, and waits until that has ended or would block.

use std::cell::RefCell;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::{OWN_POOL, ThreadPool, as_worker, run_job};

thread_local!(static OWN: RefCell<Option<(Receiver<()>, Sender<Turn>)>> = const { RefCell::new(None) });

/// What a job has done with its turn, before it had to block.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    GotOn,
    StillWaits,
}

/// The simulation's side. Dropping it lets the job run freely.
pub(super) struct SimulatedJob {
    resume: Sender<()>,
    paused: Receiver<Turn>,
}

pub(crate) fn is_simulated_job() -> bool {
    OWN.try_with(|own| own.borrow().is_some()).unwrap_or(false)
}

/// Hands the turn back until the job can go on, or its pool has closed.
pub(crate) fn pause_simulated_job(can_go_on: impl Fn() -> bool) {
    let (Some((resume, paused)), mut turn) = (OWN.take(), Turn::GotOn) else { return };
    while !can_go_on() {
        if paused.send(turn).is_err() || resume.recv().is_err() {
            return;
        }
        turn = Turn::StillWaits;
    }
    OWN.set(Some((resume, paused)));
}

pub(super) fn set(pool: &ThreadPool, is_on: bool) {
    let mut state = pool.0.state.lock();
    (state.is_simulated, state.changes) = (is_on, state.changes + 1);
    state.update_capacity();
    pool.0.has_work.notify_all();
}

/// Returns whether any job got on.
pub(super) fn step(pool: &ThreadPool) -> bool {
    let mut jobs = std::mem::take(&mut pool.0.state.lock().paused);
    jobs.extend(std::iter::from_fn(|| start_next(pool)));
    let mut has_got_on = false;
    jobs.retain(|job| {
        let turn = job.resume.send(()).ok().and_then(|()| job.paused.recv().ok());
        has_got_on |= turn != Some(Turn::StillWaits);
        turn.is_some()
    });
    let mut state = pool.0.state.lock();
    if state.queue.is_some() {
        state.paused = jobs;
    }
    has_got_on
}

/// Its thread waits for its first turn.
fn start_next(pool: &ThreadPool) -> Option<SimulatedJob> {
    let mut state = pool.0.state.lock();
    state.update_capacity();
    let (_, loan, job) = state.queue.as_mut()?.lend_next()?;
    let ((resume, resumed), (pausing, paused), pool) = (channel(), channel(), pool.clone());
    std::thread::spawn(move || {
        let _ = resumed.recv();
        OWN.set(Some((resumed, pausing)));
        OWN_POOL.set(Some(pool.clone()));
        let _ = as_worker(|| run_job(&mut pool.0.state.lock(), loan, job));
        OWN.take();
    });
    Some(SimulatedJob { resume, paused })
}
