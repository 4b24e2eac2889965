//! Whether the driver may sleep, and for how long.
//!
//! It sleeps on the provider's descriptor if that can wake it. Otherwise it polls between naps,
//! each an eighth of the time for which nothing has happened. So it does, too, while it is *starved*: a provider that is out
//! of descriptors cannot accept, and its own stays readable. Many waits in a row with no completion
//! prompt a check for that, and a starved waiter repeats the check before each nap.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use super::libfabric::Port;
use crate::sys::Interest;
use crate::transport::{Kind, Ready};
use crate::{Bell, Error, ErrorKind, Time, Wait};

const NAP: Range<Duration> = Duration::from_micros(20)..Duration::from_millis(5);
const WAKE: Ready = Ready::Listener(Kind::Ofi);

pub(super) struct Waiter {
    bell: Bell,
    sleepers: usize,
    idle_since: Option<Time>,
    /// How often it has been about to sleep since anything completed.
    futile_waits: u32,
    is_starved: bool,
}

impl Waiter {
    pub fn new(bell: &Bell, wait_fd: Option<BorrowedFd<'_>>) -> Result<Self, Error> {
        let watched = wait_fd.map_or(Ok(()), |wait_fd| bell.watch(wait_fd, WAKE.into()));
        watched.map_err(|cause| Error::os(ErrorKind::Io, "cannot watch the provider", cause))?;
        let bell = bell.clone();
        Ok(Self { bell, sleepers: 0, idle_since: None, futile_waits: 0, is_starved: false })
    }

    pub fn unwatch(&self, wait_fd: BorrowedFd<'_>) {
        self.bell.unwatch(wait_fd);
    }

    /// Has the driver poll soon: a provider that is not driven may sit on what was posted.
    pub fn wake(&mut self) {
        self.idle_since = None;
        if self.sleepers > 0 {
            self.bell.ring();
        }
    }

    pub fn on_completion(&mut self) {
        (self.idle_since, self.futile_waits) = (None, 0);
    }

    pub fn prepare_wait<T>(&mut self, port: &mut Port<T>, has_work: bool, now: Time) -> Wait {
        self.sleepers += 1;
        self.check_starvation(port.wait_fd());
        if has_work || !self.is_starved && !port.may_sleep() {
            return Wait::Busy;
        }
        let nap = ((now - *self.idle_since.get_or_insert(now)) / 8).clamp(NAP.start, NAP.end);
        Wait::Until(if port.can_wake() && !self.is_starved { Time::NEVER } else { now + nap })
    }

    pub fn finish_wait(&mut self) {
        self.sleepers = self.sleepers.saturating_sub(1);
    }

    pub fn lacks_descriptors(&self) -> bool {
        self.bell.check_descriptors().is_err()
    }

    fn check_starvation(&mut self, wait_fd: Option<BorrowedFd<'_>>) {
        self.futile_waits = self.futile_waits.saturating_add(1);
        let is_starved = (self.is_starved || self.futile_waits > 16) && self.lacks_descriptors();
        if let Some(wait_fd) = wait_fd.filter(|_| is_starved != self.is_starved) {
            let interest = if is_starved { Interest::Nothing } else { Interest::Read };
            let _ = self.bell.rewatch(wait_fd, WAKE.into(), interest);
        }
        self.is_starved = is_starved;
    }
}
