//! The bytes of a request or a reply that has arrived.

use std::ptr::NonNull;

use caloris::{Bytes, raw};

/// The longest value that travels inside a message. A longer one is pulled.
pub const LONGEST_INLINE: usize = 64 << 10;
/// A handle keeps room for a reply of this length.
const LONGEST_KEPT: usize = 1024;

/// Its bytes stay where they are until it is changed, since procs lend them out.
#[derive(Default)]
pub struct Message {
    copied: Vec<u8>,
    /// If it is there, it takes the place of the copy.
    shared: Option<Bytes>,
    /// A Rust server keeps the memory that its reply names while this lives.
    pub lease: Option<raw::Lease>,
}

impl Message {
    pub fn of_request(arguments: raw::Arguments<'_>) -> Self {
        match arguments.len() {
            ..=LONGEST_INLINE => Self { copied: arguments.to_vec(), ..Self::default() },
            _ => Self { shared: Some(arguments.to_bytes()), ..Self::default() },
        }
    }

    /// It must be empty.
    pub fn set_reply(&mut self, reply: raw::Reply) {
        self.lease = reply.lease();
        match reply.len() {
            ..=LONGEST_KEPT => self.copied.extend_from_slice(&reply),
            _ => self.shared = Some(reply.into_bytes()),
        }
    }

    pub fn clear(&mut self) {
        self.copied.clear();
        (self.shared, self.lease) = (None, None);
    }

    pub fn bytes(&mut self) -> NonNull<[u8]> {
        match &self.shared {
            Some(shared) => NonNull::from(&shared[..]),
            None => NonNull::from(&mut self.copied[..]),
        }
    }
}
