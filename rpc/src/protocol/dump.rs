//! Listing what is in flight.

use caloris_fabric::{LinkId, Time};

use super::Core;
use super::operations::Activity;
use crate::inspect::{InFlight, InFlightKind};

impl Core {
    pub fn in_flight(&self, now: Time) -> Vec<InFlight> {
        let entry = |kind, rpc: Option<&str>, link: LinkId, began: Time| InFlight {
            kind,
            rpc: rpc.map(str::to_owned),
            peer: self.endpoint.label(link).unwrap_or_default().to_owned(),
            age: now - began,
        };
        let ours = self.ops.iter().filter_map(|(_, op)| match &op.activity {
            Activity::Call(call) => {
                Some(entry(call.kind(op.is_pending()), Some(call.rpc), call.link, op.began))
            }
            Activity::Transfer(transfer) => {
                Some(entry(InFlightKind::Transfer, None, transfer.link(), op.began))
            }
            Activity::Nothing | Activity::Timer => None,
        });
        let tickets = self
            .links
            .iter()
            .flat_map(|(_, state)| state.served.values())
            .filter_map(|served| served.ticket.as_ref());
        let theirs = tickets.map(|ticket| {
            entry(
                InFlightKind::Request,
                Some(ticket.meter.rpc),
                ticket.envelope.link,
                ticket.envelope.arrived,
            )
        });
        let mut all: Vec<_> = ours.chain(theirs).collect();
        all.sort_by_key(|entry| std::cmp::Reverse(entry.age));
        all
    }
}
