//! Doing without something that an engine needs, and getting it back.

use std::process::Command;

use caloris::{Config, Engine, ErrorKind};
use caloris_faults::service::*;
use caloris_faults::{Handicap, connect, eventually, fails, ms};
use rustix::process::Resource;

use crate::clients::check_transfers;
use crate::handicaps::{after_starting, become_nobody, limit};

fn run(program: &str, arguments: &str) {
    assert!(Command::new(program).args(arguments.split(' ')).status().unwrap().success());
}

/// Both engines live in a network namespace of this process's own.
pub fn cut_the_link(address: &str, config: Config) {
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    run("ip", "link set lo up");
    let home = Engine::listen_with(address, config.clone().progress_thread(true)).unwrap();
    register(&home).unwrap();
    let [(engine, busy), (_quiet_engine, quiet)] =
        [(); 2].map(|()| connect(home.address().unwrap(), config.clone()));
    let sent_before = quiet.call(GATED, &1).timeout(None).start().unwrap();
    eventually("the call arrives", || quiet.call(STATE, &()).wait().unwrap().waiting == 1);
    std::thread::sleep(ms(100));
    assert_eq!(busy.call(ECHO, &1).wait().unwrap(), 1);

    run(
        "nft",
        "add table inet cut ; add chain inet cut in { type filter hook input priority 0 ; policy drop ; }",
    );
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

pub fn descriptors(address: &str, config: Config) {
    let engine = Engine::new_with(address, config.greeting_timeout(ms(500))).unwrap();
    let server = engine.peer(address).unwrap();
    after_starting(&Handicap::SpareDescriptors(0));
    fails(server.call(ECHO, &1).wait(), ErrorKind::Exhausted, "ulimit -n");
    fails(engine.buffer(CHUNK), ErrorKind::Exhausted, "ulimit -n");
    fails(Engine::new(address), ErrorKind::Exhausted, "ulimit -n");
    limit(Resource::Nofile, None);
    eventually("calls work again", || server.call(ECHO, &1).wait().is_ok());
    check_transfers(&engine, &server);
}

pub fn locked_memory(address: &str, config: Config) {
    let (engine, server) = connect(address, config.pin(true));
    // Root may lock any amount.
    if rustix::process::geteuid().is_root() {
        become_nobody();
    }
    limit(Resource::Memlock, Some(3 * CHUNK as u64));
    let hog = engine.expose(vec![0u8; 2 * CHUNK]).unwrap();
    fails(engine.expose(vec![0u8; CHUNK]), ErrorKind::Exhausted, "ulimit -l");
    fails(
        server.call(GATED_BYTES, &(vec![0; CHUNK].into(), 0)).wait(),
        ErrorKind::Exhausted,
        "ulimit -l",
    );
    drop(hog);
    check_transfers(&engine, &server);
}

pub fn address_space(address: &str, config: Config) {
    let (engine, server) = connect(address, config);
    server.call(OPEN, &()).wait().unwrap();
    let large_reply = || {
        server
            .call(GATED_BYTES, &(caloris::Bytes::new(), 100 << 20))
            .wait()
            .map(|reply| reply.len())
    };
    after_starting(&Handicap::SpareAddressSpace(64 << 20));
    fails(engine.buffer(100 << 20), ErrorKind::Exhausted, "ulimit -v");
    fails(large_reply(), ErrorKind::Exhausted, "ulimit -v");
    check_transfers(&engine, &server);
    limit(Resource::As, None);
    assert_eq!(large_reply().unwrap(), 100 << 20);
}
