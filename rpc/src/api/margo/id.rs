//! From Margo's names to Mercury's ids, and from those to caloris's names.

use crate::{Provider, raw};

/// The RPC that has this id in Mercury's API. It reaches programs that use that without Margo.
///
/// An id of Margo's is named `margo.HASH` and has its provider. Any other is `mercury.ID`. Both
/// numbers are hexadecimal.
pub fn raw_rpc(id: u64) -> raw::Rpc {
    match ((id >> 32) as u32, u16::try_from(id as u32)) {
        (hash @ 1.., Ok(provider)) => {
            raw::Rpc::new(&format!("margo.{hash:08x}")).at(Provider(provider))
        }
        _ => raw::Rpc::new(&format!("mercury.{id:x}")),
    }
}

/// Bob Jenkins's hash of 1996, with Margo's seed.
pub(super) const fn hash(name: &str) -> u32 {
    const BLOCK: usize = 12;
    let (name, mut state) = (name.as_bytes(), [0x9e37_79b9_u32, 0x9e37_79b9, 0xfeed_beef]);
    let (whole, mut index) = (name.len() / BLOCK * BLOCK, 0);
    while index < name.len() {
        // In the last, short block the third word's lowest byte is left to the length.
        let place = index % BLOCK + (index >= whole && index % BLOCK >= 8) as usize;
        state[place / 4] = state[place / 4].wrapping_add((name[index] as u32) << (place % 4 * 8));
        index += 1;
        if index % BLOCK == 0 {
            state = mix(state);
        }
    }
    state[2] = state[2].wrapping_add(name.len() as u32);
    mix(state)[2]
}

const fn mix(mut state: [u32; 3]) -> [u32; 3] {
    const SHIFTS: [u32; 9] = [13, 8, 13, 12, 16, 5, 3, 10, 15];
    let mut round = 0;
    while round < SHIFTS.len() {
        let (own, next, last) = (round % 3, state[(round + 1) % 3], state[(round + 2) % 3]);
        let shifted = if own == 1 { last << SHIFTS[round] } else { last >> SHIFTS[round] };
        state[own] = state[own].wrapping_sub(next).wrapping_sub(last) ^ shifted;
        round += 1;
    }
    state
}
