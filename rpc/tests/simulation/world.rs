//! One run: random steps, and then calm until everything has ended.

use std::time::Duration;

use caloris::sim::{Network, Weather};
use caloris::{PeerId, Rpc};
use caloris_fabric::Time;
use fastrand::Rng;

use crate::node::{Call, Node, SHUTDOWN_TIME};
use crate::service::{INLINE, Id, Ledger, MISSING, NOTE, Order, Reply, Task, WORK};

const ADDRESSES: [&str; 3] = ["sim://a", "sim://b", "sim://c"];
const STEPS: usize = 80;

pub struct World {
    random: Rng,
    network: Network,
    ledger: Ledger,
    nodes: [Option<Node>; 3],
    /// Without faults, nothing may be lost.
    has_faults: bool,
    must_run: Vec<Id>,
    last_id: u32,
}

fn us(count: u64) -> Duration {
    Duration::from_micros(count)
}

fn shards(random: &mut Rng) -> usize {
    [1, 1, 2, 3][random.usize(..4)]
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut random, network, mut weather) =
            (Rng::with_seed(seed), Network::new(seed), Weather::default());
        (weather.choppy, weather.remote_reads) = (random.bool(), random.bool());
        weather.max_delay = us([0, 20, 500][random.usize(..3)]);
        network.set_weather(weather);
        let ledger = Ledger::default();
        let start = |address| Some(Node::start(address, shards(&mut random), &network, &ledger));
        let nodes = ADDRESSES.map(start);
        Self {
            has_faults: random.u8(..4) > 0,
            random,
            network,
            ledger,
            nodes,
            must_run: Vec::new(),
            last_id: 0,
        }
    }

    /// Returns how each call and transfer ended.
    pub fn run(mut self) -> Vec<(Id, String)> {
        for _ in 0..STEPS {
            let at = self.random.usize(..ADDRESSES.len());
            self.act(at);
            self.check(at);
        }
        self.calm_down();
        let mut ledger = self.ledger.open();
        let is_too_large = |id: &Id| ledger.endings.contains(&(*id, "TooLarge".into()));
        let dropped =
            self.must_run.iter().find(|id| !ledger.runs.contains_key(id) && !is_too_large(id));
        assert_eq!(dropped, None, "C5: a call was dropped; the endings are {:?}", ledger.endings);
        std::mem::take(&mut ledger.endings)
    }

    fn act(&mut self, at: usize) {
        let (now, choice, other) =
            (self.network.now(), self.random.u8(..100), self.random.usize(..3));
        let other_id =
            self.nodes[other].as_ref().map_or(PeerId::from_bits(0), |node| node.engine.id());
        let Some(node) = self.nodes[at].as_mut().filter(|node| !node.engine.is_closed()) else {
            if choice < 40 {
                let shards = shards(&mut self.random);
                self.nodes[at] =
                    Some(Node::start(ADDRESSES[at], shards, &self.network, &self.ledger));
            }
            return;
        };
        match choice {
            0..22 => self.call(at, ADDRESSES[other]),
            22..26 => self.notify(at, ADDRESSES[other]),
            26..30 if !node.exposures.is_empty() => {
                node.take_back(self.random.usize(..node.exposures.len()))
            }
            30..33 if !node.calls.is_empty() => {
                let Call { order, .. } =
                    node.calls.swap_remove(self.random.usize(..node.calls.len()));
                self.must_run.retain(|id| *id != order.id);
            }
            33..43 if self.has_faults => match choice - 33 {
                0 | 1 => self.network.partition(node.engine.id(), other_id),
                2 | 3 => self.network.heal(),
                4 => self.network.reset(node.engine.id(), other_id),
                5 | 6 => node.stalled_until = now + us(self.random.u64(..5000)),
                7 => self.crash(at),
                8 => node.engine.peer(ADDRESSES[other]).unwrap().disconnect(),
                _ => {
                    node.engine.shutdown();
                    node.shutdown_began.get_or_insert(now);
                }
            },
            _ => self.pass_time(),
        }
    }

    /// Nothing that it says on its way out arrives.
    fn crash(&mut self, at: usize) {
        let Some(node) = self.nodes[at].take() else { return };
        for other in self.nodes.iter().flatten() {
            self.network.reset(node.engine.id(), other.engine.id());
        }
        // Its own tasks may hold it, so it is run to its end, cut off from the others.
        node.engine.shutdown().wait().unwrap();
    }

    fn pass_time(&mut self) {
        self.network.advance(us([0, 10, 100, 600][self.random.usize(..4)]));
        let now = self.network.now();
        for _ in 0..self.random.usize(1..8) {
            let node = self.nodes[self.random.usize(..3)].as_mut();
            node.filter(|node| node.stalled_until <= now).map(|node| node.step(now));
        }
    }

    fn order(&mut self, at: usize, depth: u32) -> Order {
        self.last_id += 1;
        let id = Id(self.last_id);
        let [len, reply_len] = [(); 2].map(|()| match self.random.u8(..24) {
            0 => self.random.usize(65_400..66_000),
            1..4 => self.random.usize(..5000),
            _ => self.random.usize(..20),
        });
        let node = self.nodes[at].as_mut().unwrap();
        let task = match self.random.u8(..10) {
            0 => Task::Fail,
            1 | 2 => Task::Pull(node.expose(id, false), id),
            3 | 4 => Task::Push(node.expose(id, true), id),
            5 => Task::Lend,
            6..9 if depth > 0 => Task::Forward(
                ADDRESSES[self.random.usize(..3)].into(),
                self.order(at, depth - 1).into(),
            ),
            _ => Task::Reply,
        };
        let time = (self.random.u8(..3) > 0).then(|| us(self.random.u64(1..8000)));
        let delay = us([0, 0, 200, 3000][self.random.usize(..4)]);
        Order { id, time, padding: id.bytes(len).into(), reply_len, delay, task }
    }

    fn call(&mut self, at: usize, address: &str) {
        let order = self.order(at, 3);
        let rpc: Rpc<Order, Reply> = match self.random.u8(..20) {
            0 => MISSING,
            1..5 => INLINE,
            _ => WORK,
        };
        let node = self.nodes[at].as_mut().unwrap();
        let peer = node.engine.peer(address).unwrap();
        let call = peer.call(rpc, &order).timeout(order.time);
        match if self.random.bool() { call.start() } else { Ok(call.into_future()) } {
            Ok(pending) => {
                let is_sure =
                    !self.has_faults && order.time.is_none() && rpc.name() != MISSING.name();
                self.must_run.extend(is_sure.then_some(order.id));
                let deadline = order.time.map_or(Time::NEVER, |time| self.network.now() + time);
                node.calls.push(Call { order, deadline, pending });
            }
            Err(refusal) => self.ledger.fail_call(order.id, &refusal),
        }
    }

    fn notify(&mut self, at: usize, address: &str) {
        let order = self.order(at, 0);
        let peer = self.nodes[at].as_ref().unwrap().engine.peer(address).unwrap();
        match peer.notify(NOTE, &order).start() {
            Ok(_) => self.must_run.extend((!self.has_faults).then_some(order.id)),
            Err(refusal) => self.ledger.fail_call(order.id, &refusal),
        }
    }

    fn check(&self, at: usize) {
        let ledger = self.ledger.open();
        assert!(ledger.complaints.is_empty(), "{:?}", ledger.complaints);
        let has_run = ledger.said_not_to_have_run.iter().find(|id| ledger.runs.contains_key(id));
        assert_eq!(has_run, None, "C1: its error says that it did not run");
        self.nodes[at].iter().for_each(Node::check);
    }

    /// Sleeps as an event loop would, so that a lost wake-up leaves something hanging.
    fn calm_down(&mut self) {
        self.network.heal();
        let healed = self.network.now();
        for _ in 0..100_000 {
            let now = self.network.now();
            let mut sleeps = Vec::new();
            self.nodes.iter_mut().flatten().for_each(|node| _ = node.step(now));
            for node in self.nodes.iter().flatten() {
                sleeps.extend(node.engine.prepare_wait());
                node.engine.finish_wait();
                let is_overdue = node.shutdown_began.is_some() && now > healed + 3 * SHUTDOWN_TIME;
                assert!(
                    !is_overdue || node.engine.is_closed(),
                    "C7: shutdown outlasts its deadline"
                );
            }
            match sleeps.into_iter().min() {
                Some(span) => self.network.advance(span),
                None => return self.check_end(),
            }
        }
        panic!("P3: the engines never come to rest");
    }

    fn check_end(&mut self) {
        for at in 0..ADDRESSES.len() {
            let Some(node) = &mut self.nodes[at] else { continue };
            assert!(node.calls.is_empty(), "C1: a call never ends: {:?}", node.engine.in_flight());
            (0..node.exposures.len()).for_each(|_| node.take_back(0));
            node.step(self.network.now());
            node.check_empty();
            self.check(at);
        }
    }
}
