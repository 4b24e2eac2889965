//! Requests that come before the server has registered their handlers.

use std::collections::BTreeMap;
use std::time::Duration;

use caloris_fabric::{LinkId, Time};

use super::{Arguments, CallId, Core, Envelope, RequestHeader, Work};
use crate::{Error, ErrorKind};

/// A server that never says that it is ready counts as ready this long after its last registration.
const SETTLING: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Early {
    /// `None` once the server is ready.
    ready_at: Option<Time>,
    requests: BTreeMap<(LinkId, CallId), Kept>,
    /// How many have been kept so far.
    count: u64,
    cost: usize,
    is_worth_retrying: bool,
}

struct Kept {
    /// Its place in the order of arrival.
    number: u64,
    envelope: Envelope,
    header: RequestHeader,
    payload: Vec<u8>,
}

impl Early {
    pub fn until_ready(is_listening: bool) -> Self {
        Self { ready_at: is_listening.then_some(Time::NEVER), ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    #[inline]
    pub fn next_retry(&self) -> Time {
        match self.ready_at {
            _ if self.requests.is_empty() => Time::NEVER,
            Some(ready_at) if !self.is_worth_retrying => ready_at,
            _ => Time::ZERO,
        }
    }
}

impl Core {
    pub fn note_registration(&mut self, now: Time) {
        self.early.ready_at = self.early.ready_at.map(|_| now + SETTLING);
        self.retry_early_soon();
    }

    pub fn set_ready(&mut self) {
        self.early.ready_at = None;
        self.retry_early_soon();
    }

    fn retry_early_soon(&mut self) {
        if !self.early.requests.is_empty() {
            self.early.is_worth_retrying = true;
            self.wake_sleepers();
        }
    }

    /// Keeps a request that has no handler if it may yet get one, and refuses it otherwise.
    #[cold]
    pub(super) fn keep_or_refuse(
        &mut self,
        envelope: Envelope,
        header: RequestHeader,
        payload: &[u8],
        why: &Error,
        now: Time,
    ) -> Option<()> {
        let is_unknown = matches!(why.kind(), ErrorKind::UnknownRpc | ErrorKind::UnknownProvider);
        // An engine that waits for its own call cannot be registering meanwhile.
        let is_own = self
            .endpoint
            .peer(envelope.link)
            .is_none_or(|peer| peer.id == self.endpoint.domain().id());
        if !is_unknown || is_own || self.early.ready_at.is_none_or(|ready_at| ready_at <= now) {
            return self.refuse(envelope, why);
        }
        if self.early.cost + envelope.cost > self.max_queued_bytes {
            return self.refuse(
                envelope,
                &Error::new(ErrorKind::Overloaded, "the peer is still starting"),
            );
        }
        self.early.cost += envelope.cost;
        self.early.count += 1;
        let kept = Kept { number: self.early.count, envelope, header, payload: payload.to_vec() };
        // Two requests with one id break the protocol.
        self.early.requests.insert((envelope.link, envelope.call), kept).is_none().then_some(())
    }

    pub(super) fn cancel_early(&mut self, link: LinkId, call: CallId) {
        if let Some(Kept { envelope, .. }) = self.early.requests.remove(&(link, call)) {
            self.early.cost -= envelope.cost;
            self.refuse(envelope, &Error::cancelled());
        }
    }

    #[cold]
    pub(super) fn retry_early(&mut self, now: Time, work: &mut Vec<Work>) {
        (self.early.cost, self.early.is_worth_retrying) = (0, false);
        let mut requests: Vec<_> = std::mem::take(&mut self.early.requests).into_values().collect();
        requests.sort_unstable_by_key(|kept| kept.number);
        for Kept { envelope, header, payload, .. } in requests {
            self.route(envelope, header, &payload, Arguments::Copied(payload.clone()), now, work);
        }
    }
}
