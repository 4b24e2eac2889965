//! Margo's RPCs between two Rust engines. `rpc/mercury` tests them against C.

use caloris::raw::{Handler, Payload};
use caloris::{ErrorKind, Provider, margo};

use crate::backends::Backend;
use crate::support::*;

const SUM: margo::Rpc<(i16, Option<String>), u8> = margo::Rpc::new("sum");

/// The hashes are what Margo 0.24.0 gives.
#[test]
fn names_get_margos_ids() {
    let hashes = [
        ("", 0x0ee1_c8aa),
        ("a", 0xfb48_d8c3),
        ("12345678", 0xee58_906a),
        ("123456789", 0x1ee0_4c09),
        ("12345678901", 0x5682_2851),
        ("123456789012", 0x3bb8_73f7),
        ("count_ones_in_this_file", 0x87c7_c165),
        ("café_au_lait_s'il_vous_plaît", 0xefd4_f2e3),
    ];
    for (name, hash) in hashes {
        assert_eq!(margo::Rpc::<(), ()>::new(name).id(), hash << 32 | 0xffff, "{name}");
    }
    assert_eq!(SUM.at(Provider(2)).id(), 0x1c88_57ad_0000_0002);
    assert_eq!(margo::raw_rpc(SUM.id()).name(), "margo.1c8857ad");
    assert_eq!(margo::raw_rpc(0x1c88_57ad_0001_0002).name(), "mercury.1c8857ad00010002");
}

#[test]
fn values_travel_behind_margos_headers() {
    let sim = Sim::new();
    let handler = Handler::inline(|bytes| {
        assert_eq!(*bytes, *b"\xff\xff\0\0\0\0\0\0\xfe\xff\x01\x02\0\0\0\0\0\0\0ab");
        Ok(b"\0\0\0\0\x07"[..].into())
    });
    sim.server.handle_raw(&margo::raw_rpc(SUM.id()), handler).unwrap();
    assert_eq!(sim.finish(SUM.call(&sim.peer, &(-2, Some("ab".into())))).unwrap(), 7);

    let other = SUM.at(Provider(1));
    other.handle_async(&sim.server, async |_, (number, _)| Ok(number as u8)).unwrap();
    let call = |bytes: &[u8]| sim.finish(sim.peer.call_raw(&margo::raw_rpc(other.id()), bytes));
    assert_eq!(*call(b"\x01\0\0\0\0\0\0\0\x09\0\0").unwrap(), *b"\0\0\0\0\x09");
    assert!(!fails(call(b"\x01"), ErrorKind::TypeMismatch, &[]).may_have_run());
}

#[test]
fn a_reply_that_is_too_short_is_an_error() {
    let sim = Sim::new();
    let handler = Handler::inline(|_| Ok(Payload::default()));
    sim.server.handle_raw(&margo::raw_rpc(SUM.id()), handler).unwrap();
    fails(sim.finish(SUM.call(&sim.peer, &(0, None))), ErrorKind::TypeMismatch, &["too early"]);
}

#[test]
fn a_pool_serves_calls_with_deadlines_and_one_way_calls() {
    let (server, one_way) = (Server::new(&Backend::real("sm").unwrap()), Counter::default());
    let (pool, counter) = (server.thread_pool("pool", 1).unwrap(), one_way.clone());
    SUM.handle_on(&server, &pool, move |request, _| {
        request.is_one_way().then(|| counter.bump());
        Ok(request.time_left().is_some().into())
    })
    .unwrap();
    let (engine, peer) = server.client();
    assert_eq!(SUM.call(&peer, &(0, None)).wait().unwrap(), 1);
    assert_eq!(SUM.call(&peer, &(0, None)).timeout(None).wait().unwrap(), 0);
    SUM.notify(&peer, &(0, None)).wait().unwrap();
    engine.shutdown().wait().unwrap();
    assert_eq!(one_way.get(), 1);
}
