//! What the system around a process may do to it.

use caloris::{Bytes, Config, Engine};
use caloris_faults::service::*;
use caloris_faults::{Handicap, Role, eventually, ms, pattern};

use crate::backends::Backend;
use crate::puppet::{Puppet, is_root, state};

on_three_backends!(
    bulk_works_where_processes_may_not_read_each_other,
    a_forked_child_harms_nothing_and_can_use_nothing,
    a_client_names_the_limit_that_it_has_reached_and_recovers,
    a_server_that_is_out_of_descriptors_rests_and_recovers,
    a_limit_on_the_size_of_files_kills_nobody,
);

mod on_networks {
    use super::*;

    on_backend!(
        tcp,
        real("tcp://127.0.0.1"),
        calls_over_a_silently_cut_link_end_and_work_again
        a_server_that_moves_is_found_by_its_name
    );
    on_backend!(
        ofi_tcp,
        libfabric("ofi+tcp://127.0.0.1"),
        calls_over_a_silently_cut_link_end_and_work_again
        a_server_that_moves_is_found_by_its_name
    );
}

fn bulk_works_where_processes_may_not_read_each_other(backend: Backend) {
    let handicaps = [Handicap::NoProcessReads];
    let server = Puppet::start(Role::Serve, &backend.address, Config::default(), &handicaps);
    Puppet::start(Role::MoveBothWays, &server.address, Config::default(), &handicaps).succeeds();
    let traffic = state(&server.connect().1).traffic;
    // A provider reads in its own way.
    let read = if backend.address.starts_with("ofi+") { CHUNK as u64 } else { 0 };
    assert_eq!((traffic.read_bytes, traffic.received_bytes), (read, CHUNK as u64 - read));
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

fn a_server_that_moves_is_found_by_its_name(backend: Backend) {
    if is_root() {
        let address = backend.address.replace("127.0.0.1", "node:7000");
        let config = Config::default().greeting_timeout(ms(3000));
        Puppet::start(Role::MoveTheServer, &address, config, &[]).succeeds();
    }
}

#[test]
fn a_client_that_vanishes_with_a_reply_unacknowledged_loses_its_connection() {
    if is_root() {
        let config = Config::default().silence_timeout(ms(1000));
        Puppet::start(Role::VanishBeforeTheReply, "tcp://127.0.0.1", config, &[]).succeeds();
    }
}

#[test]
fn link_local_addresses_work() {
    if is_root() {
        Puppet::start(Role::UseLinkLocalAddresses, "", Config::default(), &[]).succeeds();
    }
}

/// Root is exempt from several limits.
fn unprivileged() -> impl Iterator<Item = Handicap> {
    rustix::process::geteuid().is_root().then_some(Handicap::AnotherUser).into_iter()
}

/// The descriptors that a user has in flight count against each process's limit on open files.
#[test]
fn many_processes_of_one_user_can_all_connect_to_each_other_at_once() {
    let handicaps: Vec<_> = unprivileged().chain([Handicap::OpenFiles(1024)]).collect();
    let mut all =
        [(); 48].map(|()| Puppet::start(Role::CallEveryone, "sm", Config::default(), &handicaps));
    let addresses = all.each_mut().map(|puppet| puppet.line() + "\n").concat();
    // Each is stopped once it has dialled, so that its callers' descriptors stay in flight.
    all.iter().for_each(Puppet::stop);
    for puppet in &mut all {
        puppet.resume();
        puppet.tell(&addresses);
        assert_eq!(puppet.line(), "called");
        puppet.stop();
    }
    all.iter().for_each(Puppet::resume);
    all.iter_mut().for_each(|puppet| assert_eq!(puppet.line(), "answered"));
}

fn a_limit_on_the_size_of_files_kills_nobody(backend: Backend) {
    let handicaps = [Handicap::FileSize(10_000 << 10)];
    let server = Puppet::start(Role::Serve, &backend.address, Config::default(), &handicaps);
    Puppet::start(Role::MoveBothWays, &server.address, Config::default(), &handicaps).succeeds();
    let (engine, peer) = server.connect();
    let remote = peer.call(EXPOSE, &1).wait().unwrap();
    assert!(engine.pull(&remote, vec![0u8; CHUNK]).wait().unwrap() == pattern(1, CHUNK));
    peer.call(OPEN, &()).wait().unwrap();
    assert!(
        peer.call(GATED_BYTES, &(Bytes::new(), 100_000)).wait().unwrap() == pattern(0, 100_000)
    );
}

#[test]
fn a_limit_that_leaves_no_room_for_the_rings_is_named() {
    let (server, handicaps) = (Puppet::server("sm", Config::default()), [Handicap::FileSize(0)]);
    let refusal =
        Puppet::start(Role::BeRefused, &server.address, Config::default(), &handicaps).line();
    assert!(refusal.starts_with("Exhausted") && refusal.contains("ulimit -f"), "{refusal}");
}

#[test]
fn an_engine_starts_after_setuid_on_an_old_kernel() {
    if is_root() {
        let handicaps = [Handicap::AnotherUser, Handicap::NoPrctl];
        let server = Puppet::start(Role::Serve, "tcp://127.0.0.1", Config::default(), &handicaps);
        assert!(state(&server.connect().1).is_empty());
    }
}

#[test]
fn a_client_maps_only_what_it_reads_and_nothing_of_a_dead_server() {
    let server = Puppet::server("sm", Config::default());
    let client = server.client(Role::WatchMappings);
    drop(server);
    client.succeeds();
}

#[test]
fn connections_that_never_greet_do_not_keep_a_server_out_of_descriptors() {
    let backends = [Backend::real("tcp://127.0.0.1"), Backend::libfabric("ofi+tcp://127.0.0.1")];
    for backend in backends.into_iter().flatten() {
        let (config, few) =
            (Config::default().greeting_timeout(ms(1000)), [Handicap::SpareDescriptors(8)]);
        let server = Puppet::start(Role::Serve, &backend.address, config, &few);
        let port = server.address.split_once("://").unwrap().1;
        let _strangers = [(); 20].map(|()| std::net::TcpStream::connect(port).unwrap());
        let peer = Engine::new(&server.address).unwrap().peer(&server.address).unwrap();
        eventually("a client gets in", || peer.call(ECHO, &1).timeout(ms(2000)).wait().is_ok());
    }
}
