//! What providers do that they do not tell of, in one place.

/// The default is a provider that behaves as the manual says.
#[derive(Clone, Copy, Debug, Default)]
pub struct Quirks {
    /// Its addresses are names of files, and its endpoints in one process depend on each other.
    pub is_shm: bool,
    /// Its name is that of a listening TCP socket, which it lets child processes inherit.
    pub listens_on_tcp: bool,
    /// It asks for reads on one socket, and copies their bytes into it in that order.
    pub orders_reads: bool,
    /// It overruns its own socket unless little is in flight, and cannot be restarted on its port.
    pub is_fragile: bool,
    /// An adapter reads the pages themselves, under short keys of its own choice.
    pub pins_pages: bool,
    /// It drives an adapter.
    pub is_rdma: bool,
    /// It needs the key of a virtual network, and by default gives out keys that cannot be revoked.
    pub is_slingshot: bool,
    /// It grants a descriptor to sleep on, which traffic never wakes.
    pub never_signals: bool,
    /// With `FI_AV_TABLE`, each new peer makes it connect to all the others again.
    pub wants_address_map: bool,
    pub multi_receive: MultiReceive,
    /// A queue that can be slept on costs two system calls for each completion, and wakes for the
    /// traffic of the endpoint's other queue too.
    pub signals_each_completion: bool,
    /// Unless it has a shared receive queue, it crashes if it closes a connection on which packets
    /// wait: it posts their buffers again, on what it has just freed.
    pub crashes_on_unread_packets: bool,
    /// It reports the limit on reads as if it held for messages too.
    pub max_packet: Option<usize>,
}

/// How far a provider's `FI_MULTI_RECV` can be trusted, if it offers that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MultiReceive {
    #[default]
    Sound,
    /// It may release a buffer while a message is still arriving in it. It leaves no gaps between
    /// messages, so their lengths tell when that is over.
    ReleasesEarly,
    /// Likewise. Setting its least room crashes some releases, and its default is right.
    Rxm,
    Avoided,
}

impl Quirks {
    pub fn of(provider: &str) -> Self {
        let core = provider.split(';').next().unwrap_or_default();
        let multi_receive = match core {
            // That setting changes the default.
            _ if provider.ends_with("rxm") => match std::env::var_os("FI_OFI_RXM_BUFFER_SIZE") {
                Some(_) => MultiReceive::Avoided,
                None => MultiReceive::Rxm,
            },
            "tcp" | "net" => MultiReceive::ReleasesEarly,
            "shm" | "udp" | "opx" => MultiReceive::Avoided,
            _ => MultiReceive::Sound,
        };
        let plain = Self { multi_receive, ..Self::default() };
        match core {
            "tcp" => Self {
                listens_on_tcp: true,
                // With these the kernel copies later, or there are several sockets.
                orders_reads: ["FI_TCP_ZEROCOPY_SIZE", "FI_TCP_IO_URING", "FI_OFI_RXM_NUM_MSG_EPS"]
                    .iter()
                    .all(|setting| std::env::var_os(setting).is_none()),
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
            "cxi" => Self { pins_pages: true, is_rdma: true, is_slingshot: true, ..plain },
            "efa" => Self { pins_pages: true, is_rdma: true, max_packet: Some(8000), ..plain },
            "opx" => Self { is_rdma: true, wants_address_map: true, never_signals: true, ..plain },
            "psm2" | "psm3" => Self { never_signals: true, ..plain },
            _ => plain,
        }
    }
}
