//! One life of one engine, and what its user has in flight.

use std::time::Duration;

use caloris::sim::Network;
use caloris::{
    Buffer, BufferPool, Config, Engine, ErrorKind, Exposed, ExposedMut, MemoryError, PendingCall,
};
use caloris_fabric::Time;
use futures::FutureExt;

use crate::service::{self, Id, LEN, Ledger, Order, Reply};

pub const WINDOW: usize = 128 << 10;
pub const BUDGET: usize = 200_000;
pub const SHUTDOWN_TIME: Duration = Duration::from_millis(4);
/// Only this part of writable memory is ever named in a descriptor.
pub const PUSHABLE: std::ops::Range<usize> = 100..LEN - 100;
const OLD: u8 = 0xdd;
const REFILLED: u8 = 0xcc;

pub struct Node {
    pub engine: Engine,
    pub pool: BufferPool,
    pub calls: Vec<Call>,
    pub exposures: Vec<(Id, Exposure)>,
    pub stalled_until: Time,
    pub shutdown_began: Option<Time>,
    ledger: Ledger,
    busy: Vec<MemoryError<Vec<u8>>>,
    /// Memory that was taken back and filled anew.
    refilled: Vec<Vec<u8>>,
}

pub struct Call {
    pub order: Order,
    pub deadline: Time,
    pub pending: PendingCall<Reply>,
}

pub enum Exposure {
    Readable(Exposed<Vec<u8>>),
    Writable(ExposedMut<Vec<u8>>),
}

impl Node {
    pub fn start(address: &str, shards: usize, network: &Network, ledger: &Ledger) -> Self {
        let config = Config::default()
            .network(network)
            .shards(shards)
            .statistics(false)
            .window_bytes(WINDOW)
            .max_queued_bytes(100_000)
            .max_value_bytes(BUDGET / 2)
            .max_buffered_bytes(BUDGET)
            .stall_timeout(Duration::from_millis(500))
            .shutdown_timeout(SHUTDOWN_TIME);
        let engine = Engine::listen_with(address, config).expect("C7: the address is free again");
        Self {
            pool: service::register(&engine, ledger).unwrap(),
            engine,
            calls: Vec::new(),
            exposures: Vec::new(),
            stalled_until: Time::ZERO,
            shutdown_began: None,
            ledger: ledger.clone(),
            busy: Vec::new(),
            refilled: Vec::new(),
        }
    }

    pub fn expose(&mut self, id: Id, is_writable: bool) -> caloris::RemoteBulk {
        let (exposure, remote);
        if is_writable {
            let exposed = self.engine.expose_mut(vec![OLD; LEN]).unwrap();
            remote = exposed.remote().slice(PUSHABLE.start as u64..PUSHABLE.end as u64).unwrap();
            exposure = Exposure::Writable(exposed);
        } else {
            let exposed = self.engine.expose(id.bytes(LEN)).unwrap();
            (remote, exposure) = (exposed.remote(), Exposure::Readable(exposed));
        }
        self.exposures.push((id, exposure));
        remote
    }

    pub fn take_back(&mut self, index: usize) {
        let (id, exposure) = self.exposures.swap_remove(index);
        let was_pushed =
            self.ledger.open().endings.iter().any(|(of, ending)| *of == id && ending == "pushed");
        let memory = match exposure {
            Exposure::Readable(exposed) => exposed.take_back(),
            Exposure::Writable(exposed) => match exposed.take_back() {
                Ok(memory) => {
                    let is_new = memory[PUSHABLE] == id.bytes(PUSHABLE.len());
                    let is_sound = is_new || !was_pushed && memory == [OLD; LEN];
                    self.ledger.require(
                        is_sound,
                        id,
                        "B3: memory is whole, or reported as damaged",
                    );
                    let mut outside =
                        memory[..PUSHABLE.start].iter().chain(&memory[PUSHABLE.end..]);
                    self.ledger.require(
                        outside.all(|byte| *byte == OLD),
                        id,
                        "B3: a push stays in its range",
                    );
                    memory
                }
                Err(failed) => {
                    let kind = failed.error().kind();
                    assert!(matches!(kind, ErrorKind::Busy | ErrorKind::Damaged), "B4: {failed}");
                    self.ledger.note(id, format_args!("{kind:?}"));
                    return self.busy.push(failed);
                }
            },
        };
        self.refill(memory);
    }

    fn refill(&mut self, mut memory: Vec<u8>) {
        memory.fill(REFILLED);
        self.refilled.push(memory);
    }

    /// Drives the engine once, and collects what has ended. Returns whether anything happened.
    pub fn step(&mut self, now: Time) -> bool {
        let worked = self.engine.progress(Duration::ZERO).unwrap();
        self.calls.retain_mut(|call| {
            let Some(result) = (&mut call.pending).now_or_never() else {
                assert!(now < call.deadline, "C3: {:?} outlives its deadline", call.order.id);
                assert!(!self.engine.is_closed(), "C7: {:?} outlives its engine", call.order.id);
                return true;
            };
            self.ledger.end_call(&call.order, &result);
            if let Some(lent) = result.ok().and_then(|reply| reply.lent) {
                let (engine, ledger, id) =
                    (self.engine.clone(), self.ledger.clone(), call.order.id);
                let buffer = service::blank(Buffer::from(vec![0; LEN]));
                self.engine
                    .spawn(async move { drop(ledger.pull(engine.pull(&lent, buffer), id).await) });
            }
            false
        });
        for failed in std::mem::take(&mut self.busy) {
            match failed.into_memory() {
                Ok(memory) => self.refill(memory),
                Err(still_busy) => self.busy.push(still_busy),
            }
        }
        worked
    }

    pub fn check(&self) {
        assert!(
            self.refilled.iter().all(|memory| *memory == [REFILLED; LEN]),
            "B1: a late write has landed"
        );
        let usage = self.engine.statistics().usage;
        assert!(usage.credit_bytes <= 6 * WINDOW * usage.connections, "C5: {usage:?}");
    }

    /// Once everything has ended.
    pub fn check_empty(&self) {
        let usage = self.engine.statistics().usage;
        let mut expected = caloris::Usage::default();
        expected.connections = usage.connections;
        assert_eq!(usage, expected, "in flight: {:?}", self.engine.in_flight());
        assert!(
            self.pool.statistics().iter().all(|class| class.free == class.count),
            "{:?}",
            self.pool
        );
        assert!(self.busy.is_empty(), "B4: a device never lets go");
    }
}
