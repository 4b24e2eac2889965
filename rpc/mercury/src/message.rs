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
    shared: Option<Box<Shared>>,
}

struct Shared {
    bytes: Bytes,
    /// A Rust server keeps the memory that its reply names while this lives.
    lease: Option<raw::Lease>,
}

impl Message {
    pub fn of_request(arguments: raw::Arguments<'_>) -> Self {
        let share = || Box::new(Shared { bytes: arguments.to_bytes(), lease: None });
        match arguments.len() {
            ..=LONGEST_INLINE => Self { copied: arguments.to_vec(), shared: None },
            _ => Self { copied: Vec::new(), shared: Some(share()) },
        }
    }

    /// It must be empty.
    pub fn set_reply(&mut self, reply: raw::Reply) {
        match reply.lease() {
            None if reply.len() <= LONGEST_KEPT => self.copied.extend_from_slice(&reply),
            lease => self.shared = Some(Box::new(Shared { bytes: reply.into_bytes(), lease })),
        }
    }

    pub fn clear(&mut self) {
        self.copied.clear();
        self.shared = None;
    }

    pub fn contents(&self) -> (NonNull<[u8]>, Option<&raw::Lease>) {
        match &self.shared {
            Some(shared) => (NonNull::from(&shared.bytes[..]), shared.lease.as_ref()),
            None => (NonNull::from(&self.copied[..]), None),
        }
    }
}
