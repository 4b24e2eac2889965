//! A network in memory, with a virtual clock and faults that follow from a seed.
//!
//! Put a [`Network`] into [`Settings::network`](crate::Settings::network) and use `sim://NAME`
//! addresses. As long as one thread drives all its endpoints, a seed replays exactly. Dropping an
//! endpoint is a crash.

mod node;
mod wire;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;

use self::node::Node;
use self::wire::{End, Wire};
pub use crate::Time;
use crate::{Bell, Domain, PeerId};

/// A simulated network. Clones refer to the same one.
#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

/// How badly a [`Network`] behaves. Start from `default()`, which is flawless, and change fields.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Weather {
    /// Each write and each remote read takes a random time up to this.
    pub max_delay: Duration,
    /// Reads and writes stop short at random, and connections hold little.
    pub choppy: bool,
    /// Transfers are remote reads by a device that cannot be cancelled, as with RDMA.
    pub remote_reads: bool,
}

struct State {
    now: Time,
    random: fastrand::Rng,
    weather: Weather,
    hosts: BTreeMap<PeerId, Host>,
    names: BTreeMap<String, PeerId>,
    wires: Slab<Wire>,
    /// Each pair in both orders.
    partitions: BTreeSet<(PeerId, PeerId)>,
}

struct Host {
    domain: Domain,
    bell: Bell,
    is_asleep: bool,
    callers: VecDeque<End>,
}

impl Network {
    /// A flawless network, whose chance events follow from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            now: Time::ZERO,
            random: fastrand::Rng::with_seed(seed),
            weather: Weather::default(),
            hosts: BTreeMap::new(),
            names: BTreeMap::new(),
            wires: Slab::new(),
            partitions: BTreeSet::new(),
        })))
    }

    /// Changes how the network behaves from now on.
    pub fn set_weather(&self, weather: Weather) {
        self.0.lock().weather = weather;
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.0.lock().now
    }

    /// Moves the virtual time on. Nothing else does.
    pub fn advance(&self, span: Duration) {
        let mut state = self.0.lock();
        state.now = state.now + span;
        state.wake_all();
    }

    /// Holds back all traffic between two endpoints, silently, until [`Network::heal`].
    pub fn partition(&self, one: PeerId, other: PeerId) {
        self.0.lock().partitions.extend([(one, other), (other, one)]);
    }

    /// Ends every partition.
    pub fn heal(&self) {
        let mut state = self.0.lock();
        state.partitions.clear();
        state.wake_all();
    }

    /// Breaks the connections between two endpoints, and loses what was on its way.
    pub fn reset(&self, one: PeerId, other: PeerId) {
        let mut state = self.0.lock();
        state
            .wires
            .iter_mut()
            .filter(|(_, wire)| wire.joins(one, other))
            .for_each(|(_, wire)| wire.reset());
        state.wake_all();
    }

    pub(crate) fn random(&self) -> u64 {
        self.0.lock().random.u64(..)
    }

    pub(crate) fn attach(&self, domain: &Domain, bell: &Bell) -> Node {
        let host = Host {
            domain: domain.clone(),
            bell: bell.clone(),
            is_asleep: false,
            callers: VecDeque::new(),
        };
        self.0.lock().hosts.insert(domain.id(), host);
        Node::new(self.clone(), domain.id())
    }
}

impl State {
    fn arrival(&mut self) -> Time {
        self.now
            + Duration::from_nanos(self.random.u64(..=self.weather.max_delay.as_nanos() as u64))
    }

    /// Cuts a length short now and then.
    fn chop(&mut self, len: usize) -> usize {
        if self.weather.choppy && len > 1 && self.random.u8(..4) == 0 {
            self.random.usize(1..len)
        } else {
            len
        }
    }

    fn is_cut(&self, end: End) -> bool {
        let [one, other] = self.wires[end.wire].hosts;
        self.partitions.contains(&(one, other))
    }

    fn wake_all(&mut self) {
        for host in self.hosts.values_mut() {
            if std::mem::take(&mut host.is_asleep) {
                host.bell.ring();
            }
        }
    }

    fn hang_up(&mut self, end: End) {
        let at = self.arrival();
        if self.wires[end.wire].hang_up(end.side, at) {
            self.wires.remove(end.wire);
        }
        self.wake_all();
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("now", &self.now()).finish_non_exhaustive()
    }
}
