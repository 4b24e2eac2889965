//! Proving that both sides of a link know a secret, without sending it.
//!
//! Each side sends a random challenge. The dialler proves first, so that a stranger who connects
//! learns nothing to try guesses on.

use hmac::{Hmac, Mac};
use sha2::Sha256;

use super::Role;
use crate::{Error, ErrorKind, SharedKey, sys};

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

impl Challenges {
    pub fn proof(self, key: &SharedKey, prover: Role) -> [u8; 32] {
        self.mac(key, prover).finalize().into_bytes().into()
    }

    /// Takes the same time wherever the proof is wrong.
    pub fn verify(self, key: &SharedKey, prover: Role, proof: &[u8]) -> bool {
        self.mac(key, prover).verify_slice(proof).is_ok()
    }

    /// It covers the role, so that a proof cannot be sent back to its maker.
    fn mac(self, key: &SharedKey, prover: Role) -> Hmac<Sha256> {
        key.mac()
            .chain_update(b"caloris\0")
            .chain_update([prover as u8])
            .chain_update(self.dialler.0)
            .chain_update(self.listener.0)
    }
}

#[test]
fn a_proof_stays_as_recorded() {
    let challenges = Challenges { dialler: Challenge([1; 32]), listener: Challenge([2; 32]) };
    let proof =
        challenges.proof(&SharedKey::new(b"sixteen bytes or more").unwrap(), Role::Listener);
    let hex = proof.map(|byte| format!("{byte:02x}")).concat();
    assert_eq!(hex, "fb4918c4497dad0e2efa84799fcea874a796b54147d11d2f815311425c47d375");
}
