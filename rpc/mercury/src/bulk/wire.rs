//! A bulk handle as bytes. They are those of [`caloris::margo::Bulk`].

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bincode::Options;
use caloris::RemoteBulk;
use caloris::raw::Lease;

use super::{Access, Bulk, Place, Remote};
use crate::code::{Code, Result};

/// The descriptor, the number of segments, and the flags.
type Fields = (RemoteBulk, u32, u8);

/// About what Mercury's headers and handle take of a message.
const OVERHEAD: u64 = 96;
const OVERHEAD_PER_SEGMENT: u64 = 32;

fn encoding() -> impl Options {
    bincode::options().with_fixint_encoding().allow_trailing_bytes()
}

/// The memory's bytes go along if all of it would fit into `room` on Mercury.
pub fn encode(bulk: &Bulk, room: usize) -> Result<Vec<u8>> {
    let overhead = OVERHEAD + OVERHEAD_PER_SEGMENT * u64::from(bulk.segment_count);
    let descriptor = match (&bulk.place, bulk.descriptor()?) {
        (Place::Local(local), descriptor)
            if bulk.access.can_read() && bulk.len + overhead <= room as u64 =>
        {
            descriptor.with_snapshot(&local.copy())
        }
        // A copy that came with a decoded handle is passed on, unless none may travel.
        (Place::Remote(_), descriptor) if room == 0 => descriptor.without_snapshot(),
        (_, descriptor) => descriptor,
    };
    let fields: Fields = (descriptor, bulk.segment_count, bulk.access.0);
    Ok(encoding().serialize(&fields).expect("it has only numbers and bytes"))
}

/// For `HG_Bulk_serialize`. The bytes may be kept for long, so they have no copy of the memory.
pub fn serialize(bulk: &Bulk) -> Result<Vec<u8>> {
    encode(bulk, 0)
}

/// Reads the handle at the start of `bytes`, and tells how many it takes. It has one user.
pub fn decode(bytes: &[u8], lease: Option<Lease>) -> Result<(Arc<Bulk>, usize)> {
    let fields: Fields = encoding().deserialize(bytes).map_err(|cause| match *cause {
        bincode::ErrorKind::Io(_) => Code::OVERFLOW.because("the bytes end within a bulk handle"),
        _ => malformed(),
    })?;
    let size = encoding().serialized_size(&fields).expect("it has only numbers and bytes");
    let (descriptor, segment_count, flags) = fields;
    let (len, access) = (descriptor.len(), Access::new(flags).ok_or_else(malformed)?);
    let remote = Remote { descriptor, was_pushed_to: AtomicBool::new(false), _lease: lease };
    Ok((Bulk::new(len, segment_count, access, Place::Remote(remote)), size as usize))
}

fn malformed() -> Code {
    Code::PROTOCOL_ERROR.because("the bytes are not those of a bulk handle")
}
