//! Listeners that cannot accept for now, because the process is out of descriptors.

use std::time::Duration;

use crate::sys::Interest;
use crate::transport::{Kind, Ready, Transports};
use crate::{Bell, Time};

const PAUSE: Duration = Duration::from_millis(100);

/// Such a listener stays readable, so the bell has to ignore it for a while or it would spin.
#[derive(Default)]
pub(super) struct PausedListeners(Vec<(Kind, Time)>);

impl PausedListeners {
    pub fn pause(&mut self, kind: Kind, transports: &mut Transports, bell: &Bell, now: Time) {
        watch(kind, Interest::Nothing, transports, bell);
        self.0.push((kind, now + PAUSE));
    }

    pub fn resume_due(&mut self, transports: &mut Transports, bell: &Bell, now: Time) {
        while let Some((kind, _)) = self.0.pop_if(|(_, until)| *until <= now) {
            watch(kind, Interest::Read, transports, bell);
        }
    }

    /// When to call [`PausedListeners::resume_due`].
    pub fn due(&self) -> Time {
        self.0.last().map_or(Time::NEVER, |(_, until)| *until)
    }
}

fn watch(kind: Kind, interest: Interest, transports: &mut Transports, bell: &Bell) {
    if let Some(listener) = transports.get(kind).listener() {
        let _ = bell.rewatch(listener, Ready::Listener(kind).into(), interest);
    }
}
