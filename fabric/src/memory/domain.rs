//! An endpoint's memory, as a handle that any thread may use.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::table::Table;
use super::{Arena, Device, SlotIndex, StagingPool};
use crate::sys::{self, Process};
use crate::{Error, ErrorKind, PeerId};

/// Registers and exposes memory for one endpoint. It needs no access to the endpoint itself, so
/// any thread can use it while another polls.
#[derive(Clone)]
pub struct Domain {
    pub(super) inner: Arc<Inner>,
}

/// What a domain takes from its endpoint's settings.
#[derive(Default)]
pub(crate) struct DomainOptions {
    /// Whether registering locks the pages.
    pub pin: bool,
    /// Whether peers may not read by themselves, and keys cannot be guessed.
    pub secrecy: bool,
    pub device: Option<Arc<dyn Device>>,
}

pub(super) struct Inner {
    id: PeerId,
    process: Process,
    pub pin: bool,
    secrecy: bool,
    pub device: Option<Arc<dyn Device>>,
    staging: Option<Arc<StagingPool>>,
    /// Where the clock of hints starts.
    pub epoch: u64,
    pub pinned_bytes: AtomicUsize,
    pub table: Table,
    pub is_closed: AtomicBool,
    shares: Mutex<Vec<Share>>,
    share_count: AtomicUsize,
    /// The open links on other transports than `sm`, and those on it.
    links: [AtomicUsize; 2],
    /// What devices have let go of. Dropping it may run user code, so a poll hands it out.
    released: Mutex<Vec<Box<dyn Send>>>,
    has_released: AtomicBool,
}

/// A mapping that local peers need in order to read exposures by themselves.
#[derive(Clone)]
pub(crate) struct Share {
    pub kind: ShareKind,
    pub number: usize,
    pub arena: Weak<Arena>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ShareKind {
    TablePage,
    Arena,
}

impl Share {
    /// Bounds the mappings that one peer can cause. Further arenas are read in a slower way.
    pub const MAX: usize = 256;
}

impl Domain {
    pub(crate) fn new(id: PeerId, seed: u64, options: DomainOptions) -> Self {
        let DomainOptions { pin, secrecy, device } = options;
        // Under secrecy nothing is registered with a device, so that no key opens anything.
        let device = device.filter(|_| !secrecy);
        let inner = Inner {
            id,
            process: Process::current(),
            pin,
            secrecy,
            staging: device.clone().map(StagingPool::new),
            device,
            epoch: seed.rotate_left(32),
            pinned_bytes: AtomicUsize::new(0),
            table: Table::new(seed),
            is_closed: AtomicBool::new(false),
            shares: Mutex::default(),
            share_count: AtomicUsize::new(0),
            links: Default::default(),
            released: Mutex::default(),
            has_released: AtomicBool::new(false),
        };
        Self { inner: Arc::new(inner) }
    }

    /// The endpoint that this domain belongs to.
    #[inline]
    pub fn id(&self) -> PeerId {
        self.inner.id
    }

    pub(crate) fn staging(&self) -> Option<&Arc<StagingPool>> {
        self.inner.staging.as_ref()
    }

    /// The count of the open links whose peers can map arenas, or of the others.
    pub(crate) fn links(&self, maps_arenas: bool) -> &AtomicUsize {
        &self.inner.links[usize::from(maps_arenas)]
    }

    /// Whether it has peers, and all of them read library buffers with a plain copy.
    #[doc(hidden)]
    pub fn is_mapped_by_all_peers(&self) -> bool {
        let count = |maps_arenas| self.links(maps_arenas).load(Relaxed);
        count(true) > 0 && count(false) == 0 && !self.inner.secrecy
    }

    /// How many spans are exposed now, those of transfers in flight included.
    pub fn exposed_spans(&self) -> usize {
        self.inner.table.in_use()
    }

    /// Whether the caller is a forked child of the process that made the endpoint.
    #[inline(always)]
    pub fn has_forked(&self) -> bool {
        self.inner.process.has_forked()
    }

    /// Fails as [`ErrorKind::Forked`] in a forked child.
    #[inline(always)]
    pub fn check_process(&self) -> Result<(), Error> {
        const WHY: &str = "it belongs to the parent process; create a new one after `fork`";
        if self.has_forked() { Err(Error::new(ErrorKind::Forked, WHY)) } else { Ok(()) }
    }

    pub(super) fn allocate_slot(&self) -> Result<(SlotIndex, u64), Error> {
        self.check_process()?;
        // One key must not let a peer work out the next.
        let unguessable = self.inner.secrecy.then(sys::random).transpose();
        let unguessable =
            unguessable.map_err(|cause| Error::os(ErrorKind::Io, "cannot make a key", cause))?;
        let (slot, next) = self.inner.table.allocate(|number, page| {
            self.add_share(&mut self.inner.shares.lock(), ShareKind::TablePage, number, page);
        })?;
        Ok((slot, unguessable.map_or(next, |random| random.max(1))))
    }

    /// The number by which peers know `arena`, if they can map it.
    pub(super) fn share(&self, arena: &Arc<Arena>) -> Option<usize> {
        arena.file().filter(|_| !self.inner.secrecy)?;
        let mut shares = self.inner.shares.lock();
        let known = shares.iter().position(|share| share.arena.as_ptr() == Arc::as_ptr(arena));
        known.or_else(|| {
            let number = shares.len();
            (number < Share::MAX).then(|| {
                self.add_share(&mut shares, ShareKind::Arena, number, arena);
                number
            })
        })
    }

    fn add_share(
        &self,
        shares: &mut Vec<Share>,
        kind: ShareKind,
        number: usize,
        arena: &Arc<Arena>,
    ) {
        if self.inner.secrecy {
            return;
        }
        shares.push(Share { kind, number, arena: Arc::downgrade(arena) });
        self.inner.share_count.store(shares.len(), Release);
    }

    #[inline]
    pub(crate) fn share_count(&self) -> usize {
        self.inner.share_count.load(Acquire)
    }

    /// The shares in the order in which they arose.
    pub(crate) fn nth_share(&self, index: usize) -> Option<Share> {
        (index < self.share_count()).then(|| self.inner.shares.lock()[index].clone())
    }

    pub(super) fn drop_later(&self, things: impl IntoIterator<Item = Box<dyn Send>>) {
        self.inner.released.lock().extend(things);
        self.inner.has_released.store(true, Release);
    }

    #[inline]
    pub(crate) fn has_released(&self) -> bool {
        self.inner.has_released.load(Acquire)
    }

    pub(crate) fn take_released(&self) -> Vec<Box<dyn Send>> {
        let mut released = self.inner.released.lock();
        self.inner.has_released.store(false, Release);
        std::mem::take(&mut released)
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain").field("id", &self.id()).finish_non_exhaustive()
    }
}
