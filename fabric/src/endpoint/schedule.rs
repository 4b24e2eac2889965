//! Which links a poll looks at.
//!
//! A link is in one of three modes, and in the matching list:
//!
//! | mode | each poll | becomes |
//! |---|---|---|
//! | resting | skips it: it is armed, so that its peer makes the bell readable, and its deadline is in the heap | active, when its back end names it, its deadline comes, or the user gives it work |
//! | active | lets the link read, write and run its transfers | resting, once it has no work and polling does not pay; fast, on `sm`, once it has only messages |
//! | fast | takes messages from its ring | active, for anything else: other bytes, an unfinished write, the user's work, a packet on its socket, a quiet spell, or a sleep |
//!
//! A new link counts as resting, and is activated at once. A link ends only while it is active,
//! unless the endpoint shuts down. An endpoint sleeps only while all its links rest.

use super::fast_path::{FastPath, LINGER};
use super::table::{Entry, LinkTable, Mode};
use crate::link::Activity;
use crate::transport::sm::Sm;
use crate::transport::{Kind, Polling, Transports};
use crate::{Deadlines, LinkId, Settings, Time};

#[derive(Default)]
pub(super) struct Schedule {
    pub active: Vec<LinkId>,
    pub fast: FastPath,
    /// Those of the resting links.
    pub deadlines: Deadlines,
}

impl Schedule {
    /// How many links do not rest.
    pub fn polled(&self) -> usize {
        self.active.len() + self.fast.links().len()
    }

    /// Makes a link active, and returns whether it was resting.
    pub fn activate(&mut self, entry: &mut Entry, transports: &mut Transports) -> bool {
        let was_resting = match (entry.mode, transports.sm()) {
            (Mode::Active, _) => return false,
            (Mode::Fast, Some(sm)) => {
                self.fast.remove(sm, entry.id);
                (entry.last_polled, entry.expects_answer) = (self.fast.last_polled(), true);
                false
            }
            _ => {
                transports.get(entry.link.kind).disarm(entry.id);
                self.deadlines.set(entry.id.index(), Time::NEVER);
                true
            }
        };
        entry.mode = Mode::Active;
        self.active.push(entry.id);
        was_resting
    }

    /// Makes the fast links active, in the order in which they would have been polled.
    pub fn activate_fast(&mut self, links: &mut LinkTable, transports: &mut Transports) {
        let first = self.active.len();
        while let Some(&last) = self.fast.links().last() {
            self.activate(&mut links[last], transports);
        }
        self.active[first..].reverse();
    }

    /// Makes the fast links that have gone quiet active, so that their next poll lets them rest.
    #[inline]
    pub fn activate_quiet(&mut self, links: &mut LinkTable, sm: &mut Sm, now: Time) {
        let last_polled = self.fast.last_polled();
        self.fast.remove_quiet(sm, now, |link| {
            let entry = &mut links[link];
            (entry.mode, entry.last_polled, entry.expects_answer) =
                (Mode::Active, last_polled, false);
            self.active.push(link);
        });
    }

    /// Chooses the mode of an active link that has been polled, and returns whether it stays
    /// active. If not, the caller takes it off the list.
    #[inline]
    pub fn on_polled(
        &mut self,
        entry: &mut Entry,
        activity: Activity,
        transports: &mut Transports,
        settings: &Settings,
        now: Time,
    ) -> bool {
        let last_polled = std::mem::replace(&mut entry.last_polled, now);
        if std::mem::take(&mut entry.expects_answer) || activity != Activity::None {
            entry.rests_at = now + LINGER;
        }
        let is_worth_polling = now < entry.rests_at
            && match entry.link.capabilities.polling {
                Polling::Load => true,
                Polling::SystemCall => self.polled() == 1,
                Polling::Needless => false,
            };
        if let (Kind::Sm, Some(sm)) = (entry.link.kind, transports.sm()) {
            if activity == Activity::Received {
                sm.connection(entry.id).on_received(last_polled);
            }
            if is_worth_polling && entry.link.has_only_messages() && self.fast.insert(sm, entry.id)
            {
                entry.mode = Mode::Fast;
                return false;
            }
        }
        is_worth_polling || !try_to_rest(entry, transports, &mut self.deadlines, settings, now)
    }

    /// Lets every link rest that has no work, and returns whether that is all of them.
    pub fn rest_all(
        &mut self,
        links: &mut LinkTable,
        transports: &mut Transports,
        settings: &Settings,
        now: Time,
    ) -> bool {
        self.activate_fast(links, transports);
        let Self { active, deadlines, .. } = self;
        active.retain(|link| !try_to_rest(&mut links[*link], transports, deadlines, settings, now));
        active.is_empty()
    }
}

/// Leaves an active link to the bell, unless it has work.
fn try_to_rest(
    entry: &mut Entry,
    transports: &mut Transports,
    deadlines: &mut Deadlines,
    settings: &Settings,
    now: Time,
) -> bool {
    let Entry { id, link, .. } = entry;
    let transport = transports.get(link.kind);
    if link.has_work() {
        return false;
    }
    if !transport.arm(*id, link.is_writing()) {
        transport.disarm(*id);
        return false;
    }
    link.shrink();
    deadlines.set(id.index(), link.deadline(settings).min(transport.check_delivery(*id, now)));
    entry.mode = Mode::Resting;
    true
}
