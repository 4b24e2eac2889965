//! The short way for messages on `sm`.

use std::time::Duration;

use crate::transport::sm::Sm;
use crate::{Error, Events, LinkId, Time};

/// How long a link that has gone quiet is still polled: at least this, and at most twice this.
pub(super) const LINGER: Duration = Duration::from_millis(1);

/// The links whose messages move between their rings and the user without passing the [`Link`].
///
/// A link is here only while it [has only messages](crate::link::Link::has_only_messages). What
/// `send` queues on it meanwhile is flushed before anything else is written.
///
/// [`Link`]: crate::link::Link
#[derive(Default)]
pub(super) struct FastPath {
    links: Vec<LinkId>,
    /// When all of them were last read.
    last_polled: Time,
    next_review: Time,
}

/// A read that filled the batch of events, failed, or brought more than whole messages.
pub(super) struct Interruption {
    pub link: LinkId,
    /// How many of the spare bytes in the batch the link has to parse.
    pub rest: Result<usize, Error>,
}

impl FastPath {
    #[inline]
    pub fn links(&self) -> &[LinkId] {
        &self.links
    }

    pub fn last_polled(&self) -> Time {
        self.last_polled
    }

    /// Returns false if the back end knows of a reason not to.
    pub fn insert(&mut self, sm: &mut Sm, link: LinkId) -> bool {
        let is_fast = sm.connection(link).enter_fast_path();
        if is_fast {
            self.links.push(link);
        }
        is_fast
    }

    pub fn remove(&mut self, sm: &mut Sm, link: LinkId) {
        sm.connection(link).leave_fast_path();
        if let Some(at) = self.links.iter().rposition(|other| *other == link) {
            self.links.swap_remove(at);
        }
    }

    /// Adds the messages that have come to `events`. After an interruption, the links that were
    /// left out come first.
    #[inline(always)]
    pub fn poll(&mut self, sm: &mut Sm, now: Time, events: &mut Events) -> Option<Interruption> {
        for (at, &link) in self.links.iter().enumerate() {
            let connection = sm.connection(link);
            if connection.has_record() {
                connection.on_received(self.last_polled);
                match events.read_messages(link, |into| connection.read_loosely(into)) {
                    Ok(0) if events.has_room() => {}
                    rest => {
                        self.links.rotate_left(at + 1);
                        return Some(Interruption { link, rest });
                    }
                }
            }
        }
        self.last_polled = now;
        None
    }

    /// Once in each [`LINGER`], takes out the links on which nothing has moved since the last time.
    #[inline]
    pub fn remove_quiet(&mut self, sm: &mut Sm, now: Time, mut removed: impl FnMut(LinkId)) {
        if now >= self.next_review {
            self.next_review = now + LINGER;
            self.links.retain(|&link| {
                let has_moved = sm.connection(link).take_has_moved();
                if !has_moved {
                    sm.connection(link).leave_fast_path();
                    removed(link);
                }
                has_moved
            });
        }
    }
}
