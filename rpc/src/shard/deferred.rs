//! What has to wait until a shard's lock is released.

use std::task::Waker;

use caloris_fabric::__private::{CatchDrop, catch_panic};

use super::Shard;
use super::request::Child;
use crate::protocol::Owned;

/// It is code of the user's, or it needs the lock of another shard.
#[derive(Default)]
pub(super) struct Deferred {
    wakers: Vec<Waker>,
    /// Boxed, so that looking at it and swapping it stay cheap.
    rare: Option<Box<Rare>>,
}

#[derive(Default)]
struct Rare {
    garbage: Vec<Owned>,
    cancelled: Vec<Child>,
}

impl Deferred {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.wakers.is_empty() && self.rare.is_none()
    }

    pub fn wakers(&mut self) -> &mut Vec<Waker> {
        &mut self.wakers
    }

    pub fn discard(&mut self, thing: Owned) {
        self.rare.get_or_insert_default().garbage.push(thing);
    }

    pub fn cancel(&mut self, child: Child) {
        self.rare.get_or_insert_default().cancelled.push(child);
    }

    pub fn run(&mut self, shard: &Shard) {
        if let Some(rare) = self.rare.take() {
            rare.run(shard);
        }
        if !self.wakers.is_empty() {
            self.wakers.drain(..).for_each(|waker| drop(catch_panic("a waker", || waker.wake())));
        }
    }
}

impl Rare {
    #[inline(never)]
    fn run(self, shard: &Shard) {
        for child in self.cancelled {
            shard.sibling(child.shard).inspect(|shard| shard.lock().cancel(child.op));
        }
        self.garbage.into_iter().for_each(|thing| drop(CatchDrop::new(thing)));
    }
}
