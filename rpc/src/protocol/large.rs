//! Large arguments and replies: each waits in line for the budget before it is pulled.

use std::sync::atomic::Ordering::Relaxed;

use caloris_bulk::__private::without_address;

use super::{Arguments, Arrival, Core, Envelope, Message, OpId, Work};
use crate::codec::{self, Depth, Encoded};
use crate::{Bytes, Error, ErrorKind, RemoteBulk, Result};

impl Core {
    #[cold]
    pub(super) fn admit_large(
        &mut self,
        mut arrival: Arrival,
        is_nested: bool,
        descriptor: &[u8],
    ) -> Option<()> {
        let remote = match large_value(descriptor, self.limits.max_value) {
            Ok(remote) => remote,
            Err(why) => return self.refuse(arrival.envelope, &why),
        };
        arrival.envelope.size = remote.len() as usize;
        arrival.arguments = Arguments::Remote(Box::new(remote));
        if is_nested && !self.budget.admits_arguments(arrival.envelope.size) {
            let why =
                Error::new(ErrorKind::Overloaded, "the peer's `max_buffered_bytes` is used up");
            return self.refuse(arrival.envelope, &why);
        }
        arrival.ticket = Some(self.issue_ticket(&arrival)?);
        if is_nested {
            self.unfetched_arguments.push_front(arrival);
        } else {
            self.unfetched_arguments.push_back(arrival);
        }
        self.grant_budget();
        Some(())
    }

    pub(super) fn grant_budget(&mut self) {
        while let Some(arrival) = self
            .unfetched_arguments
            .pop_front_if(|next| self.budget.admits_arguments(next.envelope.size))
        {
            self.budget.arguments += arrival.envelope.size;
            if let Some(ticket) = &arrival.ticket {
                ticket.charge.store(arrival.envelope.size, Relaxed);
            }
            self.schedule(Work::Serve(arrival));
        }
    }

    pub fn report_fetched(&mut self, envelope: Envelope) {
        self.send(envelope.link, Message::Fetched(envelope.call));
    }

    #[cold]
    pub(super) fn queue_fetch(&mut self, id: OpId, descriptor: &[u8]) {
        match large_value(descriptor, self.limits.max_value) {
            Ok(remote) => self.unfetched_replies.push_back((id, remote)),
            Err(why) => self.end_fetch(id, 0, Err(why)),
        }
        self.begin_fetches();
    }

    /// A server only claims these lengths, so they get no more than the engine's budget at once.
    fn begin_fetches(&mut self) {
        while let Some((id, remote)) = self.unfetched_replies.pop_front() {
            if !self.is_pending(id) {
                continue;
            }
            if !self.budget.admits_fetch(remote.len()) {
                return self.unfetched_replies.push_front((id, remote));
            }
            self.budget.fetching += remote.len() as usize;
            self.schedule(Work::FetchReply(id, Box::new(remote)));
        }
    }

    /// Ends a call whose large reply of `size` bytes has been pulled, or could not be.
    pub fn end_fetch(&mut self, id: OpId, size: usize, reply: Result<Bytes>) {
        self.budget.fetching -= size;
        self.begin_fetches();
        if !self.is_pending(id) {
            return self.later.discard(reply);
        }
        if reply.is_err() || !self.is_lease(id) {
            self.release_reply(id.index);
        } else {
            self.release_large_reply(id.index);
        }
        let reply = reply.map_err(|error| error.during("fetching the reply").ran(true));
        self.complete(id.index, reply.map(Encoded::whole));
    }
}

/// The descriptor that stands in for a large value.
fn large_value(descriptor: &[u8], limit: usize) -> Result<RemoteBulk> {
    // Without an address, a peer cannot make this side connect to a third party.
    let remote = without_address(codec::decode(descriptor, Depth(4))?);
    match remote.len() {
        size if size > limit as u64 => {
            let message = format!(
                "a value of {size} bytes is over the receiver's `max_value_bytes`, {limit}"
            );
            Err(Error::new(ErrorKind::TooLarge, message))
        }
        _ => Ok(remote),
    }
}
