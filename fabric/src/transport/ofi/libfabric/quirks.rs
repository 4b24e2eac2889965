//! What providers do that they do not tell of, in one place.

/// The default is a provider that behaves as the manual says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    /// Its addresses are names of files, and its endpoints in one process depend on each other.
    pub is_shm: bool,
    /// It overruns its own socket unless little is in flight, and cannot be restarted on its port.
    pub is_fragile: bool,
    /// An adapter reads the pages themselves, under short keys of its own choice.
    pub pins_pages: bool,
    /// It drives an adapter, and has a registration cache of its own that is on by default.
    pub is_rdma: bool,
    /// It reports the limit on reads as if it held for messages too.
    pub max_packet: Option<usize>,
}

impl Quirks {
    /// `core` is the provider at the bottom of the stack.
    pub fn of(core: &str) -> Self {
        let plain = Self::default();
        match core {
            "shm" => Self { is_shm: true, ..plain },
            "udp" => Self { is_fragile: true, ..plain },
            "verbs" | "cxi" => Self { pins_pages: true, is_rdma: true, ..plain },
            "efa" => Self { is_rdma: true, max_packet: Some(8000), ..plain },
            "opx" => Self { is_rdma: true, ..plain },
            _ => plain,
        }
    }
}
