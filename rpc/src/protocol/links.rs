//! What the protocol knows of each link, and which link leads to a peer.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use caloris_fabric::{self as fabric, Address, EndpointId, LinkId, PeerInfo, Time};

use super::requests::Served;
use super::{Arrival, CallId, Core, Limits, OpId};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct LinkState {
    /// Known once the link is open.
    pub peer: Option<(Arc<PeerInfo>, Limits)>,

    /// The cost of this side's calls that the peer is not done with.
    pub spent: usize,
    /// Calls that wait for the link to open, or for room, oldest first.
    pub queue: BTreeMap<u64, OpId>,

    pub served: BTreeMap<CallId, Served>,
    pub served_cost: usize,
    pub large_replies: usize,
    /// So much waits to be sent that the peer's further requests are held, not run.
    pub is_congested: bool,
    pub held: VecDeque<Arrival>,
}

/// Whom a call is for.
#[derive(Debug)]
pub(crate) struct Target {
    label: String,
    /// Set if any link to that endpoint will do.
    id: Option<EndpointId>,
    address: Option<Address>,
    /// The link that was last used. It is only a hint.
    link: AtomicU64,
}

impl Target {
    pub fn at(address: &Address) -> Result<Self> {
        let (label, address) = (address.to_string(), Some(address.resolve()?));
        Ok(Self { label, id: None, address, link: AtomicU64::new(0) })
    }

    pub fn caller(peer: &PeerInfo, link: LinkId) -> Self {
        let (label, address) = (peer.label.clone(), peer.address.clone());
        Self { label, id: Some(peer.id), address, link: AtomicU64::new(link.to_bits()) }
    }

    pub fn owner(id: EndpointId, address: Option<Address>) -> Self {
        let label = address.as_ref().map_or_else(|| format!("engine {id:?}"), Address::to_string);
        Self { label, id: Some(id), address, link: AtomicU64::new(0) }
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    #[inline]
    fn last_link(&self) -> LinkId {
        LinkId::from_bits(self.link.load(Relaxed))
    }
}

impl Core {
    #[inline]
    pub(super) fn link_for(&mut self, target: &Target, now: Time) -> Result<LinkId> {
        match target.last_link() {
            link if self.endpoint.is_usable(link, now) => Ok(link),
            _ => self.relink(target, now),
        }
    }

    #[cold]
    fn relink(&mut self, target: &Target, now: Time) -> Result<LinkId> {
        let standing = target.id.and_then(|id| self.endpoint.link_to(id, now));
        let link = match (standing, &target.address) {
            (Some(link), _) => link,
            (None, Some(address)) => self.endpoint.connect(address, now)?,
            (None, None) => {
                return Err(Error::new(
                    ErrorKind::PeerLost,
                    "it is not connected, and does not listen",
                ));
            }
        };
        self.link_state(link);
        target.link.store(link.to_bits(), Relaxed);
        Ok(link)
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
        self.link_state(link).peer = Some((Arc::clone(peer), limits));
        self.send_queued_on_opening(link, now);
    }

    pub(super) fn lose(&mut self, link: LinkId, why: &fabric::Error) {
        let Some(mut state) = self.links.remove(link) else { return };
        let peer = state.peer.as_ref().map(|(peer, _)| peer.label.as_str());
        match why.kind() {
            fabric::ErrorKind::Protocol => tracing::warn!(peer, %why, "disconnected"),
            _ => tracing::debug!(peer, %why, "disconnected"),
        }
        self.fail_calls(link, &state, &why.clone().into());
        self.abandon_requests(&mut state);
    }
}
