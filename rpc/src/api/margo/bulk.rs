//! `hg_bulk_t`.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

use crate::RemoteBulk;

const HG_BULK_READ_ONLY: u8 = 1;
const HG_BULK_READWRITE: u8 = 3;

/// A bulk handle. It derefs to its descriptor, and one is made from a descriptor with `into`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bulk {
    descriptor: RemoteBulk,
    segment_count: u32,
    flags: u8,
}

impl From<RemoteBulk> for Bulk {
    fn from(descriptor: RemoteBulk) -> Self {
        let flags = if descriptor.is_writable() { HG_BULK_READWRITE } else { HG_BULK_READ_ONLY };
        Self { descriptor, segment_count: 1, flags }
    }
}

impl Deref for Bulk {
    type Target = RemoteBulk;

    fn deref(&self) -> &RemoteBulk {
        &self.descriptor
    }
}
