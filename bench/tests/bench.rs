//! The benchmark runs and prints what its readers expect. Nothing here judges a figure.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

fn bench() -> Command {
    Command::new(env!("CARGO_BIN_EXE_caloris-bench"))
}

fn rows(arguments: &[&str]) -> Vec<Value> {
    let output = bench().args(arguments).arg("--json").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

#[test]
fn run_reports_every_workload() {
    for transport in ["sm", "tcp://127.0.0.1"] {
        let rows = rows(&["run", "--transport", transport, "--time", "5ms"]);
        let mut expected =
            vec![("latency", 8, "p50_us"), ("latency", 8, "p99_us"), ("latency_pool", 8, "p50_us")];
        expected.extend(["rate", "rate_unbatched"].map(|workload| (workload, 8, "calls_per_s")));
        expected.push(("channel", 8, "values_per_s"));
        expected.extend(["pull_vec", "push_vec"].map(|workload| (workload, 1 << 20, "gb_per_s")));
        expected.extend(
            [12, 16, 20, 23]
                .iter()
                .flat_map(|bits| ["pull", "push"].map(|way| (way, 1 << bits, "gb_per_s"))),
        );
        for (workload, size, unit) in expected {
            let row = rows
                .iter()
                .find(|row| row["workload"] == workload && row["size"] == size)
                .expect(workload);
            assert!(
                row["system"] == "caloris" && row["transport"] == transport && row[unit].is_f64(),
                "{row}"
            );
        }
    }
}

#[test]
fn daemon_reports_every_workload() {
    let rows = rows(&["daemon", "--time", "2ms"]);
    let count =
        |name| rows.iter().filter(|row| row["workload"] == name && row["p50_us"].is_f64()).count();
    let names = ["lookup", "floats", "write", "write_strided", "read", "read_strided"];
    assert_eq!(names.map(count), [1, 1, 4, 1, 4, 1]);
}

#[test]
fn bulk_create_reports_every_mode_and_gives_advice() {
    let arguments = [
        "bulk-create",
        "--pin",
        "--size",
        "64KiB",
        "--size=128KiB",
        "--threads",
        "2",
        "--time",
        "2ms",
        "--no-thp",
    ];
    let rows = rows(&arguments);
    for mode in [
        "cold_untouched",
        "cold",
        "cold_huge",
        "cached",
        "recycled",
        "pool",
        "borrowed",
        "borrowed_scope",
        "stall_blocking",
        "stall_async",
    ] {
        let row = rows.iter().find(|row| row["mode"] == mode && row["size"] == 65536).expect(mode);
        assert!(
            row["workload"] == "bulk_create"
                && row["threads"] == 2
                && row["p50_us"].is_f64()
                && row["p99_us"].is_f64()
        );
        assert_eq!(row["huge_pages"].as_bool(), (mode == "cold_huge").then_some(false));
    }
    let table = String::from_utf8(bench().args(arguments).output().unwrap().stdout).unwrap();
    assert!(table.contains("128 KiB") && table.contains("Advice: "), "{table}");
}

#[test]
fn an_idle_server_does_not_run() {
    for transport in ["sm", "tcp://127.0.0.1"] {
        let mut server = bench().args(["serve", transport]).stdout(Stdio::piped()).spawn().unwrap();
        let address =
            BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let peer = caloris::Engine::new(transport).unwrap().peer(&address).unwrap();
        assert_eq!(peer.call(caloris::Rpc::<u64, u64>::new("echo"), &1).wait().unwrap(), 1);
        let activity = || {
            let status = std::fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
            status
                .lines()
                .filter(|line| line.starts_with("State") || line.contains("ctxt_switches"))
                .collect::<String>()
        };
        let is_still = || {
            let before = activity();
            std::thread::sleep(Duration::from_millis(500));
            before.contains("sleeping") && before == activity()
        };
        assert!((0..10).any(|_| is_still()), "it keeps waking up");
        server.kill().unwrap();
        server.wait().unwrap();
    }
}

#[test]
fn scale_reports_every_workload_and_chart_draws_them() {
    let rows = rows(&["scale", "--time", "2ms", "--peers", "3", "--items", "2000", "--shards=3"]);
    let sharded = rows.iter().filter(|row| row["workload"] == "shards" && row["ratio"].is_f64());
    assert!(sharded.map(|row| &row["shards"]).eq([1, 2, 3].iter()));
    let idle: Vec<_> = rows.iter().filter(|row| row["workload"] == "idle_peers").collect();
    assert!(idle.iter().map(|row| &row["peers"]).eq([1, 3].iter()));
    assert!(idle.iter().all(|row| row["p50_us"].is_f64() && row["bytes_per_peer"].is_u64()));

    for (workload, count) in [("threads", 3), ("rate_pool", 1), ("outstanding", 4), ("numbers", 3)]
    {
        let has_ratio = |row: &&Value| row["workload"] == workload && row["ratio"].is_f64();
        assert_eq!(rows.iter().filter(has_ratio).count(), count, "{workload}");
    }
    let mut threads = rows.iter().filter(|row| row["workload"] == "threads");
    assert!(threads.all(|row| row["slowest_share"].is_f64()));

    for workload in ["holes", "live_exposures", "segments", "providers", "dying_peers"] {
        let row = rows.iter().find(|row| row["workload"] == workload).expect(workload);
        assert!(
            row["count"].is_u64() && row["total_us"].is_f64() && row["growth"].is_f64(),
            "{row}"
        );
    }

    let folder = tempfile::tempdir().unwrap();
    let results = folder.path().join("results");
    std::fs::write(&results, rows.iter().map(|row| format!("{row}\n")).collect::<String>())
        .unwrap();
    assert!(
        bench()
            .arg("chart")
            .arg(&results)
            .arg("--out")
            .arg(folder.path())
            .output()
            .unwrap()
            .status
            .success()
    );
    for chart in [
        "threads-calls_per_s",
        "shards-calls_per_s",
        "busy_clients-calls_per_s",
        "rate_pool-calls_per_s",
        "crowded-calls_per_s",
        "first_reply-p50_us",
        "outstanding-per_call_us",
        "beside_transfers-p99_us",
        "arguments-gb_per_s",
        "numbers-p50_us",
        "after_silence-p50_us",
        "idle_peers-p50_us",
    ] {
        let svg = std::fs::read_to_string(folder.path().join(format!("{chart}.svg"))).expect(chart);
        assert!(svg.starts_with("<svg") && svg.contains("caloris sm"), "{chart}");
    }
    std::fs::write(&results, "{}").unwrap();
    let complaint = bench().arg("chart").arg(&results).output().unwrap().stderr;
    assert!(String::from_utf8_lossy(&complaint).contains("line 1 of"));
}

#[cfg(feature = "rivals")]
#[test]
fn each_rival_reports_latency_and_rate() {
    for system in ["tarpc", "tonic"] {
        let rows = rows(&["rival", system, "--time", "5ms"]);
        assert!(rows.iter().all(|row| row["system"] == system));
        assert!(rows[0]["p50_us"].is_f64() && rows[1]["calls_per_s"].is_f64());
    }
}
