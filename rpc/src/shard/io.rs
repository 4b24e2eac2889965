//! Where the protocol's output goes: the endpoint, the driver, and whoever sleeps.

use caloris_fabric::{self as fabric, Endpoint, LinkId, Time, Wait};
use futures_channel::oneshot;

use super::deferred::Deferred;
use super::request::Arrival;
use super::shapes::Shapes;
use crate::protocol::{OpId, Output, Owned, ServerOutput};
use crate::wire::Message;
use crate::{PeerId, RemoteBulk};

pub(crate) struct Io {
    pub endpoint: Endpoint,
    pub(super) deferred: Deferred,
    pub(super) shapes: Shapes,
    /// For the next step. What a poll brings goes straight to its driver instead.
    pub(super) scheduled: Vec<Work>,
    /// The next message is the last for now, so it need not wait for a flush.
    pub(super) sends_at_once: bool,
    /// How many threads or event loops are between `prepare_wait` and `finish_wait`.
    sleepers: usize,
    /// The latest time at which one of them wakes by itself.
    sleep_until: Time,
}

/// What the driver has to do after a poll, without the lock.
pub(super) enum Work {
    Serve(Arrival),
    FetchReply(Option<Box<LargeReply>>),
    /// It comes after the link's last requests.
    LinkClosed(PeerId),
    ReviewShares,
}

/// A reply that has to be pulled.
pub(super) struct LargeReply {
    pub op: OpId,
    pub link: LinkId,
    pub remote: RemoteBulk,
    /// Ready when the call has ended.
    pub ended: oneshot::Receiver<()>,
}

impl Io {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        let (deferred, shapes, scheduled, sends_at_once, sleepers, sleep_until) =
            Default::default();
        Self { endpoint, deferred, shapes, scheduled, sends_at_once, sleepers, sleep_until }
    }

    pub(super) fn schedule(&mut self, work: Work) {
        self.scheduled.push(work);
        self.wake_sleepers();
    }

    #[inline]
    pub(super) fn wake_by(&mut self, deadline: Time) {
        if self.sleepers > 0 && deadline < self.sleep_until {
            self.sleep_until = deadline;
            self.wake_sleepers();
        }
    }

    #[inline]
    pub fn wake_sleepers(&self) {
        if self.sleepers > 0 {
            self.endpoint.bell().ring();
        }
    }

    /// `own` is how long the layers above can sleep.
    pub(super) fn prepare_wait(&mut self, own: Wait, now: Time) -> Wait {
        let own = if self.scheduled.is_empty() { own } else { Wait::Busy };
        let wait = self.endpoint.prepare_wait(now).min(own);
        let until = if let Wait::Until(until) = wait { until } else { Time::ZERO };
        self.sleep_until = if self.sleepers == 0 { until } else { self.sleep_until.max(until) };
        self.sleepers += 1;
        wait
    }

    pub(super) fn finish_wait(&mut self) {
        self.sleepers = self.sleepers.saturating_sub(1);
        self.endpoint.finish_wait();
    }

    #[inline(never)]
    fn send_rare(&mut self, link: LinkId, message: Message<'_>) -> Result<(), fabric::Error> {
        message.encode(|parts| self.endpoint.send(link, parts))
    }

    /// Closes the link of a peer that broke the protocol.
    #[cold]
    pub(super) fn expel(&mut self, link: LinkId, why: &str) {
        let why = format_args!("the peer broke the protocol: {why}");
        self.endpoint.close(link, fabric::Error::new(fabric::ErrorKind::Protocol, why));
    }
}

impl Output for Io {
    #[inline(always)]
    fn send(&mut self, link: LinkId, message: Message<'_>) {
        // Inlined by force, so that the header's length is a constant.
        let _ = match message {
            Message::Request(..) | Message::Reply(..) => message.encode(
                #[inline(always)]
                |parts| match self.sends_at_once {
                    true => self.endpoint.send_now(link, parts),
                    false => self.endpoint.send(link, parts),
                },
            ),
            _ => self.send_rare(link, message),
        };
    }

    fn discard(&mut self, thing: Owned) {
        self.deferred.discard(thing);
    }
}

impl ServerOutput<Arrival> for Io {
    #[inline]
    fn backlog(&self, link: LinkId) -> usize {
        self.endpoint.backlog(link)
    }

    fn watch_drain(&mut self, link: LinkId) {
        self.endpoint.watch_drain(link);
    }

    fn resume(&mut self, request: Arrival) {
        self.schedule(Work::Serve(request));
    }

    fn violated(&mut self, link: LinkId, why: &str) {
        self.expel(link, why);
    }
}
