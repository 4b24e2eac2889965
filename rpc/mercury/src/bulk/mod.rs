//! `hg_bulk_t`: memory here, or the descriptor of a peer's.

mod local;
mod transfer;
pub mod wire;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use caloris::RemoteBulk;
use caloris::raw::Lease;

pub use self::local::Local;
pub use self::transfer::{Position, Transfer};
use crate::code::{Code, Result};

/// `HG_BULK_READ_ONLY` and the like.
#[derive(Clone, Copy)]
pub struct Access(u8);

pub struct Bulk {
    pub len: u64,
    pub segment_count: u32,
    access: Access,
    /// C's references, and the transfers that have not ended. With the last, peers lose their access.
    /// The `Arc` lasts longer, so that a callback can still use its handles.
    users: AtomicUsize,
    place: Place,
}

enum Place {
    Local(Local),
    Remote(Remote),
}

struct Remote {
    descriptor: RemoteBulk,
    /// From then on, a copy of the bytes that came in the descriptor is out of date.
    was_pushed_to: AtomicBool,
    _lease: Option<Lease>,
}

impl Access {
    pub fn new(flags: u8) -> Option<Self> {
        (1..=3).contains(&flags).then_some(Self(flags))
    }

    fn can_read(self) -> bool {
        self.0 & 1 != 0
    }

    fn can_write(self) -> bool {
        self.0 & 2 != 0
    }
}

impl Remote {
    fn descriptor(&self) -> Cow<'_, RemoteBulk> {
        match self.was_pushed_to.load(Relaxed) {
            true => Cow::Owned(self.descriptor.clone().without_snapshot()),
            false => Cow::Borrowed(&self.descriptor),
        }
    }

    fn for_push(&self) -> &RemoteBulk {
        self.was_pushed_to.store(true, Relaxed);
        &self.descriptor
    }
}

impl Bulk {
    /// It has one user.
    pub fn of_local(local: Local, access: Access) -> Arc<Self> {
        Self::new(local.len(), local.segment_count(), access, Place::Local(local))
    }

    fn new(len: u64, segment_count: u32, access: Access, place: Place) -> Arc<Self> {
        Arc::new(Self { len, segment_count, access, users: AtomicUsize::new(1), place })
    }

    pub fn local(&self) -> Result<&Local> {
        match &self.place {
            Place::Local(local) => Ok(local),
            Place::Remote(_) => Err(Code::INVALID_ARG
                .because("the bulk handle was decoded, so its memory can only be transferred")),
        }
    }

    fn descriptor(&self) -> Result<RemoteBulk> {
        match &self.place {
            Place::Local(local) => local.descriptor(self.access.can_write()),
            Place::Remote(remote) => Ok(remote.descriptor().into_owned()),
        }
    }

    pub fn add_user(&self) {
        self.users.fetch_add(1, Relaxed);
    }

    #[inline(never)]
    pub fn remove_user(&self) {
        if let (1, Place::Local(local)) = (self.users.fetch_sub(1, AcqRel), &self.place) {
            local.revoke();
        }
    }
}
