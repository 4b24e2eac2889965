//! The limits that an engine announces.

use bytes::Buf;

/// What an engine tells its peers in the greeting.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The cost that a peer's unanswered requests may add up to. Nested ones get as much again.
    pub window: usize,
    pub max_value: usize,
}

impl Limits {
    /// Any one request fits.
    pub const MIN_WINDOW: usize = 128 << 10;

    pub fn encode(self) -> Vec<u8> {
        [self.window as u64, self.max_value as u64].map(u64::to_le_bytes).concat()
    }

    pub fn decode(mut hello: &[u8]) -> Option<Self> {
        let (window, max_value) =
            (hello.try_get_u64_le().ok()? as usize, hello.try_get_u64_le().ok()? as usize);
        (window >= Self::MIN_WINDOW).then_some(Self { window, max_value })
    }

    /// What may be in use after a request is admitted.
    pub fn credit(self, is_nested: bool) -> usize {
        if is_nested { self.window.saturating_mul(2) } else { self.window }
    }
}
