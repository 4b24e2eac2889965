//! What an asyncio loop needs to drive an engine.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::jobs::Jobs;
use crate::operation::Operation;
use crate::request::Request;
use crate::waiting::Alarm;

/// One loop's use of one engine. The loop calls `turn`, and before it sleeps `arm`.
#[pyclass(frozen)]
pub struct LoopState {
    engine: caloris::Engine,
    jobs: Arc<Jobs>,
    inbox: Arc<Inbox>,
    on_job: Waker,
    process: u32,
}

/// Wakers run on any thread, so they only leave a note.
struct Inbox {
    notes: Mutex<Notes>,
    alarm: Alarm,
}

#[derive(Default)]
struct Notes {
    woken: Vec<u64>,
    /// The loop may be asleep, between the engine's `prepare_wait` and `finish_wait`.
    is_armed: bool,
    has_rung: bool,
}

/// A waker may be kept long after its loop, so it must not keep the alarm's descriptor open.
struct Note(Weak<Inbox>, u64);

impl Wake for Note {
    fn wake(self: Arc<Self>) {
        let Some(inbox) = self.0.upgrade() else { return };
        let mut notes = inbox.notes.lock();
        notes.woken.push(self.1);
        if notes.is_armed && !std::mem::replace(&mut notes.has_rung, true) {
            inbox.alarm.ring();
        }
    }
}

impl LoopState {
    pub fn new(engine: caloris::Engine, jobs: Arc<Jobs>) -> std::io::Result<Self> {
        let inbox = Arc::new(Inbox { notes: Mutex::default(), alarm: Alarm::new()? });
        let on_job = Arc::new(Note(Arc::downgrade(&inbox), 0)).into();
        Ok(Self { engine, jobs, inbox, on_job, process: std::process::id() })
    }
}

#[pymethods]
impl LoopState {
    /// What to watch.
    fn descriptors(&self) -> [RawFd; 2] {
        [self.engine.as_fd().as_raw_fd(), self.inbox.alarm.as_fd().as_raw_fd()]
    }

    /// The operation's result in a tuple. If that is `None`, a `turn` will return `token`, which is not 0.
    fn poll(
        &self,
        py: Python<'_>,
        operation: &Operation,
        token: u64,
    ) -> PyResult<Option<(Py<PyAny>,)>> {
        let waker = Arc::new(Note(Arc::downgrade(&self.inbox), token)).into();
        Ok(operation.poll(py, &waker)?.map(|result| (result,)))
    }

    /// Does the work that is ready. Returns whether there was any, the tokens that were woken, and
    /// the requests to serve.
    fn turn(&self, py: Python<'_>) -> PyResult<(bool, Vec<u64>, Vec<Request>)> {
        self.disarm();
        let has_worked = py.detach(|| self.engine.progress(Duration::ZERO)).or_raise(py)?;
        let woken = std::mem::take(&mut self.inbox.notes.lock().woken);
        let requests = self.jobs.take_all(&self.on_job).into_iter().map(Request::of);
        Ok((has_worked, woken, requests.collect()))
    }

    /// The seconds for which the loop may sleep, if there is a limit.
    fn arm(&self) -> Option<f64> {
        self.disarm();
        let limit = self.engine.prepare_wait();
        let mut notes = self.inbox.notes.lock();
        notes.is_armed = true;
        if notes.woken.is_empty() { limit.map(|span| span.as_secs_f64()) } else { Some(0.0) }
    }

    fn disarm(&self) {
        let mut notes = self.inbox.notes.lock();
        if std::mem::take(&mut notes.has_rung) {
            self.inbox.alarm.clear();
        }
        if std::mem::take(&mut notes.is_armed) {
            drop(notes);
            self.engine.finish_wait();
        }
    }
}

impl Drop for LoopState {
    fn drop(&mut self) {
        // In a forked child the descriptors are still the parent's.
        if self.process == std::process::id() {
            self.disarm();
        }
    }
}
