//! Making memory ready for transfers.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::pin::{Pin, cannot_lock};
use super::{Arena, Device, Domain, Region};
use crate::{Error, sys};

/// Memory that is registered with a [`Domain`], or on its way there. Dropping it deregisters.
///
/// Drop it before the memory is freed, or it will unlock whatever comes to lie there.
#[derive(Debug)]
pub struct Registration {
    domain: Domain,
    pin: Option<Pin>,
    on_device: OnDevice,
    pinned_bytes: usize,
}

/// How far the registration with the domain's device has got.
#[derive(Debug)]
enum OnDevice {
    /// A device cannot register in steps, but most of its time goes on page faults, which can.
    Pending {
        bytes: NonNull<[u8]>,
        arena: Option<Arc<Arena>>,
        faulted_in: usize,
    },
    Done(Option<Region>),
}

// SAFETY: the pointer is only an address to register; nothing is read or written through it.
unsafe impl Send for OnDevice {}
// SAFETY: as above.
unsafe impl Sync for OnDevice {}

impl Domain {
    /// Whether registering does any work here. If not, spans need no registration.
    pub fn registers(&self) -> bool {
        self.inner.pin || self.inner.device.is_some()
    }

    /// Whether registering so many bytes would pin them, which costs more than copying them.
    #[doc(hidden)]
    #[inline]
    pub fn pins(&self, len: usize) -> bool {
        self.inner.pin || self.device_for(len).is_some_and(|device| device.pins_pages())
    }

    /// Whether a device would read so many bytes, if they lay in a library buffer.
    #[doc(hidden)]
    #[inline]
    pub fn device_reads(&self, len: usize) -> bool {
        self.device_for(len).is_some()
    }

    /// Whether its device works in software, so that a read ends only if the peer is running.
    #[doc(hidden)]
    #[inline]
    pub fn has_software_device(&self) -> bool {
        self.inner.device.as_ref().is_some_and(|device| !device.pins_pages())
    }

    #[inline]
    fn device_for(&self, len: usize) -> Option<&Arc<dyn Device>> {
        self.inner.device.as_ref().filter(|device| len >= device.min_len())
    }

    /// Begins to register `bytes`, which may lie in `arena`. [`Registration::advance`] does the work.
    ///
    /// # Safety
    /// The bytes must stay allocated while the registration lives, and lie within `arena` if there
    /// is one. Peers may read them from now on, but not write.
    pub unsafe fn register(
        &self,
        bytes: NonNull<[u8]>,
        arena: Option<&Arc<Arena>>,
    ) -> Registration {
        let start = bytes.addr().get();
        let pin =
            (self.inner.pin && !bytes.is_empty()).then(|| Pin::claim(start..start + bytes.len()));
        let device = self.device_for(bytes.len());
        let is_pinned_by_device = device.is_some_and(|device| device.pins_pages());
        let pinned_bytes =
            pin.as_ref().map_or(if is_pinned_by_device { bytes.len() } else { 0 }, Pin::len);
        self.inner.pinned_bytes.fetch_add(pinned_bytes, Relaxed);
        let faulted_in = if is_pinned_by_device && pin.is_none() { 0 } else { bytes.len() };
        let on_device = device.map_or(OnDevice::Done(None), |_| OnDevice::Pending {
            bytes,
            arena: arena.cloned(),
            faulted_in,
        });
        Registration { domain: self.clone(), pin, on_device, pinned_bytes }
    }

    /// How many bytes the registrations keep locked.
    pub fn pinned_bytes(&self) -> usize {
        self.inner.pinned_bytes.load(Relaxed)
    }

    /// How often a libfabric provider has registered memory, its own buffers included.
    pub fn device_registrations(&self) -> u64 {
        self.inner.device.as_ref().map_or(0, |device| device.registrations())
    }
}

impl Registration {
    /// Registers about `step` more bytes, and blocks meanwhile. After an error it can be tried again.
    pub fn advance(&mut self, step: usize) -> Result<(), Error> {
        self.domain.check_process()?;
        if let Some(pin) = self.pin.as_mut().filter(|pin| !pin.is_complete()) {
            return pin.lock_more(step);
        }
        match (&mut self.on_device, &self.domain.inner.device) {
            (OnDevice::Pending { bytes, faulted_in, .. }, _) if *faulted_in < bytes.len() => {
                let len = step.min(bytes.len() - *faulted_in);
                sys::fault_in(bytes.addr().get() + *faulted_in, len);
                *faulted_in += len;
            }
            (OnDevice::Pending { bytes, arena, .. }, Some(device)) => {
                let region = Arc::clone(device)
                    .register(*bytes, arena.as_ref())
                    .map_err(|cause| cannot_lock(bytes.len(), cause))?;
                self.on_device = OnDevice::Done(region);
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether nothing is left to do.
    pub fn is_complete(&self) -> bool {
        self.pin.as_ref().is_none_or(Pin::is_complete)
            && matches!(self.on_device, OnDevice::Done(_))
    }

    pub(super) fn region(&self) -> Option<&Region> {
        if let OnDevice::Done(region) = &self.on_device { region.as_ref() } else { None }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.domain.inner.pinned_bytes.fetch_sub(self.pinned_bytes, Relaxed);
        if self.domain.has_forked() {
            // The device's key is the parent's.
            std::mem::forget(std::mem::replace(&mut self.on_device, OnDevice::Done(None)));
        }
    }
}
