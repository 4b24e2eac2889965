//! An allocation with an identity: the unit that is registered, cached and recycled.

use std::any::{Any, TypeId};
use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use caloris_fabric::__private::CatchDrop;
use caloris_fabric::{Arena, PeerId, Registration};
use parking_lot::Mutex;

use super::heap::{Block, Pages};
use crate::share::LoanId;

/// Never used twice, so memory that is allocated again at the same address is never a false hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RegionId(u64);

/// A registration, and the domain that it is with.
type Registered = (PeerId, Arc<Registration>);

/// The fields are dropped in order, so registrations go before the memory does.
pub(crate) struct Region {
    identity: Identity,
    /// A pool's registration, which needs no cache.
    pub pool_registration: Option<Registered>,
    /// Those of raw memory, one for each domain, which need none either.
    pub raw_registrations: Option<Mutex<Vec<Registered>>>,
    /// A pool's record of who has it.
    pub loan: LoanId,
    pub bytes: NonNull<[u8]>,
    /// Its type does not rule out that it is a mapped file.
    pub(super) may_be_file: bool,
    backing: Backing,
}

// SAFETY: a region only names its bytes; the buffers that are cut from it govern access. An adopted
// owner is `Send`, and is touched only by whoever owns the region.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

struct Identity {
    id: RegionId,
    /// The caches to tell when the region is freed.
    caches: Mutex<Vec<Weak<dyn RegionCache>>>,
}

enum Backing {
    Library(Block),
    Adopted(Owner),
}

/// A leaked box. Moving a real one would invalidate the pointers into it.
struct Owner {
    place: NonNull<dyn Any + Send>,
    kind: TypeId,
}

/// Where a region goes when its last buffer is dropped.
pub(crate) trait Recycle: Send + Sync {
    fn recycle(&self, region: Box<Region>);
}

/// Keeps something by a region's id, and so has to hear of its end before its memory is freed.
pub(crate) trait RegionCache: Send + Sync {
    fn forget(&self, region: RegionId);
}

impl Region {
    pub(super) fn library(block: Block) -> Box<Self> {
        Self::new(block.bytes(), Backing::Library(block))
    }

    /// Keeps `owner` in place and untouched, so that the bytes it hands out stay borrowed.
    pub(super) fn adopt<T: Send + 'static>(
        owner: T,
        bytes_of: impl FnOnce(&mut T) -> NonNull<[u8]>,
    ) -> Box<Self> {
        let mut place = NonNull::from(Box::leak(Box::new(owner)));
        let owner = Owner { place, kind: TypeId::of::<T>() };
        // SAFETY: the box was just leaked, and nothing else uses it yet.
        Self::new(bytes_of(unsafe { place.as_mut() }), Backing::Adopted(owner))
    }

    fn new(bytes: NonNull<[u8]>, backing: Backing) -> Box<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let identity =
            Identity { id: RegionId(NEXT.fetch_add(1, Relaxed)), caches: Mutex::default() };
        let may_be_file =
            matches!(&backing, Backing::Adopted(it) if it.kind != TypeId::of::<Vec<u8>>());
        Box::new(Self {
            identity,
            pool_registration: None,
            raw_registrations: None,
            loan: LoanId::default(),
            bytes,
            may_be_file,
            backing,
        })
    }

    pub fn id(&self) -> RegionId {
        self.identity.id
    }

    pub fn arena(&self) -> Option<&Arc<Arena>> {
        match &self.backing {
            Backing::Library(block) => Some(block.arena()),
            Backing::Adopted(_) => None,
        }
    }

    pub(super) fn is_on(&self, pages: Pages) -> bool {
        matches!(&self.backing, Backing::Library(block) if block.pages() == pages)
    }

    pub fn note_cached_in(&self, cache: Weak<dyn RegionCache>) {
        let mut caches = self.identity.caches.lock();
        caches.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&cache));
        caches.push(cache);
    }

    pub(super) fn was_adopted_from<T: 'static>(&self) -> bool {
        matches!(&self.backing, Backing::Adopted(owner) if owner.kind == TypeId::of::<T>())
    }

    pub(super) fn into_owner<T: 'static>(self) -> Option<T> {
        let Self { identity, pool_registration, backing: Backing::Adopted(owner), .. } = self
        else {
            return None;
        };
        drop((identity, pool_registration));
        // SAFETY: the pointer came from a box, and `owner` will not free it again.
        let owner = unsafe { Box::from_raw(ManuallyDrop::new(owner).place.as_ptr()) };
        owner.downcast().ok().map(|owner| *owner)
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        self.caches
            .get_mut()
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|cache| cache.forget(self.id));
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and every buffer that borrowed from it is gone.
        drop(CatchDrop::new(unsafe { Box::from_raw(self.place.as_ptr()) }));
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("id", &self.id()).field("len", &self.bytes.len()).finish()
    }
}
