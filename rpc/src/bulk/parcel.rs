//! Arguments and replies that are too long for a message travel as bulk.

use std::sync::Arc;

use caloris_bulk::__private::without_address;

use crate::codec::{self, Encoded};
use crate::engine::Shared;
use crate::protocol::{MAX_INLINE, Ticket};
use crate::{Bytes, Engine, RemoteBulk, Result};

/// A value lands this far into its buffer. A copy is several times slower if, within a page, its
/// destination lies just ahead of its source, as a page-aligned string behind its length would.
const SKEW: usize = 2048;

/// What stands in for a large value in its message.
pub(crate) struct Parcel {
    pub descriptor: Encoded,
    pub size: usize,
    pub exposure: Box<dyn Send>,
}

impl Parcel {
    /// Takes the value, if it is too long for a message.
    #[inline(always)]
    pub fn if_large(shared: &Shared, value: &mut Encoded) -> Result<Option<Box<Self>>> {
        match value.len() <= MAX_INLINE {
            true => Ok(None),
            false => Self::expose(shared, std::mem::take(value)).map(Some),
        }
    }

    #[cold]
    fn expose(shared: &Shared, value: Encoded) -> Result<Box<Self>> {
        let size = value.len();
        let exposed = shared.bulk.expose(value.into_pieces()).map_err(super::lift)?;
        let descriptor =
            codec::encode::<RemoteBulk>(&without_address(exposed.remote()), MAX_INLINE)?;
        Ok(Box::new(Self { descriptor, size, exposure: Box::new(exposed) }))
    }
}

/// Pulls a large value, whose length has been checked.
pub(crate) async fn fetch(
    shared: &Arc<Shared>,
    remote: &RemoteBulk,
    parent: Option<&Ticket>,
) -> Result<Bytes> {
    let engine = Engine::unowned(shared);
    let buffer = shared.bulk.uncleared_buffer(SKEW + remote.len() as usize)?;
    let buffer = engine.pull(remote, buffer).local_offset(SKEW).on_behalf_of(parent).await?;
    Ok(Bytes::from(buffer).slice(SKEW..))
}
