//! The storage daemon and its client, as real processes.

#[macro_use]
extern crate caloris_testing;

#[path = "../src/bin/store/service.rs"]
mod service;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use caloris::{Engine, Provider, RemoteStream, Request, Result};
use caloris_testing::backends::{self, Backend};
use rustix::fs::{CWD, Mode, XattrFlags, getxattr, mkfifoat, setxattr};
use rustix::process::{Pid, Signal, kill_process};
use service::{Outcome, Store, StoreError};
use tempfile::TempDir;

// Not on `rxd`: each command is a new client, and that is deaf to one that gets an earlier one's port.
on_backend!(sm, real("sm"), objects_of_any_size_are_put_copied_and_got);
on_backend!(tcp, real("tcp://127.0.0.1"), objects_of_any_size_are_put_copied_and_got);
on_backend!(ofi_tcp, libfabric("ofi+tcp://127.0.0.1"), objects_of_any_size_are_put_copied_and_got);
on_backend!(ofi_shm, libfabric("ofi+shm"), objects_of_any_size_are_put_copied_and_got);
on_backend!(yours, from_environment(), objects_of_any_size_are_put_copied_and_got);

const STORE: &str = env!("CARGO_BIN_EXE_store");

/// It is killed when dropped.
struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Server {
    _process: Process,
    address: String,
    /// What to put before a client's command.
    client_prefix: Vec<String>,
    home: PathBuf,
}

fn command(prefix: &[impl AsRef<str>]) -> Command {
    let mut words = prefix.iter().map(AsRef::as_ref).chain([STORE]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

impl Server {
    fn start(home: &TempDir, address: &str) -> Self {
        Self::start_with(&[], home.path(), address, &[])
    }

    fn start_with(prefix: &[&str], home: &Path, address: &str, options: &[&str]) -> Self {
        let mut command = command(prefix);
        command
            .args(["serve", address, "--dir", "data"])
            .args(options)
            .current_dir(home)
            .stdout(Stdio::piped());
        let mut process = Process(command.spawn().unwrap());
        let address =
            BufReader::new(process.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { _process: process, address, client_prefix: Vec::new(), home: home.into() }
    }

    fn client(&self, verb: &str, arguments: &[&str]) -> Command {
        let mut command = command(&self.client_prefix);
        command.args([verb, &self.address]).args(arguments).current_dir(&self.home);
        command
    }

    /// Its stdout, or its stderr if it exits with 1.
    fn run(&self, verb: &str, arguments: &[&str]) -> Result<String, String> {
        let output = self.client(verb, arguments).output().unwrap();
        match output.status.code() {
            Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
            Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
            _ => panic!("{output:?}"),
        }
    }

    fn put(&self, key: &str, bytes: &[u8]) -> Result<String, String> {
        fs::write(self.home.join("in"), bytes).unwrap();
        self.run("put", &[key, "in"])
    }

    fn get(&self, key: &str) -> Result<Vec<u8>, String> {
        self.run("get", &[key, "out"]).map(|_| fs::read(self.home.join("out")).unwrap())
    }

    fn incoming(&self) -> Vec<u64> {
        fs::read_dir(self.home.join("data/incoming"))
            .unwrap()
            .filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len()))
            .collect()
    }

    /// A `put` whose input never ends, of which the server has written a part.
    fn put_half_way(&self, key: &str) -> Process {
        let mut client = Process(
            self.client("put", &[key, "/dev/stdin"])
                .stdin(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        client.0.stdin.as_mut().unwrap().write_all(&noise(5 << 20)).unwrap();
        eventually(|| self.incoming().iter().any(|len| *len > 1 << 20));
        client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // That provider leaves its file behind.
        if let Some(name) = self.address.strip_prefix("ofi+shm://") {
            let _ = fs::remove_file(format!("/dev/shm/{name}"));
        }
    }
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

fn eventually(holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn home() -> TempDir {
    tempfile::tempdir().unwrap()
}

fn is_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        backends::skip("this test needs root");
    }
    is_root
}

fn objects_of_any_size_are_put_copied_and_got(backend: Backend) {
    let homes = [home(), home()];
    let [one, other] = homes.each_ref().map(|home| Server::start(home, &backend.address));
    for len in [0, 5_000_001] {
        one.put("key", &noise(len)).unwrap();
        one.run("copy", &[&other.address, "key"]).unwrap();
        assert!(other.get("key").unwrap() == noise(len));
    }
}

#[test]
fn a_key_is_only_text() {
    let home = home();
    let server = Server::start(&home, "sm");
    let mut keys =
        ["", "..", "../../escape", "/etc/passwd", "a b", "a/b", "données/数据", &"k".repeat(1024)]
            .map(str::to_owned);
    keys.sort();
    keys.iter().for_each(|key| drop(server.put(key, key.as_bytes()).unwrap()));
    assert!(keys.iter().all(|key| server.get(key).unwrap() == key.as_bytes()));
    assert_eq!(server.run("list", &[]).unwrap(), keys.join("\n") + "\n");
    assert_eq!(fs::read_dir(home.path().join("data/objects")).unwrap().count(), keys.len());
    server.run("remove", &[".."]).unwrap();
    for failed in [
        server.run("remove", &[".."]),
        server.run("get", &["..", "missing"]),
        server.run("copy", &[&server.address, ".."]),
    ] {
        assert!(failed.unwrap_err().contains("there is no object with the key \"..\""));
    }
    assert!(server.put(&"k".repeat(1025), b"").unwrap_err().contains("at most 1024 bytes"));
    assert!(!home.path().join("missing").exists());
}

#[test]
fn a_kill_keeps_what_was_acknowledged_and_leaves_no_litter() {
    let home = home();
    let server = Server::start(&home, "sm");
    server.put("key", b"old").unwrap();
    drop(server.put_half_way("key"));
    eventually(|| server.incoming().is_empty());
    let _cut_off = server.put_half_way("key");
    drop(server);
    let server = Server::start(&home, "sm");
    assert_eq!((server.get("key").unwrap(), server.incoming()), (b"old".to_vec(), vec![]));
}

#[test]
fn a_get_that_fails_leaves_the_old_file() {
    let home = home();
    let server = Server::start(&home, "sm");
    server.put("key", &noise(3 << 20)).unwrap();
    fs::write(home.path().join("out"), "old").unwrap();
    let small_files = ["sh", "-c", "trap '' XFSZ; ulimit -f 100000; exec \"$@\"", "sh"];
    fs::File::options()
        .write(true)
        .open(
            fs::read_dir(home.path().join("data/objects")).unwrap().next().unwrap().unwrap().path(),
        )
        .unwrap()
        .set_len(120 << 20)
        .unwrap();
    let output = command(&small_files)
        .args(["get", &server.address, "key", "out"])
        .current_dir(&home)
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("writing the stream: File too large"),
        "{output:?}"
    );
    assert_eq!(
        (fs::read(home.path().join("out")).unwrap(), fs::read_dir(&home).unwrap().count()),
        (b"old".to_vec(), 3)
    );
}

#[test]
fn a_get_keeps_the_mode_the_acl_and_the_owner_of_its_target() {
    let home = home();
    let (server, out) = (Server::start(&home, "sm"), home.path().join("out"));
    server.put("key", b"new").unwrap();
    fs::write(&out, "old").unwrap();
    for mode in [0o600, 0o777, 0o444] {
        fs::set_permissions(&out, fs::Permissions::from_mode(mode)).unwrap();
        assert_eq!(server.get("key").unwrap(), b"new");
        assert_eq!(out.metadata().unwrap().mode() & 0o7777, mode);
    }

    // The owner and user 7 may read and write, and nobody else, though the mode shows 660.
    const ACL: &str = "system.posix_acl_access";
    let entries = [(1, 6, !0), (2, 6, 7), (4, 0, !0), (16, 6, !0), (32, 0, !0)];
    let words = entries.into_iter().flat_map(|(tag, access, id)| [tag | access << 16, id]);
    let acl: Vec<u8> = [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
    if setxattr(&out, ACL, &acl, XattrFlags::empty()).is_ok() {
        server.get("key").unwrap();
        let mut kept = vec![0; acl.len()];
        getxattr(&out, ACL, &mut kept[..]).unwrap();
        assert_eq!(kept, acl);
    }

    if is_root() {
        chown(&out, Some(7), Some(8)).unwrap();
        server.get("key").unwrap();
        assert_eq!(out.metadata().map(|out| (out.uid(), out.gid())).unwrap(), (7, 8));
    }
}

#[test]
fn a_get_writes_through_symbolic_links() {
    let home = home();
    let (server, path) = (Server::start(&home, "sm"), |name| home.path().join(name));
    server.put("key", b"new").unwrap();
    fs::create_dir(path("folder")).unwrap();
    symlink("folder/link", path("out")).unwrap();
    symlink("target", path("folder/link")).unwrap();
    // First there is no target, and then there is.
    for _ in 0..2 {
        server.get("key").unwrap();
        assert!(path("out").is_symlink() && path("folder/link").is_symlink());
        assert_eq!(fs::read(path("folder/target")).unwrap(), b"new");
        fs::write(path("folder/target"), "older").unwrap();
    }
    symlink("loop", path("loop")).unwrap();
    assert!(server.run("get", &["key", "loop"]).unwrap_err().contains("symbolic links"));

    assert_eq!(server.run("get", &["key", "/dev/stdout"]).unwrap(), "new");
}

/// A server that never finishes a `get`, or a `put` of `stall`. Its answers hold control characters.
struct Mock(std::sync::mpsc::Sender<()>);

const CONTROLS: &str = "a\x1b[2J\u{9b}\u{202e}\nb";

impl Store for Mock {
    async fn put(&self, _: Request, key: String, _: RemoteStream) -> Result<Outcome<()>> {
        if key == "stall" {
            return std::future::pending().await;
        }
        Ok(Err(StoreError::Transfer(CONTROLS.into())))
    }

    async fn get(&self, _: Request, _: String, _: RemoteStream) -> Result<Outcome<()>> {
        self.0.send(()).unwrap();
        std::future::pending().await
    }

    fn size(&self, _: String) -> Result<Outcome<u64>> {
        Ok(Ok(1))
    }

    fn list(&self) -> Result<Outcome<Vec<String>>> {
        Ok(Ok(vec![CONTROLS.into()]))
    }

    fn remove(&self, _: String) -> Result<Outcome<()>> {
        Ok(Err(StoreError::Disk(CONTROLS.into())))
    }

    fn send(&self, _: Request, key: String, _: String, _: Duration) -> Result<Outcome<()>> {
        self.remove(key)
    }
}

impl Mock {
    /// The channel tells when a `get` has begun.
    fn start() -> (Engine, std::sync::mpsc::Receiver<()>) {
        let engine = Engine::listen("tcp://127.0.0.1").unwrap();
        let (pool, (sender, gets)) =
            (engine.thread_pool("all", 1).unwrap(), std::sync::mpsc::channel());
        std::sync::Arc::new(Self(sender)).register(&engine, Provider(0), &pool, &pool).unwrap();
        engine.start_progress_thread().unwrap();
        (engine, gets)
    }
}

#[test]
fn a_get_that_is_interrupted_leaves_only_the_old_file() {
    let (home, (engine, gets)) = (home(), Mock::start());
    let out = home.path().join("out");
    fs::write(&out, "old").unwrap();
    for signal in [Signal::INT, Signal::TERM] {
        let mut get = Command::new(STORE);
        get.args(["get", engine.address().unwrap(), "key"]).arg(&out);
        let mut client = Process(get.spawn().unwrap());
        gets.recv_timeout(Duration::from_secs(60)).unwrap();
        kill_process(Pid::from_child(&client.0), signal).unwrap();
        assert_eq!(client.0.wait().unwrap().signal(), Some(signal.as_raw()));
        assert_eq!(fs::read(&out).unwrap(), b"old");
        assert_eq!(fs::read_dir(&home).unwrap().count(), 1);
    }
}

#[test]
fn the_timeout_flag_is_the_streams_own_timeout() {
    let (engine, _) = Mock::start();
    let put = ["put", engine.address().unwrap(), "stall", "/dev/null", "--timeout", "50ms"];
    let output = Command::new(STORE).args(put).output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.contains("the stream made no progress for 50ms"), "{error}");
}

#[test]
fn a_servers_text_is_escaped() {
    let (engine, _) = Mock::start();
    let address = engine.address().unwrap();
    for arguments in [
        &["list", address][..],
        &["put", address, "key", "/dev/null"],
        &["remove", address, "key"],
        &["copy", address, address, "key"],
    ] {
        let output = Command::new(STORE).args(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.ends_with("a\\u{1b}[2J\\u{9b}\\u{202e}\\nb\n"), "{text:?}");
    }
}

#[test]
fn stray_and_damaged_files_are_not_objects() {
    let home = home();
    let (server, objects) = (Server::start(&home, "sm"), home.path().join("data/objects"));
    server.put("key", b"bytes").unwrap();
    let object = fs::read_dir(&objects).unwrap().next().unwrap().unwrap().path();
    server.put("other", b"").unwrap();
    // Some have a name that an object could have.
    let hash = |digit: &str| objects.join(digit.repeat(64));
    for copy in [object.with_extension("bak"), hash("0")] {
        fs::copy(&object, copy).unwrap();
    }
    for (path, bytes) in [
        (objects.join(".DS_Store"), &b"\0\0\0\x01Bud1"[..]),
        (objects.join("empty"), b""),
        (hash("1"), b"\x02\0\xff\xff"),
    ] {
        fs::write(path, bytes).unwrap();
    }
    [objects.join("lost+found"), hash("2")].iter().for_each(|path| fs::create_dir(path).unwrap());
    symlink("nowhere", hash("3")).unwrap();
    mkfifoat(CWD, hash("4"), Mode::RWXU).unwrap();
    assert_eq!(server.run("list", &[]).unwrap(), "key\nother\n");

    for truncated in [&b""[..], b"\x03", b"\x03\0ke"] {
        fs::write(&object, truncated).unwrap();
        assert_eq!(server.run("list", &[]).unwrap(), "other\n");
        assert!(server.get("key").unwrap_err().contains("is damaged"));
    }
    server.put("key", b"again").unwrap();
    assert_eq!(server.get("key").unwrap(), b"again");
}

#[test]
fn a_stopped_client_holds_up_nobody_even_with_two_buffers() {
    for transport in ["sm", "tcp://127.0.0.1"] {
        let home = home();
        fs::write(home.path().join("config"), r#"{"stall_timeout": "1h"}"#).unwrap();
        let server =
            Server::start_with(&[], home.path(), transport, &["--buffers=2", "--config=config"]);
        let stopped = server.put_half_way("stopped");
        kill_process(Pid::from_child(&stopped.0), Signal::STOP).unwrap();
        server.put("key", &noise(9 << 20)).unwrap();
        assert!(server.get("key").unwrap() == noise(9 << 20));
    }
}

#[test]
fn a_directory_of_this_format_opens_and_others_are_left_alone() {
    let (home, name) = (home(), "2c70e12b7a0646f92279f427c7b38e7334d8e5389cff167a1dc30e73f826b683");
    let data = home.path().join("data");
    fs::create_dir_all(data.join("objects")).unwrap();
    fs::write(data.join("objects").join(name), b"\x03\0keybytes").unwrap();
    let refusal = || {
        String::from_utf8(
            Command::new(STORE).args(["serve", "sm", "--dir"]).arg(&data).output().unwrap().stderr,
        )
        .unwrap()
    };
    assert!(refusal().contains("is not a store"));
    fs::write(data.join("FORMAT"), "caloris-store 2\n").unwrap();
    assert!(refusal().contains("its format is \"caloris-store 2\""));
    fs::write(data.join("FORMAT"), "caloris-store 1\n").unwrap();
    let server = Server::start(&home, "sm");
    assert_eq!(server.get("key").unwrap(), b"bytes");
    assert!(refusal().contains("another server uses it"));
}

#[test]
fn a_full_disk_is_a_typed_error_and_keeps_the_old_object() {
    if is_root() {
        let (home, script) =
            (home(), "mkdir data && mount -t tmpfs -o size=2m small data && exec \"$@\"");
        let server = Server::start_with(
            &["unshare", "--mount", "sh", "-c", script, "sh"],
            home.path(),
            "sm",
            &[],
        );
        server.put("key", b"old").unwrap();
        assert_eq!(
            server.put("key", &noise(3 << 20)).unwrap_err(),
            "store: the server's disk is full\n"
        );
        assert_eq!(server.get("key").unwrap(), b"old");
    }
}

/// Two network namespaces, joined only to each other.
struct Hosts([String; 2]);

impl Hosts {
    fn new() -> Self {
        let hosts = Self(["a", "b"].map(|name| format!("caloris-{}-{name}", std::process::id())));
        let ip = |words: String| {
            assert!(
                Command::new("ip").args(words.split(' ')).status().unwrap().success(),
                "{words}"
            )
        };
        hosts.0.iter().for_each(|host| ip(format!("netns add {host}")));
        ip(format!("link add eth0 netns {} type veth peer eth0 netns {}", hosts.0[0], hosts.0[1]));
        for (number, host) in (1..).zip(&hosts.0) {
            ip(format!("-n {host} address add 10.77.0.{number}/24 dev eth0"));
            ["lo", "eth0"].iter().for_each(|device| ip(format!("-n {host} link set {device} up")));
        }
        let is_up = |host: &String| {
            String::from_utf8(
                Command::new("ip").args(["-n", host, "link"]).output().unwrap().stdout,
            )
            .unwrap()
            .contains("state UP")
        };
        eventually(|| hosts.0.iter().all(is_up));
        hosts
    }

    fn enter(&self, host: usize) -> [&str; 4] {
        ["ip", "netns", "exec", &self.0[host]]
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|host| drop(Command::new("ip").args(["netns", "delete", host]).status()));
    }
}

#[test]
fn the_address_of_a_wildcard_listener_works_from_another_host() {
    if !is_root() || Backend::libfabric("ofi+tcp://127.0.0.1").is_none() {
        return;
    }
    let hosts = Hosts::new();
    for wildcard in
        ["tcp", "tcp://[::]", "sm#tcp://0.0.0.0:7000", "ofi+tcp", "ofi+tcp://0.0.0.0:7001"]
    {
        let homes = [home(), home()];
        let [mut one, mut other] = [0, 1]
            .map(|host| Server::start_with(&hosts.enter(host), homes[host].path(), wildcard, &[]));
        assert!(one.address.contains("://10.77.0.1:"), "{}", one.address);
        (one.client_prefix, other.client_prefix) =
            (hosts.enter(1).map(Into::into).into(), hosts.enter(0).map(Into::into).into());
        one.put("key", &noise(3 << 20)).unwrap();
        one.run("copy", &[&other.address, "key"]).unwrap();
        assert!(other.get("key").unwrap() == noise(3 << 20), "{wildcard}");
    }
}

#[test]
fn a_recorded_directory_opens_whole_and_is_what_a_server_writes() {
    let recorded = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recorded-store");
    let (old, new) = (home(), home());
    assert!(
        Command::new("cp")
            .arg("-r")
            .arg(&recorded)
            .arg(old.path().join("data"))
            .status()
            .unwrap()
            .success()
    );
    let [reader, writer] = [&old, &new].map(|home| Server::start(home, "sm"));
    assert_eq!(reader.run("list", &[]).unwrap(), "\na/../é\\n\ngreeting\n");
    for (key, bytes) in
        [("greeting", b"hello\n".to_vec()), ("a/../é\n", (0..=255).collect()), ("", Vec::new())]
    {
        assert_eq!(reader.get(key).unwrap(), bytes);
        writer.put(key, &bytes).unwrap();
    }
    let objects = fs::read_dir(recorded.join("objects"))
        .unwrap()
        .map(|entry| Path::new("objects").join(entry.unwrap().file_name()));
    for file in objects.chain(["FORMAT".into()]) {
        assert_eq!(
            fs::read(new.path().join("data").join(&file)).unwrap(),
            fs::read(recorded.join(file)).unwrap()
        );
    }
}
