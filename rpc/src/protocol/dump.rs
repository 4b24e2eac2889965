//! Listing what is in flight.

use caloris_fabric::{LinkId, Time};

use super::Core;
use super::operations::Activity;
use crate::inspect::{InFlight, InFlightKind, Usage};

impl Core {
    pub fn usage(&self) -> Usage {
        if self.phase == super::Phase::Closed {
            return Usage::default();
        }
        let links = || self.links.iter().map(|(_, state)| state);
        let kept = links()
            .flat_map(|state| state.served.values())
            .filter(|served| served.ticket.is_none());
        Usage {
            connections: links().count(),
            operations: self.ops.len(),
            requests: self.serving + kept.count() + self.early.len(),
            exposures: self.endpoint.domain().exposed_spans(),
            credit_bytes: links().map(|state| state.spent).sum(),
            queued_bytes: self.queued_bytes,
            buffered_bytes: self.budget.used(),
        }
    }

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
