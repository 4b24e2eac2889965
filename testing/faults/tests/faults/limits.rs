//! Each limit gives a quick and clear refusal, in a server whose memory is capped.

use std::io::Read;
use std::net::TcpStream;

use caloris::{Bytes, Config, Engine, ErrorKind};
use caloris_fabric::{Endpoint, Event, Events, Settings, Time};
use caloris_faults::service::*;
use caloris_faults::{Handicap, Role, connect, eventually, fails, ms};

use crate::backends::Backend;
use crate::puppet::{Puppet, state};

on_three_backends!(each_limit_is_refused_by_name, claimed_lengths_take_no_more_than_the_budget);

const MIB: usize = 1 << 20;

fn capped(address: &str, config: Config) -> Puppet {
    let config = config.max_value_bytes(16 * MIB).max_buffered_bytes(64 * MIB);
    Puppet::start(Role::Serve, address, config, &[Handicap::SpareAddressSpace(256 << 20)])
}

fn each_limit_is_refused_by_name(backend: Backend) {
    let server = capped(&backend.address, Config::default().max_peers(2).window_bytes(128 << 10));
    let (engine, peer) =
        connect(&server.address, Config::default().max_queued_bytes(MIB).progress_thread(true));
    let bytes = |len| (Bytes::from(vec![0; len]), 0);
    fails(
        peer.call(GATED_BYTES, &bytes(17 * MIB)).wait(),
        ErrorKind::TooLarge,
        "`max_value_bytes`",
    );

    let nest = |depth| (1..depth).fold(Nest(None), |inner, _| Nest(Some(inner.into())));
    assert_eq!(peer.call(DEPTH, &nest(60)).wait().unwrap(), 60);
    fails(peer.call(DEPTH, &nest(70)).wait(), ErrorKind::TypeMismatch, "`max_depth`");

    let (_second_engine, second) = server.connect();
    let third = Engine::new(&server.address).unwrap().peer(&server.address).unwrap();
    fails(third.call(ECHO, &1).wait(), ErrorKind::Denied, "`max_peers`");

    let start = || peer.call(GATED_BYTES, &bytes(60_000)).start();
    let first = [(); 2].map(|()| start().unwrap());
    eventually("the window is full", || state(&second).waiting == 2);
    let calls: Vec<_> = std::iter::from_fn(|| start().ok()).take(100).chain(first).collect();
    fails(start(), ErrorKind::Overloaded, "`max_queued_bytes`");
    assert_eq!(state(&second).waiting, 2);
    second.call(OPEN, &()).wait().unwrap();
    calls.into_iter().for_each(|call| drop(call.wait().unwrap()));
    engine.shutdown().wait().unwrap();
}

#[test]
fn a_stranger_that_never_greets_is_dropped_and_takes_no_peers_place() {
    let server =
        capped("tcp://127.0.0.1", Config::default().max_peers(1).greeting_timeout(ms(1000)));
    let strangers =
        [(); 20].map(|()| TcpStream::connect(&server.address["tcp://".len()..]).unwrap());
    server.connect();
    for mut stranger in strangers {
        stranger.set_read_timeout(Some(ms(30_000))).unwrap();
        stranger.read_to_end(&mut Vec::new()).unwrap();
    }
}

/// The owner of a claim never answers for its bytes, since it stops being driven.
fn claimed_lengths_take_no_more_than_the_budget(backend: Backend) {
    let server = capped(&backend.address, Config::default());
    let (_engine, peer) = server.connect();
    let (address, mut settings) = (server.address.parse().unwrap(), Settings::default());
    settings.hello = [1u64 << 20; 2].map(u64::to_le_bytes).concat();
    let (mut liar, mut events) = (Endpoint::new(&address, settings).unwrap(), Events::new());
    let link = liar.connect(&address, Time::now()).unwrap();
    eventually("it is admitted", || {
        liar.poll(Time::now(), &mut events);
        events.iter().any(|event| matches!(event, Event::Opened(..)))
    });
    let hash = b"echo".iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    });
    for call in 0..60u32 {
        let header = ([1u8, 1, 0, 0], call, hash, 0u64, u64::MAX);
        let claim = if call < 30 { 16 * MIB as u64 } else { 1 << 60 };
        let descriptor = (liar.domain().id().to_bits(), [1u8; 12], 0u64, claim, false, "", "", "");
        liar.send(link, &[&bincode::serialize(&(header, descriptor)).unwrap()]).unwrap();
    }
    liar.flush();
    eventually("the claims arrive", || state(&peer).usage.requests == 31);
    assert_eq!(state(&peer).usage.buffered_bytes, 48 * MIB, "a fourth would take the reserve");
    drop(liar);
    eventually("everything is back", || state(&peer).is_empty());
}
