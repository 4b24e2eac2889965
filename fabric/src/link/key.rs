//! Proving that both sides of a link know a secret, without sending it.
//!
//! Each side sends a random challenge. The dialler proves first, so that a stranger who connects
//! learns nothing to try guesses on.

use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::Role;
use crate::{Error, ErrorKind, sys};

const MIN_LEN: usize = 16;

/// A secret that an endpoint's peers have to know. It cannot be printed or read back.
#[derive(Clone)]
pub struct SharedKey(Arc<Hmac<Sha256>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Challenge(pub [u8; 32]);

#[derive(Clone, Copy, Debug)]
pub(super) struct Challenges {
    pub dialler: Challenge,
    pub listener: Challenge,
}

impl Challenge {
    pub fn fresh() -> Result<Self, Error> {
        let failed = |cause| Error::os(ErrorKind::Io, "cannot make a challenge", cause);
        sys::random_bytes().map(Self).map_err(failed)
    }
}

impl SharedKey {
    /// Fails as [`ErrorKind::Denied`] if `secret` has fewer than 16 bytes.
    pub fn new(secret: &[u8]) -> Result<Self, Error> {
        let too_short =
            || Error::new(ErrorKind::Denied, format_args!("a key needs at least {MIN_LEN} bytes"));
        let mac = Hmac::new_from_slice(secret).ok().filter(|_| secret.len() >= MIN_LEN);
        mac.map(|mac| Self(Arc::new(mac))).ok_or_else(too_short)
    }

    pub(super) fn prove(&self, prover: Role, challenges: Challenges) -> [u8; 32] {
        self.mac(prover, challenges).finalize().into_bytes().into()
    }

    /// Takes the same time wherever the proof is wrong.
    pub(super) fn accepts(&self, proof: &[u8], prover: Role, challenges: Challenges) -> bool {
        self.mac(prover, challenges).verify_slice(proof).is_ok()
    }

    /// It covers the role, so that a proof cannot be sent back to its maker.
    fn mac(&self, prover: Role, challenges: Challenges) -> Hmac<Sha256> {
        Hmac::clone(&self.0)
            .chain_update(b"caloris\0")
            .chain_update([prover as u8])
            .chain_update(challenges.dialler.0)
            .chain_update(challenges.listener.0)
    }
}

impl fmt::Debug for SharedKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedKey").finish_non_exhaustive()
    }
}

#[test]
fn a_proof_stays_as_recorded() {
    let challenges = Challenges { dialler: Challenge([1; 32]), listener: Challenge([2; 32]) };
    let proof = SharedKey::new(b"sixteen bytes or more").unwrap().prove(Role::Listener, challenges);
    let hex = proof.map(|byte| format!("{byte:02x}")).concat();
    assert_eq!(hex, "fb4918c4497dad0e2efa84799fcea874a796b54147d11d2f815311425c47d375");
}
