//! Starting puppets, signalling them, and looking at them through `/proc`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use caloris::{Config, Engine, Peer};
use caloris_faults::service::{STATE, State};
use caloris_faults::{Handicap, Role, Script, connect, eventually, ms};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::backends::{Backend, skip};

/// It is killed when dropped.
pub struct Puppet {
    process: Child,
    output: BufReader<ChildStdout>,
    pub address: String,
}

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub resident_bytes: usize,
    pub descriptors: usize,
    pub mappings: usize,
}

/// Settings under which a dead peer on libfabric is noticed soon.
pub fn watchful() -> Config {
    Config::default().silence_timeout(ms(1500))
}

pub fn count(backend: &Backend, full: usize, on_libfabric: usize) -> usize {
    let is_cut =
        backend.address.starts_with("ofi+") && std::env::var_os("CALORIS_FULL_COUNTS").is_none();
    if is_cut { on_libfabric } else { full }
}

pub fn is_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        skip("it needs root");
    }
    is_root
}

pub fn state(server: &Peer) -> State {
    server.call(STATE, &()).wait().unwrap()
}

impl Puppet {
    pub fn start(role: Role, address: &str, config: Config, handicaps: &[Handicap]) -> Self {
        Self::start_with(
            Script { role, address: address.into(), config, handicaps: handicaps.into() },
            &[],
        )
    }

    pub fn start_with(script: Script, environment: &[(&str, &str)]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_puppet"));
        command.arg(serde_json::to_string(&script).unwrap()).envs(environment.iter().copied());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let mut puppet = Self { process, output, address: script.address };
        if matches!(script.role, Role::Serve | Role::Daemon) {
            puppet.address = puppet.line();
        }
        puppet
    }

    pub fn server(address: &str, config: Config) -> Self {
        Self::start(Role::Serve, address, config, &[])
    }

    /// A client of this server, which has said that it is ready.
    pub fn client(&self, role: Role) -> Self {
        let mut client = Self::start(role, &self.address, Config::default(), &[]);
        client.line();
        client
    }

    pub fn connect(&self) -> (Engine, Peer) {
        connect(&self.address, Config::default())
    }

    pub fn line(&mut self) -> String {
        (&mut self.output).lines().next().expect("the puppet has failed").unwrap()
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    pub fn stop(&self) {
        kill_process(Pid::from_child(&self.process), Signal::STOP).unwrap();
        waitpid(Some(Pid::from_child(&self.process)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    #[track_caller]
    pub fn succeeds(mut self) {
        drop(self.process.stdin.take());
        eventually("the puppet ends", || self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success());
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{file}", self.process.id())).unwrap()
    }

    fn field(&self, file: &str, index: usize) -> usize {
        self.read(file).split_whitespace().nth(index).unwrap().parse().unwrap()
    }

    pub fn footprint(&self) -> Footprint {
        Footprint {
            resident_bytes: self.field("statm", 1) * rustix::param::page_size(),
            descriptors: std::fs::read_dir(format!("/proc/{}/fd", self.process.id()))
                .unwrap()
                .count(),
            mappings: self.read("maps").lines().count(),
        }
    }

    /// Whether it is asleep at nearly every one of many looks, which a process that spins never is.
    pub fn mostly_sleeps(&self) -> bool {
        let is_asleep = |_: &u32| {
            std::thread::sleep(ms(2));
            self.read("stat").contains(") S ")
        };
        (0..100).filter(is_asleep).count() > 80
    }

    /// Waits until it sleeps without being woken.
    #[track_caller]
    pub fn goes_idle(&self) {
        let switches = || {
            self.read("status")
                .lines()
                .filter(|line| line.contains("ctxt_switches"))
                .collect::<String>()
        };
        eventually("it goes idle", || {
            let before = switches();
            self.mostly_sleeps() && switches() == before
        });
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        // That provider leaves its file behind.
        if let Some(name) = self.address.strip_prefix("ofi+shm://") {
            let _ = std::fs::remove_file(format!("/dev/shm/{name}"));
        }
    }
}
