//! Arguments and replies that are too long for a message. Their sender exposes them, the message
//! holds the descriptor, and their receiver pulls them.

use std::future::poll_fn;
use std::sync::Arc;

use bincode::Options;
use caloris_bulk::__private::{Charge, without_address};
use caloris_bulk::Extent;
use caloris_fabric::Time;

use super::{Copying, Operation, RequestState, Shard, TransferOptions};
use crate::node::Node;
use crate::protocol::LargeValue;
use crate::wire::{self, MAX_INLINE, Metadata, Payload, encoding};
use crate::{Bytes, Error, ErrorKind, RemoteBulk, Result};

/// A value lands this far into its buffer. A copy is several times slower if, within a page, its
/// destination lies just ahead of its source, as a page-aligned string behind its length would.
const SKEW: usize = 2048;

/// If `value` is too long for a message, this exposes it and puts its descriptor in its place. Metadata
/// stays in the message.
#[inline(always)]
pub(super) fn expose_if_large(
    node: &Node,
    value: &mut Payload,
    options: wire::Options,
) -> Result<Option<Box<LargeValue>>> {
    if value.len() <= MAX_INLINE { Ok(None) } else { expose(node, value, options).map(Some) }
}

#[cold]
fn expose(node: &Node, value: &mut Payload, options: wire::Options) -> Result<Box<LargeValue>> {
    let tail = value.tail_mut();
    let end = Metadata::start_in(tail).filter(|_| options.has(wire::Options::METADATA));
    let metadata = tail.split_off(end.unwrap_or(tail.len()));
    let (size, pieces) = (value.len(), std::mem::take(value).into_pieces());
    let addresses = pieces.iter().map(|piece| piece.as_ptr().addr()).collect();
    let exposed = node.bulk.expose(pieces).map_err(|failed| failed.into_error())?;
    let descriptor = encoding().serialize(&without_address(exposed.remote()));
    *value = descriptor.expect("a descriptor has only numbers and bytes").into();
    value.tail_mut().extend(metadata);
    Ok(Box::new(LargeValue { size, addresses, _exposure: Box::new(exposed), outstanding: None }))
}

/// Reads the descriptor in a message.
pub(super) fn parse(descriptor: &[u8], limit: usize) -> Result<RemoteBulk> {
    let remote: RemoteBulk = encoding().deserialize(descriptor).map_err(|cause| {
        Error::new(ErrorKind::TypeMismatch, format_args!("a descriptor is malformed: {cause}"))
    })?;
    match remote.len() {
        size if size > limit as u64 => {
            let why = format!(
                "a value of {size} bytes is over the receiver's `max_value_bytes`, {limit}"
            );
            Err(Error::new(ErrorKind::TooLarge, why))
        }
        // Without an address, a peer cannot make this side connect to a third party.
        _ => Ok(without_address(remote)),
    }
}

/// Pulls a large value, for which `charge` has been taken. After a failure that lasts until the
/// memory is free.
pub(super) async fn fetch(
    shard: &Arc<Shard>,
    remote: &RemoteBulk,
    parent: Option<&RequestState>,
    charge: Charge,
) -> Result<(Bytes, Charge)> {
    let (bulk, mut extent) = (&shard.node.bulk, Extent::default());
    extent.local_offset = SKEW as u64;
    let buffer = bulk.uncleared_buffer(SKEW + remote.len() as usize)?;
    let mut transfer = bulk.pull(remote, buffer, extent).map_err(|failed| failed.into_error())?;
    let deadline = parent.map_or(Time::NEVER, |parent| parent.envelope.deadline);
    let options = TransferOptions { deadline, parent, copying: Copying::Never };
    let mut operation = Operation::transfer(shard, &mut transfer, options);
    let result = poll_fn(|cx| operation.poll_done(cx)).await;
    let failed = match transfer.finish(result) {
        Ok(buffer) => return Ok((Bytes::from(buffer).slice(SKEW..), charge)),
        Err(failed) => failed,
    };
    let error = failed.error().clone().during("pull");
    if let Err(busy) = failed.into_memory() {
        let outstanding = charge.account().map(|account| account.begin_transfer(false));
        shard.tasks.spawn(async move {
            drop((busy.released().await, charge));
            outstanding.into_iter().for_each(|it| it.fail(false));
        });
    }
    Err(error)
}
