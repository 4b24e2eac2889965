//! A server in a process of its own is stopped, killed and restarted.

#[macro_use]
#[path = "../../../fabric/tests/support/backends.rs"]
mod backends;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use backends::Backend;
use caloris::builtin::PING;
use caloris::{Config, Engine, ErrorKind, Peer};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

on_real_backends!(
    calls_without_a_deadline_fail_when_their_server_is_killed,
    the_next_call_after_a_kill_and_a_restart_works,
    a_server_that_is_only_busy_is_not_counted_lost,
);

/// It is killed when dropped.
struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(address: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_caloris"));
        let mut process = command.args(["serve", address]).stdout(Stdio::piped()).spawn().unwrap();
        let address =
            BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address }
    }

    fn connect(&self, silence: Duration) -> (Engine, Peer) {
        let engine =
            Engine::new_with(&self.address, Config::default().silence_timeout(silence)).unwrap();
        let peer = engine.peer(&self.address).unwrap();
        assert_eq!(peer.call(PING, &1).wait().unwrap(), 1);
        (engine, peer)
    }

    fn stop(&self) {
        kill_process(Pid::from_child(&self.process), Signal::STOP).unwrap();
        waitpid(Some(Pid::from_child(&self.process)), WaitOptions::UNTRACED).unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        // That provider leaves its file behind.
        if let Some(name) = self.address.strip_prefix("ofi+shm://") {
            let _ = std::fs::remove_file(format!("/dev/shm/{name}"));
        }
    }
}

fn calls_without_a_deadline_fail_when_their_server_is_killed(backend: Backend) {
    let server = Server::start(&backend.address);
    let (_engine, peer) = server.connect(Duration::from_secs(2));
    server.stop();
    let calls: Vec<_> =
        (0..10).map(|value| peer.call(PING, &value).timeout(None).start().unwrap()).collect();
    drop(server);
    assert!(calls.into_iter().all(|call| call.wait().unwrap_err().kind() == ErrorKind::PeerLost));
}

fn the_next_call_after_a_kill_and_a_restart_works(backend: Backend) {
    let mut server = Server::start(&backend.address);
    let (engine, mut peer) = server.connect(Duration::from_secs(10));
    for round in 0..2 {
        drop(server);
        // libfabric tells of no death, so caloris doubts a peer only after 50 ms of silence.
        std::thread::sleep(Duration::from_millis(50));
        if backend.address.starts_with("ofi+udp") {
            // That provider crashes on its predecessor's packets.
            server = Server::start(&backend.address);
            peer = engine.peer(&server.address).unwrap();
        } else {
            server = Server::start(&peer.to_string());
        }
        assert_eq!(peer.call(PING, &round).wait().unwrap(), round);
    }
}

fn a_server_that_is_only_busy_is_not_counted_lost(backend: Backend) {
    let server = Server::start(&backend.address);
    let (engine, peer) = server.connect(Duration::from_secs(30));
    server.stop();
    let call = peer.call(PING, &2).start().unwrap();
    engine.block_on(engine.sleep(Duration::from_millis(1300))).unwrap().unwrap();
    kill_process(Pid::from_child(&server.process), Signal::CONT).unwrap();
    assert_eq!(call.wait().unwrap(), 2);
}
