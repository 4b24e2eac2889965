//! What the protocol knows of each link, and which link leads to a peer.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use caloris_fabric::{self as fabric, LinkId, PeerInfo, Time};
use slab::Slab;

use super::requests::Served;
use super::{Arrival, CallId, Core, Limits, OpId, Serial, Target, Work};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct LinkState {
    /// Known once the link is open.
    pub peer: Option<(Arc<PeerInfo>, Limits)>,

    /// The peer has been silent, and calls wait until it answers a probe.
    pub is_suspect: bool,
    /// The cost of this side's calls that the peer is not done with.
    pub spent: usize,
    /// The indices of those calls' operations.
    pub sent: Slab<usize>,
    /// Calls that wait for the link to open, or for room, oldest first.
    pub queue: BTreeMap<Serial, OpId>,

    pub served: BTreeMap<CallId, Served>,
    pub served_cost: usize,
    pub large_replies: usize,
    /// The unsent bytes when congestion was last reviewed, if it is congested.
    pub backlog: usize,
    /// So much waits to be sent that the peer's further requests are held, not run.
    pub is_congested: bool,
    pub held: VecDeque<Arrival>,
}

impl LinkState {
    fn is_busy(&self) -> bool {
        self.peer.is_some() && (self.spent > 0 || !self.queue.is_empty() || !self.served.is_empty())
    }
}

impl Core {
    #[inline]
    pub(super) fn link_for(&mut self, target: &Target, now: Time) -> Result<LinkId> {
        let link = match target.last_link() {
            link if self.endpoint.is_usable(link, now) => link,
            _ => self.relink(target, now)?,
        };
        if !self.endpoint.is_confirmed(link, now) {
            let state = self.link_state(link);
            // Calls in flight would fail with a restart anyway, and show it.
            state.is_suspect |= state.peer.is_some() && state.spent == 0;
        }
        Ok(link)
    }

    #[cold]
    fn relink(&mut self, target: &Target, now: Time) -> Result<LinkId> {
        let standing = target.id.and_then(|id| self.endpoint.link_to(id, now));
        let link = target.relink(|address| match (standing, address) {
            (Some(link), _) => Ok(link),
            (None, Some(address)) => Ok(self.endpoint.connect(address, now)?),
            (None, None) => {
                Err(Error::new(ErrorKind::PeerLost, "it is not connected, and does not listen"))
            }
        })?;
        self.link_state(link);
        Ok(link)
    }

    /// Whether a call would go over a link that is open, to a peer that is known to be there.
    pub fn is_connected(&mut self, target: &Target, now: Time) -> bool {
        let link = target.last_link();
        self.endpoint.is_usable(link, now)
            && self.links.get(link).is_some_and(|state| state.peer.is_some() && !state.is_suspect)
    }

    /// Whether patient transfers with the peer are outlasting a stall.
    pub fn has_stalled(&mut self, target: &Target, now: Time) -> bool {
        let link = target.id.and_then(|id| self.endpoint.link_to(id, now));
        link.is_some_and(|link| self.endpoint.has_stalled(link))
    }

    pub fn disconnect(&mut self, target: &Target, now: Time) {
        let is_last_usable = self.endpoint.is_usable(target.last_link(), now);
        let dialled = || self.endpoint.link_at(&target.address()?);
        if let Some(link) = is_last_usable.then(|| target.last_link()).or_else(dialled) {
            self.endpoint.close(
                link,
                fabric::Error::new(fabric::ErrorKind::PeerLost, "this side disconnected"),
            );
        }
    }

    fn link_state(&mut self, link: LinkId) -> &mut LinkState {
        if self.links.get(link).is_none() {
            self.links.insert(link, LinkState::default());
        }
        self.links.get_mut(link).expect("it was just inserted")
    }

    pub(super) fn open(&mut self, link: LinkId, peer: &Arc<PeerInfo>, now: Time) {
        let Some(limits) = Limits::decode(&peer.hello) else {
            return self.expel(link, "it is a bare endpoint, not an engine");
        };
        tracing::debug!(peer = peer.label, "connected");
        *self.links_per_peer.entry(peer.id).or_default() += 1;
        self.link_state(link).peer = Some((Arc::clone(peer), limits));
        self.send_queued_on_opening(link, now);
    }

    pub(super) fn confirm(&mut self, link: LinkId, now: Time) {
        if self.links.get_mut(link).is_some_and(|state| std::mem::take(&mut state.is_suspect)) {
            self.send_queued_on_opening(link, now);
        }
    }

    pub(super) fn probe_if_busy(&mut self, link: LinkId, now: Time) {
        if self.links.get(link).is_some_and(LinkState::is_busy) {
            self.endpoint.probe(link, now);
        }
    }

    #[cold]
    pub(super) fn check_up(&mut self, now: Time) {
        self.next_checkup = now + self.checkup_every;
        for link in self.links.iter().filter(|(_, state)| state.is_busy()).map(|(link, _)| link) {
            self.endpoint.probe(link, now);
        }
    }

    /// It waits until all of a poll's events are absorbed, since a new link may reuse an old index.
    #[cold]
    pub(super) fn redial(&mut self, now: Time) {
        for (address, calls) in std::mem::take(&mut self.stranded) {
            match self.endpoint.connect(&address, now) {
                Ok(link) => {
                    self.link_state(link);
                    self.requeue(link, calls);
                }
                Err(why) => {
                    for call in calls.into_values() {
                        if self.is_pending(call) {
                            self.abort(call.index, why.clone().into());
                        }
                    }
                }
            }
        }
    }

    pub(super) fn lose(&mut self, link: LinkId, why: &fabric::Error) {
        let Some(mut state) = self.links.remove(link) else { return };
        let peer = state.peer.as_ref().map(|(peer, _)| peer.label.as_str());
        match why.kind() {
            fabric::ErrorKind::Protocol => tracing::warn!(peer, %why, "disconnected"),
            _ => tracing::debug!(peer, %why, "disconnected"),
        }
        let address = state.peer.as_ref().and_then(|(peer, _)| peer.address.clone());
        if let Some(address) =
            address.filter(|_| state.is_suspect && why.kind() == fabric::ErrorKind::Forgotten)
        {
            self.stranded.push((address, std::mem::take(&mut state.queue)));
        }
        self.fail_calls(&state, &why.clone().into());
        self.abandon_requests(&mut state);
        if let Some((peer, _)) = &state.peer
            && let Entry::Occupied(mut links) = self.links_per_peer.entry(peer.id)
        {
            *links.get_mut() -= 1;
            if *links.get() == 0 {
                self.ready.push(Work::ReportGone(links.remove_entry().0));
            }
        }
    }
}
