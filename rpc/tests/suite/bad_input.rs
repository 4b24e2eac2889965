//! Mistakes and garbage get an error that names the cause, and the server goes on.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use caloris::{Bytes, Config, Engine, Error, ErrorKind, Rpc};
use caloris_fabric::{Endpoint, Event, Events, Settings, Time};

use crate::backends::Backend;
use crate::support::*;

on_real_backends!(
    an_unknown_rpc_and_mismatched_types_do_not_run,
    a_handler_that_fails_in_any_way_fails_only_its_call,
    a_value_over_either_sides_limit_is_refused,
    random_messages_from_an_admitted_peer_cost_only_its_connection,
);

fn an_unknown_rpc_and_mismatched_types_do_not_run(backend: Backend) {
    let server = Server::new(&backend);
    let (_engine, peer) = server.client();
    let errors = [
        fails(
            peer.call(GATED, &1).wait(),
            ErrorKind::UnknownRpc,
            &["`gated`", &peer.to_string(), "no handler"],
        ),
        fails(
            peer.call(Rpc::<i64, u64>::new("echo"), &1).wait(),
            ErrorKind::TypeMismatch,
            &["arguments", "`u64 -> u64`"],
        ),
        fails(
            peer.call(Rpc::<u64, f64>::new("echo"), &1).wait(),
            ErrorKind::TypeMismatch,
            &["reply"],
        ),
        fails(
            peer.call(Rpc::<u8, u64>::new("echo").unchecked(), &1).wait(),
            ErrorKind::TypeMismatch,
            &["cannot decode a `u64`"],
        ),
    ];
    assert!(!errors.iter().any(Error::may_have_run));
    assert!(
        fails(
            peer.call(Rpc::<u64, u8>::new("echo").unchecked(), &1).wait(),
            ErrorKind::TypeMismatch,
            &["`u8`"]
        )
        .may_have_run()
    );
    assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1);
}

fn a_handler_that_fails_in_any_way_fails_only_its_call(backend: Backend) {
    let rpc = Rpc::<(), ()>::new;
    let server = Server::new(&backend);
    let pool = server.thread_pool("pool", 1).unwrap();
    server.handle(rpc("panicked: inline"), |()| panic!("inline")).unwrap();
    server
        .handle_async(rpc("panicked: async"), async |request, ()| {
            request.sleep(ms(1)).await.map(|()| panic!("async"))
        })
        .unwrap();
    server.handle_on(&pool, rpc("panicked: on pool"), |_, ()| panic!("on {}", "pool")).unwrap();
    server.handle_deferred(rpc("handler panicked"), |_, (), _responder| panic!()).unwrap();
    server
        .handle_deferred(rpc("dropped its responder"), |_, (), responder| drop(responder))
        .unwrap();
    server
        .handle_on(&pool, rpc("failed: disk\\u{1b} full"), |_, ()| {
            Err(Error::handler("disk\x1b full"))
        })
        .unwrap();
    let (_engine, peer) = server.client();
    for cause in [
        "panicked: inline",
        "panicked: async",
        "panicked: on pool",
        "handler panicked",
        "dropped its responder",
        "failed: disk\\u{1b} full",
    ] {
        let error = fails(peer.call(rpc(cause), &()).wait(), ErrorKind::Handler, &[]);
        assert!(error.to_string().ends_with(cause) && error.may_have_run(), "{error}");
        assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1);
    }
}

fn a_value_over_either_sides_limit_is_refused(backend: Backend) {
    const RESIZE: Rpc<(Bytes, usize), Bytes> = Rpc::new("resize");
    let limited = |bytes| Config::default().max_value_bytes(bytes);
    let server = Server::with(&backend, limited(200_000));
    server.handle(RESIZE, |(_, len)| vec![0; len].into()).unwrap();
    for (limit, sent, returned, whose) in [
        (300_000, 250_000, 0, "peer's"),
        (100_000, 150_000, 0, "sender's"),
        (300_000, 0, 250_000, "sender's"),
        (100_000, 0, 150_000, "receiver's"),
    ] {
        let (_engine, peer) = server.client_with(limited(limit));
        let result = peer.call(RESIZE, &(vec![0; sent].into(), returned)).wait();
        assert_eq!(
            fails(result, ErrorKind::TooLarge, &[whose, "max_value_bytes"]).may_have_run(),
            returned > 0
        );
        assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1);
    }
}

fn random_messages_from_an_admitted_peer_cost_only_its_connection(backend: Backend) {
    let server = Server::new(&backend);
    let (gate, (_engine, peer)) = (Gate::on(&server), server.client());
    let address = server.address().unwrap().parse().unwrap();
    let mut settings = Settings::default();
    settings.hello = [1u64 << 20; 2].map(u64::to_le_bytes).concat();
    let (mut vandal, mut events) = (Endpoint::new(&address, settings).unwrap(), Events::new());
    let mut random = fastrand::Rng::with_seed(1);
    let fnv = |name: &str| {
        name.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        })
    };
    for _ in 0..100 {
        let link = vandal.connect(&address, Time::now()).unwrap();
        eventually(|| {
            let mut message = vec![
                [1, 1, 1, 1, 4, random.u8(..8)][random.usize(..6)],
                random.u8(..8),
                0,
                0,
                random.u8(..4),
                0,
                0,
                0,
            ];
            message.extend(fnv(["echo", "gated"][random.usize(..2)]).to_le_bytes());
            message.extend([0; 8]);
            message.extend(
                std::iter::repeat_with(|| random.u8(..))
                    .take([16, 16, 16, 3, 70][message[4] as usize]),
            );
            let _ = vandal.send(link, &[&message]);
            vandal.poll(Time::now(), &mut events);
            events.iter().any(|event| matches!(event, Event::Closed(..)))
        });
        gate.open();
        assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1);
    }
}

#[test]
fn malformed_addresses_and_settings_are_refused() {
    fails(Engine::listen("tpc://host"), ErrorKind::InvalidAddress, &["\"tpc\" is not a transport"]);
    fails(
        Engine::new("sm").unwrap().peer("tcp://127.0.0.1"),
        ErrorKind::InvalidAddress,
        &["no port"],
    );
    fails(
        Engine::new_with("sm", Config::default().window_bytes(1)),
        ErrorKind::InvalidConfig,
        &["`window_bytes`"],
    );
    let taken = Engine::listen("tcp://127.0.0.1").unwrap();
    fails(
        Engine::listen(taken.address().unwrap()),
        ErrorKind::AddressInUse,
        &[taken.address().unwrap()],
    );
}

#[test]
fn bytes_that_are_not_caloris_cost_only_their_connection() {
    let server = Server::new(&Backend::real("tcp://127.0.0.1").unwrap());
    let (_engine, peer) = server.client();
    let preamble = b"caloris\0\x01\0\x01\0";
    let connect = || TcpStream::connect(&server.address().unwrap()["tcp://".len()..]).unwrap();
    let mut half_a_greeting = connect();
    half_a_greeting.write_all(&preamble[..5]).unwrap();
    for garbage in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        b"caloris\0\x09\0\x09\0",
        &[preamble, &[0xff; 4][..]].concat(),
        &[preamble, &[3, 0, 0, 0][..]].concat(),
    ] {
        let (mut stranger, mut answer) = (connect(), Vec::new());
        stranger.write_all(garbage).unwrap();
        stranger.read_to_end(&mut answer).unwrap();
        assert_eq!(answer, preamble, "it is told the versions and dropped");
        assert_eq!(peer.call(ECHO, &1).wait().unwrap(), 1);
    }
}

#[test]
fn a_server_that_is_not_caloris_is_named_as_such() {
    for (answer, says) in [
        (&b"HTTP/1.1 400\r\n"[..], "began with \"HTTP/1.1 400\\r\\n\""),
        (b"caloris\0\x09\0\x08\0", "versions 8 to 9, and this side 1 to 1"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = Engine::new("tcp")
            .unwrap()
            .peer(&format!("tcp://{}", listener.local_addr().unwrap()))
            .unwrap();
        let (call, (mut stream, _)) =
            (peer.call(ECHO, &1).start().unwrap(), listener.accept().unwrap());
        stream.write_all(answer).unwrap();
        fails(call.wait(), ErrorKind::Protocol, &[says, "did not run"]);
    }
}
