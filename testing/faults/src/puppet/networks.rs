//! Networks that fail or are unusual. All engines live in a namespace of this process's own.

use std::process::Command;
use std::sync::mpsc;

use caloris::{Config, Engine, ErrorKind, Peer};
use caloris_faults::service::*;
use caloris_faults::{connect, eventually, fails, ms};

use crate::clients::check_transfers;

fn run(program: &str, arguments: &str) {
    assert!(Command::new(program).args(arguments.split(' ')).status().unwrap().success());
}

/// Moves this thread to a network, and a table of mounts, of its own.
fn isolate() {
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET | libc::CLONE_NEWNS) }, 0);
    run("mount", "--make-rprivate /");
    run("ip", "link set lo up");
}

fn drop_all_packets() {
    run(
        "nft",
        "add table inet cut ; add chain inet cut in { type filter hook input priority 0 ; policy drop ; }",
    );
}

pub fn cut_the_link(address: &str, config: Config) {
    isolate();
    let home = Engine::listen_with(address, config.clone().progress_thread(true)).unwrap();
    register(&home).unwrap();
    let [(engine, busy), (_quiet_engine, quiet)] =
        [(); 2].map(|()| connect(home.address().unwrap(), config.clone()));
    let sent_before = quiet.call(GATED, &1).timeout(None).start().unwrap();
    eventually("the call arrives", || quiet.call(STATE, &()).wait().unwrap().waiting == 1);
    std::thread::sleep(ms(100));
    assert_eq!(busy.call(ECHO, &1).wait().unwrap(), 1);

    drop_all_packets();
    let sent_after = busy.call(ECHO, &1).timeout(None).start().unwrap();
    fails(busy.call(ECHO, &1).timeout(ms(100)).wait(), ErrorKind::TimedOut, "");
    std::thread::scope(|scope| {
        for call in [sent_before, sent_after] {
            scope.spawn(|| fails(call.wait(), ErrorKind::PeerLost, ""));
        }
    });
    eventually("the server notices too", || home.statistics().usage.connections < 2);

    run("nft", "delete table inet cut");
    eventually("calls work again", || busy.call(ECHO, &1).timeout(ms(500)).wait().is_ok());
    check_transfers(&engine, &busy);
}

/// One reply is sent by the driver, and one by another thread while the driver sleeps.
pub fn vanish_before_the_reply(address: &str, config: &Config) {
    isolate();
    let (asked, requests) = mpsc::channel();
    let pairs = [(); 2].map(|()| {
        let home = Engine::listen_with(address, config.clone().progress_thread(true)).unwrap();
        let asked = asked.clone();
        home.handle(ECHO, |value| value).unwrap();
        home.handle_deferred(GATED, move |_, _, responder| asked.send(responder).unwrap()).unwrap();
        let (_, peer) = connect(home.address().unwrap(), Config::default());
        (home, peer.call(GATED, &1).start().unwrap(), requests.recv().unwrap())
    });
    std::thread::sleep(ms(600));
    drop_all_packets();
    let [(first, _call, by_driver), (second, _other_call, by_thread)] = pairs;
    first.spawn(async { by_driver.reply(&1) });
    by_thread.reply(&1);
    for home in [first, second] {
        eventually("the server lets go", || home.statistics().usage.connections == 0);
    }
}

fn serve(address: &str, config: &Config) -> Engine {
    let home = Engine::listen_with(address, config.clone().progress_thread(true)).unwrap();
    register(&home).unwrap();
    home
}

pub fn use_link_local_addresses() {
    isolate();
    run("ip", "link add ib0 type veth peer name ib1");
    for (interface, address) in [("ib0", "fe80::1/64"), ("ib1", "fe80::2/64")] {
        run("ip", &format!("link set {interface} addrgenmode none"));
        run("ip", &format!("address add {address} dev {interface} nodad"));
        run("ip", &format!("link set {interface} up"));
    }
    eventually("both run", || {
        ["tcp://ib0", "tcp://ib1"].iter().all(|it| Engine::listen(it).is_ok())
    });
    for typed in ["tcp://[fe80::1%ib0]:7000", "tcp://ib0:7000", "tcp://[fe80::1]:7000"] {
        let home = serve(typed, &Config::default());
        assert_eq!(home.address(), Some("tcp://[fe80::1%ib0]:7000"));
        // The far end of the cable, and a name that only the server has for it.
        for host in ["[fe80::1%ib0]", "[fe80::1%ib1]", "[fe80::1%eth9]", "ib0"] {
            let (engine, server) = connect(&format!("tcp://{host}:7000"), Config::default());
            check_transfers(&engine, &server);
        }
        home.shutdown().wait().unwrap();
    }
    let home = serve("tcp://[::]", &Config::default());
    assert!(home.address().unwrap().starts_with("tcp://[fe80::"));
    connect(home.address().unwrap(), Config::default());
    fails(Engine::listen("ofi+tcp://ib0"), ErrorKind::InvalidAddress, "link-local");
}

/// `address` has the host name `node`.
pub fn move_the_server(address: &str, config: &Config) {
    isolate();
    let hosts = std::env::temp_dir().join(format!("caloris-hosts-{}", std::process::id()));
    std::fs::write(&hosts, "").unwrap();
    run("mount", &format!("--bind {} /etc/hosts", hosts.display()));
    std::fs::remove_file(hosts).unwrap();
    let start_at = |last: u8| {
        run("ip", &format!("address add 127.0.1.{last}/32 dev lo"));
        std::fs::write("/etc/hosts", format!("127.0.1.{last} node\n")).unwrap();
        serve(address, config)
    };
    let mut home = start_at(1);
    let (engine, peer) = connect(address, config.clone());
    let twin = engine.peer(address).unwrap();
    let ways: [&dyn Fn(&Peer) -> bool; 4] = [
        &|peer| peer.call(ECHO, &1).wait().is_ok(),
        &|peer| {
            let mut calls = engine.call_set(1);
            (0..2).for_each(|key| calls.push(key, peer.call(ECHO, &1)));
            std::iter::from_fn(|| calls.wait_next().unwrap()).any(|(_, reply)| reply.is_ok())
        },
        &|peer| (0..2).any(|_| peer.call(ECHO, &1).start().is_ok_and(|call| call.wait().is_ok())),
        &|peer| {
            peer.resolve_again().is_ok() && engine.block_on(peer.call(ECHO, &1)).unwrap().is_ok()
        },
    ];
    for (last, reaches) in (2..).zip(ways) {
        home.shutdown().wait().unwrap();
        eventually("the client notices", || {
            engine.progress(ms(1)).unwrap();
            engine.statistics().usage.connections == 0
        });
        home = start_at(last);
        assert!(reaches(&peer), "at 127.0.1.{last}");
    }
    let beside = engine.peer(&format!("sm://nobody#{address}")).unwrap();
    std::fs::write("/etc/hosts", "").unwrap();
    assert!(peer.resolve_again().is_err() && beside.resolve_again().is_ok());
    for kept in [&peer, &beside] {
        assert_eq!(engine.block_on(kept.call(ECHO, &1)).unwrap().unwrap(), 1);
    }
    assert_eq!(peer, twin, "a peer can be the key of a map");
}
