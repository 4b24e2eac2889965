//! A server with hostile clients and one healthy one. After each step its memory is within its bound,
//! and the healthy client's call within its time.

use std::time::Duration;

use caloris::sim::{Network, Weather};
use caloris::{
    Bytes, Config, Engine, ErrorKind, Exposed, Peer, PendingCall, RemoteBulk, Request, Result, Rpc,
    Usage,
};
use caloris_fabric::Time;
use fastrand::Rng;
use futures::FutureExt;

const STALL: Duration = Duration::from_millis(100);
const STEP: Duration = Duration::from_millis(2);
/// One `stall_timeout`, and the steps that a call takes anyway.
const HEALTHY_WITHIN: Duration = STALL.saturating_add(STEP.saturating_mul(10));
const WINDOW: usize = 512 << 10;
const BUDGET: usize = 4 << 20;
const LARGEST: usize = 1 << 20;
const BUFFER_LEN: usize = 70_000;
const BUFFERS: usize = 8;

static ZEROS: [u8; LARGEST - 100] = [0; LARGEST - 100];

/// The reply has bytes or a descriptor if the order asks for them.
const WORK: Rpc<(Order, Bytes), (Bytes, Option<RemoteBulk>)> = Rpc::new("work");
const NOTE: Rpc<Bytes, ()> = Rpc::new("note");

#[derive(Clone, serde::Serialize, serde::Deserialize)]
enum Order {
    Nothing,
    Write(RemoteBulk),
    Read(RemoteBulk),
    ReplyWithBuffer,
    LendBuffer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Habit {
    Healthy,
    /// It starts calls of all kinds, and at some point no longer drives its engine.
    Stops,
    NeverFetches,
    Floods,
    Reconnects,
    NeverReleases,
}

type Reply = (Bytes, Option<RemoteBulk>);

struct Client {
    habit: Habit,
    engine: Engine,
    server: Peer,
    memory: (Exposed<Vec<u8>>, caloris::ExposedMut<Vec<u8>>),
    calls: Vec<(Time, PendingCall<Reply>)>,
    leases: Vec<RemoteBulk>,
    /// The step at which it begins to misbehave.
    begins: usize,
    is_stopped: bool,
}

fn config(network: &Network) -> Config {
    let config = Config::default().network(network).statistics(false).stall_timeout(STALL);
    config
        .window_bytes(WINDOW)
        .max_value_bytes(LARGEST)
        .max_buffered_bytes(BUDGET)
        .call_timeout(None)
}

fn start_server(network: &Network, shards: usize) -> Result<Engine> {
    let engine = Engine::listen_with("sim://server", config(network).shards(shards))?;
    let pool = engine.buffer_pool(&[(BUFFERS, BUFFER_LEN), (BUFFERS, 5000)])?;
    engine.handle_async(WORK, async move |request: Request, (order, _)| {
        let len = if matches!(order, Order::LendBuffer) { 5000 } else { BUFFER_LEN };
        if matches!(order, Order::Nothing) {
            return Ok(Reply::default());
        }
        let buffer = pool.get(len).within(&request).await?;
        match order {
            Order::Write(from) => drop(request.pull(&from, buffer).await?),
            Order::Read(to) => drop(request.push(&to, buffer).len(5000).await?),
            Order::ReplyWithBuffer => return Ok((buffer.into(), None)),
            _ => {
                let exposed = request.engine().expose(buffer)?;
                let remote = exposed.remote();
                request.keep(exposed);
                return Ok((Bytes::default(), Some(remote)));
            }
        }
        Ok(Reply::default())
    })?;
    engine.handle_async(NOTE, async |request, _bytes| request.engine().sleep(10 * STALL).await)?;
    Ok(engine)
}

impl Client {
    fn new(habit: Habit, begins: usize, network: &Network) -> Self {
        let engine = Engine::new_with("sim", config(network)).unwrap();
        let memory =
            (engine.expose(vec![1; 5000]).unwrap(), engine.expose_mut(vec![1; 5000]).unwrap());
        let (server, (calls, leases, is_stopped)) =
            (engine.peer("sim://server").unwrap(), Default::default());
        Self { habit, engine, server, memory, calls, leases, begins, is_stopped }
    }

    fn call(&mut self, kind: u8, now: Time) {
        let (order, len) = match kind {
            0 => (Order::Write(self.memory.0.remote()), 0),
            1 => (Order::Read(self.memory.1.remote()), 0),
            2 => (Order::ReplyWithBuffer, 0),
            3 => (Order::LendBuffer, 0),
            4 => (Order::Nothing, 100_000),
            _ => (Order::Nothing, ZEROS.len()),
        };
        let call = self.server.call(WORK, &(order, Bytes::from(&ZEROS[..len])));
        self.calls.push((now, call.into_future()));
    }

    fn act(&mut self, step: usize, random: &mut Rng, now: Time) {
        match self.habit {
            _ if step < self.begins || self.is_stopped => {}
            Habit::Healthy if self.calls.is_empty() => self.call(random.u8(..5), now),
            Habit::Stops | Habit::NeverFetches => {
                let kind = if self.habit == Habit::Stops { random.u8(..6) } else { 2 };
                (0..random.usize(1..20)).for_each(|_| self.call(kind, now));
                self.is_stopped = step >= self.begins + 2 && random.bool();
            }
            Habit::Floods if self.calls.len() < 40 => {
                (0..4).for_each(|_| self.call(random.u8(..3), now))
            }
            Habit::NeverReleases if self.calls.len() < 4 => self.call(3, now),
            Habit::Reconnects if step.is_multiple_of(4) => self.server.disconnect(),
            Habit::Reconnects => {
                (0..4).for_each(|_| drop(self.server.notify(NOTE, &ZEROS[..60_000]).start()))
            }
            _ => {}
        }
    }

    /// Takes the calls that have ended, and returns how many there were.
    fn collect(&mut self) -> usize {
        let before = self.calls.len();
        self.calls.retain_mut(|(_, call)| {
            match call.now_or_never() {
                Some(Ok((_, lease))) if self.habit == Habit::NeverReleases => {
                    self.leases.extend(lease)
                }
                Some(Ok(_)) => {}
                // A transfer that stalled while the client was stopped.
                Some(Err(why)) if self.habit == Habit::Stops => {
                    assert_eq!(why.kind(), ErrorKind::Handler)
                }
                Some(Err(why)) => {
                    panic!("P5: a call of a client that {:?} fails: {why}", self.habit)
                }
                None => return true,
            }
            false
        });
        before - self.calls.len()
    }
}

fn drive(server: &Engine, clients: &[Client], network: &Network) {
    network.advance(STEP);
    let running = clients.iter().filter(|it| !it.is_stopped).map(|it| &it.engine).chain([server]);
    for _ in 0..20 {
        if running.clone().filter(|engine| engine.progress(Duration::ZERO).unwrap()).count() == 0 {
            break;
        }
    }
}

fn check_memory(server: &Engine, clients: usize) {
    let statistics = server.statistics();
    let replaced: usize = statistics.peers.iter().map(|it| it.replaced_buffers).sum();
    assert!(replaced * 5000 <= BUDGET, "C5: {statistics:#?}");
    for peer in &statistics.peers {
        assert!(peer.buffers <= 2 * 2 * BUFFERS, "C5: {peer:?}");
    }
    // Arguments, what is written off, requests whose callers have gone, and each client's own.
    let most = BUDGET + BUDGET + BUDGET / 2 + clients * (WINDOW + 2 * BUFFERS * (BUFFER_LEN + 100));
    assert!(statistics.usage.buffered_bytes <= most, "C5: {statistics:#?}");
    let notes =
        statistics.usage.requests - statistics.peers.iter().map(|it| it.requests).sum::<usize>();
    assert!(
        notes * 60_000 <= BUDGET / 2 + clients * WINDOW + 100 * 60_000,
        "C5: {notes} are left behind"
    );
}

/// Where P5 ends: the stopped clients keep more than can be replaced, and a pool's reserve is gone too.
fn is_outnumbered(server: &Engine, clients: &[Client]) -> bool {
    let statistics = server.statistics();
    let stopped = clients.iter().filter(|it| it.is_stopped).map(|it| it.engine.id().to_string());
    let of = |id: String| statistics.peers.iter().find(|it| it.peer.starts_with(&id));
    let kept: usize = stopped.filter_map(of).map(|it| it.buffered_bytes + it.pool_bytes).sum();
    kept > BUDGET && statistics.buffer_pools[0].sizes.iter().any(|class| class.free == 0)
}

pub fn run(seed: u64) {
    let (mut random, network, mut weather) =
        (Rng::with_seed(seed), Network::new(seed), Weather::default());
    (weather.remote_reads, weather.max_delay) =
        (random.bool(), Duration::from_micros(random.u64(..2) * 500));
    network.set_weather(weather);
    let server = start_server(&network, random.usize(1..3)).unwrap();
    let mut clients = vec![Client::new(Habit::Healthy, 0, &network)];
    for (habit, most) in [
        (Habit::Stops, 12),
        (Habit::NeverFetches, 3),
        (Habit::Floods, 1),
        (Habit::Reconnects, 1),
        (Habit::NeverReleases, 3),
    ] {
        let count = if random.bool() { random.usize(1..=most) } else { 0 };
        clients.extend((0..count).map(|_| Client::new(habit, random.usize(..30), &network)));
    }

    let (mut longest, mut answered) = (Duration::ZERO, 0);
    for step in 0..150 {
        clients.iter_mut().for_each(|client| client.act(step, &mut random, network.now()));
        drive(&server, &clients, &network);
        answered += clients[0].collect();
        clients.iter_mut().filter(|it| !it.is_stopped).for_each(|client| _ = client.collect());
        longest = clients[0]
            .calls
            .iter()
            .fold(longest, |most, (began, _)| most.max(network.now() - *began));
        if longest > HEALTHY_WITHIN && is_outnumbered(&server, &clients) {
            break;
        }
        assert!(longest <= HEALTHY_WITHIN, "P5: at step {step}: {:#?}", server.statistics().peers);
        check_memory(&server, clients.len());
    }
    assert!(answered >= 3);

    // Those that were only computing get their replies, and nothing is left.
    for client in &mut clients {
        (client.is_stopped, client.habit) = match client.habit {
            Habit::NeverReleases => (false, Habit::Healthy),
            habit => (false, habit),
        };
        client.leases.clear();
    }
    let is_empty = |usage: Usage| {
        usage.requests + usage.operations + usage.buffered_bytes + usage.exposures == 0
    };
    let has_ended = (0..2000).any(|_| {
        drive(&server, &clients, &network);
        clients.iter_mut().for_each(|client| _ = client.collect());
        clients.iter().all(|it| it.calls.is_empty()) && is_empty(server.statistics().usage)
    });
    let statistics = server.statistics();
    assert!(has_ended && statistics.peers.is_empty(), "C1: {statistics:#?}");
    assert!(statistics.buffer_pools[0].sizes.iter().all(|class| class.free == BUFFERS));
}
