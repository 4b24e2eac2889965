//! libfabric behind a small Rust interface. The back end's calls into C are all in here.

mod abi;
mod adapters;
mod domain;
mod library;
mod negotiate;
mod objects;
mod port;
mod quirks;
mod regions;
mod slingshot;

pub(super) use self::domain::{MIN_READ, ProviderDomain};
pub(super) use self::library::with_library;
pub(super) use self::negotiate::{Attributes, Info, Wanted, survey};
pub(super) use self::objects::{Code, PeerIndex};
pub(super) use self::port::{Completion, Landing, Packet, Port, PostError, Source};
pub(super) use self::regions::{GRACE, PollerId};
pub(super) use self::slingshot::AuthKey;
