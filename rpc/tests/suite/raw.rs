//! Calls and handlers without types.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use caloris::raw::{self, Handler, Payload, Shape};
use caloris::{Bytes, Config, Error, ErrorKind, Provider, RemoteBulk, Rpc};

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(bytes_arrive_as_they_are_in_each_place_and_at_each_size);

fn reversed(bytes: &[u8]) -> caloris::Result<Payload> {
    Ok(Vec::from_iter(bytes.iter().rev().copied()).into())
}

fn bytes_arrive_as_they_are_in_each_place_and_at_each_size(backend: Backend) {
    let server = Server::new(&backend);
    let handlers = [
        Handler::inline(|bytes| reversed(&bytes)),
        Handler::deferred(|_, bytes, responder| responder.send(reversed(&bytes))),
        Handler::on(&server.thread_pool("pool", 1).unwrap(), |_, bytes| reversed(&bytes)),
        Handler::future(|request, bytes| {
            let bytes = bytes.to_bytes();
            async move {
                request.sleep(ms(1)).await?;
                reversed(&bytes)
            }
        }),
    ];
    let (_engine, peer) = server.client();
    for (number, handler) in handlers.into_iter().enumerate() {
        let rpc = raw::Rpc::new(&format!("reverse.{number}")).at(Provider(3));
        server.handle_raw(&rpc, handler).unwrap();
        for len in [0, 1, 32, 33, 65_536, 65_537, 1 << 20] {
            let (sent, expected) = (noise(len), Vec::from_iter(noise(len).into_iter().rev()));
            assert!(*peer.call_raw(&rpc, &sent[..]).wait().unwrap() == expected);
            let shared = peer.call_raw(&rpc, Bytes::from(sent)).start().unwrap();
            assert!(shared.wait().unwrap().into_bytes() == expected);
        }
        assert!(server.remove_raw_handler(&rpc));
        fails(peer.call_raw(&rpc, Payload::default()).wait(), ErrorKind::UnknownProvider, &[]);
    }
}

#[test]
fn raw_and_typed_sides_understand_each_other() {
    const DOUBLE: Rpc<u32, u64> = Rpc::new("double");
    let sim = Sim::new();
    let reply = sim.finish(sim.peer.call_raw(&raw::Rpc::new("echo"), &7u64.to_le_bytes()[..]));
    assert_eq!(*reply.unwrap(), 7u64.to_le_bytes());
    let encoded = Payload::encode::<u64>(&8, 100).unwrap();
    let reply = sim.finish(sim.peer.call_raw(&ECHO.into(), encoded)).unwrap();
    assert_eq!(reply.decode::<u64>().unwrap(), 8);

    let double = Handler::inline(|bytes| {
        let number = u32::from_le_bytes(bytes[..].try_into().map_err(Error::handler)?);
        Ok((2 * u64::from(number)).to_le_bytes()[..].into())
    });
    sim.server.handle_raw(&raw::Rpc::new("double"), double).unwrap();
    assert_eq!(sim.finish(sim.peer.call(DOUBLE, &21)).unwrap(), 42);
}

#[test]
fn types_are_checked_only_if_both_sides_give_them() {
    let sim = Sim::new();
    let call = |rpc: raw::Rpc| sim.finish(sim.peer.call_raw(&rpc, &[0; 8][..]));
    let echo = || raw::Rpc::new("echo");
    call(echo()).unwrap();
    call(echo().checked(&Shape::U64, &Shape::U64)).unwrap();
    let other = call(echo().checked(&Shape::I64, &Shape::U64));
    let error = fails(other, ErrorKind::TypeMismatch, &["`echo`", "arguments", "u64 -> u64"]);
    assert!(!error.may_have_run());
}

#[test]
fn a_failure_says_whether_the_handler_ran() {
    let (sim, rpc) = (Sim::new(), raw::Rpc::new("fail"));
    let handler = Handler::inline(|bytes| match bytes[0] {
        0 => Err(Error::refused(ErrorKind::TypeMismatch, bytes.decode::<u64>().unwrap_err())),
        1 => Err(Error::failed(ErrorKind::TypeMismatch, bytes.decode::<u64>().unwrap_err())),
        2 => Err(Error::handler("on purpose")),
        _ => panic!("on purpose"),
    });
    sim.server.handle_raw(&rpc, handler).unwrap();
    let endings = [0, 1, 2, 3].map(|byte| {
        let error = sim.finish(sim.peer.call_raw(&rpc, vec![byte])).unwrap_err();
        (error.kind(), error.may_have_run())
    });
    let (mismatch, handler) = (ErrorKind::TypeMismatch, ErrorKind::Handler);
    assert_eq!(endings, [(mismatch, false), (mismatch, true), (handler, true), (handler, true)]);
}

#[test]
fn raw_values_keep_to_the_limit_and_reserved_names_stay_so() {
    let (sim, rpc) = (Sim::with(Config::default().max_value_bytes(100)), raw::Rpc::new("long"));
    let long = || Handler::inline(|_| Ok(vec![0; 101].into()));
    sim.server.handle_raw(&rpc, long()).unwrap();
    for (len, has_run) in [(101, false), (100, true)] {
        let result = sim.finish(sim.peer.call_raw(&rpc, vec![0; len]));
        assert_eq!(
            fails(result, ErrorKind::TooLarge, &["max_value_bytes"]).may_have_run(),
            has_run
        );
    }
    let ping = raw::Rpc::new("caloris.ping").replacing();
    fails(sim.server.handle_raw(&ping, long()), ErrorKind::AlreadyRegistered, &["reserved"]);
    assert!(!sim.server.remove_raw_handler(&ping));
}

#[test]
fn a_lease_keeps_what_the_reply_lends() {
    const LEND: Rpc<(), RemoteBulk> = Rpc::new("lend");
    let sim = Sim::new();
    let lend = async |request: caloris::Request, ()| {
        let exposed = request.engine().expose(noise(10_000))?;
        let remote = exposed.remote();
        request.keep(exposed);
        Ok(remote)
    };
    sim.server.handle_async(LEND, lend).unwrap();
    let reply = sim.finish(sim.peer.call_raw(&LEND.into(), Payload::default())).unwrap();
    let lease = reply.lease().expect("the reply lends memory");
    // Decoded by other means, the descriptor holds no lease.
    let remote: RemoteBulk = bincode::deserialize(&reply.into_bytes()).unwrap();
    assert!(sim.finish(sim.client.pull(&remote, vec![0u8; 10_000])).unwrap() == noise(10_000));
    drop(lease);
    sim.settle();
    fails(sim.finish(sim.client.pull(&remote, vec![0u8; 10_000])), ErrorKind::Revoked, &[]);
    let plain = sim.finish(sim.peer.call_raw(&ECHO.into(), &[0; 8][..])).unwrap();
    assert!(plain.lease().is_none());
}

#[test]
fn no_call_misses_a_handler_that_is_being_replaced() {
    let server = Server::with(&Backend::real("sm").unwrap(), Config::default().shards(2));
    let is_over = AtomicBool::new(false);
    fails(server.handle(ECHO, |_| 0), ErrorKind::AlreadyRegistered, &[]);
    let calls: u64 = std::thread::scope(|scope| {
        let call = || {
            let ((_engine, peer), mut versions) = (server.client(), vec![0]);
            while !is_over.load(SeqCst) || versions.last() != Some(&2000) {
                versions.push(peer.call(ECHO, &0).wait().unwrap());
            }
            assert!(versions.is_sorted());
            versions.len() as u64 - 1
        };
        let callers = [scope.spawn(call), scope.spawn(call)];
        eventually(|| server.statistics().usage.connections == 2);
        (1..=2000).for_each(|version| server.handle(ECHO.replacing(), move |_| version).unwrap());
        is_over.store(true, SeqCst);
        callers.map(|caller| caller.join().unwrap()).iter().sum()
    });
    let echo = server.statistics().rpcs.into_iter().find(|rpc| rpc.name == "echo").unwrap();
    assert_eq!(echo.count, calls);
}

#[test]
fn a_budgeted_handler_holds_no_more_than_the_budget_and_lets_other_rpcs_pass() {
    let sim = Sim::with(Config::default().max_value_bytes(100_000).max_buffered_bytes(100_000));
    let (hold, release) = (raw::Rpc::new("hold"), raw::Rpc::new("release"));
    let held = Arc::new(Mutex::new(Vec::new()));
    let kept = Arc::clone(&held);
    let keep = Handler::budgeted(move |_, _, responder| kept.lock().unwrap().push(responder));
    sim.server.handle_raw(&hold, keep).unwrap();
    let answer = Handler::budgeted(|_, _, responder| responder.send(Ok(Payload::default())));
    sim.server.handle_raw(&release, answer).unwrap();

    let start = |_| sim.peer.call_raw(&hold, &[0; 9000][..]).start().unwrap();
    let mut calls = Vec::from_iter((0..50).map(start));
    sim.settle();
    assert_eq!(held.lock().unwrap().len(), 10);
    sim.finish(sim.peer.call_raw(&release, Payload::default())).unwrap();

    // Those that are given up while they wait never reach the handler.
    calls.truncate(30);
    let mut served = 0;
    for _ in 0..5 {
        sim.settle();
        let responders = std::mem::take(&mut *held.lock().unwrap());
        served += responders.len();
        responders.into_iter().for_each(|responder| responder.send(Ok(Payload::default())));
    }
    calls.into_iter().for_each(|call| drop(sim.finish(call).unwrap()));
    assert_eq!((served, sim.server.statistics().usage.buffered_bytes), (30, 0));
}

#[test]
fn a_peer_has_an_id_while_it_is_connected() {
    let sim = Sim::new();
    assert_eq!(sim.peer.id(), Some(sim.server.id()));
    assert_eq!(sim.client.peer("sim://server").unwrap().id(), Some(sim.server.id()));
    sim.peer.disconnect();
    sim.settle();
    assert_eq!(sim.peer.id(), None);
}
