//! One simulated connection.

use std::collections::VecDeque;

use crate::{PeerId, Time};

/// One end of a wire.
#[derive(Clone, Copy, Debug)]
pub(crate) struct End {
    pub wire: usize,
    pub side: Side,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Side {
    Dialler,
    Listener,
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Dialler => Self::Listener,
            Self::Listener => Self::Dialler,
        }
    }
}

/// Both arrays are indexed by [`Side`].
pub(crate) struct Wire {
    pub hosts: [PeerId; 2],
    inboxes: [Inbox; 2],
}

#[derive(Default)]
pub(crate) struct Inbox {
    packets: VecDeque<(Time, VecDeque<u8>)>,
    pub bytes: usize,
    /// When the reader can see that nothing more will come.
    pub ends_at: Option<Time>,
    reader_has_gone: bool,
}

impl Wire {
    pub fn new(dialler: PeerId, listener: PeerId) -> Self {
        Self { hosts: [dialler, listener], inboxes: Default::default() }
    }

    pub fn joins(&self, one: PeerId, other: PeerId) -> bool {
        self.hosts == [one, other] || self.hosts == [other, one]
    }

    pub fn inbox(&mut self, side: Side) -> &mut Inbox {
        &mut self.inboxes[side as usize]
    }

    pub fn reset(&mut self) {
        for inbox in &mut self.inboxes {
            *inbox = Inbox {
                ends_at: Some(Time::ZERO),
                reader_has_gone: inbox.reader_has_gone,
                ..Inbox::default()
            };
        }
    }

    /// Returns whether both sides have gone.
    pub fn hang_up(&mut self, side: Side, seen_at: Time) -> bool {
        self.inbox(side).reader_has_gone = true;
        let theirs = self.inbox(side.other());
        theirs.ends_at.get_or_insert(seen_at);
        theirs.reader_has_gone
    }
}

impl Inbox {
    pub fn put(&mut self, arrival: Time, packet: VecDeque<u8>) {
        if self.ends_at.is_none() && !packet.is_empty() {
            self.bytes += packet.len();
            self.packets.push_back((arrival, packet));
        }
    }

    /// When a read will next return bytes or the end.
    pub fn next_arrival(&self) -> Time {
        self.packets.front().map(|(arrival, _)| *arrival).or(self.ends_at).unwrap_or(Time::NEVER)
    }

    /// `None` is the end of the stream.
    pub fn take(&mut self, now: Time, into: &mut [u8]) -> Option<usize> {
        let mut len = 0;
        while len < into.len() && self.next_arrival() <= now {
            let Some((_, packet)) = self.packets.front_mut() else {
                return (len > 0).then_some(len);
            };
            let taken = std::io::Read::read(packet, &mut into[len..]).ok()?;
            (len, self.bytes) = (len + taken, self.bytes - taken);
            self.packets.pop_front_if(|(_, packet)| packet.is_empty());
        }
        Some(len)
    }
}
