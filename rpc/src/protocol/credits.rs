//! Flow control on one link: how much of the server's window the client's requests take.
//!
//! A request spends its cost when it is sent, and gets it back when the server is done with it. Both
//! sides count. The client never spends more than the window, or twice that for nested calls, so a
//! server that counts more knows that the client is at fault.

use crate::wire::Limits;
use crate::{Error, ErrorKind, Result};

pub(super) struct Credits {
    /// The server's.
    limits: Limits,
    spent: usize,
}

impl Credits {
    pub fn new(limits: Limits) -> Self {
        Self { limits, spent: 0 }
    }

    pub fn spent(&self) -> usize {
        self.spent
    }

    pub fn has_room(&self, cost: usize, is_nested: bool) -> bool {
        self.spent + cost <= self.limits.credit(is_nested)
    }

    /// Whether a request with `size` bytes of arguments may be sent now. An error means never.
    #[inline]
    pub fn admits(&self, cost: usize, size: usize, is_nested: bool) -> Result<bool> {
        if size > self.limits.max_value {
            return Err(too_large(size, self.limits.max_value));
        }
        match self.has_room(cost, is_nested) {
            // Waiting could deadlock: the calls that fill the window may be waiting for this one.
            false if is_nested => Err(Error::new(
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
