//! The RPC protocol, as state machines that do no I/O and run no code of the user's.
//!
//! Messages and the time go in as arguments. Messages and events come out through a trait that the
//! caller implements. [`Client`] and [`Server`] know nothing of each other. The shards' clients share a
//! [`QueueBudget`] and their servers a [`ReplyBudget`], and each keeps [`Credits`](credits::Credits) for every link.

mod client;
mod credits;
mod queue_budget;
mod reply_budget;
mod request_table;
mod server;

use caloris_bulk::__private::Outstanding;
use caloris_fabric::LinkId;

pub(crate) use self::client::{Admission, CallPlace, Client, ClientOutput, NewCall, QueuedCall};
pub(crate) use self::queue_budget::QueueBudget;
pub(crate) use self::reply_budget::ReplyBudget;
pub(crate) use self::server::{ALWAYS_SENT, Envelope, Response, Server, ServerOutput};
use crate::wire::Message;

/// What both sides ask of their caller.
pub(crate) trait Output {
    /// A message for a link that has closed is dropped: the link's end tells everyone concerned.
    fn send(&mut self, link: LinkId, message: Message<'_>);
    /// Drops something that may be the user's, where that is safe.
    fn discard(&mut self, thing: Owned);
}

/// Something that only has to stay alive, such as an exposure.
pub(crate) type Owned = Box<dyn Send>;

/// Arguments or a reply that are exposed until their receiver has pulled them.
pub(crate) struct LargeValue {
    pub size: usize,
    /// Where in memory its pieces start.
    pub addresses: Vec<usize>,
    pub _exposure: Owned,
    /// For a reply, what tells that its caller has yet to fetch it.
    pub outstanding: Option<Outstanding>,
}

/// The peer has broken the protocol, and its link has to be closed.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Violation;

/// The caller's name for whoever waits for a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct OpId {
    pub serial: Serial,
    pub index: usize,
}

/// An operation's place in the order in which they began. It is never used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Serial(pub u64);
