//! libfabric behind a small Rust interface. The back end's calls into C are all in here.

mod abi;
mod library;
mod negotiate;
mod objects;
mod port;
mod quirks;
mod regions;

pub(super) use self::library::with_library;
pub(super) use self::negotiate::{Info, Terms, Wanted, survey};
pub(super) use self::objects::{Code, PeerIndex};
pub(super) use self::port::{Completion, Port, Refusal, Source};
pub(super) use self::regions::{GRACE, MIN_READ};
