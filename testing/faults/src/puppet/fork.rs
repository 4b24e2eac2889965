//! Forking with an engine, a connection, an exposure and a call in flight.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use caloris::{Config, Engine, ErrorKind, Result, WaitStrategy};
use caloris_faults::service::*;
use caloris_faults::{connect, eventually, fails, ms, pattern};
use rustix::process::{Pid, WaitOptions};

use crate::clients::check_transfers;

/// Runs `child` in a forked child, which gets its own copy of `things`. Returns what it answers.
fn forked<T>(things: T, child: impl FnOnce(T) -> bool) -> (T, bool) {
    let mut status = 1;
    // SAFETY: the child has only this thread, and leaves by `_exit`.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            let answer = catch_unwind(AssertUnwindSafe(|| child(things))).unwrap_or(false);
            libc::_exit((!answer).into());
        }
        assert_eq!(libc::waitpid(pid, &mut status, 0), pid);
    }
    (things, status == 0)
}

fn in_child<T>(things: T, child: impl FnOnce(T)) -> T {
    let (things, has_passed) = forked(things, |things| {
        child(things);
        true
    });
    assert!(has_passed, "the child failed");
    things
}

/// A spinning driver nearly always holds its engine's lock, which a child would wait for for ever.
fn check_a_held_lock() {
    let config = Config::default().wait_strategy(WaitStrategy::Spin).progress_thread(true);
    let engine = Engine::listen_with("tcp://127.0.0.1", config).unwrap();
    let is_refused = || {
        std::panic::set_hook(Box::new(|_| {}));
        let panic = catch_unwind(AssertUnwindSafe(|| engine.in_flight())).err();
        panic
            .is_some_and(|panic| panic.downcast_ref::<&str>().is_some_and(|it| it.contains("fork")))
    };
    eventually("a child meets the lock", || forked((), |()| is_refused()).1);
}

/// A child that another thread starts holds a copy of the listener until it reaches `exec`.
fn check_a_restart_beside_a_slow_child(address: &str, config: &Config) {
    let engine = Engine::listen_with(address, config.clone()).unwrap();
    register(&engine).unwrap();
    let address = engine.address().unwrap().to_owned();
    let _client = connect(&address, config.clone());
    // SAFETY: the child only sleeps and leaves.
    let child = unsafe {
        let pid = libc::fork();
        if pid == 0 {
            std::thread::sleep(ms(300));
            libc::_exit(0);
        }
        pid
    };
    engine.shutdown().wait().unwrap();
    Engine::listen(&address).unwrap();
    rustix::process::waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap();
}

/// The inodes of the TCP sockets that listen on this host.
fn listening_sockets() -> Vec<String> {
    let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[3] == "0A").map(|row| format!("socket:[{}]", row[9])).collect()
}

pub fn run(address: &str, config: Config) {
    check_a_restart_beside_a_slow_child(address, &config);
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
    assert!(!listening_sockets().iter().any(|socket| listing.contains(socket)), "{listing}");
    assert!(
        address.starts_with("ofi+") || !["socket:", "anon_inode"].into_iter().any(is_inherited),
        "{listing}"
    );

    let (home, engine, server, _exposed, call) = things;
    server.call(OPEN, &()).wait().unwrap();
    call.wait().unwrap();
    check_transfers(&engine, &server);
    connect(home.address().unwrap(), Config::default());
    check_a_held_lock();
}
