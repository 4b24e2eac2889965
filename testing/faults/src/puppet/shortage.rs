//! Doing without something that an engine needs, and getting it back.

use caloris::{Config, Engine, ErrorKind};
use caloris_faults::service::*;
use caloris_faults::{Handicap, connect, eventually, fails, ms};
use rustix::process::Resource;

use crate::clients::check_transfers;
use crate::handicaps::{after_starting, become_nobody, limit};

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
    limit(Resource::Memlock, Some(5 * CHUNK as u64 / 2));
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
