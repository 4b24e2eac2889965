//! Flow control on one link: how much of the server's window the client's requests take.
//!
//! A request spends its cost when it is sent, and gets it back when the server is done with it. Both
//! sides count, so a server that counts too much knows that the client is at fault.
//!
//! A call at level `n` of nesting may raise the total to `n + 1` windows. So there is always one window
//! that no shallower call can take, and a call waits only for those at its own level or deeper.

use crate::wire::{Features, Limits, Nesting};
use crate::{Error, ErrorKind, Result};

pub(super) struct Credits {
    /// The server's.
    limits: Limits,
    /// Without that feature, all nested calls share one further window.
    has_levels: bool,
    spent: usize,
}

impl Credits {
    pub fn new(limits: Limits, features: Features) -> Self {
        Self { limits, has_levels: features.has(Features::NESTING), spent: 0 }
    }

    pub fn spent(&self) -> usize {
        self.spent
    }

    /// The level that a call has on this link.
    #[inline]
    pub fn level_of(&self, nesting: Nesting) -> Nesting {
        if nesting == Nesting::NONE || self.has_levels { nesting } else { Nesting::LAST }
    }

    #[inline]
    pub fn has_room(&self, cost: usize, nesting: Nesting) -> bool {
        let further = || if self.has_levels { nesting.level() } else { nesting.level().min(1) };
        let total = self.spent + cost;
        total <= self.limits.window || total <= self.limits.window.saturating_mul(1 + further())
    }

    /// Whether a request with `size` bytes of arguments may be sent now. An error means never.
    #[inline]
    pub fn admits(&self, cost: usize, size: usize, nesting: Nesting) -> Result<bool> {
        if size > self.limits.max_value {
            return Err(too_large(size, self.limits.max_value));
        }
        match self.has_room(cost, nesting) {
            // Waiting could deadlock: the calls that fill the window may be waiting for this one.
            false if self.level_of(nesting) == Nesting::LAST => Err(Error::new(
                ErrorKind::Overloaded,
                "the peer's reserve for calls made by handlers is used up",
            )),
            fits => Ok(fits),
        }
    }

    pub fn spend(&mut self, cost: usize) {
        self.spent += cost;
    }

    pub fn refund(&mut self, cost: usize) {
        self.spent -= cost;
    }
}

#[cold]
fn too_large(size: usize, limit: usize) -> Error {
    let why = format!("arguments of {size} bytes are over the peer's `max_value_bytes`, {limit}");
    Error::new(ErrorKind::TooLarge, why)
}
