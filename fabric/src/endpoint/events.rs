//! What a poll has to tell.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::link::ROOM_TO_READ;
use crate::{Error, LinkId, PeerInfo, TransferId};

/// Something that happened to an endpoint.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A link, dialled or accepted, is ready for messages.
    Opened(LinkId, &'a Arc<PeerInfo>),
    /// A message arrived. Those of one link arrive in order.
    Message(LinkId, &'a [u8]),
    /// What was queued at [`Endpoint::watch_drain`](crate::Endpoint::watch_drain) is written.
    Drained(LinkId),
    /// The peer has been silent for a while, on a transport that would not tell of its death.
    /// If anything is expected of it, call [`Endpoint::probe`](crate::Endpoint::probe).
    Quiet(LinkId),
    /// The peer has answered a probe.
    Confirmed(LinkId),
    /// A transfer ended.
    Transferred(TransferId, &'a Result<(), Error>),
    /// A link that was dialled or open has ended. This is its last event.
    Closed(LinkId, &'a Error),
}

enum Entry {
    Opened(LinkId, Arc<PeerInfo>),
    Message(LinkId, Range<usize>),
    Plain(Event<'static>),
    Transferred(TransferId, Result<(), Error>),
    Closed(LinkId, Error),
}

type Bytes = [u8; 2 * ROOM_TO_READ];

/// The events of one poll. Keep it and pass it again: it allocates only at first.
#[derive(Default)]
pub struct Events {
    entries: Vec<Entry>,
    /// Links read into this, and messages stay where they fall.
    bytes: Option<Box<Bytes>>,
    used: usize,
    /// Whatever was kept for a device that has now let go.
    pub(super) released: Vec<Box<dyn Send>>,
}

impl Events {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many events there are.
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The event at `index`.
    #[inline]
    pub fn get(&self, index: usize) -> Option<Event<'_>> {
        Some(match self.entries.get(index)? {
            Entry::Opened(link, peer) => Event::Opened(*link, peer),
            Entry::Message(link, range) => {
                Event::Message(*link, &self.bytes.as_ref()?[range.clone()])
            }
            Entry::Plain(event) => *event,
            Entry::Transferred(transfer, result) => Event::Transferred(*transfer, result),
            Entry::Closed(link, error) => Event::Closed(*link, error),
        })
    }

    /// The events in the order in which they happened.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Event<'_>> {
        (0..).map_while(|index| self.get(index))
    }

    /// Empties the batch, as each poll does first.
    ///
    /// This drops memory that was kept for a device, which may run its owner's code: a caller
    /// that polls under a lock clears the batch outside it.
    #[inline]
    pub fn clear(&mut self) {
        if !(self.entries.is_empty() && self.released.is_empty()) {
            self.entries.clear();
            self.released.clear();
        }
        self.used = 0;
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.used <= ROOM_TO_READ
    }

    /// At least [`ROOM_TO_READ`] bytes, if [`Events::has_room`].
    #[inline]
    pub(crate) fn spare(&mut self) -> &mut [u8] {
        // Through a vector, so that its pages are not touched.
        let fresh = || vec![0; size_of::<Bytes>()].try_into().expect("it has that length");
        &mut self.bytes.get_or_insert_with(fresh)[self.used..]
    }

    /// Takes the bytes out, so that they can be parsed while events are added, and says where
    /// [`Events::spare`] began.
    #[inline]
    pub(crate) fn lend_bytes(&mut self) -> (Box<Bytes>, usize) {
        (self.bytes.take().expect("something was read into them"), self.used)
    }

    #[inline]
    pub(crate) fn return_bytes(&mut self, bytes: Box<Bytes>) {
        self.bytes = Some(bytes);
    }

    #[inline]
    pub(crate) fn push_message(&mut self, link: LinkId, range: Range<usize>) {
        self.used = range.end;
        self.entries.push(Entry::Message(link, range));
    }

    pub(crate) fn push_opened(&mut self, link: LinkId, peer: Arc<PeerInfo>) {
        self.entries.push(Entry::Opened(link, peer));
    }

    pub(crate) fn push(&mut self, event: Event<'static>) {
        self.entries.push(Entry::Plain(event));
    }

    pub(crate) fn push_transferred(&mut self, transfer: TransferId, result: Result<(), Error>) {
        self.entries.push(Entry::Transferred(transfer, result));
    }

    pub(crate) fn push_closed(&mut self, link: LinkId, error: Error) {
        self.entries.push(Entry::Closed(link, error));
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
