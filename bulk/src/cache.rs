//! The registration cache.
//!
//! It is keyed by a region's identity, not by its address, and a region removes its entries before
//! its memory is freed. So it cannot go stale, and needs no hooks on `malloc` or `munmap`.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use caloris_fabric::{Domain, Error, ErrorKind, Registration};
use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Budgets;
use crate::memory::{Piece, Region, RegionCache, RegionId};

/// Pinning holds the process's memory map, so other threads get a turn after this much.
const BLOCKING_STEP: usize = 2 << 20;
/// How many entries in use a new one may pass over in search of an idle one, on average. Otherwise
/// each miss would look at all of a cache that is full of them.
const SKIPS_PER_STORE: usize = 8;

/// What the registration cache has done and holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheStatistics {
    /// Uses of memory that was registered already.
    pub hits: u64,
    /// Uses that had to register it.
    pub misses: u64,
    /// Idle entries that were dropped to make room.
    pub evictions: u64,
    /// The entries held now.
    pub entries: usize,
    /// The bytes that they cover.
    pub bytes: usize,
    /// The bytes locked now, those of pools and of uncached memory included.
    pub pinned_bytes: usize,
    /// Calls of libfabric's `fi_mr_reg`, a few of which are for the engine's own buffers.
    pub device_registrations: u64,
}

#[derive(Debug)]
pub(crate) struct Cache {
    domain: Domain,
    budgets: Budgets,
    entries: Mutex<Entries>,
    /// The addresses of memory that a scope borrows and has registered. It stays where it is meanwhile.
    scopes: Mutex<Vec<(Range<usize>, Arc<Registration>)>>,
    hits: AtomicU64,
    misses: AtomicU64,
}

#[derive(Debug)]
struct Entries {
    by_region: LruCache<RegionId, Entry>,
    bytes: usize,
    evictions: u64,
    /// The skips that earlier stores have left unused.
    saved_skips: usize,
    /// The last that found no room. While it is in use, further pieces of its region share it.
    unstored: Option<(RegionId, Weak<Registration>)>,
}

/// Dropping one unpins, so it never happens under the lock.
#[derive(Debug)]
struct Entry {
    /// In use while anything else holds it.
    registration: Arc<Registration>,
    len: usize,
}

pub(crate) enum Lookup {
    NotNeeded,
    Hit(Arc<Registration>),
    /// To be advanced until it is complete, and then stored.
    Miss(Registration),
}

impl Cache {
    pub fn new(domain: &Domain, budgets: Budgets) -> Self {
        let entries = Mutex::new(Entries {
            by_region: LruCache::unbounded(),
            bytes: 0,
            evictions: 0,
            saved_skips: 0,
            unstored: None,
        });
        Self {
            domain: domain.clone(),
            budgets,
            entries,
            scopes: Mutex::default(),
            hits: AtomicU64::new(0),
            misses: AtomicU64::new(0),
        }
    }

    /// The piece's registration. A miss blocks.
    #[inline]
    pub fn register(
        self: &Arc<Self>,
        piece: Piece<'_>,
    ) -> Result<Option<Arc<Registration>>, Error> {
        match self.look_up(piece) {
            Lookup::NotNeeded => Ok(None),
            Lookup::Hit(registration) => Ok(Some(registration)),
            Lookup::Miss(registration) => Ok(Some(self.store(piece, self.complete(registration)?))),
        }
    }

    /// For this side of a transfer. That needs a driver anyway, which can stage memory for a device.
    #[inline]
    pub fn register_unless_staged(
        self: &Arc<Self>,
        piece: Piece<'_>,
    ) -> Result<Option<Arc<Registration>>, Error> {
        match piece.region.is_none() && self.domain.device_reads(piece.bytes.len()) {
            true => Ok(None),
            false => self.register(piece),
        }
    }

    #[inline]
    pub fn look_up(&self, piece: Piece<'_>) -> Lookup {
        if piece.bytes.is_empty() || piece.region.is_none() && !self.domain.pins(piece.bytes.len())
        {
            return Lookup::NotNeeded;
        }
        let found = match piece.region {
            Some(Region { pool_registration: Some((domain, it)), .. })
                if *domain == self.domain.id() =>
            {
                Some(Arc::clone(it))
            }
            // A provider in software neither reads raw memory nor writes to it.
            Some(Region { bytes, raw_registrations: Some(_), .. })
                if bytes.is_empty() || !self.domain.pins(bytes.len()) =>
            {
                return Lookup::NotNeeded;
            }
            Some(region) => self.of_region(region),
            None => self.in_scope(piece),
        };
        if let Some(registration) = found {
            self.hits.fetch_add(1, Relaxed);
            return Lookup::Hit(registration);
        }
        self.misses.fetch_add(1, Relaxed);
        let (bytes, arena) =
            piece.region.map_or((piece.bytes, None), |region| (region.bytes, region.arena()));
        // SAFETY: a region drops its cached registrations before its memory, and whoever holds
        // another holds the memory too, in a field that is dropped later.
        Lookup::Miss(unsafe { self.domain.register(bytes, arena) })
    }

    fn of_region(&self, region: &Region) -> Option<Arc<Registration>> {
        match &region.raw_registrations {
            Some(all) => {
                all.lock().iter().find(|it| it.0 == self.domain.id()).map(|it| it.1.clone())
            }
            None => self.entries.lock().get(region.id()),
        }
    }

    /// The registration of a scope that covers a borrowed piece.
    pub fn in_scope(&self, piece: Piece<'_>) -> Option<Arc<Registration>> {
        let (start, scopes) =
            (piece.bytes.addr().get(), piece.is_borrowed.then(|| self.scopes.lock())?);
        let covers =
            |range: &Range<usize>| range.start <= start && start + piece.bytes.len() <= range.end;
        scopes.iter().find(|(range, _)| covers(range)).map(|(_, it)| Arc::clone(it))
    }

    /// Has `bytes` registered while `scope` runs, if that would pin them.
    ///
    /// # Safety
    /// They must be borrowed meanwhile.
    pub unsafe fn with_scope<T>(
        &self,
        bytes: NonNull<[u8]>,
        scope: impl FnOnce() -> T,
    ) -> Result<T, Error> {
        struct Leave<'a>(&'a Cache, Arc<Registration>);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.scopes.lock().retain(|(_, it)| !Arc::ptr_eq(it, &self.1));
            }
        }
        if !self.domain.pins(bytes.len()) {
            return Ok(scope());
        }
        self.misses.fetch_add(1, Relaxed);
        // SAFETY: it is shared only with exposures that borrow the same allocation.
        let registration = self.complete(unsafe { self.domain.register(bytes, None) })?;
        let (leave, start) = (Leave(self, Arc::new(registration)), bytes.addr().get());
        self.scopes.lock().push((start..start + bytes.len(), Arc::clone(&leave.1)));
        Ok(scope())
    }

    pub fn complete(&self, mut registration: Registration) -> Result<Registration, Error> {
        while !registration.is_complete() {
            self.advance(&mut registration, BLOCKING_STEP)?;
        }
        Ok(registration)
    }

    /// One step. At the system's limit, idle entries make way.
    pub fn advance(&self, registration: &mut Registration, bytes: usize) -> Result<(), Error> {
        match registration.advance(bytes) {
            Err(error) if error.kind() == ErrorKind::Exhausted && self.evict_one() => Ok(()),
            result => result,
        }
    }

    /// Keeps the registration if the piece has an identity and room can be made.
    pub fn store(
        self: &Arc<Self>,
        piece: Piece<'_>,
        registration: Registration,
    ) -> Arc<Registration> {
        let registration = Arc::new(registration);
        if let Some(all) = piece.region.and_then(|region| region.raw_registrations.as_ref()) {
            all.lock().push((self.domain.id(), Arc::clone(&registration)));
            return registration;
        }
        let Budgets { cache_bytes, cache_entries, .. } = self.budgets;
        let Some(region) = piece.region else { return registration };
        let (len, mut evicted) = (region.bytes.len(), Vec::new());
        let unstored = || Some((region.id(), Arc::downgrade(&registration)));
        if len > cache_bytes || cache_entries == 0 {
            self.entries.lock().unstored = unstored();
            return registration;
        }
        region.note_cached_in(Arc::<Self>::downgrade(self));
        let mut entries = self.entries.lock();
        let mut skips = entries.saved_skips.min(entries.by_region.len()) + SKIPS_PER_STORE;
        // Another thread may have registered another part of the region meanwhile.
        while !entries.by_region.contains(&region.id()) {
            if entries.by_region.len() < cache_entries && len <= cache_bytes - entries.bytes {
                entries
                    .by_region
                    .put(region.id(), Entry { registration: Arc::clone(&registration), len });
                entries.bytes += len;
            } else if let Some(entry) = entries.evict(&mut skips) {
                evicted.push(entry);
            } else {
                entries.unstored = unstored();
                break;
            }
        }
        entries.saved_skips = skips;
        registration
    }

    pub fn evict_one(&self) -> bool {
        let evicted = self.entries.lock().evict(&mut { usize::MAX });
        evicted.is_some()
    }

    pub fn statistics(&self) -> CacheStatistics {
        let entries = self.entries.lock();
        CacheStatistics {
            hits: self.hits.load(Relaxed),
            misses: self.misses.load(Relaxed),
            evictions: entries.evictions,
            entries: entries.by_region.len(),
            bytes: entries.bytes,
            pinned_bytes: self.domain.pinned_bytes(),
            device_registrations: self.domain.device_registrations(),
        }
    }
}

impl RegionCache for Cache {
    fn forget(&self, region: RegionId) {
        let _removed = self.entries.lock().remove(region);
    }
}

impl Entries {
    fn get(&mut self, region: RegionId) -> Option<Arc<Registration>> {
        match self.by_region.get(&region) {
            Some(entry) => Some(Arc::clone(&entry.registration)),
            None => self.unstored.as_ref().filter(|it| it.0 == region)?.1.upgrade(),
        }
    }

    /// Removes the least recently used entry that is idle. Each one in use takes one of `skips`.
    fn evict(&mut self, skips: &mut usize) -> Option<Entry> {
        for _ in 0..self.by_region.len().min(*skips) {
            let (&region, entry) = self.by_region.peek_lru()?;
            if Arc::strong_count(&entry.registration) == 1 {
                self.evictions += 1;
                return self.remove(region);
            }
            self.by_region.promote(&region);
            *skips -= 1;
        }
        None
    }

    fn remove(&mut self, region: RegionId) -> Option<Entry> {
        self.by_region.pop(&region).inspect(|entry| self.bytes -= entry.len)
    }
}
