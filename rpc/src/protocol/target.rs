//! Whom a call is for, and where that peer was last found.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use caloris_fabric::{Address, LinkId, PeerInfo, Time};
use parking_lot::Mutex;

use crate::{PeerId, Result};

/// For so long, an answer of the resolver that has not been tried is not asked for again.
const FRESH_FOR: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Target {
    label: String,
    /// Set if any link to that endpoint will do.
    pub(super) id: Option<PeerId>,
    /// As first resolved. It never changes, since peers are compared and hashed by it.
    address: Option<Address>,
    named: Option<Box<Named>>,
    /// The link that was last used. It is only a hint.
    link: AtomicU64,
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

impl Target {
    /// Blocks to resolve a host name.
    pub fn at(typed: Address, now: Time) -> Result<Self> {
        let (label, address) = (typed.to_string(), typed.resolve()?);
        let named = typed.has_host_name().then(|| {
            let latest = Resolved { address: address.clone(), fresh_until: now + FRESH_FOR };
            Box::new(Named { typed, latest: Mutex::new(latest) })
        });
        Ok(Self { label, id: None, address: Some(address), named, link: AtomicU64::new(0) })
    }

    pub fn caller(peer: &PeerInfo, link: LinkId) -> Self {
        let (label, address) = (peer.label.clone(), peer.address.clone());
        Self {
            label,
            id: Some(peer.id),
            address,
            named: None,
            link: AtomicU64::new(link.to_bits()),
        }
    }

    pub fn owner(id: PeerId, address: Option<Address>) -> Self {
        let label = address.as_ref().map_or_else(|| format!("engine {id:?}"), Address::to_string);
        Self { label, id: Some(id), address, named: None, link: AtomicU64::new(0) }
    }

    pub fn identity(&self) -> (Option<&Address>, Option<PeerId>) {
        (self.address.as_ref(), self.id.filter(|_| self.address.is_none()))
    }

    pub fn label(&self) -> &str {
        &self.label
    }

    #[inline]
    pub fn has_host_name(&self) -> bool {
        self.named.is_some()
    }

    pub fn is_fresh(&self, now: Time) -> bool {
        self.named.as_ref().is_none_or(|named| now < named.latest.lock().fresh_until)
    }

    /// Blocks in the resolver, so the engine's lock must not be held.
    pub fn resolve_again(&self, now: Time) -> Result<()> {
        let Some(named) = &self.named else { return Ok(()) };
        let earlier = named.latest.lock().address.clone();
        let (address, mut latest) = (named.typed.resolve_after(&earlier)?, named.latest.lock());
        if address != latest.address {
            self.link.store(0, Relaxed);
        }
        *latest = Resolved { address, fresh_until: now + FRESH_FOR };
        Ok(())
    }

    /// Where it listens now, if it does.
    pub(super) fn address(&self) -> Option<Address> {
        let latest = self.named.as_ref().map(|named| named.latest.lock().address.clone());
        latest.or_else(|| self.address.clone())
    }

    /// Has `connect` find a link to its current address, and remembers that link.
    pub(super) fn relink(
        &self,
        connect: impl FnOnce(Option<&Address>) -> Result<LinkId>,
    ) -> Result<LinkId> {
        // Held to the end, so that a link to an old address cannot overwrite a new answer's reset.
        let mut latest = self.named.as_ref().map(|named| named.latest.lock());
        latest.iter_mut().for_each(|latest| latest.fresh_until = Time::ZERO);
        let link =
            connect(latest.as_ref().map(|latest| &latest.address).or(self.address.as_ref()))?;
        self.link.store(link.to_bits(), Relaxed);
        Ok(link)
    }

    #[inline]
    pub(super) fn last_link(&self) -> LinkId {
        LinkId::from_bits(self.link.load(Relaxed))
    }
}
