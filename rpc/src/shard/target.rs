//! Whom a call is for, and where that peer was last found.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use caloris_fabric::{self as fabric, Address, Endpoint, LinkId, PeerInfo, Printable, Time};
use parking_lot::Mutex;

use super::Shard;
use crate::{Error, ErrorKind, PeerId, Result};

/// For so long, an answer of the resolver that has not been tried is not asked for again.
const FRESH_FOR: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Target {
    label: String,
    /// Set if any link to that endpoint will do.
    pub id: Option<PeerId>,
    /// As first resolved. It never changes, since peers are compared and hashed by it.
    address: Option<Address>,
    named: Option<Box<Named>>,
    /// The link that each shard last used. It is only a hint.
    links: Box<[AtomicU64]>,
}

/// An address with a host name, and what that stands for now.
#[derive(Debug)]
struct Named {
    typed: Address,
    latest: Mutex<Resolved>,
}

#[derive(Debug)]
struct Resolved {
    address: Address,
    fresh_until: Time,
}

fn no_links(shards: usize) -> Box<[AtomicU64]> {
    (0..shards).map(|_| AtomicU64::new(0)).collect()
}

impl Target {
    /// Blocks to resolve a host name.
    pub fn at(typed: Address, shards: usize, now: Time) -> Result<Self> {
        let (label, address) = (typed.to_string(), typed.resolve()?);
        let named = typed.has_host_name().then(|| {
            let latest = Resolved { address: address.clone(), fresh_until: now + FRESH_FOR };
            Box::new(Named { typed, latest: Mutex::new(latest) })
        });
        Ok(Self { label, id: None, address: Some(address), named, links: no_links(shards) })
    }

    /// The peer of a link that `shard` has.
    pub fn caller(peer: &PeerInfo, link: LinkId, shard: &Shard) -> Self {
        let (label, address) = (peer.label.clone(), peer.address.clone());
        let links = no_links(shard.node.shard_count);
        links[shard.index].store(link.to_bits(), Relaxed);
        Self { label, id: Some(peer.id), address, named: None, links }
    }

    pub fn owner(id: PeerId, address: Option<Address>, shards: usize) -> Self {
        let label = address.as_ref().map_or_else(|| format!("engine {id:?}"), Address::to_string);
        Self { label, id: Some(id), address, named: None, links: no_links(shards) }
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    pub fn identity(&self) -> (Option<&Address>, Option<PeerId>) {
        (self.address.as_ref(), self.id.filter(|_| self.address.is_none()))
    }

    #[inline]
    pub fn has_host_name(&self) -> bool {
        self.named.is_some()
    }

    pub fn is_fresh(&self, now: Time) -> bool {
        self.named.as_ref().is_none_or(|named| now < named.latest.lock().fresh_until)
    }

    /// Blocks in the resolver, so a shard's lock must not be held.
    pub fn resolve_again(&self, now: Time) -> Result<()> {
        let Some(named) = &self.named else { return Ok(()) };
        let earlier = named.latest.lock().address.clone();
        let (address, mut latest) = (named.typed.resolve_after(&earlier)?, named.latest.lock());
        if address != latest.address {
            self.links.iter().for_each(|link| link.store(0, Relaxed));
        }
        *latest = Resolved { address, fresh_until: now + FRESH_FOR };
        Ok(())
    }

    /// Where it listens now, if it does.
    fn address(&self) -> Option<Address> {
        let latest = self.named.as_ref().map(|named| named.latest.lock().address.clone());
        latest.or_else(|| self.address.clone())
    }

    /// Finds or dials a link on the endpoint of `shard`, and remembers it.
    #[cold]
    pub(super) fn relink(
        &self,
        shard: usize,
        endpoint: &mut Endpoint,
        now: Time,
    ) -> Result<LinkId> {
        // Held to the end, so that a link to an old address cannot overwrite a new answer's reset.
        let mut latest = self.named.as_ref().map(|named| named.latest.lock());
        latest.iter_mut().for_each(|latest| latest.fresh_until = Time::ZERO);
        let address = latest.as_ref().map(|latest| &latest.address).or(self.address.as_ref());
        let link = match (self.id.and_then(|id| endpoint.link_to(id, now)), address) {
            (Some(link), _) => link,
            (None, Some(address)) => endpoint.connect(address, now)?,
            (None, None) => {
                let why = "it is not connected, and does not listen";
                return Err(Error::new(ErrorKind::PeerLost, why));
            }
        };
        self.links[shard].store(link.to_bits(), Relaxed);
        Ok(link)
    }

    #[inline]
    pub fn last_link(&self, shard: usize) -> LinkId {
        LinkId::from_bits(self.links[shard].load(Relaxed))
    }

    /// The link that `shard`, whose endpoint it is, has to it.
    fn existing_link(&self, shard: &Shard, endpoint: &mut Endpoint) -> Option<LinkId> {
        let last = self.last_link(shard.index);
        let usable = endpoint.is_usable(last, shard.node.now()).then_some(last);
        usable.or_else(|| endpoint.link_at(&self.address()?))
    }

    pub fn connected_id(&self, shard: &Shard) -> Option<PeerId> {
        let endpoint = &mut shard.lock().io.endpoint;
        let link = self.existing_link(shard, endpoint)?;
        let is_usable = endpoint.is_usable(link, shard.node.now());
        endpoint.peer(link).filter(|_| is_usable).map(|peer| peer.id)
    }

    /// Closes the link that `shard` has to it.
    pub fn disconnect(&self, shard: &Shard) {
        let endpoint = &mut shard.lock().io.endpoint;
        if let Some(link) = self.existing_link(shard, endpoint) {
            let why = fabric::Error::new(fabric::ErrorKind::PeerLost, "this side disconnected");
            endpoint.close(link, why);
        }
    }

    /// Whether patient transfers with it on `shard` are outlasting a stall.
    pub fn has_stalled(&self, shard: &Shard) -> bool {
        let now = shard.node.now();
        let endpoint = &mut shard.lock().io.endpoint;
        let link = self.id.and_then(|id| endpoint.link_to(id, now));
        link.is_some_and(|link| endpoint.has_stalled(link))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printable(&self.label).fmt(f)
    }
}
