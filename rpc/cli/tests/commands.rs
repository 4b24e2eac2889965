//! Each command, as a real process.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use caloris::{Engine, Rpc};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

fn caloris(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_caloris"));
    command.args(arguments);
    command
}

/// What it printed, to stdout if it exits with 0 and to stderr otherwise.
#[track_caller]
fn run(status: i32, arguments: &[&str]) -> String {
    let output = caloris(arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    String::from_utf8(if status == 0 { output.stdout } else { output.stderr }).unwrap()
}

fn scratch(name: &str, contents: &[u8]) -> String {
    let path =
        PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-{name}", std::process::id()));
    std::fs::write(&path, contents).unwrap();
    path.to_str().unwrap().into()
}

struct Server(Child, String);

impl Server {
    fn start(arguments: &[&str]) -> Self {
        let mut child = caloris(&["serve"]).args(arguments).stdout(Stdio::piped()).spawn().unwrap();
        let address = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self(child, address)
    }

    fn status(&self, fields: &[&str]) -> String {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        status.lines().filter(|line| fields.iter().any(|field| line.contains(field))).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_server_is_pinged_inspected_and_shut_down() {
    for transport in ["na+sm", "tcp://lo"] {
        let file = scratch("address", b"stale");
        let mut server = Server::start(&[transport, "--address-file", &file, "--allow-shutdown"]);
        let address = std::fs::read_to_string(&file).unwrap();
        assert!(run(0, &["ping", &address, "--count", "5"]).contains("5 round trips: min "));
        let info: Value = serde_json::from_str(&run(0, &["info", &address, "--json"])).unwrap();
        assert!(
            info["statistics"]["rpcs"]
                .as_array()
                .unwrap()
                .iter()
                .any(|rpc| rpc["name"] == "caloris.ping" && rpc["count"] == 6)
        );
        assert!(run(0, &["info", &address]).contains("caloris.shutdown"));
        run(0, &["shutdown", &address]);
        assert!(server.0.wait().unwrap().success() && !std::fs::exists(&file).unwrap());
        assert!(run(1, &["ping", &address]).contains("cannot connect"));
    }
}

#[test]
fn a_server_has_one_thread_never_wakes_while_idle_and_stops_on_a_signal() {
    let threaded = scratch(
        "threaded",
        br#"{"progress_thread": true, "thread_pools": {"disk": {"threads": 2}}}"#,
    );
    for (signal, options, threads) in [
        (Signal::INT, &["sm"][..], 1),
        (Signal::TERM, &["tcp://127.0.0.1"], 1),
        (Signal::TERM, &["sm", "--config", &threaded], 4),
    ] {
        let mut server = Server::start(options);
        assert!(run(1, &["shutdown", &server.1]).contains("`allow_shutdown` is off"));
        assert_eq!(server.status(&["Threads"]), format!("Threads:\t{threads}"));
        let is_still = || {
            let before = server.status(&["State", "ctxt_switches"]);
            std::thread::sleep(Duration::from_millis(300));
            before.contains("sleeping") && before == server.status(&["State", "ctxt_switches"])
        };
        assert!((0..10).any(|_| is_still()));
        kill_process(Pid::from_child(&server.0), signal).unwrap();
        assert!(server.0.wait().unwrap().success());
    }
}

#[test]
fn config_checks_and_converts() {
    let margo = scratch(
        "margo",
        b"\xef\xbb\xbf{\r\n\"rpc_thread_count\": 2, \"handle_cache_size\": 9}\r\n",
    );
    assert!(run(1, &["config", &margo]).contains("--from-margo"));
    let output = caloris(&["config", "--from-margo", &margo]).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("handle_cache_size"));
    assert_eq!(
        run(0, &["config", &scratch("converted", &output.stdout)]).as_bytes(),
        output.stdout
    );
    assert!(run(1, &["config", &scratch("wide", b"\xff\xfe{\0}\0")]).contains("UTF-16"));
    assert!(run(1, &["config", "/no/such/file"]).contains("/no/such/file: No such file"));
}

#[test]
fn config_and_serve_warn_on_stderr_and_go_on() {
    let pools = r#""thread_pools": {"disk": {"threads": 1}, "disk": {"threads": 2}}"#;
    let text = format!(r#"{{"call_timeout": "5M", "progress_cpus": [5000], {pools}}}"#);
    let file = scratch("doubtful", text.as_bytes());
    let [checked, served] = [&["config", &file][..], &["serve", "nonsense", "--config", &file]]
        .map(|arguments| caloris(arguments).output().unwrap());
    for output in [&checked, &served] {
        let warnings = String::from_utf8_lossy(&output.stderr);
        for says in ["`call_timeout` is in months", "`thread_pools.disk`", "`progress_cpus`"] {
            assert!(warnings.contains(says), "{warnings}");
        }
    }
    let config: Value = serde_json::from_slice(&checked.stdout).unwrap();
    assert!(config["call_timeout"] == "5months" && config["thread_pools"]["disk"]["threads"] == 2);

    let empty = caloris(&["config", "--from-margo", &scratch("empty", b"")]).output().unwrap();
    assert!(empty.status.success() && empty.stderr.starts_with(b" WARN the settings are empty"));

    let sound = scratch("sound", br#"{"call_timeout": "5m", "key_file": "5M"}"#);
    assert_eq!(caloris(&["config", &sound]).output().unwrap().stderr, b"");
}

#[test]
fn config_converts_the_engine_that_is_picked() {
    // The second engine uses a pool of the first, and the comment is in Latin-1.
    let text = b"{'margo': [
        {'argobots': {'pools': [{'name': 'net'}], 'xstreams': [{'scheduler': {'pools': [0]}}]}},
        {'progress_pool': 'net'},
    ]} // caf\xe9";
    let file = scratch("bedrock", text);
    let convert = |status, more: &[&str]| {
        run(status, &[&["config", "--from-margo", &file][..], more].concat())
    };
    assert!(convert(1, &[]).contains("--engine"));
    assert!(convert(0, &["--engine", "0"]).contains(r#""progress_thread": false"#));
    assert!(convert(0, &["--engine", "1"]).contains(r#""progress_thread": true"#));
    assert!(convert(1, &["--engine", "2"]).contains("there is no engine 2"));
    assert!(run(2, &["config", &file, "--engine", "1"]).contains("--from-margo"));
}

#[test]
fn info_shows_names_of_any_length_and_escapes_them() {
    let odd = "a\x1b\x7f\u{9b}\u{202e}\u{2028}\u{e0041}é";
    let long: &str = "n".repeat(1 << 16).leak();
    let engine = Engine::listen("sm").unwrap();
    for name in [odd, long] {
        engine.handle(Rpc::<(), ()>::new(name), |()| ()).unwrap();
    }
    let _pool = engine.thread_pool(odd, 0).unwrap();
    engine.start_progress_thread().unwrap();
    let address = engine.address().unwrap();

    let untyped = caloris::raw::Handler::inline(|bytes| Ok(bytes.to_vec().into()));
    engine.handle_raw(&caloris::raw::Rpc::new("raw"), untyped.signature("on_raw")).unwrap();
    let table = run(0, &["info", address, "--timeout", "1m"]);
    assert!(table.contains("unchecked: on_raw"), "{table}");
    assert!(table.contains(long) && table.len() < 2 * long.len(), "only its own row is long");
    assert_eq!(table.matches(r"a\u{1b}\u{7f}\u{9b}\u{202e}\u{2028}\u{e0041}é").count(), 2);

    let json = run(0, &["info", address, "--json", "--timeout", "1m"]);
    assert!(json.contains(r"a\u001b\u007f\u009b\u202e\u2028\udb40\udc41\u00e9"));
    let info: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(info["statistics"]["thread_pools"][0]["name"], odd);
}

#[test]
fn a_peers_name_is_escaped_in_errors_too() {
    let engine = Engine::listen(&format!("sm://{}\u{202e}", std::process::id())).unwrap();
    engine.start_progress_thread().unwrap();
    let address = engine.address().unwrap();
    for text in [
        run(0, &["ping", address, "--timeout", "1m"]),
        run(1, &["shutdown", address, "--timeout", "1m"]),
        run(1, &["config", "/no/such/\u{202e}"]),
    ] {
        assert!(text.contains(r"\u{202e}") && !text.contains('\u{202e}'), "{text:?}");
    }
}

#[test]
fn transports_lists_what_works_and_why_the_rest_does_not() {
    let all: Vec<Value> = serde_json::from_str(&run(0, &["transports", "--json"])).unwrap();
    assert!(
        all[0]["name"] == "sm"
            && all[1]["name"] == "tcp"
            && all[1]["works"] == true
            && all[1]["threads"] == 0
    );
    assert!(
        all.len() > 2
            && all.iter().all(|entry| entry["works"] == true || entry["reason"].is_string())
    );
}

#[test]
fn wrong_usage_exits_with_2_and_a_bad_address_with_1() {
    assert!(run(2, &["ping"]).contains("<ADDRESS>"));
    assert!(run(2, &["ping", "sm://x", "--timeout", "soon"]).contains("--timeout"));
    assert!(run(1, &["serve", "nonsense"]).contains("not a transport"));
}

#[test]
fn info_shows_who_holds_the_buffers() {
    const HOLD: Rpc<(), ()> = Rpc::new("hold");
    let engine = Engine::listen("sm").unwrap();
    let pool = engine.buffer_pool(&[(2, 4096)]).unwrap();
    let hold = async move |request: caloris::Request, ()| {
        let _buffer = pool.get(1).within(&request).await?;
        request.cancelled().await;
        Ok(())
    };
    engine.handle_async(HOLD, hold).unwrap();
    engine.start_progress_thread().unwrap();
    let (client, address) = (Engine::listen("sm").unwrap(), engine.address().unwrap());
    let peer = client.peer(address).unwrap();
    let _calls = [(); 3].map(|()| peer.call(HOLD, &()).start().unwrap());
    peer.call(caloris::builtin::PING, &0).wait().unwrap();

    let table = run(0, &["info", address, "--timeout", "1m"]);
    assert!(table.contains("2 of 4096 bytes, 0 free, 1 waiting"), "{table}");
    let row = table.lines().find(|line| line.starts_with(client.address().unwrap())).unwrap();
    assert_eq!(
        row.split_whitespace().skip(1).collect::<Vec<_>>().join(" "),
        "connected 3 0 0 0 2 0 0 0 1"
    );
    let metrics = engine.statistics().to_prometheus();
    assert!(metrics.contains("caloris_buffer_pool_waiters{pool=\"0\",size=\"4096\"} 1\n"));
}

#[test]
fn check_tries_every_kind_of_memory_or_gives_the_remedy() {
    let server = Server::start(&["tcp://127.0.0.1"]);
    for address in ["sm", &server.1] {
        let report = run(0, &["check", address]);
        assert!(
            report.contains("borrowed, in pieces") && report.contains("Everything works"),
            "{report}"
        );
    }
    let address = server.1.clone();
    drop(server);
    assert!(run(1, &["check", &address]).contains("Check that `caloris serve` runs there"));
    let other =
        Engine::listen_with("sm", caloris::Config::default().progress_thread(true)).unwrap();
    assert!(run(1, &["check", other.address().unwrap()]).contains("has to be `caloris serve`"));
}

#[test]
fn a_server_with_more_peers_than_its_provider_is_sized_for_is_told() {
    let Some(backend) = caloris_testing::backends::Backend::libfabric("ofi+tcp://127.0.0.1") else {
        return;
    };
    let mut command = caloris(&["serve", &backend.address]);
    command.env("FI_UNIVERSE_SIZE", "1").stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut server = Server(command.spawn().unwrap(), String::new());
    let address = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let peers = [(); 3].map(|()| Engine::new(&address).unwrap().peer(&address).unwrap());
    peers
        .iter()
        .for_each(|peer| assert_eq!(peer.call(caloris::builtin::PING, &1).wait().unwrap(), 1));
    let log = server.0.stderr.take().unwrap();
    drop(server);
    assert_eq!(std::io::read_to_string(log).unwrap().matches("set FI_UNIVERSE_SIZE").count(), 1);
}
