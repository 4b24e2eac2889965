//! What a poll has to tell.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::PeerInfo;
use super::frame::{HEADER, MAX_MESSAGE, message_len};
use crate::{Error, LinkId, TransferId};

/// How much a link reads at once. It is too little to hold a frame that is over the limit.
pub(super) const READ: usize = 64 << 10;
/// The room that a read needs, after the start of a frame that came before.
const ROOM_TO_READ: usize = READ + HEADER + MAX_MESSAGE;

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

/// It owns nothing, so that a batch of messages is cleared in one step.
#[derive(Clone, Copy)]
struct Entry {
    /// Without one, the event is not a message, and `start` is its index in [`Events::others`].
    link: LinkId,
    start: u32,
    end: u32,
}

enum Other {
    Opened(LinkId, Arc<PeerInfo>),
    Plain(Event<'static>),
    Transferred(TransferId, Result<(), Error>),
    Closed(LinkId, Error),
}

type Bytes = [u8; 2 * ROOM_TO_READ];

/// The events of one poll. Keep it and pass it again: it allocates only at first.
#[derive(Default)]
pub struct Events {
    entries: Vec<Entry>,
    others: Vec<Other>,
    /// Links read into this, and messages stay where they fall.
    bytes: Option<Box<Bytes>>,
    used: usize,
    /// Whatever was kept for a device that has now let go.
    pub(crate) released: Vec<Box<dyn Send>>,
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
        self.entries.get(index).map(|entry| self.event(*entry))
    }

    /// The event at `index`, if it is a message.
    #[doc(hidden)]
    #[inline(always)]
    pub fn message(&self, index: usize) -> Option<(LinkId, &[u8])> {
        let entry = self.entries.get(index).filter(|entry| entry.link != LinkId::NONE)?;
        Some((entry.link, self.bytes.as_ref()?.get(entry.start as usize..entry.end as usize)?))
    }

    #[inline]
    fn event(&self, entry: Entry) -> Event<'_> {
        let Entry { link, start, end } = entry;
        match &self.bytes {
            Some(bytes) if link != LinkId::NONE => {
                Event::Message(link, &bytes[start as usize..end as usize])
            }
            _ => match &self.others[start as usize] {
                Other::Opened(link, peer) => Event::Opened(*link, peer),
                Other::Plain(event) => *event,
                Other::Transferred(transfer, result) => Event::Transferred(*transfer, result),
                Other::Closed(link, error) => Event::Closed(*link, error),
            },
        }
    }

    /// The events in the order in which they happened.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Event<'_>> {
        self.entries.iter().map(|entry| self.event(*entry))
    }

    /// Empties the batch, as each poll does first.
    ///
    /// This drops memory that was kept for a device, which may run its owner's code: a caller
    /// that polls under a lock clears the batch outside it.
    #[inline]
    pub fn clear(&mut self) {
        self.entries.clear();
        self.used = 0;
        if !(self.others.is_empty() && self.released.is_empty()) {
            self.drop_owned();
        }
    }

    /// Takes out what [`Events::clear`] would drop, if there is any.
    #[doc(hidden)]
    #[inline]
    pub fn take_released(&mut self) -> Option<Vec<Box<dyn Send>>> {
        (!self.released.is_empty()).then(|| std::mem::take(&mut self.released))
    }

    fn drop_owned(&mut self) {
        self.others.clear();
        if !self.released.is_empty() {
            self.released.clear();
        }
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.used <= ROOM_TO_READ
    }

    /// At least [`ROOM_TO_READ`] bytes, if [`Events::has_room`].
    #[inline]
    pub(super) fn spare(&mut self) -> &mut [u8] {
        &mut self.bytes.get_or_insert_with(allocate)[self.used..]
    }

    /// Lets `read` fill the spare bytes from the start of a frame, and adds the whole messages that
    /// they begin with. Returns how many bytes are left, which are then the first spare ones.
    #[inline(always)]
    pub(crate) fn read_messages(
        &mut self,
        link: LinkId,
        read: impl FnOnce(&mut [u8]) -> Result<usize, Error>,
    ) -> Result<usize, Error> {
        let spare = &mut self.bytes.get_or_insert_with(allocate)[self.used..][..READ];
        let len = read(spare)?;
        let mut rest = &spare[..len];
        while let Some((header, after)) = rest.split_first_chunk::<HEADER>()
            && let Some(len) = message_len(*header).filter(|len| *len <= after.len())
        {
            let start = self.used + HEADER;
            self.used = start + len;
            self.entries.push(Entry { link, start: start as u32, end: self.used as u32 });
            rest = &after[len..];
        }
        Ok(rest.len())
    }

    /// Takes the bytes out, so that they can be parsed while events are added, and says where
    /// [`Events::spare`] began.
    #[inline]
    pub(super) fn lend_bytes(&mut self) -> (Box<Bytes>, usize) {
        (self.bytes.take().expect("something was read into them"), self.used)
    }

    #[inline]
    pub(super) fn return_bytes(&mut self, bytes: Box<Bytes>) {
        self.bytes = Some(bytes);
    }

    #[inline]
    pub(super) fn push_message(&mut self, link: LinkId, range: Range<usize>) {
        self.used = range.end;
        self.entries.push(Entry { link, start: range.start as u32, end: range.end as u32 });
    }

    pub(super) fn push_opened(&mut self, link: LinkId, peer: Arc<PeerInfo>) {
        self.push_other(Other::Opened(link, peer));
    }

    pub(crate) fn push(&mut self, event: Event<'static>) {
        self.push_other(Other::Plain(event));
    }

    pub(super) fn push_transferred(&mut self, transfer: TransferId, result: Result<(), Error>) {
        self.push_other(Other::Transferred(transfer, result));
    }

    pub(super) fn push_closed(&mut self, link: LinkId, error: Error) {
        self.push_other(Other::Closed(link, error));
    }

    fn push_other(&mut self, other: Other) {
        self.entries.push(Entry { link: LinkId::NONE, start: self.others.len() as u32, end: 0 });
        self.others.push(other);
    }
}

#[cold]
fn allocate() -> Box<Bytes> {
    // Through a vector, so that its pages are not touched.
    vec![0; size_of::<Bytes>()].try_into().expect("it has that length")
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
