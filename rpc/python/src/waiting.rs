//! Blocking a Python thread on an engine: without the GIL, and open to signals.

use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use caloris::Engine;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::error::OrRaise;

/// The engine waits in its own way, which is faster but deaf to signals, for this long at a time.
const SLICE: Duration = Duration::from_millis(5);

/// A descriptor that any thread can make readable.
pub struct Alarm(OwnedFd);

impl Alarm {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A waker may be kept long after its wait, so it must not keep a descriptor open.
struct Ringer(Weak<Alarm>);

impl Wake for Ringer {
    fn wake(self: Arc<Self>) {
        self.0.upgrade().inspect(|alarm| alarm.ring());
    }
}

/// Drives the engine until `poll` is ready. A signal's handler runs at once, and may raise.
pub fn block<T: Send>(
    py: Python<'_>,
    engine: &Engine,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<T> + Send,
) -> PyResult<T> {
    loop {
        if let Some(output) = py.detach(|| for_one_slice(engine, &mut poll)).or_raise(py)? {
            return Ok(output);
        }
        py.check_signals()?;
        if let Some(output) = py.detach(|| sleep(engine, &mut poll)) {
            return Ok(output);
        }
        py.check_signals()?;
    }
}

fn for_one_slice<T>(
    engine: &Engine,
    poll: &mut impl FnMut(&mut Context<'_>) -> Poll<T>,
) -> caloris::Result<Option<T>> {
    let mut slice = None;
    engine.block_on(poll_fn(|cx| match poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => {
            Pin::new(slice.get_or_insert_with(|| engine.sleep(SLICE))).poll(cx).map(|_| None)
        }
    }))
}

/// Until the engine has work, `poll` is woken or a signal comes. So an idle program makes no wake-ups.
fn sleep<T>(
    engine: &Engine,
    poll_output: &mut impl FnMut(&mut Context<'_>) -> Poll<T>,
) -> Option<T> {
    // A server that is out of descriptors goes on, in slices.
    let alarm = Arc::new(Alarm::new().ok()?);
    let waker = Waker::from(Arc::new(Ringer(Arc::downgrade(&alarm))));
    if let Poll::Ready(output) = poll_output(&mut Context::from_waker(&waker)) {
        return Some(output);
    }
    let timeout = engine.prepare_wait().and_then(|span| Timespec::try_from(span).ok());
    let mut watched =
        [engine.as_fd(), alarm.as_fd()].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
    let _ = poll(&mut watched, timeout.as_ref());
    engine.finish_wait();
    None
}
