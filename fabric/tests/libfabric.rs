//! Loading libfabric, negotiating with its providers, and sharing one among shards.

use std::net::{TcpListener, TcpStream};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use caloris_fabric::*;
use caloris_testing::backends::Backend;
use caloris_testing::on_backend;

fn listen(address: &str, settings: Settings) -> Result<Endpoint, Error> {
    Endpoint::listen(&address.parse().unwrap(), settings)
}

#[test]
fn without_the_library_only_ofi_addresses_fail_and_say_what_to_install() {
    let mut settings = Settings::default();
    settings.libfabric = "libfabric-that-is-missing.so.1".into();
    assert!(listen("sm", settings.clone()).is_ok());
    let error = listen("ofi+tcp://127.0.0.1", settings).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported
            && error.to_string().contains("install it (`libfabric1`"),
        "{error}"
    );
}

#[test]
fn what_a_provider_refuses_is_done_without_and_reported() {
    let Some(backend) = Backend::strict("strict_messages") else { return };
    let notes = backend.listen(backend.settings()).transports()[0].notes.concat();
    assert!(
        notes.contains("refuses FI_RMA") && notes.contains("refuses FI_THREAD_SAFE"),
        "{notes}"
    );
}

#[test]
fn when_nothing_fits_the_error_says_what_each_provider_refused() {
    let Some(backend) = Backend::strict("strict_automatic") else { return };
    let error = listen(&backend.address, backend.settings()).unwrap_err().to_string();
    assert!(
        error.contains("`strict` would do, `strict_automatic` refuses manual progress"),
        "{error}"
    );
}

#[test]
fn a_providers_own_threads_are_reported() {
    let Some(backend) = Backend::libfabric("ofi+sockets://127.0.0.1") else { return };
    let info = backend.listen(backend.settings()).transports()[0].clone();
    assert!(
        info.threads > 0 && !info.can_sleep && info.notes.concat().contains("starts threads"),
        "{info:?}"
    );
}

#[test]
fn listeners_take_margos_spellings_and_report_numbers() {
    let Some(backend) = Backend::libfabric("ofi+tcp://127.0.0.1") else { return };
    for typed in ["ofi+tcp://lo", "ofi+tcp://localhost:0", "ofi+tcp;ofi_rxm://lo/127.0.0.1"] {
        let reported = listen(typed, backend.settings()).unwrap().address().unwrap().to_string();
        assert!(
            reported.contains("://127.0.0.1:") && !reported.ends_with(":0"),
            "{typed} reported {reported}"
        );
    }
}

#[test]
fn a_peer_on_another_provider_is_refused_by_name() {
    let Some(backend) = Backend::libfabric("ofi+shm") else { return };
    let peer = "ofi+tcp://127.0.0.1:1".parse().unwrap();
    let error = backend.listen(backend.settings()).connect(&peer, Time::now()).unwrap_err();
    assert!(error.to_string().contains("this side uses the provider `shm`"), "{error}");
    let error = listen("sm", Settings::default()).unwrap().connect(&peer, Time::now()).unwrap_err();
    assert!(error.to_string().contains("created with an `ofi+` address too"), "{error}");
}

#[test]
fn a_tcp_listener_of_the_users_with_a_providers_port_number_is_left_alone() {
    let Some(backend) = Backend::libfabric("ofi+udp://127.0.0.1") else { return };
    // A number that is free for TCP may be taken for UDP.
    let pair = (0..20).find_map(|_| {
        let users = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("ofi+udp://{}", users.local_addr().unwrap());
        Some((users, listen(&address, backend.settings()).ok()?))
    });
    let (users, endpoint) = pair.unwrap();
    drop(endpoint);
    TcpStream::connect(users.local_addr().unwrap()).unwrap();
}

#[test]
fn a_provider_that_cannot_share_its_keys_gets_one_shard_and_says_why() {
    let backends =
        [(Backend::strict("strict"), "FI_MR_ENDPOINT"), (Backend::libfabric("ofi+shm"), "crash")];
    for (backend, why) in backends {
        let Some(backend) = backend else { continue };
        let (mut server, mut client) = (Shard::many(&backend, 3), Shard::many(&backend, 1));
        let notes = &server[0].endpoint.transports()[0].notes;
        let says_why = notes.iter().any(|note| note.contains("one shard") && note.contains(why));
        assert!(server.len() == 1 && says_why, "{notes:?}");
        client[0].connect(&mut server);
    }
}

#[test]
fn on_slingshot_only_those_with_the_same_key_can_talk_and_a_missing_vni_gives_the_remedy() {
    let Some(backend) = Backend::strict("cxi") else { return };
    let with_key = |key: &str| {
        let mut settings = backend.settings();
        settings.auth_key = Some(key.into());
        Shard { endpoint: backend.listen(settings), links: Vec::new(), transfers: 0 }
    };
    let (mut server, mut outsider) = ([with_key("5:99")], with_key("5:98"));
    with_key("6:99").connect(&mut server);
    outsider.endpoint.connect(server[0].endpoint.address().unwrap(), Time::now()).unwrap();
    let (mut events, started) = (Events::new(), Instant::now());
    while !events.iter().any(|event| matches!(event, Event::Closed(..))) {
        assert!(
            started.elapsed() < PATIENCE
                && !events.iter().any(|it| matches!(it, Event::Opened(..)))
        );
        server[0].poll();
        outsider.endpoint.poll(Time::now(), &mut events);
    }
    caloris_testing::strict::fail(&backend, c"vni", 0, 1);
    let error = listen(&backend.address, backend.settings()).unwrap_err();
    assert!(error.to_string().contains("srun --network=job_vni"), "{error}");
}

#[test]
fn a_client_can_name_its_adapter() {
    let Some(backend) = Backend::strict("cxi") else { return };
    let open = |adapter: &str| {
        let mut settings = backend.settings();
        settings.adapter = Some(adapter.into());
        Endpoint::new(&backend.address.parse().unwrap(), settings)
    };
    for adapter in ["cxi0", "cxi1"] {
        assert!(
            open(adapter)
                .unwrap()
                .transports()
                .iter()
                .any(|it| it.notes.concat().contains(adapter))
        );
    }
    assert!(open("cxi2").unwrap_err().to_string().contains("`cxi` refuses that domain"));
}

macro_rules! on_sharded_providers {
    ($($test:ident),* $(,)?) => {
        on_backend!(ofi_tcp, libfabric("ofi+tcp://127.0.0.1"), $($test)*);
        on_backend!(ofi_rxd, libfabric("ofi+udp;ofi_rxd://127.0.0.1"), $($test)*);
        on_backend!(strict_shards, strict("strict_shards"), $($test)*);
        on_backend!(strict_threads, strict("strict_threads"), $($test)*);
    };
}

on_sharded_providers!(
    diallers_are_dealt_to_the_shards_in_turn,
    one_registration_is_read_through_every_shard_by_sleeping_threads,
    the_other_shards_outlive_the_first,
);

/// An endpoint and what it has been told.
struct Shard {
    endpoint: Endpoint,
    links: Vec<LinkId>,
    transfers: usize,
}

impl Shard {
    fn many(backend: &Backend, count: usize) -> Vec<Self> {
        let shards = backend.listen(backend.settings()).into_shards(count).unwrap();
        shards
            .into_iter()
            .map(|endpoint| Self { endpoint, links: Vec::new(), transfers: 0 })
            .collect()
    }

    fn poll(&mut self) {
        let mut events = Events::new();
        self.endpoint.poll(Time::now(), &mut events);
        for event in events.iter() {
            match event {
                Event::Opened(link, _) => self.links.push(link),
                Event::Transferred(_, result) => {
                    self.transfers += result.clone().map(|()| 1).unwrap()
                }
                _ => {}
            }
        }
    }

    fn poll_with(&mut self, others: &mut [Self], is_done: impl Fn(&Self) -> bool) {
        let started = Instant::now();
        while !is_done(self) {
            assert!(started.elapsed() < PATIENCE, "it never happened");
            self.poll();
            others.iter_mut().for_each(Self::poll);
        }
    }

    /// A wake-up that is lost fails the test.
    fn sleep_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let give_up = Time::now() + PATIENCE;
        loop {
            self.poll();
            if is_done(self) {
                return;
            }
            if let Wait::Until(until) = self.endpoint.prepare_wait(Time::now()) {
                self.endpoint.bell().sleep(Some(until.min(give_up) - Time::now()));
            }
            self.endpoint.finish_wait();
            assert!(Time::now() < give_up, "it never happened");
        }
    }

    fn connect(&mut self, server: &mut [Self]) {
        self.endpoint.connect(server[0].endpoint.address().unwrap(), Time::now()).unwrap();
        self.poll_with(server, |this| !this.links.is_empty());
    }

    fn pull(&mut self, from: &Buffer, into: &Buffer) {
        let [local, remote] = [into, from].map(|it| Place { key: it.exposure.key(), offset: 0 });
        let transfer = Transfer::new(Direction::Pull, local, remote, from.owner, LEN as u64);
        self.endpoint.transfer(self.links[0], transfer).unwrap();
    }
}

const PATIENCE: Duration = Duration::from_secs(60);
const LEN: usize = 256 << 10;

/// Registered and exposed memory.
struct Buffer {
    exposure: Exposure,
    owner: PeerId,
    arena: Arc<Arena>,
}

impl Buffer {
    fn new(shard: &Shard, byte: u8, access: Access) -> Self {
        let (domain, arena) = (shard.endpoint.domain(), Arc::new(Arena::shared(LEN).unwrap()));
        let bytes: NonNull<[u8]> = arena.bytes();
        // SAFETY: the arena outlives the exposure, and is read only after that is revoked.
        let exposure = unsafe {
            bytes.cast::<u8>().write_bytes(byte, LEN);
            let mut registration = domain.register(bytes, Some(&arena));
            while !registration.is_complete() {
                registration.advance(LEN).unwrap();
            }
            domain
                .expose([Span::new(bytes, Some(arena.clone()), Some(registration.into()))], access)
        };
        Self { exposure: exposure.unwrap(), owner: domain.id(), arena }
    }

    fn is_full_of(&self, byte: u8) -> bool {
        self.exposure.revoke().unwrap();
        // SAFETY: nothing writes to it after a successful revoke.
        unsafe { self.arena.bytes().as_ref() == [byte; LEN] }
    }
}

fn diallers_are_dealt_to_the_shards_in_turn(backend: Backend) {
    let (mut server, mut clients) = (Shard::many(&backend, 3), Shard::many(&backend, 6));
    let ids = [&server, &clients].map(|shards| shards[0].endpoint.domain().id());
    clients.iter_mut().for_each(|client| client.connect(&mut server));
    for (shards, links, peer) in [(&server, 2, ids[1]), (&clients, 1, ids[0])] {
        for shard in shards {
            let peers = shard.links.iter().map(|link| shard.endpoint.peer(*link).unwrap().id);
            assert_eq!(peers.collect::<Vec<_>>(), vec![peer; links]);
        }
    }
}

fn one_registration_is_read_through_every_shard_by_sleeping_threads(backend: Backend) {
    let (mut server, mut clients) = (Shard::many(&backend, 3), Shard::many(&backend, 3));
    let source = &Buffer::new(&server[0], 7, Access::Read);
    let targets = [(); 3].map(|()| Buffer::new(&clients[0], 0, Access::Landing));
    let address = &server[0].endpoint.address().unwrap().clone();
    let bells: &Vec<_> = &server.iter().map(|shard| shard.endpoint.bell().clone()).collect();
    let finished = &AtomicUsize::new(0);
    std::thread::scope(|scope| {
        for shard in &mut server {
            scope.spawn(move || shard.sleep_until(|_| finished.load(SeqCst) == 3));
        }
        for (client, target) in clients.iter_mut().zip(&targets) {
            scope.spawn(move || {
                client.endpoint.connect(address, Time::now()).unwrap();
                client.sleep_until(|client| !client.links.is_empty());
                for pulls in 1..=10 {
                    client.pull(source, target);
                    client.sleep_until(|client| client.transfers == pulls);
                }
                finished.fetch_add(1, SeqCst);
                bells.iter().for_each(Bell::ring);
            });
        }
    });
    assert!(targets.iter().all(|target| target.is_full_of(7)));
    assert!(server.iter().all(|shard| shard.links.len() == 1));
    // The first pull may start before the peer has said where its table is.
    let mut read_directly = clients.iter().map(|client| client.endpoint.traffic().read_bytes);
    assert!(read_directly.all(|bytes| bytes >= 9 * LEN as u64));
}

fn the_other_shards_outlive_the_first(backend: Backend) {
    let (mut server, mut clients) = (Shard::many(&backend, 2), Shard::many(&backend, 2));
    clients.iter_mut().for_each(|client| client.connect(&mut server));
    let source = Buffer::new(&server.remove(0), 7, Access::Read);
    let target = Buffer::new(&clients.remove(0), 0, Access::Landing);
    clients[0].pull(&source, &target);
    clients[0].poll_with(&mut server, |client| client.transfers == 1);
    assert!(target.is_full_of(7));
}
