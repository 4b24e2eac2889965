//! What an owner says of an exposure in its descriptor, to spare a reader the first look at its slot.
//!
//! A key that has been closed must never reach a device. So a hint tells when it was made, by the
//! owner's clock, and a reader trusts it only for as long as it would trust a look. That clock starts
//! at a random number, so that one who has never met the owner cannot make a hint up.

use bytes::{Buf, BufMut};

use super::DeviceKey;

const READABLE: u8 = 1;
const UNREADABLE: u8 = 2;

/// The exposure was live at `made_at`, and its one segment of `len` bytes could be read `at` that key.
/// Without a key no device could read any of it, so that the owner has to be asked for the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hint {
    pub at: Option<DeviceKey>,
    pub len: u64,
    pub made_at: u64,
    /// The owner's device copies the bytes of one read before those of the next.
    pub is_ordered: bool,
}

impl Hint {
    pub fn encode(self, out: &mut Vec<u8>) {
        out.put_u8(if self.at.is_some() { READABLE } else { UNREADABLE });
        let at = self.at.unwrap_or(DeviceKey { key: 0, address: 0 });
        let words = [at.key, at.address, self.len, self.made_at];
        words.into_iter().for_each(|word| out.put_u64_le(word));
        out.put_u8(self.is_ordered.into());
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let tag = bytes.try_get_u8().ok().filter(|tag| [READABLE, UNREADABLE].contains(tag))?;
        let [key, address, len, made_at] = [(); 4].map(|()| bytes.try_get_u64_le().ok());
        let (at, is_ordered) =
            (DeviceKey { key: key?, address: address? }, bytes.try_get_u8().ok()? == 1);
        Some(Self { at: (tag == READABLE).then_some(at), len: len?, made_at: made_at?, is_ordered })
    }
}
