//! The limits and the features that an engine announces.

use bytes::Buf;

/// What an engine tells its peers in the greeting.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The cost that a peer's unanswered requests may add up to, for each level of nesting.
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
}

/// What goes beyond wire version 1. A link has those that both its sides have announced.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Features(pub u64);

impl Features {
    /// Each level of nesting has a window of its own.
    pub const NESTING: Self = Self(1);
    /// A server tells what a request waits for.
    pub const WAIT_NOTICES: Self = Self(1 << 1);
    pub const METADATA: Self = Self(1 << 2);
    pub const CHANNELS: Self = Self(1 << 3);
    pub const ALL: Self =
        Self(Self::NESTING.0 | Self::WAIT_NOTICES.0 | Self::METADATA.0 | Self::CHANNELS.0);

    pub fn has(self, feature: Self) -> bool {
        self.0 & feature.0 != 0
    }
}
