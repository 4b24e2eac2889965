//! Loading libfabric and negotiating with its providers.

use std::net::{TcpListener, TcpStream};

use caloris_fabric::{Endpoint, Error, ErrorKind, Settings, Time};
use caloris_testing::backends::Backend;

fn listen(address: &str, settings: Settings) -> Result<Endpoint, Error> {
    Endpoint::listen(&address.parse().unwrap(), settings)
}

#[test]
fn without_the_library_only_ofi_addresses_fail_and_say_what_to_install() {
    let mut settings = Settings::default();
    settings.libfabric = "libfabric-that-is-missing.so.1".into();
    assert!(listen("sm", settings.clone()).is_ok());
    let error = listen("ofi+tcp://127.0.0.1", settings).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported
            && error.to_string().contains("install it (`libfabric1`"),
        "{error}"
    );
}

#[test]
fn what_a_provider_refuses_is_done_without_and_reported() {
    let Some(backend) = Backend::strict("strict_messages") else { return };
    let notes = backend.listen(backend.settings()).transports()[0].notes.concat();
    assert!(
        notes.contains("refuses FI_RMA") && notes.contains("refuses FI_THREAD_SAFE"),
        "{notes}"
    );
}

#[test]
fn when_nothing_fits_the_error_says_what_each_provider_refused() {
    let Some(backend) = Backend::strict("strict_automatic") else { return };
    let error = listen(&backend.address, backend.settings()).unwrap_err().to_string();
    assert!(
        error.contains("`strict` would do, `strict_automatic` refuses manual progress"),
        "{error}"
    );
}

#[test]
fn a_providers_own_threads_are_reported() {
    let Some(backend) = Backend::libfabric("ofi+sockets://127.0.0.1") else { return };
    let info = backend.listen(backend.settings()).transports()[0].clone();
    assert!(
        info.threads > 0 && !info.can_sleep && info.notes.concat().contains("starts threads"),
        "{info:?}"
    );
}

#[test]
fn listeners_take_margos_spellings_and_report_numbers() {
    let Some(backend) = Backend::libfabric("ofi+tcp://127.0.0.1") else { return };
    for typed in ["ofi+tcp://lo", "ofi+tcp://localhost:0", "ofi+tcp;ofi_rxm://lo/127.0.0.1"] {
        let reported = listen(typed, backend.settings()).unwrap().address().unwrap().to_string();
        assert!(
            reported.contains("://127.0.0.1:") && !reported.ends_with(":0"),
            "{typed} reported {reported}"
        );
    }
}

#[test]
fn a_peer_on_another_provider_is_refused_by_name() {
    let Some(backend) = Backend::libfabric("ofi+shm") else { return };
    let peer = "ofi+tcp://127.0.0.1:1".parse().unwrap();
    let error = backend.listen(backend.settings()).connect(&peer, Time::now()).unwrap_err();
    assert!(error.to_string().contains("this side uses the provider `shm`"), "{error}");
    let error = listen("sm", Settings::default()).unwrap().connect(&peer, Time::now()).unwrap_err();
    assert!(error.to_string().contains("created with an `ofi+` address too"), "{error}");
}

#[test]
fn a_tcp_listener_of_the_users_with_a_providers_port_number_is_left_alone() {
    let Some(backend) = Backend::libfabric("ofi+udp://127.0.0.1") else { return };
    // A number that is free for TCP may be taken for UDP.
    let pair = (0..20).find_map(|_| {
        let users = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("ofi+udp://{}", users.local_addr().unwrap());
        Some((users, listen(&address, backend.settings()).ok()?))
    });
    let (users, endpoint) = pair.unwrap();
    drop(endpoint);
    TcpStream::connect(users.local_addr().unwrap()).unwrap();
}
