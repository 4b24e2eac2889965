//! Registering memory with a provider, from any thread.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::abi::*;
use super::negotiate::Terms;
use super::objects::{Code, Objects, bind, check, close, enable};
use crate::memory::{Device, DeviceKey, Region, RegionId};
use crate::{Arena, Time};

/// Shorter pieces cost less in messages than the round trips of a read.
pub const MIN_READ: usize = 32 << 10;
/// A read on a closed key breaks the connection for every other transfer too. So a key stays open
/// for this long after its last use, and readers trust what a slot said for less than that.
pub const GRACE: Duration = Duration::from_secs(10);
/// Beyond either of these, keys are closed early.
const MAX_RETIRED: usize = 1024;
const MAX_RETIRED_BYTES: usize = 256 << 20;

/// An open provider, shared by the endpoint and its domain.
pub struct ProviderDomain {
    pub(in super::super) terms: Terms,
    /// `None` once closed. Calls take it exclusively, unless the provider is thread-safe.
    objects: RwLock<Option<Objects>>,
    books: Mutex<Books>,
    registrations: AtomicU64,
}

#[derive(Default)]
struct Books {
    open: HashMap<u64, Opened>,
    retired: VecDeque<(Time, u64)>,
    retired_bytes: usize,
    /// A provider in software may go on reading an arena after the key is closed.
    arenas: Vec<Arc<Arena>>,
}

struct Opened {
    mr: *mut fid_mr,
    len: usize,
}

// SAFETY: the pointer is only passed to the provider, in a turn.
unsafe impl Send for Opened {}

/// The right to call the provider.
pub(super) enum Turn<'a> {
    Shared(RwLockReadGuard<'a, Option<Objects>>),
    Exclusive(RwLockWriteGuard<'a, Option<Objects>>),
}

impl Turn<'_> {
    pub fn objects(&self) -> Option<&Objects> {
        match self {
            Self::Shared(guard) => guard.as_ref(),
            Self::Exclusive(guard) => guard.as_ref(),
        }
    }
}

impl ProviderDomain {
    pub(super) fn new(objects: Objects, terms: Terms) -> Self {
        Self {
            terms,
            objects: RwLock::new(Some(objects)),
            books: Mutex::default(),
            registrations: AtomicU64::new(0),
        }
    }

    #[inline]
    pub(super) fn turn(&self) -> Turn<'_> {
        if self.terms.is_thread_safe {
            Turn::Shared(self.objects.read())
        } else {
            Turn::Exclusive(self.objects.write())
        }
    }

    pub(super) fn open_region(
        self: &Arc<Self>,
        bytes: NonNull<[u8]>,
        access: u64,
        arena: Option<&Arc<Arena>>,
    ) -> Result<Region, Code> {
        static SERIALS: AtomicU64 = AtomicU64::new(1);
        let (serial, turn) = (SERIALS.fetch_add(1, Relaxed), self.turn());
        let (objects, mode) = (turn.objects().ok_or(Code(libc::ESHUTDOWN))?, self.terms.mr_mode);
        // A key that can be guessed would let in a party that has never greeted.
        let requested = match self.terms.key_size {
            8.. => crate::sys::random().map_err(|_| Code(libc::EIO))? >> 1,
            _ => serial,
        };
        let (start, len, mut mr) = (bytes.as_ptr().cast::<c_void>(), bytes.len(), null_mut());
        // SAFETY: registering changes no byte. The domain and the endpoint are open in this turn.
        let (key, descriptor) = unsafe {
            check(((*(*objects.domain).mr).reg)(
                objects.domain.cast(),
                start,
                len,
                access,
                0,
                requested,
                0,
                &mut mr,
                null_mut(),
            ))?;
            if mode & FI_MR_ENDPOINT != 0 {
                bind(mr, objects.ep, 0).and_then(|()| enable(mr)).inspect_err(|_| close(mr))?;
            }
            // Some providers choose the key only when the region is enabled.
            ((*mr).key, (*mr).mem_desc.expose_provenance())
        };
        self.registrations.fetch_add(1, Relaxed);
        let mut books = self.books.lock();
        books.open.insert(serial, Opened { mr, len });
        let is_new = |arena: &&Arc<Arena>| {
            !self.pins_pages() && !books.arenas.iter().any(|known| Arc::ptr_eq(known, arena))
        };
        let new_arena = arena.filter(is_new).cloned();
        books.arenas.extend(new_arena);
        let address = if mode & FI_MR_VIRT_ADDR != 0 { start.addr() as u64 } else { 0 };
        let remote = (access & FI_REMOTE_READ != 0).then_some(DeviceKey { key, address });
        let local = (access & FI_READ != 0).then_some(descriptor);
        Ok(Region {
            device: self.clone(),
            id: RegionId(serial),
            start: start.addr(),
            remote,
            local,
        })
    }

    /// Closes the key that was retired first, if `is_due` says so of that time.
    fn close_oldest(&self, is_due: impl Fn(&Books) -> bool) -> bool {
        let turn = self.turn();
        let mut books = self.books.lock();
        let Some((_, serial)) = is_due(&books).then(|| books.retired.pop_front()).flatten() else {
            return false;
        };
        let opened = books.open.remove(&serial).expect("a retired region is open");
        books.retired_bytes -= opened.len;
        drop(books);
        // SAFETY: the region is open, since closing the device empties the books in a turn.
        unsafe { close(opened.mr) };
        drop(turn);
        true
    }

    /// When the next retired key is due.
    pub(in super::super) fn next_closing(&self) -> Time {
        self.books.lock().retired.front().map_or(Time::NEVER, |(due, _)| *due)
    }

    /// Call it after progress, so that reads that waited in a socket have been served.
    pub(in super::super) fn close_one_due(&self, now: Time) {
        self.close_oldest(|books| books.retired.front().is_some_and(|(due, _)| *due <= now));
    }

    pub(super) fn close(&self) {
        let mut objects = self.objects.write();
        let books = std::mem::take(&mut *self.books.lock());
        // Regions that are bound to the endpoint go before it, and others after its operations.
        if let Some(objects) = objects.as_mut().filter(|_| self.terms.mr_mode & FI_MR_ENDPOINT == 0)
        {
            objects.close_endpoint();
        }
        // SAFETY: each region is open, and the books no longer name it.
        books.open.values().for_each(|opened| unsafe { close(opened.mr) });
        *objects = None;
    }
}

impl Device for ProviderDomain {
    fn min_len(&self) -> usize {
        MIN_READ
    }

    fn pins_pages(&self) -> bool {
        self.terms.quirks.pins_pages
    }

    fn register(
        self: Arc<Self>,
        bytes: NonNull<[u8]>,
        arena: Option<&Arc<Arena>>,
    ) -> std::io::Result<Option<Region>> {
        // Freeing memory under an adapter does no harm. Under a provider in software it does.
        let remote = if self.pins_pages() || arena.is_some() { FI_REMOTE_READ } else { 0 };
        let local = if self.terms.needs_local_registration() { FI_READ } else { 0 };
        let mut result = Err(Code(0));
        // Memory that is mapped read-only cannot be registered for writing.
        for access in [remote | local, remote]
            .into_iter()
            .filter(|access| *access != 0 && self.terms.can_read)
        {
            result = result.or_else(|_| self.open_region(bytes, access, arena));
            while matches!(result, Err(Code(libc::ENOMEM))) && self.close_oldest(|_| true) {
                result = self.open_region(bytes, access, arena);
            }
        }
        match result {
            Err(Code(libc::ENOMEM)) => Err(std::io::Error::from_raw_os_error(libc::ENOMEM)),
            result => Ok(result.ok()),
        }
    }

    fn deregister(&self, RegionId(serial): RegionId) {
        let mut books = self.books.lock();
        let Some(opened) = books.open.get(&serial) else { return };
        books.retired_bytes += opened.len;
        books.retired.push_back((Time::now() + GRACE, serial));
        drop(books);
        // The newest stays, however large it is.
        let is_over = |books: &Books| {
            books.retired.len() > MAX_RETIRED
                || books.retired.len() > 1 && books.retired_bytes > MAX_RETIRED_BYTES
        };
        while self.close_oldest(is_over) {}
    }

    fn registrations(&self) -> u64 {
        self.registrations.load(Relaxed)
    }
}

/// What the provider wants with an operation on memory in `region`.
pub fn descriptor(region: Option<&Region>) -> *mut c_void {
    region.and_then(|region| region.local).map_or(null_mut(), std::ptr::with_exposed_provenance_mut)
}
