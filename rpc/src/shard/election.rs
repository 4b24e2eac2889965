//! Which thread drives a shard.
//!
//! Whoever holds the token is the driver. A thread that does not get it *stands by*: it sleeps until
//! it is woken, for its own work or to succeed the driver.
//!
//! Invariant: while the token is free, and a thread stands by that could take it, one such thread has
//! been woken, or the last driver has yet to [leave](Election::leave). So each thread that took the
//! token or stood by has to leave, which passes that duty on.

use std::collections::VecDeque;
use std::task::Waker;

use super::signal::Signal;

/// Why a thread has come to a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It drives until the engine closes.
    Server,
    /// It drives only while no server or runtime does.
    Waiter,
    /// A waiter on a thread of an async runtime. If it stood by, it could be blocking the very
    /// task that serves the engine.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    InRuntime,
    /// A pool's worker, or any thread of an engine that has progress threads. It never drives.
    Passive,
}

pub(super) struct Election<T> {
    token: Option<T>,
    servers: usize,
    /// The tasks of async runtimes that serve. Other threads leave the token to them too, but watch
    /// their own deadlines, since nothing tells whether a runtime is running.
    runtimes: usize,
    standby: VecDeque<Standby>,
}

struct Standby {
    /// The address of the thread's signal.
    id: usize,
    role: Role,
    waker: Waker,
}

impl<T> Election<T> {
    pub fn new(token: T) -> Self {
        Self { token: Some(token), servers: 0, runtimes: 0, standby: VecDeque::new() }
    }

    /// Whoever stands by has to look afresh.
    pub fn count_drivers(&mut self, role: Role, change: isize, to_wake: &mut Vec<Waker>) {
        let count = if role == Role::Server { &mut self.servers } else { &mut self.runtimes };
        *count = count.strict_add_signed(change);
        to_wake.extend(self.standby.drain(..).map(|next| next.waker));
    }

    #[inline]
    pub fn may_drive(&self, role: Role) -> bool {
        match role {
            Role::Server => true,
            Role::Waiter => self.servers + self.runtimes == 0,
            Role::InRuntime => self.servers == 0,
            Role::Passive => false,
        }
    }

    /// Whether a thread that stands by has to watch the deadlines.
    pub fn is_undriven(&self) -> bool {
        self.servers == 0 && (self.token.is_some() || self.runtimes > 0)
    }

    #[inline]
    pub fn has_standby(&self) -> bool {
        !self.standby.is_empty()
    }

    #[inline]
    pub fn try_take(&mut self, role: Role) -> Option<T> {
        if self.may_drive(role) { self.token.take() } else { None }
    }

    /// Frees the token without waking anyone. The thread still has to leave.
    #[inline]
    pub fn put_back(&mut self, token: T) {
        self.token = Some(token);
    }

    /// `waker` raises `signal`, which only tells the threads apart.
    pub fn stand_by(&mut self, role: Role, signal: &Signal, waker: Waker) {
        let id = std::ptr::from_ref(signal).addr();
        match self.standby.iter_mut().find(|known| known.id == id) {
            Some(known) => known.waker = waker,
            None => self.standby.push_back(Standby { id, role, waker }),
        }
    }

    /// `signal` is the thread's, if it has stood by.
    #[inline]
    pub fn leave(&mut self, signal: Option<&Signal>, to_wake: &mut Vec<Waker>) {
        if self.has_standby() {
            self.hand_over(signal.map(|signal| std::ptr::from_ref(signal).addr()), to_wake);
        }
    }

    /// One successor is enough: it takes the token, or else leaves in its turn. Without any driver,
    /// the others have to watch their own deadlines.
    #[inline(never)]
    fn hand_over(&mut self, leaver: Option<usize>, to_wake: &mut Vec<Waker>) {
        self.standby.retain(|known| Some(known.id) != leaver);
        match self.standby.iter().position(|next| self.may_drive(next.role)) {
            _ if self.token.is_none() => {}
            Some(next) => to_wake.extend(self.standby.remove(next).map(|next| next.waker)),
            None if self.servers + self.runtimes > 0 => {}
            None => to_wake.extend(self.standby.drain(..).map(|next| next.waker)),
        }
    }
}
