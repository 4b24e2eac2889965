//! What the fast paths cost, counted rather than timed.

#[cfg(target_arch = "x86_64")]
mod atomics;
#[cfg(target_arch = "x86_64")]
mod shards;

use std::time::{Duration, Instant};

use caloris::{Config, Engine};
use caloris_testing::meter::{Costs, Counting, costs_of};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const FREE: Costs = Costs { allocations: 0, system_calls: 0, looks: 0 };
const LEN: usize = 256 << 10;

fn pinning() -> Engine {
    Engine::listen_with("sm", Config::default().pin(true)).unwrap()
}

#[test]
fn the_meter_sees_what_an_uncached_exposure_costs() {
    let engine = pinning();
    let costs = costs_of(10, || drop(engine.expose(vec![0u8; 100]).unwrap()));
    assert!(costs.allocations >= 10 && costs.system_calls >= 20, "{costs:?}");
}

#[test]
fn a_small_call_on_sm_needs_no_allocation_and_no_system_call_on_either_side() {
    let (server, client) = (Engine::listen("sm").unwrap(), Engine::new("sm").unwrap());
    let peer = client.peer(server.address().unwrap()).unwrap();
    let call = || {
        let call = peer.call(caloris::builtin::PING, &7).start().unwrap();
        while !call.has_ended() {
            [&server, &client].iter().for_each(|engine| drop(engine.progress(Duration::ZERO)));
        }
        assert_eq!(call.wait().unwrap(), 7);
    };
    let costs = costs_of(1000, call);
    assert_eq!((costs.allocations, costs.system_calls), (0, 0));
}

/// The limit is on calls for each millisecond, so a slow machine only makes it easier to keep.
#[test]
fn calls_50_microseconds_apart_make_at_most_one_system_call_a_millisecond_on_each_side() {
    let (server, client) = (Engine::listen("sm").unwrap(), Engine::new("sm").unwrap());
    let (peer, mut times) = (client.peer(server.address().unwrap()).unwrap(), Vec::new());
    times.reserve(6000);
    let call = || {
        times.push(Instant::now());
        let call = peer.call(caloris::builtin::PING, &7).start().unwrap();
        while !call.has_ended() {
            [&server, &client].iter().for_each(|engine| drop(engine.progress(Duration::ZERO)));
        }
        assert_eq!(call.wait().unwrap(), 7);
        while times[times.len() - 1].elapsed() < Duration::from_micros(50) {
            server.progress(Duration::ZERO).unwrap();
        }
    };
    let costs = costs_of(5000, call);
    let milliseconds = times[1000].elapsed().as_millis() as usize;
    assert!(costs.system_calls + costs.looks <= 2 * milliseconds, "{costs:?} in {milliseconds} ms");
}

#[test]
fn a_cached_exposure_is_free() {
    let engine = pinning();
    let mut buffer = Some(engine.buffer(LEN).unwrap());
    let cycle = || {
        let exposed = engine.expose_mut(buffer.take().unwrap()).unwrap();
        assert_eq!(exposed.remote().len(), LEN as u64);
        buffer = exposed.take_back().ok();
    };
    assert_eq!(costs_of(1000, cycle), FREE);
}

#[test]
fn getting_a_pooled_buffer_and_exposing_it_is_free() {
    let engine = pinning();
    let pool = engine.buffer_pool(&[(1, LEN)]).unwrap();
    assert_eq!(
        costs_of(1000, || drop(engine.expose(pool.get(LEN).wait().unwrap()).unwrap())),
        FREE
    );
}

/// The clock stands still here, so not even a look at the descriptors is due.
#[test]
fn a_message_on_sm_needs_no_system_call_at_all() {
    use caloris_fabric::{Endpoint, Event, Events, Settings, Time};
    let mut server = Endpoint::listen(&"sm".parse().unwrap(), Settings::default()).unwrap();
    let mut client = Endpoint::new(&"sm".parse().unwrap(), Settings::default()).unwrap();
    let (now, mut events) = (Time::now(), Events::new());
    let link = client.connect(server.address().unwrap(), now).unwrap();
    while client.peer(link).is_none() {
        server.poll(now, &mut events);
        client.poll(now, &mut events);
    }
    let message = || {
        assert!(client.is_usable(link, now));
        client.send(link, &[b"hello"]).unwrap();
        client.poll(now, &mut events);
        server.poll(now, &mut events);
        assert!(matches!(events.get(0), Some(Event::Message(_, b"hello"))));
    };
    assert_eq!(costs_of(1000, message), FREE);
}
