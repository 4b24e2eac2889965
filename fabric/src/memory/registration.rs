//! Making memory ready for transfers.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::Domain;
use super::pin::Pin;
use crate::Error;

/// Memory that is registered with a [`Domain`], or on its way there. Dropping it deregisters.
///
/// Drop it before the memory is freed, or it will unlock whatever comes to lie there.
#[derive(Debug)]
pub struct Registration {
    domain: Domain,
    pin: Option<Pin>,
}

impl Domain {
    /// Whether registering does any work here. If not, spans need no registration.
    #[inline]
    pub fn registers(&self) -> bool {
        self.inner.pin
    }

    /// Begins to register `bytes`; [`Registration::advance`] does the work.
    pub fn register(&self, bytes: NonNull<[u8]>) -> Registration {
        let start = bytes.addr().get();
        let pin =
            (self.inner.pin && !bytes.is_empty()).then(|| Pin::claim(start..start + bytes.len()));
        self.inner.pinned_bytes.fetch_add(pin.as_ref().map_or(0, Pin::len), Relaxed);
        Registration { domain: self.clone(), pin }
    }

    /// How many bytes the registrations keep locked, each counted in whole pages.
    pub fn pinned_bytes(&self) -> usize {
        self.inner.pinned_bytes.load(Relaxed)
    }
}

impl Registration {
    /// Registers about `bytes` more, and blocks meanwhile. After an error it can be tried again.
    pub fn advance(&mut self, bytes: usize) -> Result<(), Error> {
        self.pin.as_mut().map_or(Ok(()), |pin| pin.lock_more(bytes))
    }

    /// Whether nothing is left to do.
    pub fn is_complete(&self) -> bool {
        self.pin.as_ref().is_none_or(Pin::is_complete)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.domain.inner.pinned_bytes.fetch_sub(self.pin.as_ref().map_or(0, Pin::len), Relaxed);
    }
}
