//! The driver's seat: who has it, who waits for it, and who is told when it is left.

use std::collections::VecDeque;
use std::task::Waker;

use super::signal::Signal;

/// Why a thread has come to the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Server,
    Waiter,
    /// A waiter on a thread of an async runtime. If it stood by, it could be blocking the very
    /// task that serves the engine.
    #[cfg_attr(not(feature = "tokio"), allow(dead_code))]
    InRuntime,
    /// A pool's worker, or any thread but the progress thread. It never drives.
    Bystander,
}

pub(super) struct Seat<K> {
    /// Whoever takes this is the driver.
    kit: Option<K>,
    /// The threads that have come to serve. While there is one, mere waiters leave the seat to it.
    servers: usize,
    /// The tasks of async runtimes that serve. Other threads leave the seat to them too, but watch
    /// their own deadlines, since nothing tells whether a runtime is running.
    runtimes: usize,
    standing: VecDeque<Standing>,
}

struct Standing {
    /// The address of the thread's signal.
    id: usize,
    role: Role,
    waker: Waker,
}

impl<K> Seat<K> {
    pub fn new(kit: K) -> Self {
        Self { kit: Some(kit), servers: 0, runtimes: 0, standing: VecDeque::new() }
    }

    pub fn add_server(&mut self) {
        self.servers += 1;
    }

    /// Follow it with [`Seat::leave`].
    pub fn remove_server(&mut self) {
        self.servers -= 1;
    }

    /// Whoever stands by has to look at the seat afresh.
    #[cfg(feature = "tokio")]
    pub fn count_runtimes(&mut self, change: isize, to_wake: &mut Vec<Waker>) {
        self.runtimes = self.runtimes.strict_add_signed(change);
        to_wake.extend(self.standing.drain(..).map(|next| next.waker));
    }

    #[inline]
    pub fn must_yield(&self, role: Role) -> bool {
        match role {
            Role::Waiter => self.servers + self.runtimes > 0,
            Role::InRuntime => self.servers > 0,
            Role::Server | Role::Bystander => false,
        }
    }

    /// Whether a thread that stands by has to watch the deadlines.
    pub fn is_undriven(&self) -> bool {
        self.servers == 0 && (self.kit.is_some() || self.runtimes > 0)
    }

    #[inline]
    fn suits(&self, role: Role) -> bool {
        role != Role::Bystander && !self.must_yield(role)
    }

    /// Whichever happens, the thread has to [leave](Seat::leave) before it goes.
    #[inline]
    pub fn take_or_stand(&mut self, role: Role, signal: &Signal) -> Option<K> {
        let (kit, id) = (
            self.suits(role).then(|| self.kit.take()).flatten(),
            std::ptr::from_ref(signal).addr(),
        );
        if kit.is_none() && !self.standing.iter().any(|known| known.id == id) {
            self.standing.push_back(Standing { id, role, waker: signal.waker().clone() });
        }
        kit
    }

    #[inline]
    pub fn leave(&mut self, kit: Option<K>, signal: &Signal, to_wake: &mut Vec<Waker>) {
        if kit.is_some() {
            self.kit = kit;
        }
        if !self.standing.is_empty() {
            self.standing.retain(|known| known.id != std::ptr::from_ref(signal).addr());
            self.hand_over(to_wake);
        }
    }

    /// One successor is enough: it takes the seat, or else leaves in its turn. Without one, the
    /// bystanders have to watch their own deadlines.
    fn hand_over(&mut self, to_wake: &mut Vec<Waker>) {
        match self.standing.iter().position(|next| self.suits(next.role)) {
            _ if self.kit.is_none() => {}
            Some(next) => to_wake.extend(self.standing.remove(next).map(|next| next.waker)),
            None if self.runtimes > 0 => {}
            None => to_wake.extend(self.standing.drain(..).map(|next| next.waker)),
        }
    }
}
