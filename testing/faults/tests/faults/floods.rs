//! More than a server can take at once, and every size that could be a special case.

use caloris::Config;
use caloris_faults::service::*;
use caloris_faults::{Handicap, Role, eventually, ms, pattern};

use crate::backends::Backend;
use crate::puppet::{Puppet, state};

on_three_backends!(
    eight_floods_at_a_gate_take_bounded_memory_and_are_all_answered,
    every_size_near_a_threshold_arrives_whole,
);

fn eight_floods_at_a_gate_take_bounded_memory_and_are_all_answered(backend: Backend) {
    let cap = [Handicap::SpareAddressSpace(256 << 20)];
    let server = Puppet::start(Role::Serve, &backend.address, Config::default(), &cap);
    let (_engine, quiet) = server.connect();
    let before = server.footprint().resident_bytes;
    let floods = [(); 8].map(|()| server.client(Role::Flood { calls: 50_000 }));
    let admitted = 8 * ((2 << 20) / (512 + size_of::<u64>()));
    eventually("the windows are full", || state(&quiet).waiting >= admitted);
    (0..100).for_each(|value| assert_eq!(quiet.call(ECHO, &value).wait().unwrap(), value));
    assert_eq!(state(&quiet).waiting, admitted);
    let growth = server.footprint().resident_bytes - before;
    assert!(growth < 64 << 20, "{growth} bytes");
    quiet.call(OPEN, &()).wait().unwrap();
    (0..100).for_each(|value| assert_eq!(quiet.call(ECHO, &value).wait().unwrap(), value));
    floods.into_iter().for_each(Puppet::succeeds);
    eventually("everything is back", || state(&quiet).is_empty());
}

fn every_size_near_a_threshold_arrives_whole(backend: Backend) {
    const KIB: usize = 1 << 10;
    /// More than the headers and the other fields, so that the whole message crosses too.
    const OVERHEAD: usize = 200;
    let server = Puppet::server(&backend.address, Config::default());
    let (engine, peer) = server.connect();
    let of_messages =
        [0, 256, KIB, 1792, 2 * KIB, 4 * KIB, 7 * KIB, 16_000, 16 * KIB, 32 * KIB, 64 * KIB];
    let of_messages =
        of_messages.into_iter().flat_map(|at| at.saturating_sub(128 + OVERHEAD)..=at + 128);
    let of_bulk = [256 * KIB, 512 * KIB, 1024 * KIB].into_iter().flat_map(|at| at - 128..=at + 128);
    let of_reads = [-128, -1, 0, 1, 128].map(|step| (8 * KIB * KIB).saturating_add_signed(step));
    for len in of_messages.chain(of_bulk).chain(of_reads) {
        let mut bytes = pattern(len as u64, len);
        let mut buffer =
            if len % 2 == 0 { engine.buffer(len).unwrap() } else { vec![0; len].into() };
        buffer.copy_from_slice(&bytes);
        let exposed = engine.expose_mut(buffer).unwrap();
        let parcel =
            Parcel { bytes: bytes.clone().into(), remote: exposed.remote(), time_left: None };
        let back = peer.call(MIRROR, &parcel).timeout(ms(500_000)).wait().unwrap();
        assert!(back.bytes == bytes && back.remote.len() == len as u64, "{len} bytes");
        assert!((ms(400_000)..=ms(500_000)).contains(&back.time_left.unwrap()), "{len} bytes");
        bytes.reverse();
        assert!(*exposed.take_back().unwrap() == bytes, "{len} bytes");
    }
}
