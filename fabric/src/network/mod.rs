//! The state of a simulated network: its clock, hosts, wires and faults. `sim` is its back end.

mod wire;

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use slab::Slab;

pub(crate) use self::wire::{End, Side, Wire};
use crate::{Bell, Domain, PeerId, Time};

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

pub(crate) struct State {
    pub now: Time,
    random: fastrand::Rng,
    pub weather: Weather,
    pub hosts: BTreeMap<PeerId, Host>,
    pub names: BTreeMap<String, PeerId>,
    pub wires: Slab<Wire>,
    /// One for each shard of each host.
    pub sleepers: Slab<Sleeper>,
    /// Each pair in both orders.
    pub partitions: BTreeSet<(PeerId, PeerId)>,
    attachment: Option<Arc<dyn Any + Send + Sync>>,
}

pub(crate) struct Host {
    pub domain: Domain,
    pub shards: usize,
    /// The connections that wait to be accepted.
    pub unaccepted: VecDeque<End>,
}

pub(crate) struct Sleeper {
    pub bell: Bell,
    pub is_asleep: bool,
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
            sleepers: Slab::new(),
            partitions: BTreeSet::new(),
            attachment: None,
        })))
    }

    /// Changes how the network behaves from now on.
    pub fn set_weather(&self, weather: Weather) {
        self.lock().weather = weather;
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.lock().now
    }

    /// Moves the virtual time on. So does a thread that waits on an engine and would sleep: it skips to
    /// the next thing that is due on that engine, whatever the others have to do.
    pub fn advance(&self, span: Duration) {
        let mut state = self.lock();
        state.now = state.now + span;
        state.wake_all();
    }

    /// Holds back all traffic between two endpoints, silently, until [`Network::heal`].
    pub fn partition(&self, one: PeerId, other: PeerId) {
        self.lock().partitions.extend([(one, other), (other, one)]);
    }

    /// Ends every partition.
    pub fn heal(&self) {
        let mut state = self.lock();
        state.partitions.clear();
        state.wake_all();
    }

    /// Breaks the connections between two endpoints, and loses what was on its way.
    pub fn reset(&self, one: PeerId, other: PeerId) {
        let mut state = self.lock();
        state
            .wires
            .iter_mut()
            .filter(|(_, wire)| wire.joins(one, other))
            .for_each(|(_, wire)| wire.reset());
        state.wake_all();
    }

    pub(crate) fn random(&self) -> u64 {
        self.lock().random.u64(..)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

/// What the layer above keeps with a network. It has to ask for the same type each time.
pub fn attachment<T: Any + Default + Send + Sync>(network: &Network) -> Arc<T> {
    let kept = Arc::clone(network.lock().attachment.get_or_insert_with(|| Arc::new(T::default())));
    kept.downcast().expect("a network has one attachment")
}

impl State {
    pub fn arrival(&mut self) -> Time {
        self.now
            + Duration::from_nanos(self.random.u64(..=self.weather.max_delay.as_nanos() as u64))
    }

    /// Cuts a length short now and then.
    pub fn chop(&mut self, len: usize) -> usize {
        if self.weather.choppy && len > 1 && self.random.u8(..4) == 0 {
            self.random.usize(1..len)
        } else {
            len
        }
    }

    pub fn is_cut(&self, end: End) -> bool {
        let [one, other] = self.wires[end.wire].hosts;
        self.partitions.contains(&(one, other))
    }

    pub fn wake_all(&mut self) {
        for (_, sleeper) in &mut self.sleepers {
            if std::mem::take(&mut sleeper.is_asleep) {
                sleeper.bell.ring();
            }
        }
    }

    pub fn hang_up(&mut self, end: End) {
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
