//! Byte vectors that go back to their thread, so that small messages allocate nothing.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};

/// A larger vector is freed rather than kept.
const KEPT_CAPACITY: usize = 256 << 10;

thread_local! {
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

#[derive(Debug)]
pub(crate) struct Scratch(Vec<u8>);

impl Scratch {
    /// An empty vector.
    #[inline]
    pub fn take() -> Self {
        Self(SPARE.try_with(Cell::take).unwrap_or_default())
    }

    pub fn into_vec(mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        if (1..=KEPT_CAPACITY).contains(&self.0.capacity()) {
            self.0.clear();
            let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.0)));
        }
    }
}

impl Deref for Scratch {
    type Target = Vec<u8>;

    #[inline]
    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Scratch {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}
