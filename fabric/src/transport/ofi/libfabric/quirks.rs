//! What providers do that they do not tell of, in one place.

/// The default is a provider that behaves as the manual says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    /// Its addresses are names of files, and its endpoints in one process depend on each other.
    pub is_shm: bool,
    /// Its name is that of a listening TCP socket, which it lets child processes inherit.
    pub leaks_listener: bool,
    /// It overruns its own socket unless little is in flight, and cannot be restarted on its port.
    pub is_fragile: bool,
    /// An adapter reads the pages themselves, under short keys of its own choice.
    pub pins_pages: bool,
    /// It drives an adapter, and has a registration cache of its own that is on by default.
    pub is_rdma: bool,
    /// A queue that can be slept on costs two system calls for each completion, and wakes for the
    /// traffic of the endpoint's other queue too.
    pub signals_each_completion: bool,
    /// Unless it has a shared receive queue, it crashes if it closes a connection on which packets
    /// wait: it posts their buffers again, on what it has just freed.
    pub crashes_on_unread_packets: bool,
    /// It reports the limit on reads as if it held for messages too.
    pub max_packet: Option<usize>,
}

impl Quirks {
    pub fn of(provider: &str) -> Self {
        let plain = Self::default();
        match provider.split(';').next().unwrap_or_default() {
            "tcp" => Self {
                leaks_listener: true,
                signals_each_completion: provider.ends_with("rxm"),
                ..plain
            },
            "shm" => Self { is_shm: true, ..plain },
            "udp" => Self { is_fragile: true, ..plain },
            "verbs" => Self {
                pins_pages: true,
                is_rdma: true,
                crashes_on_unread_packets: provider.ends_with("rxm"),
                ..plain
            },
            "cxi" => Self { pins_pages: true, is_rdma: true, ..plain },
            "efa" => Self { is_rdma: true, max_packet: Some(8000), ..plain },
            "opx" => Self { is_rdma: true, ..plain },
            _ => plain,
        }
    }
}
