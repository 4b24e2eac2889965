//! The secret that admits peers.

use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::{Error, ErrorKind};

const MIN_LEN: usize = 16;

/// A secret that an endpoint's peers have to know. It cannot be printed or read back.
#[derive(Clone)]
pub struct SharedKey(Arc<Hmac<Sha256>>);

impl SharedKey {
    /// Fails as [`ErrorKind::Denied`] if `secret` has fewer than 16 bytes.
    pub fn new(secret: &[u8]) -> Result<Self, Error> {
        let too_short =
            || Error::new(ErrorKind::Denied, format_args!("a key needs at least {MIN_LEN} bytes"));
        let mac = Hmac::new_from_slice(secret).ok().filter(|_| secret.len() >= MIN_LEN);
        mac.map(|mac| Self(Arc::new(mac))).ok_or_else(too_short)
    }

    /// A MAC under this key, of nothing yet.
    pub(crate) fn mac(&self) -> Hmac<Sha256> {
        Hmac::clone(&self.0)
    }
}

impl fmt::Debug for SharedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedKey").finish_non_exhaustive()
    }
}
