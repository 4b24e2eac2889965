//! How `sm` does without system calls. The tests keep the clock, so the counts repeat.

use std::time::Duration;

use caloris_fabric::__private::Lookout;
use caloris_fabric::{Endpoint, Event, Events, LinkId, Settings, Time};
use caloris_testing::meter::{Costs, Counting, costs_of};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const GAP: Duration = Duration::from_micros(50);

/// A server that echoes, and the time.
struct World {
    server: Endpoint,
    now: Time,
    events: Events,
}

struct Client {
    endpoint: Endpoint,
    link: LinkId,
}

impl World {
    fn new() -> Self {
        let server = Endpoint::listen(&"sm".parse().unwrap(), Settings::default()).unwrap();
        Self { server, now: Time::now(), events: Events::new() }
    }

    fn dial(&self) -> Client {
        let mut endpoint = Endpoint::new(&"sm".parse().unwrap(), Settings::default()).unwrap();
        let link = endpoint.connect(self.server.address().unwrap(), self.now).unwrap();
        Client { endpoint, link }
    }

    fn connect(&mut self) -> Client {
        let mut client = self.dial();
        while client.endpoint.peer(client.link).is_none() {
            self.serve();
            self.has_reply(&mut client);
        }
        client
    }

    /// Lets the gap between two calls pass, and polls once.
    fn serve(&mut self) {
        self.now = self.now + GAP;
        self.server.poll(self.now, &mut self.events);
        for event in self.events.iter() {
            if let Event::Message(link, bytes) = event {
                self.server.send_now(link, &[bytes]).unwrap();
            }
        }
    }

    fn has_reply(&mut self, client: &mut Client) -> bool {
        client.endpoint.poll(self.now, &mut self.events);
        self.events.iter().any(|event| matches!(event, Event::Message(_, b"echo")))
    }

    fn call(&mut self, client: &mut Client) {
        assert!(client.endpoint.is_usable(client.link, self.now));
        client.endpoint.send_now(client.link, &[b"ec", b"ho"]).unwrap();
        self.serve();
        assert!(self.has_reply(client));
    }
}

#[test]
fn calls_50_microseconds_apart_make_one_system_call_in_2_milliseconds_on_each_side() {
    let mut world = World::new();
    let _resting: Vec<_> = (0..100).map(|_| world.connect()).collect();
    let mut client = world.connect();
    let costs = costs_of(2000, || world.call(&mut client));
    assert_eq!(costs, Costs { allocations: 0, system_calls: 0, looks: 2 * 50 });
}

#[test]
fn a_busy_server_answers_a_resting_client_at_once() {
    // Its rings are swept if they are few, and else its descriptors are scanned.
    for others in [0, 150] {
        let mut world = World::new();
        let _others: Vec<_> = (0..others).map(|_| world.connect()).collect();
        let [mut resting, mut busy] = [(); 2].map(|()| world.connect());
        for pause in 200..250 {
            (0..pause).for_each(|_| world.call(&mut busy));
            world.call(&mut resting);
        }
    }
}

#[test]
fn a_busy_server_accepts_within_2_milliseconds() {
    let mut world = World::new();
    let mut busy = world.connect();
    (0..200).for_each(|_| world.call(&mut busy));
    let mut new = world.dial();
    (0..40).for_each(|_| world.call(&mut busy));
    world.has_reply(&mut new);
    assert!(new.endpoint.peer(new.link).is_some());
}

#[test]
fn a_server_that_has_closed_is_known_to_be_gone_in_the_same_instant() {
    let mut world = World::new();
    let mut client = world.connect();
    (0..200).for_each(|_| world.call(&mut client));
    let address = world.server.address().unwrap().clone();
    drop(world.server);
    let _successor = Endpoint::listen(&address, Settings::default()).unwrap();
    assert!(!client.endpoint.is_usable(client.link, world.now));
    assert_ne!(client.endpoint.connect(&address, world.now).unwrap(), client.link);
}

/// The server may have been killed after it wrote.
#[test]
fn a_reply_that_is_read_late_is_no_sign_of_life() {
    let mut world = World::new();
    let mut client = world.connect();
    let late_reply = || {
        client.endpoint.send_now(client.link, &[b"echo"]).unwrap();
        world.now = world.now + 19 * GAP;
        world.serve();
        assert!(world.has_reply(&mut client));
        assert!(client.endpoint.is_usable(client.link, world.now));
    };
    let scans = 2 * 50;
    assert_eq!(costs_of(100, late_reply).looks, scans + 100);
}

#[test]
fn a_lookout_follows_the_links_that_are_polled() {
    let (mut world, mut lookout) = (World::new(), Lookout::default());
    let mut clients = [(); 3].map(|()| world.connect());
    for (round, active) in [3, 3, 1, 2].into_iter().enumerate() {
        (0..100).for_each(|turn| world.call(&mut clients[2 - turn % active]));
        world.server.post(&mut lookout);
        assert!(!lookout.watch());
        let client = &mut clients[2 - round % active];
        client.endpoint.send_now(client.link, &[b"echo"]).unwrap();
        assert!(lookout.watch());
        world.serve();
        assert!(world.has_reply(client));
    }
    lookout.dismiss();
    assert!(!lookout.watch());
}

#[test]
fn clients_that_fill_every_poll_hold_up_no_other() {
    let mut world = World::new();
    let mut floods = [(); 4].map(|()| world.connect());
    let mut quiet = world.connect();
    for round in 0..100 {
        for flood in &mut floods {
            if flood.endpoint.backlog(flood.link) == 0 {
                (0..50).for_each(|_| flood.endpoint.send(flood.link, &[&[0; 1000]]).unwrap());
            }
            world.has_reply(flood);
        }
        if round == 60 {
            quiet.endpoint.send_now(quiet.link, &[b"echo"]).unwrap();
        }
        world.serve();
        if world.has_reply(&mut quiet) {
            return assert!(round <= 65, "{round}");
        }
    }
    panic!("it was never answered");
}
