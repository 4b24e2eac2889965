//! Spinning on rings without holding the endpoint.

use super::Endpoint;
use crate::transport::sm::RingWatch;

/// With more links than this, polling them is as good.
const MAX_RINGS: usize = 8;
/// About a microsecond, which is more than a round trip.
const SPINS: usize = 48;

/// Notices a message on `sm` sooner than polling does, and needs no lock.
#[derive(Debug, Default)]
pub struct Lookout {
    /// Kept from one post to the next, so that the same rings need no new references.
    watches: Vec<RingWatch>,
    /// Whether they cover every link that is being polled, and none had a message.
    is_posted: bool,
}

impl Endpoint {
    /// Points `lookout` at the links that are being polled, if all of them are rings.
    ///
    /// Call it after a poll that found nothing.
    #[doc(hidden)]
    pub fn post(&mut self, lookout: &mut Lookout) {
        let Lookout { watches, is_posted } = lookout;
        let count = self.schedule.polled();
        let mut links = self.schedule.fast.links().iter().chain(&self.schedule.active).enumerate();
        watches.truncate(count);
        *is_posted = (1..=MAX_RINGS).contains(&count)
            && !self.local.domain.has_forked()
            && (self.transports.sm())
                .is_some_and(|sm| links.all(|(index, link)| sm.watch(*link, watches, index)));
    }
}

impl Lookout {
    /// Spins for about a microsecond, and returns early, with true, if a message arrives.
    #[inline]
    pub fn watch(&self) -> bool {
        for _ in 0..if self.is_posted { SPINS } else { 0 } {
            if self.watches.iter().any(RingWatch::has_changed) {
                return true;
            }
            std::hint::spin_loop();
        }
        false
    }

    /// Lets go of the rings, so that those of closed links are unmapped.
    pub fn dismiss(&mut self) {
        self.watches.clear();
        self.is_posted = false;
    }
}
