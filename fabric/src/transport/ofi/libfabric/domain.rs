//! A provider's domain: it registers memory, from any thread, and endpoints are opened on it.
//!
//! It closes with its last endpoint. Regions may outlive that, and then mean nothing.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::abi::*;
use super::library::Library;
use super::negotiate::{Attributes, Info};
use super::objects::{Code, DomainObjects, EndpointObjects, bind, check, close, enable};
use super::regions::{OpenRegion, PollerId, RegionTable};
use crate::memory::{Device, DeviceKey, Region, RegionId};
use crate::{Arena, Bell, Error, Time};

/// Shorter pieces cost less in messages than the round trips of a read.
pub const MIN_READ: usize = 32 << 10;

pub struct ProviderDomain {
    pub attrs: Attributes,
    pub library: Library,
    /// `None` once closed. Unless the provider is thread-safe, every call of it takes this lock
    /// exclusively. If it is, registering shares the lock, and an endpoint's calls do without.
    objects: RwLock<Option<DomainObjects>>,
    /// Taken after `objects`.
    regions: Mutex<RegionTable>,
    /// The table's, in nanoseconds, so that a shard takes no lock to find that nothing is due.
    first_due: AtomicU64,
    registrations: AtomicU64,
}

impl ProviderDomain {
    pub fn open(info: Info, attrs: Attributes) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            library: info.library,
            objects: RwLock::new(Some(DomainObjects::open(info, attrs.quirks)?)),
            attrs,
            regions: Mutex::default(),
            first_due: AtomicU64::new(u64::MAX),
            registrations: AtomicU64::new(0),
        }))
    }

    /// Give it back to [`ProviderDomain::close_endpoint`].
    pub(super) fn open_endpoint(&self) -> Result<EndpointObjects, Error> {
        let mut objects = self.objects.write();
        let objects = objects.as_mut().expect("it is new, or the caller has an endpoint on it");
        let endpoint = EndpointObjects::open(objects, &self.attrs)?;
        objects.endpoints.push(endpoint.ep);
        objects.info.clear_source_port();
        Ok(endpoint)
    }

    /// After this the provider touches none of that endpoint's buffers and contexts.
    pub(super) fn close_endpoint(&self, endpoint: &mut EndpointObjects) {
        let mut objects = self.objects.write();
        let endpoints = &mut objects.as_mut().expect("it has an endpoint").endpoints;
        endpoints.retain(|ep| *ep != endpoint.ep);
        if !endpoints.is_empty() {
            return endpoint.close();
        }
        let regions = std::mem::take(&mut *self.regions.lock());
        // Regions that are bound to the endpoint go before it, and others after its operations.
        if !self.attrs.binds_regions() {
            endpoint.close_ep();
        }
        // SAFETY: each region is open, and the table no longer names it.
        regions.iter().for_each(|region| unsafe { close(region.mr) });
        endpoint.close();
        *objects = None;
    }

    /// Makes a call on one of its endpoints.
    pub(super) fn serialise<R>(&self, call: impl FnOnce() -> R) -> R {
        let _guard = (!self.attrs.is_thread_safe).then(|| self.objects.write());
        call()
    }

    /// Makes a call on the domain or a region, unless it has closed.
    fn while_open<R>(&self, call: impl FnOnce(&DomainObjects) -> R) -> Option<R> {
        match self.attrs.is_thread_safe {
            true => self.objects.read().as_ref().map(call),
            false => self.objects.write().as_ref().map(call),
        }
    }

    pub(super) fn open_region(
        self: &Arc<Self>,
        bytes: NonNull<[u8]>,
        access: u64,
        arena: Option<&Arc<Arena>>,
    ) -> Result<Region, Code> {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let id = RegionId(SERIALS.fetch_add(1, Relaxed));
        // A key that can be guessed would let in a party that has never greeted.
        let requested = match self.attrs.key_size {
            8.. => crate::sys::random().map_err(|_| Code(libc::EIO))? >> 1,
            _ => id.0,
        };
        let (start, len, mut mr) = (bytes.as_ptr().cast::<c_void>(), bytes.len(), null_mut());
        let register = |objects: &DomainObjects| {
            // SAFETY: registering changes no byte. The domain and its endpoints are open meanwhile.
            let keys = unsafe {
                let (domain, reg) = (objects.domain.cast(), (*(*objects.domain).mr).reg);
                check(reg(domain, start, len, access, 0, requested, 0, &mut mr, null_mut()))?;
                if self.attrs.binds_regions() {
                    let bound = bind(mr, objects.endpoints[0], 0).and_then(|()| enable(mr));
                    bound.inspect_err(|_| close(mr))?;
                }
                // Some providers choose the key only when the region is enabled.
                ((*mr).key, (*mr).mem_desc.expose_provenance())
            };
            let mut regions = self.regions.lock();
            regions.insert(id, OpenRegion { mr, len });
            if let Some(arena) = arena.filter(|_| !self.pins_pages()) {
                regions.keep_alive(arena);
            }
            Ok(keys)
        };
        let (key, descriptor) = self.while_open(register).unwrap_or(Err(Code(libc::ESHUTDOWN)))?;
        self.registrations.fetch_add(1, Relaxed);
        let address =
            if self.attrs.mr_mode & FI_MR_VIRT_ADDR != 0 { start.addr() as u64 } else { 0 };
        let remote = (access & FI_REMOTE_READ != 0).then_some(DeviceKey { key, address });
        let local = (access & FI_READ != 0).then_some(descriptor);
        let (device, is_promised) = (self.clone(), false.into());
        Ok(Region { device, id, start: start.addr(), remote, local, is_promised })
    }

    /// Closes the retired region that `pick` takes out, and returns whether there was one.
    fn close_retired(&self, pick: impl FnOnce(&mut RegionTable) -> Option<OpenRegion>) -> bool {
        // SAFETY: the region is open, as the domain is, and the table no longer names it.
        let closed =
            self.while_open(|_| self.change_regions(pick).map(|it| unsafe { close(it.mr) }));
        closed.flatten().is_some()
    }

    fn change_regions<R>(&self, change: impl FnOnce(&mut RegionTable) -> R) -> R {
        let mut regions = self.regions.lock();
        let result = change(&mut regions);
        self.first_due.store((regions.first_due() - Time::ZERO).as_nanos() as u64, Relaxed);
        result
    }

    fn first_due(&self) -> Time {
        Time::ZERO + Duration::from_nanos(self.first_due.load(Relaxed))
    }

    /// Has retired keys wait for a shard that sleeps on `bell`, until it is removed.
    pub fn add_poller(&self, bell: &Bell) -> PollerId {
        self.regions.lock().add_poller(bell)
    }

    pub fn has_one_poller(&self) -> bool {
        self.regions.lock().has_one_poller()
    }

    pub fn remove_poller(&self, poller: PollerId) {
        self.regions.lock().remove_poller(poller);
    }

    /// When that shard should next call [`ProviderDomain::close_one_due`].
    pub fn next_closing(&self, poller: PollerId, now: Time) -> Time {
        let due = self.first_due();
        if now < due { due } else { self.regions.lock().next_due(poller) }
    }

    /// Call it after progress, so that reads that waited in a socket have been served.
    pub fn close_one_due(&self, poller: PollerId, now: Time) {
        if now >= self.first_due() {
            self.close_retired(|regions| {
                regions.on_polled(poller, now);
                regions.may_close_oldest().then(|| regions.pop_retired())?
            });
        }
    }

    /// Takes every lock that its endpoints have in common.
    #[cfg(test)]
    pub fn lock_all(&self) -> impl Sized {
        (self.objects.write(), self.regions.lock())
    }
}

impl Device for ProviderDomain {
    fn min_len(&self) -> usize {
        MIN_READ
    }

    fn pins_pages(&self) -> bool {
        self.attrs.quirks.pins_pages
    }

    fn orders_reads(&self) -> bool {
        self.attrs.quirks.orders_reads
    }

    fn register(
        self: Arc<Self>,
        bytes: NonNull<[u8]>,
        arena: Option<&Arc<Arena>>,
    ) -> std::io::Result<Option<Region>> {
        // Freeing memory under an adapter does no harm. Under a provider in software it does.
        let remote = if self.pins_pages() || arena.is_some() { FI_REMOTE_READ } else { 0 };
        let local = if self.attrs.needs_local_registration() { FI_READ } else { 0 };
        let mut result = Err(Code(0));
        // Memory that is mapped read-only cannot be registered for writing.
        for access in [remote | local, remote]
            .into_iter()
            .filter(|access| *access != 0 && self.attrs.can_read)
        {
            result = result.or_else(|_| self.open_region(bytes, access, arena));
            // `cxi` runs out of entries with the second.
            while matches!(result, Err(Code(libc::ENOMEM | libc::ENOSPC)))
                && self
                    .close_retired(|regions| regions.pop_early().or_else(|| regions.pop_retired()))
            {
                result = self.open_region(bytes, access, arena);
            }
        }
        match result {
            Err(Code(libc::ENOMEM)) => Err(std::io::Error::from_raw_os_error(libc::ENOMEM)),
            result => Ok(result.ok()),
        }
    }

    fn deregister(&self, id: RegionId, is_promised: bool) {
        let is_over_limit = self.change_regions(|regions| {
            regions.retire(id, is_promised, Time::now());
            regions.is_over_limit()
        });
        let excess =
            |regions: &mut RegionTable| regions.is_over_limit().then(|| regions.pop_early())?;
        while is_over_limit && self.close_retired(excess) {}
    }

    fn can_promise(&self) -> bool {
        self.regions.lock().has_room()
    }

    fn registrations(&self) -> u64 {
        self.registrations.load(Relaxed)
    }
}

/// What the provider wants with an operation on memory in `region`.
pub fn descriptor(region: Option<&Region>) -> *mut c_void {
    region.and_then(|region| region.local).map_or(null_mut(), std::ptr::with_exposed_provenance_mut)
}
