//! Requests that come before the server has registered their handlers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use caloris_fabric::{LinkId, Time};

use crate::protocol::{Envelope, QueueBudget};
use crate::wire::{CallId, Received, RequestHeader};

/// A server that never says that it is ready counts as ready this long after its last registration.
const SETTLING: Duration = Duration::from_secs(5);

pub(super) struct Early {
    /// `None` once the server is ready.
    ready_at: Option<Time>,
    requests: BTreeMap<(LinkId, CallId), EarlyRequest>,
    /// How many have been kept so far.
    count: u64,
    budget: Arc<QueueBudget>,
    /// What each link has taken of that, if anything.
    costs: BTreeMap<LinkId, usize>,
    is_worth_retrying: bool,
}

pub(super) struct EarlyRequest {
    /// Its place in the order of arrival.
    number: u64,
    pub envelope: Envelope,
    pub header: RequestHeader,
    pub payload: Received,
}

impl Early {
    pub fn until_ready(is_listening: bool, budget: &Arc<QueueBudget>) -> Self {
        let (ready_at, budget) = (is_listening.then_some(Time::NEVER), Arc::clone(budget));
        let (requests, count, costs, is_worth_retrying) = Default::default();
        Self { ready_at, requests, count, budget, costs, is_worth_retrying }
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

    /// Whether a request that has no handler may yet get one.
    pub fn is_starting(&self, now: Time) -> bool {
        self.ready_at.is_some_and(|ready_at| now < ready_at)
    }

    pub fn note_registration(&mut self, now: Time) {
        self.ready_at = self.ready_at.map(|_| now + SETTLING);
        self.is_worth_retrying = !self.requests.is_empty();
    }

    pub fn set_ready(&mut self) {
        self.ready_at = None;
    }

    pub fn has_room(&self, envelope: &Envelope) -> bool {
        self.budget.admits(self.costs.get(&envelope.link).copied().unwrap_or(0), envelope.cost)
    }

    /// Returns false if one with that id is kept already.
    pub fn keep(&mut self, envelope: Envelope, header: RequestHeader, payload: &[u8]) -> bool {
        self.budget.take(self.costs.entry(envelope.link).or_default(), envelope.cost);
        self.count += 1;
        let kept =
            EarlyRequest { number: self.count, envelope, header, payload: Received::copy(payload) };
        self.requests.insert((envelope.link, envelope.call), kept).is_none()
    }

    pub fn remove(&mut self, link: LinkId, call: CallId) -> Option<Envelope> {
        let EarlyRequest { envelope, .. } = self.requests.remove(&(link, call))?;
        self.budget.give_back(self.costs.entry(link).or_default(), envelope.cost);
        Some(envelope)
    }

    /// In the order of their arrival.
    pub fn take_all(&mut self) -> Vec<EarlyRequest> {
        self.is_worth_retrying = false;
        for cost in std::mem::take(&mut self.costs).into_values() {
            self.budget.give_back(&mut { cost }, cost);
        }
        let mut requests: Vec<_> = std::mem::take(&mut self.requests).into_values().collect();
        requests.sort_unstable_by_key(|kept| kept.number);
        requests
    }
}
