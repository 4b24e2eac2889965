//! Forking with an engine, a connection, an exposure and a call in flight.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use caloris::{Config, Engine, ErrorKind, Result};
use caloris_faults::service::*;
use caloris_faults::{connect, fails, pattern};

use crate::clients::check_transfers;

/// Runs `child` in a forked child, which gets its own copy of `things`.
fn in_child<T>(things: T, child: impl FnOnce(T)) -> T {
    // SAFETY: the child has only this thread, and leaves by `_exit`.
    unsafe {
        let (pid, mut status) = (libc::fork(), 1);
        if pid == 0 {
            libc::_exit(catch_unwind(AssertUnwindSafe(|| child(things))).is_err().into());
        }
        assert_eq!((libc::waitpid(pid, &mut status, 0), status), (pid, 0), "the child failed");
    }
    things
}

pub fn run(address: &str, config: Config) {
    let home = Engine::listen_with(address, config.clone()).unwrap();
    register(&home).unwrap();
    let (engine, server) = connect(home.address().unwrap(), config);
    let mut buffer = engine.buffer(CHUNK).unwrap();
    buffer.copy_from_slice(&pattern(3, CHUNK));
    let exposed = engine.expose(buffer).unwrap();
    let order = Move { way: Way::Pull, remote: exposed.remote(), seed: 3, is_gated: true };
    let call = server.call(MOVE, &order).start().unwrap();

    let mut things = (home, engine, server, exposed, call);
    for _ in 0..20 {
        things = in_child(things, drop);
        things = in_child(things, |(home, engine, server, _exposed, call)| {
            let uses: [Result<()>; 8] = [
                server.call(ECHO, &1).wait().map(drop),
                call.wait(),
                engine.buffer(1).map(drop),
                engine.expose(vec![0u8]).map(drop).map_err(Into::into),
                engine.progress(Duration::ZERO).map(drop),
                home.handle(caloris::Rpc::<(), ()>::new("new"), drop),
                home.serve(),
                home.shutdown().wait(),
            ];
            uses.into_iter().for_each(|it| fails(it, ErrorKind::Forked, "after `fork`"));
        });
    }
    let listing = std::process::Command::new("ls").args(["-l", "/proc/self/fd"]).output().unwrap();
    let listing = String::from_utf8(listing.stdout).unwrap();
    let is_inherited = |kind| listing.contains(kind);
    assert!(!is_inherited("memfd"), "{listing}");
    assert!(
        address.starts_with("ofi+") || !["socket:", "anon_inode"].into_iter().any(is_inherited),
        "{listing}"
    );

    let (home, engine, server, _exposed, call) = things;
    server.call(OPEN, &()).wait().unwrap();
    call.wait().unwrap();
    check_transfers(&engine, &server);
    connect(home.address().unwrap(), Config::default());
}
