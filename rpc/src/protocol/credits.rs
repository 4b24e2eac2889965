//! Flow control on one link: how much of the server's window the client's requests take.
//!
//! A request spends its cost when it is sent, and gets it back when the server is done with it. Both
//! sides count, so a server that counts too much knows that the client is at fault.
//!
//! Each level of nesting has a window that no other can take, so a call waits only for those at its own
//! level. Nested calls may also fill two windows between them, as they can towards release 0.1.0.

use crate::wire::{Features, Limits, Nesting};
use crate::{Error, ErrorKind, Result};

pub(super) struct Credits {
    /// The server's.
    limits: Limits,
    /// Without that feature, all nested calls share one further window.
    has_levels: bool,
    spent: usize,
    /// The parts of that for levels 1 and up.
    nested: [usize; Nesting::LAST.level()],
}

impl Credits {
    pub fn new(limits: Limits, features: Features) -> Self {
        let has_levels = features.has(Features::NESTING);
        Self { limits, has_levels, spent: 0, nested: Default::default() }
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
        self.spent + cost <= self.limits.window || self.has_room_at_level(cost, nesting)
    }

    #[inline(never)]
    fn has_room_at_level(&self, cost: usize, nesting: Nesting) -> bool {
        let (window, nested) = (self.limits.window, self.nested.iter().sum::<usize>());
        match nesting.level() {
            0 => self.has_levels && self.spent - nested + cost <= window,
            _ if !self.has_levels => self.allows(cost),
            level => {
                self.nested[level - 1] + cost <= window || nested + cost <= window.saturating_mul(2)
            }
        }
    }

    /// The server's check, which does not tell the levels apart.
    #[inline]
    pub fn allows(&self, cost: usize) -> bool {
        let (total, window) = (self.spent + cost, self.limits.window);
        let windows = || if self.has_levels { Nesting::LAST.level() + 2 } else { 2 };
        total <= window || total <= window.saturating_mul(windows())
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

    #[inline]
    pub fn spend(&mut self, cost: usize, nesting: Nesting) {
        self.spent += cost;
        if nesting != Nesting::NONE {
            *self.part(nesting) += cost;
        }
    }

    #[inline]
    pub fn refund(&mut self, cost: usize, nesting: Nesting) {
        self.spent -= cost;
        if nesting != Nesting::NONE {
            *self.part(nesting) -= cost;
        }
    }

    #[cold]
    fn part(&mut self, nesting: Nesting) -> &mut usize {
        &mut self.nested[nesting.level() - 1]
    }
}

#[cold]
fn too_large(size: usize, limit: usize) -> Error {
    let why = format!("arguments of {size} bytes are over the peer's `max_value_bytes`, {limit}");
    Error::new(ErrorKind::TooLarge, why)
}
