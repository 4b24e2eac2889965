//! Shards on the `tcp` provider, below the links. Here a side can vanish without a `Close`, as a
//! killed process does, and can send what release 0.1.0 sends.

use std::time::Instant;

use super::libfabric::Completion;
use super::*;
use crate::PeerId;

/// The shards of one endpoint, and the connections that they have.
struct Node {
    shards: Vec<Ofi>,
    route: Route,
    links: Vec<(usize, LinkId)>,
}

impl Node {
    fn listen(shards: usize) -> Option<Self> {
        match Self::listen_at("ofi+tcp://127.0.0.1", shards) {
            Err(missing) if missing.kind() == ErrorKind::Unsupported => {
                caloris_testing::backends::skip(missing);
                None
            }
            node => Some(node.unwrap()),
        }
    }

    fn listen_at(address: &str, count: usize) -> Result<Self, Error> {
        let (address, settings, id) = (address.parse()?, Settings::default(), PeerId(0));
        let provider = Provider::for_address(&address, Purpose::Listen, &settings, id)?.unwrap();
        let (domain, bell) = (Domain::new(id, 0, Default::default()), || Bell::new().unwrap());
        let mut shards = vec![Ofi::new(provider, &settings, &domain, &bell())?];
        let route = shards[0].listen(&address.routes[0])?;
        while shards.len() < count {
            let shard = shards[0].new_shard(&settings, &domain, &bell())?;
            shards.push(shard);
        }
        Ok(Self { shards, route, links: Vec::new() })
    }

    fn restart(self, count: usize) -> Self {
        let address = self.route.to_string();
        drop(self);
        Self::listen_at(&address, count).unwrap()
    }

    fn next_link(&self) -> LinkId {
        LinkId::from_bits(1 << 32 | self.links.len() as u64)
    }

    fn poll(&mut self) {
        for shard in 0..self.shards.len() {
            self.shards[shard].poll(Time::now(), &mut Vec::new());
            let link = self.next_link();
            if self.shards[shard].accept(link).unwrap().is_some() {
                self.shards[shard].admit(link);
                self.links.push((shard, link));
            }
        }
    }

    /// The newest connection's shard and link.
    fn last(&mut self) -> (&mut Ofi, LinkId) {
        let (shard, link) = *self.links.last().unwrap();
        (&mut self.shards[shard], link)
    }

    fn connection(&mut self) -> &mut Connection {
        let (shard, link) = self.last();
        shard.connections.open(link)
    }

    fn connect(&mut self, shard: usize, to: &mut Self) {
        let link = self.next_link();
        self.shards[shard].dial(link, &to.route).unwrap();
        self.links.push((shard, link));
        run(self, to, |this, _| this.connection().is_established);
        self.shards[shard].admit(link);
    }

    fn probe(&mut self) {
        let (shard, link) = self.last();
        shard.probe(link, Time::now());
    }

    /// Probes until the newest connection ends.
    fn find_end(&mut self, peer: &mut Self) -> ErrorKind {
        self.probe();
        run(self, peer, |this, _| this.connection().ended.is_some());
        self.connection().ended.as_ref().unwrap().kind()
    }

    fn send(&mut self, byte: u8, to: &mut Self) {
        run(self, to, |this, _| {
            let (shard, link) = this.last();
            shard.write(link, &[IoSlice::new(&[byte])]).unwrap() == 1
        });
        run(self, to, |_, to| {
            let ((shard, link), mut got) = (to.last(), [0]);
            shard.read(link, &mut got).unwrap() == 1 && got == [byte]
        });
    }
}

fn eventually(mut is_done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !is_done() {
        assert!(started.elapsed() < Duration::from_secs(60), "it never happened");
    }
}

fn run(one: &mut Node, other: &mut Node, mut is_done: impl FnMut(&mut Node, &mut Node) -> bool) {
    eventually(|| {
        one.poll();
        other.poll();
        is_done(one, other)
    });
}

/// A client and a server, whose newest connection runs between their second shards.
fn between_second_shards() -> Option<(Node, Node)> {
    let (mut client, mut server) = (Node::listen(2)?, Node::listen(2)?);
    client.connect(0, &mut server);
    client.connect(1, &mut server);
    run(&mut client, &mut server, |_, server| server.connection().home.is_some());
    assert_eq!(server.links.iter().map(|(shard, _)| *shard).collect::<Vec<_>>(), [0, 1]);
    Some((client, server))
}

#[test]
fn a_restart_of_either_side_is_noticed_though_its_shards_have_new_names() {
    for shards_afterwards in [1, 2] {
        let Some((mut client, server)) = between_second_shards() else { return };
        assert_eq!(client.find_end(&mut server.restart(shards_afterwards)), ErrorKind::Forgotten);
        let Some((client, mut server)) = between_second_shards() else { return };
        assert_eq!(server.find_end(&mut client.restart(shards_afterwards)), ErrorKind::Forgotten);
    }
}

#[test]
fn the_home_keeps_silent_about_a_busy_shard_and_tells_of_one_that_has_gone() {
    let Some((mut client, mut server)) = between_second_shards() else { return };
    let busy = server.shards.pop().unwrap();
    client.probe();
    let mut home_probes = 0;
    run(&mut client, &mut server, |client, _| {
        let (shard, link) = client.last();
        shard.connections.open(link).is_home_probe_due = true;
        shard.flush_control(link);
        home_probes += usize::from(!shard.connections.open(link).is_home_probe_due);
        home_probes == 20
    });
    server.shards.push(busy);
    run(&mut client, &mut server, |client, _| !client.connection().is_probing());
    client.send(1, &mut server);
    assert!(client.connection().ended.is_none());
    server.shards.pop();
    assert_eq!(client.find_end(&mut server), ErrorKind::Forgotten);
}

#[test]
fn a_dialler_that_announces_nothing_stays_on_the_first_shard_and_sees_the_old_bytes() {
    let (Some(mut old), Some(mut server)) = (Node::listen(1), Node::listen(2)) else { return };
    let (Ofi { io, sender, .. }, home) = (&mut old.shards[0], server.shards[0].io.name.clone());
    let own = io.name.clone();
    for id in [2, 4, 6] {
        let (header, mut is_answered) =
            (Header { to: ConnectionId(id), offset: 0, consumed: 0 }, false);
        let ack = |id: u64| [&[4][..], &(id + 1).to_le_bytes(), &[0; 8]].concat();
        eventually(|| {
            sender.post_to(&home, header, Body::Connect(&own), io);
            server.poll();
            io.port.poll(|completion| {
                if let Completion::Received(packet) = completion {
                    assert!([2, 4, 6].iter().any(|id| packet == ack(*id)), "{packet:?}");
                    is_answered |= packet == ack(id);
                }
            });
            is_answered
        });
    }
    assert_eq!(server.links.iter().map(|(shard, _)| *shard).collect::<Vec<_>>(), [0; 3]);
}

#[test]
fn a_repeated_announcement_returns_no_credit() {
    let new = |id| Connection::new(ConnectionId(id), libfabric::PeerIndex(0), Time::ZERO);
    let (dialler, mut listener) = (new(0), new(1));
    assert!(dialler.header().announces_redirects());
    listener.on_packet(dialler.header(), Body::Connect(b"name"));
    listener.on_posted(listener.room());
    listener.on_packet(dialler.header(), Body::Connect(b"name"));
    assert!(listener.room() == 0 && !listener.header().announces_redirects());
}

#[test]
fn a_repeated_connect_is_dealt_as_before_and_closed_shards_are_skipped() {
    let (mut redirector, mut names) = (Redirector::default(), Vec::new());
    for life in [1, 2] {
        names.push([].into());
        redirector.add_shard(life, &names[life as usize - 1]);
    }
    let mut deal = |id| redirector.deal(ConnectionId(id)).map_or(0, |(life, _)| life);
    assert_eq!([10, 11, 11, 12, 11, 13].map(&mut deal), [0, 1, 1, 2, 1, 0]);
    names.remove(0);
    assert_eq!([11, 14, 15].map(&mut deal), [2, 0, 2]);
}

#[test]
fn messages_and_waits_on_a_thread_safe_provider_take_no_lock_that_shards_share() {
    let Some((mut client, mut server)) = between_second_shards() else { return };
    let domains = [&client, &server].map(|node| node.shards[0].io.port.domain().clone());
    let (done, is_done) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        let _locks = domains.each_ref().map(|domain| domain.lock_all());
        scope.spawn(|| {
            for byte in 0..100 {
                client.send(byte, &mut server);
                server.send(byte, &mut client);
                for shard in client.shards.iter_mut().chain(&mut server.shards) {
                    let _ = shard.prepare_wait(Time::now());
                    shard.finish_wait();
                }
            }
            done.send(()).unwrap();
        });
        is_done.recv_timeout(Duration::from_secs(60)).expect("it waits for a lock");
    });
}
