//! Spinning on rings without holding the endpoint.

use std::sync::atomic::Ordering::Relaxed;

use super::Endpoint;
use crate::transport::Tripwire;

/// With more links than this, polling them is as good.
const MAX_WIRES: usize = 8;
/// About a microsecond, which is more than a round trip.
const GLANCES: usize = 48;

/// Notices a message on `sm` sooner than polling does, and needs no lock.
#[derive(Debug, Default)]
pub struct Lookout(Vec<Tripwire>);

impl Endpoint {
    /// Points `lookout` at the links that are being polled, if all of them are rings.
    ///
    /// Call it after a poll that found nothing.
    #[doc(hidden)]
    #[inline]
    pub fn post(&mut self, lookout: &mut Lookout) {
        lookout.0.clear();
        for &link in self.active.iter().take(MAX_WIRES + 1) {
            match self.transports.get(self.links[link.index()].link.kind).tripwire(link) {
                Some(wire) if lookout.0.len() < MAX_WIRES => lookout.0.push(wire),
                _ => return lookout.0.clear(),
            }
        }
    }
}

impl Lookout {
    /// Spins for about a microsecond, and returns early, with true, if a message arrives.
    #[inline]
    pub fn watch(&self) -> bool {
        for _ in 0..if self.0.is_empty() { 0 } else { GLANCES } {
            if self
                .0
                .iter()
                .any(|wire| wire.mapping.word(wire.offset).load(Relaxed) != wire.at_rest)
            {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    /// Lets go of the rings, so that those of closed links are unmapped.
    pub fn dismiss(&mut self) {
        self.0.clear();
    }
}
