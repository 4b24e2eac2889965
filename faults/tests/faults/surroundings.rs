//! What the system around a process may do to it.

use caloris::{Config, Engine};
use caloris_faults::service::*;
use caloris_faults::{Handicap, Role, eventually, ms};

use crate::backends::Backend;
use crate::puppet::{Puppet, is_root, state};

on_three_backends!(
    bulk_works_where_processes_may_not_read_each_other,
    a_forked_child_harms_nothing_and_can_use_nothing,
    a_client_names_the_limit_that_it_has_reached_and_recovers,
    a_server_that_is_out_of_descriptors_rests_and_recovers,
);

mod on_networks {
    use super::*;

    on_backend!(tcp, real("tcp://127.0.0.1"), calls_over_a_silently_cut_link_end_and_work_again);
    on_backend!(
        ofi_tcp,
        libfabric("ofi+tcp://127.0.0.1"),
        calls_over_a_silently_cut_link_end_and_work_again
    );
}

fn bulk_works_where_processes_may_not_read_each_other(backend: Backend) {
    let handicaps = [Handicap::NoProcessReads];
    let server = Puppet::start(Role::Serve, &backend.address, Config::default(), &handicaps);
    Puppet::start(Role::MoveBothWays, &server.address, Config::default(), &handicaps).succeeds();
    let traffic = state(&server.connect().1).traffic;
    assert_eq!((traffic.read_bytes, traffic.received_bytes), (0, CHUNK as u64));
}

#[test]
fn where_they_may_the_statistics_show_direct_reads() {
    let server = Puppet::server("sm", Config::default());
    let (engine, peer) = server.connect();
    engine.pull(&peer.call(EXPOSE, &1).wait().unwrap(), vec![0u8; CHUNK]).wait().unwrap();
    let traffic = engine.statistics().traffic;
    assert_eq!((traffic.read_bytes, traffic.received_bytes), (CHUNK as u64, 0));
}

fn a_forked_child_harms_nothing_and_can_use_nothing(backend: Backend) {
    Puppet::start(Role::Fork, &backend.address, Config::default().progress_thread(true), &[])
        .succeeds();
}

#[test]
fn a_forked_child_leaves_the_sockets_file_alone() {
    let folder = tempfile::tempdir().unwrap();
    let address = format!("sm://{}/socket", folder.path().display());
    Puppet::start(Role::Fork, &address, Config::default().progress_thread(true), &[]).succeeds();
}

fn calls_over_a_silently_cut_link_end_and_work_again(backend: Backend) {
    if is_root() {
        Puppet::start(
            Role::CutTheLink,
            &backend.address,
            Config::default().silence_timeout(ms(1000)),
            &[],
        )
        .succeeds();
    }
}

fn a_client_names_the_limit_that_it_has_reached_and_recovers(backend: Backend) {
    let server = Puppet::server(&backend.address, Config::default());
    for role in [Role::RunOutOfDescriptors, Role::RunOutOfLockedMemory, Role::RunOutOfAddressSpace]
    {
        Puppet::start(role, &server.address, Config::default(), &[]).succeeds();
    }
}

fn a_server_that_is_out_of_descriptors_rests_and_recovers(backend: Backend) {
    let server = Puppet::start(
        Role::Serve,
        &backend.address,
        Config::default(),
        &[Handicap::SpareDescriptors(3)],
    );
    let (_engine, first) = server.connect();
    let crowd = [(); 5].map(|()| {
        let peer = Engine::new(&server.address).unwrap().peer(&server.address).unwrap();
        (peer.call(ECHO, &1).timeout(ms(200)).wait(), peer)
    });
    assert!(crowd.iter().any(|(result, _)| result.is_err()));
    assert_eq!(first.call(ECHO, &1).wait().unwrap(), 1);
    eventually("it rests", || server.mostly_sleeps());
    drop(crowd);
    let peer = Engine::new(&server.address).unwrap().peer(&server.address).unwrap();
    eventually("a newcomer gets in", || peer.call(ECHO, &1).timeout(ms(1000)).wait().is_ok());
}
