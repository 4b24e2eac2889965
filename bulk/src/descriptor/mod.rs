//! The descriptor that travels in place of the memory.

mod fields;

use std::cell::RefCell;
use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use caloris_fabric::{
    Access, Address, Endpoint, Error, ErrorKind, Exposure, Key, LinkId, PeerId, Place, Time,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(crate) use self::fields::Blob;
use self::fields::KeyBytes;

/// Read-only memory up to this length travels inside its descriptor.
pub(crate) const SNAPSHOT_LIMIT: u64 = 4096;

type Lease = Arc<dyn Send + Sync>;

thread_local! {
    static LEASE: RefCell<Option<Lease>> = const { RefCell::new(None) };
}

/// Names a range of exposed memory. Send it to whoever is to pull from it or push to it.
///
/// It can be passed on to a third party, which needs a connection to the owner or an owner that
/// listens. The default one is empty.
#[derive(Clone, Default)]
pub struct RemoteBulk {
    wire: Wire,
    /// Whatever keeps the memory exposed while this lives.
    lease: Option<Lease>,
}

/// The names of the fields are part of the wire format. Any values are safe: the
/// owner's slot decides what a transfer may touch.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Wire {
    owner: u64,
    key: KeyBytes,
    offset: u64,
    len: u64,
    writable: bool,
    /// Where the owner listens, or empty.
    address: Blob,
    /// The bytes themselves, if it is as long as `len`.
    snapshot: Blob,
    /// The owner's hint for a device, or something of a later version. It is passed on as it came.
    extra: Blob,
}

/// What a transfer keeps of a descriptor, apart from the range: the way to the owner, and the lease.
pub(crate) struct Contact {
    address: Blob,
    pub hint: Blob,
    _lease: Option<Lease>,
}

impl RemoteBulk {
    pub(crate) fn new(owner: PeerId, address: Blob, exposure: &Exposure, access: Access) -> Self {
        let (key, len, writable) =
            (KeyBytes(exposure.key().to_bytes()), exposure.len(), access == Access::ReadWrite);
        let wire = Wire {
            owner: owner.to_bits(),
            key,
            offset: 0,
            len,
            writable,
            address,
            ..Wire::default()
        };
        Self { wire, lease: None }
    }

    pub(crate) fn carrying(mut self, bytes: Blob) -> Self {
        self.wire.snapshot = bytes;
        self
    }

    #[inline]
    pub(crate) fn with_hint(mut self, exposure: Option<&Exposure>) -> Self {
        if let Some(hint) = exposure.and_then(Exposure::hint) {
            self.wire.extra = hint[..].into();
        }
        self
    }

    /// The length of the range in bytes.
    pub fn len(&self) -> u64 {
        self.wire.len
    }

    /// Whether the range is empty.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it can be pushed to.
    pub fn is_writable(&self) -> bool {
        self.wire.writable
    }

    /// The descriptor of a part of the range, or `None` if `range` is not within it.
    ///
    /// This guards against mistakes. A peer that forges descriptors can reach the whole exposure.
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Option<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(before) => before.checked_add(1)?,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.checked_add(1)?,
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        let len = end.checked_sub(start).filter(|_| end <= self.len())?;
        let snapshot = self.snapshot().map(|bytes| bytes[start as usize..end as usize].into());
        let mut part = self.clone().carrying(snapshot.unwrap_or_default());
        (part.wire.offset, part.wire.len) = (self.place(start).offset, len);
        Some(part)
    }

    /// Has `bytes` travel inside it, as those of short read-only memory do by themselves. A pull then
    /// delivers that snapshot, whatever has become of the memory.
    ///
    /// # Panics
    /// If they are not as long as the range.
    #[must_use]
    pub fn with_snapshot(self, bytes: &[u8]) -> Self {
        assert!(bytes.len() as u64 == self.len(), "the lengths differ");
        self.carrying(bytes.into())
    }

    /// Takes its snapshot out, so that a pull reads the memory itself.
    #[must_use]
    pub fn without_snapshot(self) -> Self {
        self.carrying(Blob::default())
    }

    #[inline]
    pub(crate) fn snapshot(&self) -> Option<&[u8]> {
        Some(&*self.wire.snapshot).filter(|bytes| bytes.len() as u64 == self.len())
    }

    pub(crate) fn owner(&self) -> PeerId {
        PeerId::from_bits(self.wire.owner)
    }

    pub(crate) fn place(&self, offset: u64) -> Place {
        Place {
            key: Key::from_bytes(self.wire.key.0),
            offset: self.wire.offset.saturating_add(offset),
        }
    }

    #[inline]
    pub(crate) fn contact(&self) -> Contact {
        Contact {
            address: self.wire.address.clone(),
            hint: self.wire.extra.clone(),
            _lease: self.lease.clone(),
        }
    }
}

impl Contact {
    /// A link to `owner`: one that stands, or else a new one.
    pub fn link(&self, owner: PeerId, endpoint: &mut Endpoint, now: Time) -> Result<LinkId, Error> {
        if let Some(link) = endpoint.link_to(owner, now) {
            return Ok(link);
        }
        if self.address.is_empty() {
            let message = "the memory's owner is not connected and does not listen: it has gone, \
                           or else it has to call this side first or be created with `listen`";
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        endpoint.connect(&Address::of_peer(&String::from_utf8_lossy(&self.address))?, now)
    }
}

/// Runs `decode`. Each descriptor that it deserializes holds `lease`, as do their clones.
pub fn decode_with_lease<T>(lease: Arc<dyn Send + Sync>, decode: impl FnOnce() -> T) -> T {
    struct Restore(Option<Lease>);
    impl Drop for Restore {
        fn drop(&mut self) {
            drop(LEASE.replace(self.0.take()));
        }
    }
    let _restore = Restore(LEASE.replace(Some(lease)));
    decode()
}

/// The same range, to be reached only over a link that stands.
pub fn without_address(mut remote: RemoteBulk) -> RemoteBulk {
    remote.wire.address = Blob::default();
    remote
}

impl Serialize for RemoteBulk {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.wire.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RemoteBulk {
    #[inline]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let wire = Wire::deserialize(deserializer)?;
        Ok(Self { wire, lease: LEASE.try_with(|lease| lease.borrow().clone()).ok().flatten() })
    }
}

impl fmt::Debug for RemoteBulk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut remote = f.debug_struct("RemoteBulk");
        remote
            .field("owner", &self.owner())
            .field("len", &self.len())
            .field("writable", &self.is_writable());
        remote.finish_non_exhaustive()
    }
}
