//! What an RPC is called, by people and on the wire.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The RPC that every engine answers at once.
pub(crate) const PING: &str = "caloris.ping";

/// One of several instances of a service in an engine. RPCs belong to provider 0 by default.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Provider(pub u16);

#[derive(Clone, Debug)]
pub(crate) struct Name {
    pub text: Text,
    pub id: RpcId,
}

/// A name's text. That of a constant is copied without touching a count.
#[derive(Clone, Debug)]
pub(crate) enum Text {
    Static(&'static str),
    Shared(Arc<str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RpcId {
    pub hash: u64,
    pub provider: Provider,
}

/// 64-bit FNV-1a. It is part of the wire format, and has to run in a `const`.
pub(crate) const fn stable_hash(bytes: &[u8]) -> u64 {
    let (mut hash, mut index) = (0xcbf2_9ce4_8422_2325_u64, 0);
    while index < bytes.len() {
        hash = (hash ^ bytes[index] as u64).wrapping_mul(0x100_0000_01b3);
        index += 1;
    }
    hash
}

impl RpcId {
    pub const fn of(text: &str) -> Self {
        Self { hash: stable_hash(text.as_bytes()), provider: Provider(0) }
    }
}

/// One word, since every request is looked up by it.
impl Hash for RpcId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash ^ u64::from(self.provider.0));
    }
}

impl Default for Text {
    fn default() -> Self {
        Self::Static("")
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        match self {
            Self::Static(text) => text,
            Self::Shared(text) => text,
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.id.provider {
            Provider(0) => write!(f, "`{}`", &*self.text),
            provider => write!(f, "`{}` of provider {provider}", &*self.text),
        }
    }
}
