//! Pulling from a local peer on any thread, without the endpoint.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::error::Fault;
use crate::sys::backed_len;
use crate::transport::sm::PeerMemory;
use crate::transport::{RemoteRead, SegmentCursor, Step};
use crate::{Direction, Domain, Error, PeerId, Transfer};

/// Copies from the exposures of one peer on `sm`. Any number of threads may use it at once.
///
/// It makes the same checks as a transfer on the link does, and copies nothing once that link has
/// ended. It does not keep the peer's memory mapped.
#[derive(Clone, Debug)]
pub struct Reader {
    owner: PeerId,
    memory: Weak<PeerMemory>,
    shared: Arc<Shared>,
}

/// Where one pull stands among the segments of its source. Start each with the default.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReadCursor(Option<SegmentCursor>);

/// Makes an endpoint's readers, and counts what they have copied.
pub(super) struct Readers(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    domain: Domain,
    read_bytes: AtomicU64,
}

impl Readers {
    pub fn new(domain: &Domain) -> Self {
        Self(Arc::new(Shared { domain: domain.clone(), read_bytes: AtomicU64::new(0) }))
    }

    pub fn reader(&self, owner: PeerId, memory: Weak<PeerMemory>) -> Reader {
        Reader { owner, memory, shared: Arc::clone(&self.0) }
    }

    pub fn read_bytes(&self) -> u64 {
        self.0.read_bytes.load(Relaxed)
    }
}

impl Reader {
    /// Does one bounded step of `pull`, and leaves in it what remains to be done. `into` stands for
    /// the local side, which need not be exposed: it is the contiguous memory at the local offset.
    ///
    /// Returns false if the rest has to go through [`Endpoint::transfer`](crate::Endpoint::transfer).
    #[inline]
    pub fn step(
        &self,
        pull: &mut Transfer,
        cursor: &mut ReadCursor,
        into: &mut [u8],
        may_be_file: bool,
    ) -> Result<bool, Error> {
        let Shared { domain, read_bytes } = &*self.shared;
        domain.check_process()?;
        if pull.direction != Direction::Pull || pull.owner != self.owner || pull.len == 0 {
            return Ok(false);
        }
        let Some(memory) = self.memory.upgrade() else { return Ok(false) };
        let len = into.len().min(pull.len as usize);
        let into = &mut into[..len];
        if may_be_file && backed_len(NonNull::from(&*into)) < len {
            return Err(Fault::Truncated.into());
        }
        let mut read = RemoteRead::new(pull.remote, pull.len, cursor.0);
        let copied = match memory.read_mapped(&mut read, into) {
            Step::Copied(bytes) => bytes as u64,
            Step::Pending | Step::Unavailable => return Ok(false),
            Step::Failed(fault) => return Err(fault.into()),
        };
        cursor.0 = read.cursor;
        pull.local.advance(copied);
        pull.remote.advance(copied);
        pull.len -= copied;
        read_bytes.fetch_add(copied, Relaxed);
        Ok(true)
    }
}
