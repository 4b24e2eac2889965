//! Arguments and replies that are too long for a message travel as bulk.

use std::sync::Arc;

use crate::codec::{self, Encoded, Scratch};
use crate::engine::Shared;
use crate::protocol::{MAX_INLINE, Ticket};
use crate::{Bytes, Engine, Error, ErrorKind, RemoteBulk, Result};

/// An encoded value, ready to be sent.
pub(crate) struct Parcel {
    /// The value, or the descriptor of `exposure`.
    pub payload: Scratch,
    pub size: usize,
    pub exposure: Option<Box<dyn Send>>,
}

impl Parcel {
    #[inline]
    pub fn pack(shared: &Shared, value: Encoded) -> Result<Self> {
        match value.len() {
            size if size <= MAX_INLINE.min(shared.config.max_message_bytes) => {
                Ok(Self { payload: value.tail, size, exposure: None })
            }
            _ => Self::expose(shared, value),
        }
    }

    #[cold]
    fn expose(shared: &Shared, value: Encoded) -> Result<Self> {
        let (size, limit) = (value.len(), shared.config.max_message_bytes);
        if size > limit {
            let message = format!(
                "a value of {size} bytes is over the sender's `max_message_bytes`, {limit}"
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        let exposed = shared.bulk.expose(value.into_pieces()).map_err(super::lift)?;
        let payload = codec::encode::<RemoteBulk>(&exposed.remote().without_address())?.tail;
        Ok(Self { payload, size, exposure: Some(Box::new(exposed)) })
    }
}

/// Pulls a large value, whose length has been checked.
pub(crate) async fn fetch(
    shared: &Arc<Shared>,
    remote: &RemoteBulk,
    parent: Option<&Ticket>,
) -> Result<Bytes> {
    let engine = Engine::unowned(shared);
    let buffer = shared.bulk.uncleared_buffer(remote.len() as usize)?;
    Ok(engine.pull(remote, buffer).on_behalf_of(parent).await?.into())
}
