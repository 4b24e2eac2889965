//! Addresses as people type them, and as listeners report them.

use caloris_fabric::{Address, Endpoint, ErrorKind, Event, Events, Settings, Time};
use proptest::prelude::*;

fn listen(text: &str) -> Endpoint {
    Endpoint::listen(&text.parse().unwrap(), Settings::default()).unwrap()
}

fn can_reach(server: &mut Endpoint, address: &str) -> bool {
    let address = address.parse::<Address>().unwrap().resolve().unwrap();
    let (mut client, mut events) =
        (Endpoint::new(&address, Settings::default()).unwrap(), Events::new());
    client.connect(&address, Time::now()).unwrap();
    loop {
        server.poll(Time::now(), &mut events);
        client.poll(Time::now(), &mut events);
        if let Some(event) = events.get(0) {
            return matches!(event, Event::Opened(..));
        }
    }
}

#[test]
fn spellings_have_one_printed_form() {
    for (typed, printed) in [
        ("sm://", "sm"),
        (" na+sm://store\r\n", "sm://store"),
        ("sm:///run/a.sock", "sm:///run/a.sock"),
        ("tcp://", "tcp"),
        ("tcp://:7000", "tcp://:7000"),
        ("tcp://node-7.example", "tcp://node-7.example"),
        ("tcp://[0:0::1]:80", "tcp://[::1]:80"),
        ("ofi+tcp://", "ofi+tcp"),
        ("ofi+tcp_rxm://eth0:5000", "ofi+tcp;ofi_rxm://eth0:5000"),
        ("verbs://mlx5_0/:5000", "ofi+verbs;ofi_rxm://mlx5_0/:5000"),
        ("ofi+verbs;ofi_rxm://mlx5_0/ib0:5000", "ofi+verbs;ofi_rxm://mlx5_0/ib0:5000"),
        ("ofi+cxi://cxi0", "ofi+cxi://cxi0"),
        ("UID://a#SM://Store#TCP://Node:1/", "uid://a#sm://Store#tcp://Node:1"),
        ("OFI+TCP://127.0.0.1:5000/", "ofi+tcp://127.0.0.1:5000"),
        ("Verbs://mlx5_0/", "ofi+verbs;ofi_rxm://mlx5_0/"),
        ("verbs://mlx5_0/ib0:5000/", "ofi+verbs;ofi_rxm://mlx5_0/ib0:5000"),
        ("ofi+shm://store/", "ofi+shm://store"),
        ("sm:///run/a.sock/", "sm:///run/a.sock"),
        ("tcp://ib0/", "tcp://ib0"),
        ("tcp://ib0/:7004", "tcp://ib0:7004"),
        ("tcp://ib0/node1:7004", "tcp://ib0/node1:7004"),
        ("tcp://[FE80::1%ib0]:7000", "tcp://[fe80::1%ib0]:7000"),
        ("tcp://ib0/[fe80::1]:7000", "tcp://[fe80::1%ib0]:7000"),
    ] {
        assert_eq!(typed.parse::<Address>().unwrap().to_string(), printed);
    }
}

#[test]
fn a_malformed_address_names_its_fault() {
    for (typed, fault) in [
        ("", "empty"),
        ("127.0.0.1:7000", "not a transport"),
        ("http://host", "\"http\" is not a transport"),
        ("tcp://host:70000", "port \"70000\""),
        ("tcp://host:", "port \"\""),
        ("tcp://::1:7000", "needs brackets"),
        ("tcp://[::1", "no `]`"),
        ("tcp://10.1", "not an IP address"),
        ("tcp://a b", "not a host name"),
        ("sm://a b", "white space"),
        ("tcp://10.0.0.1/24", "has to be an interface"),
        ("tcp://[fe80::1%]:1", "has to be an interface"),
        ("ofi+tcp://[fe80::1%ib0]:1", "only `tcp://` can use a link-local address"),
        (&format!("sm://{}", "x".repeat(200)), "at most 96 bytes"),
    ] {
        let error = typed.parse::<Address>().unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidAddress && error.to_string().contains(fault),
            "{error}"
        );
    }
}

#[test]
fn a_peer_needs_a_whole_address() {
    for (typed, missing) in
        [("sm", "no name"), ("tcp://127.0.0.1", "no port"), ("tcp://:80", "no host")]
    {
        assert!(
            typed.parse::<Address>().unwrap().resolve().unwrap_err().to_string().contains(missing)
        );
    }
}

#[test]
fn listeners_report_addresses_that_work() {
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0")
        .inspect_err(|_| eprintln!("skipped: no IPv6"))
        .is_ok();
    let typed = ["SM", "TCP://127.0.0.1:0/", "tcp://localhost", "tcp://lo", "tcp://lo/localhost:0"];
    for typed in typed.into_iter().chain(has_ipv6.then_some("tcp://[::1]")) {
        let mut server = listen(typed);
        let reported = server.address().unwrap().to_string();
        assert!(can_reach(&mut server, &reported), "{typed} reported {reported}");
    }
}

#[test]
fn a_wildcard_listener_reports_a_real_host_and_port() {
    for typed in ["tcp", "tcp://0.0.0.0", "tcp://:0"] {
        let mut server = listen(typed);
        let reported: std::net::SocketAddr =
            server.address().unwrap().to_string()["tcp://".len()..].parse().unwrap();
        assert!(!reported.ip().is_unspecified());
        assert!(can_reach(&mut server, &format!("tcp://localhost:{}", reported.port())));
    }
}

#[test]
fn the_next_route_is_tried_when_one_fails() {
    let (mut server, gone) = (listen("sm"), listen("tcp://127.0.0.1").address().cloned().unwrap());
    let routes = format!("{gone}#{}", server.address().unwrap());
    assert!(can_reach(&mut server, &routes));
}

#[test]
fn a_peer_is_reached_however_its_address_is_typed() {
    let name = format!("typed-{}", std::process::id());
    for (listened, dialled) in [("", "/"), ("/", ""), ("/", "/")] {
        assert!(can_reach(
            &mut listen(&format!("sm://{name}{listened}")),
            &format!("SM://{name}{dialled}")
        ));
    }
    let mut server = listen("tcp://127.0.0.1");
    let port = server.address().unwrap().to_string().rsplit(':').next().unwrap().to_owned();
    // The interface is the server's, so the client need not have it.
    assert!(can_reach(&mut server, &format!("tcp://ib7/localhost:{port}/")));
}

#[test]
fn an_interface_that_is_missing_or_lacks_the_address_is_named() {
    for (typed, fault) in
        [("tcp://ib7/localhost", "`ib7` is not running"), ("tcp://lo/192.0.2.1", "`lo` lacks that")]
    {
        let error = Endpoint::listen(&typed.parse().unwrap(), Settings::default()).unwrap_err();
        assert!(error.to_string().contains(fault), "{error}");
    }
}

#[test]
fn a_wildcard_listener_takes_every_interface_and_reports_the_one_in_its_subnet() {
    let mut settings = Settings::default();
    settings.subnet = Some("127.0.0.0/8".parse().unwrap());
    let mut server = Endpoint::listen(&"tcp://0.0.0.0".parse().unwrap(), settings).unwrap();
    let reported = server.address().unwrap().to_string();
    let port = reported.strip_prefix("tcp://127.0.0.1:").expect(&reported);
    assert!(can_reach(&mut server, &format!("tcp://127.0.0.2:{port}")));
}

#[test]
fn a_route_that_cannot_work_spoils_no_other() {
    let mut server = listen("tcp://127.0.0.1");
    let good = server.address().unwrap().to_string();
    // That name is refused without a query, since it has an empty label.
    for bad in ["sm", "tcp://:1", "tcp://no..name:1", "ofi+none://127.0.0.1:1"] {
        assert!(can_reach(&mut server, &format!("{bad}#{good}")), "{bad}");
        assert!(can_reach(&mut server, &format!("{good}#{bad}")), "{bad}");
    }
    assert!(
        Address::of_peer(&format!("\u{feff}{good}#ucx://b")).is_ok_and(|it| it.to_string() == good)
    );
}

#[test]
fn a_socket_file_is_reached_from_another_network_namespace_of_its_machine_only() {
    let path = std::env::temp_dir().join(format!("caloris-beside-{}", std::process::id()));
    let mut server = listen(&format!("sm://{}#tcp://127.0.0.1", path.display()));
    let reported = server.address().unwrap().to_string();
    let machine = reported.split('-').next().unwrap();
    let routes = format!("sm://{}#tcp://127.0.0.1:1", path.display());
    assert!(can_reach(&mut server, &format!("{machine}-0#{routes}")));
    assert!(!can_reach(&mut server, &format!("uid://elsewhere-0#{routes}")));
}

#[test]
fn a_socket_file_is_removed_at_the_end_and_an_ordinary_file_never_is() {
    let path = std::env::temp_dir().join(format!("caloris-test-{}", std::process::id()));
    let address = format!("sm://{}", path.display());
    assert!(can_reach(&mut listen(&address), &address));
    assert!(!path.exists());
    std::fs::write(&path, "precious").unwrap();
    let refused = Endpoint::listen(&address.parse().unwrap(), Settings::default());
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::AddressInUse);
    assert_eq!(std::fs::read(&path).unwrap(), b"precious");
    std::fs::remove_file(path).unwrap();
}

proptest! {
    #[test]
    fn printing_and_parsing_again_gives_the_same_address(text in "((sm|tcp|ofi\\+x|na\\+sm)(://)?[\\[\\]:./a1é %]{0,8}#?){1,2}") {
        if let Ok(address) = text.parse::<Address>() {
            prop_assert_eq!(address.to_string().parse::<Address>().unwrap(), address);
        }
    }
}

#[test]
fn a_transport_from_the_future_is_left_out_of_a_peers_address_only() {
    let text = "uid://host#sm://a#ucx://b#tcp://10.0.0.1:7";
    assert_eq!(Address::of_peer(text).unwrap().to_string(), text.replace("#ucx://b", ""));
    assert!(text.parse::<Address>().is_err() && Address::of_peer("ucx://b").is_err());
    assert!(Address::of_peer("sm://a#tcp://10.0.0.1:port").is_err());
}
