//! What every back end must do.

#[macro_use]
extern crate caloris_testing;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use caloris_fabric::*;
use caloris_testing::backends::Backend;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

on_every_backend!(
    each_side_learns_who_the_other_is,
    messages_of_every_size_arrive_whole_and_in_order,
    a_message_over_the_limit_is_refused,
    a_drained_link_says_so,
    what_was_flushed_arrives_before_the_end_of_the_link,
    an_endpoint_can_close_with_messages_unread,
    a_taken_address_is_an_error_and_is_free_again_after_a_drop,
    connecting_to_nobody_fails_as_unreachable,
    a_peer_that_never_greets_is_given_up,
    peers_over_the_limit_are_told_why,
    a_sleeper_is_woken_by_a_connection_a_message_and_a_hang_up,
    a_message_makes_a_sleepers_descriptor_readable,
    sleeping_whenever_allowed_loses_no_wake_up,
    transfers_move_the_bytes_both_ways,
    the_owner_refuses_what_the_exposure_does_not_grant,
    more_transfers_than_the_window_all_finish,
    a_push_to_a_peer_that_does_not_poll_stalls,
    messages_that_are_sent_at_once_keep_their_place,
    a_message_that_is_sent_at_once_needs_no_flush,
    shards_are_one_peer_and_take_turns_to_get_clients,
    shards_share_the_limit_on_peers,
    each_shard_dials_for_itself,
    shards_serve_until_they_are_dropped_in_any_order,
    a_sleeping_shard_is_woken_for_its_client,
    shards_serve_their_clients_on_threads_of_their_own,
    messages_and_transfers_mix_however_the_sides_pause,
);

/// An endpoint and what it has been told.
struct Side {
    backend: Backend,
    endpoint: Endpoint,
    link: Option<LinkId>,
    messages: Vec<Vec<u8>>,
    transfers: Vec<Result<(), ErrorKind>>,
    is_drained: bool,
    end: Option<Error>,
}

impl Side {
    fn new(backend: &Backend, change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = backend.settings();
        change(&mut settings);
        Self::of(backend, backend.listen(settings))
    }

    fn of(backend: &Backend, endpoint: Endpoint) -> Self {
        Self {
            backend: backend.clone(),
            endpoint,
            link: None,
            messages: vec![],
            transfers: vec![],
            is_drained: false,
            end: None,
        }
    }

    fn poll(&mut self) {
        let mut events = Events::new();
        self.endpoint.poll(self.backend.tick(), &mut events);
        for event in events.iter() {
            match event {
                Event::Opened(link, _) => self.link = Some(link),
                Event::Message(_, bytes) => self.messages.push(bytes.to_vec()),
                Event::Drained(_) => self.is_drained = true,
                Event::Transferred(_, result) => {
                    self.transfers.push(result.clone().map_err(|error| error.kind()))
                }
                Event::Closed(_, why) => self.end = Some(why.clone()),
                _ => {}
            }
        }
    }

    fn poll_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        eventually(|| {
            self.poll();
            is_done(self)
        });
    }

    fn connect(&mut self, to: &Address) -> Result<LinkId, Error> {
        self.endpoint.connect(to, self.backend.tick())
    }

    fn address(&self) -> Address {
        self.endpoint.address().unwrap().clone()
    }

    fn send(&mut self, message: &[u8]) {
        let (front, back) = message.split_at(message.len() / 2);
        self.endpoint.send(self.link.unwrap(), &[front, back]).unwrap();
    }

    /// Polls until the endpoint lets its driver sleep, and returns until when.
    fn fall_asleep(&mut self) -> Time {
        loop {
            self.poll();
            match self.endpoint.prepare_wait(self.backend.tick()) {
                Wait::Until(deadline) => return deadline,
                Wait::Busy => self.endpoint.finish_wait(),
            }
        }
    }

    fn has_to_wake(&self, deadline: Time) -> bool {
        let bell = self.endpoint.bell().as_fd();
        poll(&mut [PollFd::new(&bell, PollFlags::IN)], Some(&Timespec::default())).unwrap() > 0
            || self.backend.tick() >= deadline
    }

    fn expose(&self, bytes: Vec<u8>, access: Access) -> Region {
        let bytes = std::ptr::NonNull::from(bytes.leak());
        // SAFETY: the bytes are leaked, and `Region` reads them only after revoking.
        let exposure =
            unsafe { self.endpoint.domain().expose([Span::new(bytes, None, None)], access) }
                .unwrap();
        Region { owner: self.endpoint.domain().id(), exposure, bytes }
    }

    fn start(
        &mut self,
        direction: Direction,
        local: Place,
        owner: &Region,
        remote: Place,
        len: u64,
    ) {
        let transfer = Transfer::new(direction, local, remote, owner.owner, len);
        self.endpoint.transfer(self.link.unwrap(), transfer).unwrap();
    }
}

struct Region {
    owner: PeerId,
    exposure: Exposure,
    bytes: std::ptr::NonNull<[u8]>,
}

impl Region {
    fn at(&self, offset: u64) -> Place {
        Place { key: self.exposure.key(), offset }
    }

    fn contents(&self) -> &[u8] {
        assert!(!self.exposure.revoke().unwrap().damaged);
        // SAFETY: the bytes were leaked, and nothing writes to them after a successful revoke.
        unsafe { self.bytes.as_ref() }
    }
}

fn eventually(mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_secs(60), "it never happened");
    }
}

fn run(one: &mut Side, other: &mut Side, is_done: impl Fn(&Side, &Side) -> bool) {
    eventually(|| {
        one.poll();
        other.poll();
        is_done(one, other)
    });
}

fn pair_with(backend: &Backend, change: impl Fn(&mut Settings)) -> (Side, Side) {
    let (mut client, mut server) = (Side::new(backend, &change), Side::new(backend, &change));
    client.connect(&server.address()).unwrap();
    run(&mut client, &mut server, |client, server| client.link.is_some() && server.link.is_some());
    (client, server)
}

fn pair(backend: &Backend) -> (Side, Side) {
    pair_with(backend, |_| {})
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn each_side_learns_who_the_other_is(backend: Backend) {
    let (mut client, server) = pair_with(&backend, |settings| settings.hello = b"hello".into());
    for (side, other) in [(&client, &server), (&server, &client)] {
        let peer = side.endpoint.peer(side.link.unwrap()).unwrap();
        assert_eq!((peer.id, &peer.hello[..]), (other.endpoint.domain().id(), &b"hello"[..]));
        assert_eq!(peer.address, Some(other.address().to_string().parse().unwrap()));
    }
    assert_eq!(
        client.connect(&server.address()).ok(),
        client.link,
        "a link that stands is used again"
    );
}

fn messages_of_every_size_arrive_whole_and_in_order(backend: Backend) {
    let (mut client, mut server) = pair(&backend);
    let sizes = (0..300).chain((300..MAX_MESSAGE).step_by(997)).chain([MAX_MESSAGE]);
    let messages: Vec<_> = sizes.map(noise).collect();
    for message in &messages {
        client.send(message);
        server.send(message);
    }
    run(&mut client, &mut server, |one, other| {
        one.messages.len().min(other.messages.len()) == messages.len()
    });
    assert!(client.messages == messages && server.messages == messages);
}

fn a_message_over_the_limit_is_refused(backend: Backend) {
    let (mut client, _server) = pair(&backend);
    let refused = client.endpoint.send(client.link.unwrap(), &[&noise(MAX_MESSAGE), b"!"]);
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::TooLarge);
}

fn fill_the_link(side: &mut Side) {
    while side.endpoint.backlog(side.link.unwrap()) < 100_000 {
        side.send(&[1; 60_000]);
        side.endpoint.flush();
    }
}

fn a_drained_link_says_so(backend: Backend) {
    let (mut client, mut server) = pair(&backend);
    fill_the_link(&mut client);
    client.endpoint.watch_drain(client.link.unwrap());
    assert!(!client.endpoint.is_flushed());
    run(&mut client, &mut server, |client, _| client.is_drained);
    assert_eq!(client.endpoint.backlog(client.link.unwrap()), 0);
}

fn what_was_flushed_arrives_before_the_end_of_the_link(backend: Backend) {
    let (mut client, mut server) = pair(&backend);
    client.send(b"last words");
    eventually(|| {
        client.poll();
        server.poll();
        client.endpoint.is_flushed()
    });
    drop(client);
    server.poll_until(|server| server.end.is_some());
    assert_eq!(server.messages, [b"last words"]);
    assert_eq!(server.end.unwrap().kind(), ErrorKind::PeerLost);
}

fn an_endpoint_can_close_with_messages_unread(backend: Backend) {
    let (mut client, server) = pair(&backend);
    for _ in 0..100 {
        client.send(b"unread");
        client.endpoint.flush();
    }
    // Lets them reach the server's adapter, where `verbs` meets them as it closes.
    std::thread::sleep(Duration::from_millis(100));
    drop(server);
    client.poll_until(|client| client.end.is_some());
    assert_eq!(client.end.unwrap().kind(), ErrorKind::PeerLost);
}

fn a_taken_address_is_an_error_and_is_free_again_after_a_drop(backend: Backend) {
    let (_client, server) = pair(&backend);
    let address = server.address();
    if !backend.can_choose_address() {
        let second = Endpoint::listen(&address, backend.settings());
        return assert!(!second.is_ok_and(|second| second.address() == Some(&address)));
    }
    let refused = Endpoint::listen(&address, backend.settings()).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::AddressInUse, "{refused}");
    drop(server);
    assert_eq!(Endpoint::listen(&address, backend.settings()).unwrap().address(), Some(&address));
}

fn impatient(settings: &mut Settings) {
    settings.greeting_timeout = Duration::from_millis(50);
}

fn connecting_to_nobody_fails_as_unreachable(backend: Backend) {
    let (mut client, address) =
        (Side::new(&backend, impatient), Side::new(&backend, |_| {}).address());
    client.end = client.connect(&address).err();
    client.poll_until(|client| client.end.is_some());
    assert_eq!(client.end.unwrap().kind(), ErrorKind::Unreachable);
}

fn a_peer_that_never_greets_is_given_up(backend: Backend) {
    let (mut client, server) = (Side::new(&backend, impatient), Side::new(&backend, |_| {}));
    client.connect(&server.address()).unwrap();
    client.poll_until(|client| client.end.is_some());
    assert!(client.end.unwrap().to_string().contains("no greeting came within 50ms"));
}

fn peers_over_the_limit_are_told_why(backend: Backend) {
    let (_first, mut server) = pair_with(&backend, |settings| settings.max_peers = 1);
    let mut second = Side::new(&backend, |_| {});
    second.connect(&server.address()).unwrap();
    run(&mut second, &mut server, |second, _| second.end.is_some());
    let why = second.end.unwrap();
    assert!(why.to_string().contains("limit of 1 peers"), "{why}");
    assert!(server.end.is_none());
}

/// Polls `sleeper` only when the wait contract says to, and `other` all the time.
fn sleep_until(sleeper: &mut Side, mut other: impl FnMut(), is_done: impl Fn(&Side) -> bool) {
    loop {
        let deadline = sleeper.fall_asleep();
        if !is_done(sleeper) {
            eventually(|| {
                other();
                sleeper.has_to_wake(deadline)
            });
        }
        sleeper.endpoint.finish_wait();
        if is_done(sleeper) {
            return;
        }
    }
}

fn a_sleeper_is_woken_by_a_connection_a_message_and_a_hang_up(backend: Backend) {
    let (mut client, mut server) = (Side::new(&backend, |_| {}), Side::new(&backend, |_| {}));
    let (address, mut has_sent) = (server.address(), false);
    let mut connect_and_send = || {
        client.connect(&address).unwrap();
        client.poll();
        if client.link.is_some() && !std::mem::replace(&mut has_sent, true) {
            client.send(b"wake up");
        }
    };
    sleep_until(&mut server, &mut connect_and_send, |server| !server.messages.is_empty());
    let mut client = Some(client);
    sleep_until(&mut server, || client = None, |server| server.end.is_some());
    assert_eq!(server.messages, [b"wake up"]);
}

/// No timer may stand in for the wake-up, unless the transport says that it cannot sleep.
fn a_message_makes_a_sleepers_descriptor_readable(backend: Backend) {
    let (mut client, mut server) = pair(&backend);
    let relies_on_timers = backend.network.is_some() || !server.endpoint.transports()[0].can_sleep;
    for round in 1..=20 {
        let deadline = server.fall_asleep();
        client.send(b"wake up");
        client.poll_until(|_| {
            server.has_to_wake(if relies_on_timers { deadline } else { Time::NEVER })
        });
        server.endpoint.finish_wait();
        run(&mut client, &mut server, |_, server| server.messages.len() == round);
    }
}

fn sleeping_whenever_allowed_loses_no_wake_up(backend: Backend) {
    let (mut client, mut server) = pair(&backend);
    fill_the_link(&mut client);
    client.endpoint.watch_drain(client.link.unwrap());
    sleep_until(&mut client, || server.poll(), |client| client.is_drained);

    let (source, target) = (
        client.expose(noise(1 << 20), Access::Read),
        server.expose(vec![0; 1 << 20], Access::ReadWrite),
    );
    client.start(Direction::Push, source.at(0), &target, target.at(0), 1 << 20);
    sleep_until(&mut client, || server.poll(), |client| !client.transfers.is_empty());
    assert!(target.contents() == noise(1 << 20));
}

fn transfers_move_the_bytes_both_ways(backend: Backend) {
    let (mut client, mut server) = pair(&backend);
    for len in [0, 1, 64, 65, 2048, 2049, 100_000, (1 << 20) + 1] {
        let (there, there_again) = (
            server.expose(noise(len + 3), Access::Read),
            server.expose(vec![0; len + 7], Access::ReadWrite),
        );
        let (here, here_again) = (
            client.expose(vec![0; len + 5], Access::Landing),
            client.expose(noise(len + 3), Access::Read),
        );
        client.start(Direction::Pull, here.at(5), &there, there.at(3), len as u64);
        client.start(
            Direction::Push,
            here_again.at(3),
            &there_again,
            there_again.at(7),
            len as u64,
        );
        run(&mut client, &mut server, |client, _| client.transfers.len() == 2);
        assert_eq!(std::mem::take(&mut client.transfers), [Ok(()), Ok(())]);
        assert!(here.contents() == [&[0; 5], &noise(len + 3)[3..]].concat());
        assert!(there_again.contents() == [&[0; 7], &noise(len + 3)[3..]].concat());
    }
}

fn the_owner_refuses_what_the_exposure_does_not_grant(backend: Backend) {
    use Direction::{Pull, Push};
    let (mut client, mut server) = pair(&backend);
    for len in [10, 100_000] {
        let expose = |access| server.expose(vec![7; len], access);
        let [readable, writable, landing, revoked] =
            [Access::Read, Access::ReadWrite, Access::Landing, Access::ReadWrite].map(expose);
        revoked.exposure.revoke();
        let forged = |byte: usize| {
            let mut key = writable.exposure.key().to_bytes();
            key[byte] ^= 0x40;
            Place { key: Key::from_bytes(key), offset: 0 }
        };
        let cases = [
            (Push, readable.at(0), &[ErrorKind::Denied][..]),
            (Push, landing.at(0), &[ErrorKind::Denied]),
            (Pull, landing.at(0), &[ErrorKind::Denied, ErrorKind::OutOfRange]),
        ];
        let either_way = [
            (writable.at(1), &[ErrorKind::OutOfRange][..]),
            (writable.at(u64::MAX), &[ErrorKind::OutOfRange]),
            (revoked.at(0), &[ErrorKind::Revoked]),
            (forged(0), &[ErrorKind::Revoked]),
            (forged(3), &[ErrorKind::Revoked]),
            (forged(9), &[ErrorKind::Revoked]),
        ];
        let either_way = either_way
            .into_iter()
            .flat_map(|(place, kinds)| [(Pull, place, kinds), (Push, place, kinds)]);
        for (direction, remote, kinds) in cases.into_iter().chain(either_way) {
            let local = client.expose(
                vec![0; len],
                if direction == Pull { Access::Landing } else { Access::Read },
            );
            client.start(direction, local.at(0), &writable, remote, len as u64);
            run(&mut client, &mut server, |client, _| !client.transfers.is_empty());
            let kind = client.transfers.remove(0).unwrap_err();
            assert!(kinds.contains(&kind), "{direction:?} of {len} at {remote:?} gave {kind:?}");
            assert!(local.contents().iter().all(|byte| *byte == 0));
        }
        assert!(
            [readable, writable, landing, revoked]
                .iter()
                .all(|region| region.contents() == vec![7; len])
        );
    }
    assert!(client.end.is_none() && server.end.is_none());
}

fn more_transfers_than_the_window_all_finish(backend: Backend) {
    const PIECE: u64 = 3000;
    let (mut client, mut server) = pair(&backend);
    let bytes = noise(500 * PIECE as usize);
    let (source, target) = (
        server.expose(bytes.clone(), Access::Read),
        client.expose(vec![0; bytes.len()], Access::ReadWrite),
    );
    for at in (0..500).map(|piece| piece * PIECE) {
        match at % (2 * PIECE) {
            0 => client.start(Direction::Pull, target.at(at), &source, source.at(at), PIECE),
            _ => server.start(Direction::Push, source.at(at), &target, target.at(at), PIECE),
        }
    }
    run(&mut client, &mut server, |one, other| one.transfers.len() + other.transfers.len() == 500);
    assert!(client.transfers.iter().chain(&server.transfers).all(Result::is_ok));
    assert!(target.contents() == bytes);
}

fn a_push_to_a_peer_that_does_not_poll_stalls(backend: Backend) {
    let (mut client, server) =
        pair_with(&backend, |settings| settings.stall_timeout = Duration::from_millis(30));
    let (source, target) =
        (client.expose(noise(100), Access::Read), server.expose(vec![0; 100], Access::ReadWrite));
    client.start(Direction::Push, source.at(0), &target, target.at(0), 100);
    sleep_until(&mut client, || {}, |client| !client.transfers.is_empty());
    assert_eq!(client.transfers, [Err(ErrorKind::Stalled)]);
}

/// The receiver lags, so that some messages find no room, or room for only a part.
fn messages_that_are_sent_at_once_keep_their_place(backend: Backend) {
    let (mut client, mut server) = pair(&backend);
    let (link, mut random) = (client.link.unwrap(), fastrand::Rng::with_seed(3));
    let sizes = (0..700).chain([MAX_MESSAGE; 100]).chain((0..MAX_MESSAGE).step_by(997));
    let messages: Vec<_> = sizes.map(noise).collect();
    for message in &messages {
        let parts: Vec<_> = message.chunks(random.usize(1..=message.len().max(1))).collect();
        match random.u8(..8) {
            0 => client.endpoint.send(link, &parts).unwrap(),
            _ => client.endpoint.send_now(link, &parts).unwrap(),
        }
        if message.len() < MAX_MESSAGE && random.u8(..4) == 0 {
            run(&mut client, &mut server, |client, _| client.endpoint.backlog(link) == 0);
        }
    }
    let too_long = client.endpoint.send_now(link, &[&noise(MAX_MESSAGE), b"!"]);
    assert_eq!(too_long.unwrap_err().kind(), ErrorKind::TooLarge);
    run(&mut client, &mut server, |_, server| server.messages.len() == messages.len());
    assert!(server.messages == messages);
}

fn a_message_that_is_sent_at_once_needs_no_flush(backend: Backend) {
    let (mut client, mut server) = pair(&backend);
    let (link, bytes) = (client.link.unwrap(), noise(1000));
    // More parts than one write takes.
    for parts in [vec![&bytes[..1]], bytes.chunks(400).collect(), bytes.chunks(1).collect()] {
        client.endpoint.send_now(link, &parts).unwrap();
        assert!(!client.endpoint.needs_flush());
        sleep_until(&mut client, || server.poll(), |client| client.endpoint.backlog(link) == 0);
        run(&mut client, &mut server, |_, server| !server.messages.is_empty());
        assert_eq!(std::mem::take(&mut server.messages), [parts.concat()]);
    }
    drop(server);
    client.poll_until(|client| client.end.is_some());
    assert_eq!(client.endpoint.send_now(link, &[b"late"]).unwrap_err().kind(), ErrorKind::PeerLost);
}

/// A provider may allow fewer, and then has to say so.
fn shards(backend: &Backend, count: usize, change: impl FnOnce(&mut Settings)) -> Vec<Side> {
    let shards = Side::new(backend, change).endpoint.into_shards(count).unwrap();
    let notes = shards[0].transports()[0].notes.concat();
    assert!(
        shards.len() == count || backend.address.starts_with("ofi") && notes.contains("shards")
    );
    shards.into_iter().map(|endpoint| Side::of(backend, endpoint)).collect()
}

fn run_all(client: &mut Side, shards: &mut [Side], is_done: impl Fn(&Side, &[Side]) -> bool) {
    eventually(|| {
        client.poll();
        shards.iter_mut().for_each(Side::poll);
        is_done(client, shards)
    });
}

/// A new client, and the number of the shard that it has got.
fn client_of(shards: &mut [Side]) -> (Side, usize) {
    let mut client = Side::new(&shards[0].backend, |_| {});
    shards.iter_mut().for_each(|shard| shard.link = None);
    client.connect(&shards[0].address()).unwrap();
    let chosen = |shards: &[Side]| shards.iter().position(|shard| shard.link.is_some());
    run_all(&mut client, shards, |client, shards| client.link.and(chosen(shards)).is_some());
    (client, chosen(shards).unwrap())
}

fn pull_all(client: &mut Side, shards: &mut [Side], source: &Region) -> Vec<u8> {
    let target = client.expose(vec![0; source.bytes.len()], Access::Landing);
    client.start(Direction::Pull, target.at(0), source, source.at(0), source.bytes.len() as u64);
    run_all(client, shards, |client, _| !client.transfers.is_empty());
    assert_eq!(client.transfers.pop(), Some(Ok(())));
    target.contents().to_vec()
}

fn shards_are_one_peer_and_take_turns_to_get_clients(backend: Backend) {
    let mut shards = shards(&backend, 3, |_| {});
    let source = shards[0].expose(noise(100_000), Access::Read);
    let mut clients: Vec<_> = (0..2 * shards.len()).map(|_| client_of(&mut shards)).collect();
    for (round, (client, shard)) in clients.iter_mut().enumerate() {
        assert_eq!(*shard, round % shards.len());
        let peer = client.endpoint.peer(client.link.unwrap()).unwrap();
        assert_eq!((peer.id, &peer.address), (source.owner, &Some(shards[0].address())));
        client.send(b"which");
        run_all(client, &mut shards, |_, shards| !shards[*shard].messages.is_empty());
        assert_eq!(std::mem::take(&mut shards[*shard].messages), [b"which"]);
        assert!(pull_all(client, &mut shards, &source) == noise(100_000));
    }
}

fn shards_share_the_limit_on_peers(backend: Backend) {
    let mut shards = shards(&backend, 3, |settings| settings.max_peers = 2);
    let [(first, shard), _second] = [(); 2].map(|()| client_of(&mut shards));
    let mut third = Side::new(&backend, |_| {});
    third.connect(&shards[0].address()).unwrap();
    run_all(&mut third, &mut shards, |third, _| third.end.is_some());
    assert!(third.end.take().unwrap().to_string().contains("limit of 2 peers"));
    drop(first);
    run_all(&mut third, &mut shards, |_, shards| shards[shard].end.is_some());
    client_of(&mut shards);
}

fn each_shard_dials_for_itself(backend: Backend) {
    let mut server = Side::new(&backend, |_| {});
    let client = Endpoint::new(&server.address(), backend.settings()).unwrap();
    let (id, shards) = (client.domain().id(), client.into_shards(2).unwrap());
    let mut shards: Vec<_> = shards.into_iter().map(|shard| Side::of(&backend, shard)).collect();
    for shard in &mut shards {
        server.link = None;
        shard.connect(&server.address()).unwrap();
        run(shard, &mut server, |shard, server| shard.link.and(server.link).is_some());
        assert_eq!(server.endpoint.peer(server.link.unwrap()).unwrap().id, id);
        server.send(b"yours");
        run(shard, &mut server, |shard, _| shard.messages == [b"yours"]);
    }
}

fn shards_serve_until_they_are_dropped_in_any_order(backend: Backend) {
    for goes_first in 0..2 {
        let mut shards = shards(&backend, 2, |_| {});
        let (address, source) = (shards[0].address(), shards[0].expose(noise(100), Access::Read));
        let mut clients: Vec<_> = (0..shards.len()).map(|_| client_of(&mut shards).0).collect();
        if shards.len() == 2 {
            shards.remove(goes_first);
            clients.remove(goes_first).poll_until(|client| client.end.is_some());
        }
        assert!(pull_all(&mut clients[0], &mut shards, &source) == noise(100));
        if goes_first == 1 {
            // The turns of a shard that has gone are skipped.
            clients.extend([(); 2].map(|()| client_of(&mut shards).0));
        }
        drop(shards);
        clients.iter_mut().for_each(|client| client.poll_until(|client| client.end.is_some()));
        if backend.can_choose_address() {
            Endpoint::listen(&address, backend.settings()).unwrap();
        }
    }
}

fn a_sleeping_shard_is_woken_for_its_client(backend: Backend) {
    let mut shards = shards(&backend, 2, |_| {});
    let _others: Vec<_> = (1..shards.len()).map(|_| client_of(&mut shards)).collect();
    let (mut client, mut last) = (Side::new(&backend, |_| {}), shards.pop().unwrap());
    client.connect(&last.address()).unwrap();
    let poll_the_others = || run_all(&mut client, &mut shards, |_, _| true);
    sleep_until(&mut last, poll_the_others, |last| last.link.is_some());
}

fn shards_serve_their_clients_on_threads_of_their_own(backend: Backend) {
    let mut shards = shards(&backend, 2, |_| {});
    let mut clients: Vec<_> = (0..shards.len()).map(|_| client_of(&mut shards).0).collect();
    std::thread::scope(|scope| {
        for (shard, client) in shards.iter_mut().zip(&mut clients) {
            scope.spawn(|| {
                shard.link = shard.endpoint.link_to(client.endpoint.domain().id(), backend.tick());
                for round in 1..=200 {
                    client.send(&noise(round));
                    run(client, shard, |_, shard| shard.messages.len() == round);
                    shard.send(&noise(round));
                    run(client, shard, |client, _| client.messages.len() == round);
                }
                assert!(client.messages == shard.messages && client.messages[199] == noise(200));
            });
        }
    });
}

/// Takes a link through every way of being driven, in a random order.
fn messages_and_transfers_mix_however_the_sides_pause(backend: Backend) {
    let mut sides: [Side; 2] = pair(&backend).into();
    let regions = sides.each_ref().map(|side| side.expose(vec![7; 5000], Access::ReadWrite));
    let (mut sent, mut started) = ([vec![], vec![]], [0; 2]);
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..3000 {
        let (own, len) = (random.usize(..2), [8, 52, 53, 600, 5000][random.usize(..5)]);
        let (side, message) = (&mut sides[own], noise(len));
        match random.u8(..100) {
            0..30 => {
                side.endpoint.send_now(side.link.unwrap(), &[sent[own].push_mut(message)]).unwrap()
            }
            30..40 => side.send(sent[own].push_mut(message)),
            40..45 => {
                let direction = [Direction::Pull, Direction::Push][random.usize(..2)];
                let (local, remote) = (&regions[own], &regions[1 - own]);
                side.start(direction, local.at(0), remote, remote.at(0), len as u64);
                started[own] += 1;
            }
            45..50 => {
                let _ = side.endpoint.prepare_wait(backend.tick());
                side.endpoint.finish_wait();
            }
            50 => std::thread::sleep(Duration::from_millis(2)),
            _ => side.poll(),
        }
    }
    let [mut one, mut other] = sides;
    run(&mut one, &mut other, |one, other| {
        [one, other].map(|side| side.transfers.len()) == started
            && [other, one].map(|side| side.messages.len()) == sent.each_ref().map(Vec::len)
    });
    assert!([other.messages, one.messages] == sent);
    assert!(one.transfers.iter().chain(&other.transfers).all(Result::is_ok));
}

#[test]
fn the_shard_that_polls_hands_out_what_a_device_has_let_go() {
    let backend = Backend::simulated(true).unwrap();
    let (mut shards, mut owner) = (shards(&backend, 2, |_| {}), Side::new(&backend, |_| {}));
    shards[1].connect(&owner.address()).unwrap();
    run(&mut shards[1], &mut owner, |shard, _| shard.link.is_some());
    let source = owner.expose(noise(100), Access::Read);
    let target = shards[0].expose(vec![0; 100], Access::Landing);
    shards[1].start(Direction::Pull, target.at(0), &source, source.at(0), 100);
    shards[1].poll();
    let memory = std::sync::Arc::new(());
    target.exposure.keep_until_released(Box::new(memory.clone()));
    assert_eq!(std::sync::Arc::strong_count(&memory), 2, "the device holds it");
    shards[1].poll_until(|_| std::sync::Arc::strong_count(&memory) == 1);
}

/// Two shards, and a client that has been dealt to the second and is not yet accepted there.
fn with_a_dealt_client(backend: &Backend) -> (Vec<Side>, Side) {
    let mut shards = shards(backend, 2, |_| {});
    let (_, mut client) = (client_of(&mut shards), Side::new(backend, |_| {}));
    let deadline = shards[1].fall_asleep();
    client.connect(&shards[0].address()).unwrap();
    shards[1].endpoint.finish_wait();
    assert!(!shards[1].has_to_wake(deadline) || backend.network.is_some());
    eventually(|| {
        shards[0].poll();
        let wait = shards[1].endpoint.prepare_wait(backend.tick());
        shards[1].endpoint.finish_wait();
        wait == Wait::Busy
    });
    assert!(shards[1].has_to_wake(Time::NEVER));
    (shards, client)
}

#[test]
fn a_client_that_was_dealt_to_a_shard_that_then_closes_is_let_go() {
    let backends =
        [Backend::real("sm"), Backend::real("tcp://127.0.0.1"), Backend::simulated(false)];
    for backend in backends.into_iter().flatten() {
        let (mut shards, mut client) = with_a_dealt_client(&backend);
        shards.pop();
        client.poll_until(|client| client.end.is_some());
        let why = client.end.unwrap();
        assert!(why.kind() == ErrorKind::Unreachable && !why.to_string().contains("no greeting"));
    }
}

#[test]
fn the_listeners_of_one_endpoint_take_turns_together() {
    let mut shards = shards(&Backend::real("sm#tcp://127.0.0.1").unwrap(), 2, |_| {});
    let routes = shards[0].address().to_string();
    for (shard, route) in routes.split('#').skip(1).enumerate() {
        let mut client = Side::new(&Backend::real("sm").unwrap(), |_| {});
        client.connect(&route.parse().unwrap()).unwrap();
        run_all(&mut client, &mut shards, |client, _| client.link.is_some());
        assert!(shards[shard].link.is_some(), "{route}");
    }
}
