//! The small examples and the scan, as real processes.

use caloris_testing::backends;

use std::process::Command;

use serde_json::Value;

const SCAN: &str = env!("CARGO_BIN_EXE_scan");

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn each_small_example_prints_what_it_should() {
    for (program, expected) in [
        (env!("CARGO_BIN_EXE_providers"), "101 202\nErr(UnknownProvider)\n"),
        (
            env!("CARGO_BIN_EXE_token"),
            "no token: Err(Denied)\na note for a reader, erasing: Err(Denied)\n\
             a note for the owner, erasing: Ok(())\n",
        ),
        (env!("CARGO_BIN_EXE_event_loop"), "HELLO\n"),
        (env!("CARGO_BIN_EXE_in_tokio"), "doubled ten times: 1024\n"),
        (
            env!("CARGO_BIN_EXE_two_planes"),
            "control answered while data was stuck\n8388608 bytes written\n",
        ),
        (env!("CARGO_BIN_EXE_fabric_alone"), "echo: hello\n"),
        (env!("CARGO_BIN_EXE_bulk_alone"), "the sum is 5000050000\n"),
    ] {
        assert_eq!(output_of(&mut Command::new(program)), expected);
    }
}

#[test]
fn ranks_under_mpirun_all_call_each_other() {
    if !Command::new("mpirun.mpich")
        .arg("--version")
        .output()
        .is_ok_and(|output| output.status.success())
    {
        return backends::skip("MPICH is not installed");
    }
    let directory = tempfile::tempdir().unwrap();
    let job =
        ["-localhost", "127.0.0.1", "-n", "5", env!("CARGO_BIN_EXE_ranks"), "tcp://127.0.0.1"];
    let output = output_of(Command::new("mpirun.mpich").args(job).arg(directory.path()));
    assert_eq!(output.matches("has called all 5 ranks").count(), 5, "{output}");
}

#[test]
fn each_mode_of_the_scan_finds_the_fabric() {
    for transport in ["sm", "tcp://127.0.0.1"] {
        let output = output_of(Command::new(SCAN).args([
            "--nodes=60",
            "--dead=1",
            "--timeout=1s",
            "--json",
            "--transport",
            transport,
        ]));
        let rows: Vec<Value> =
            output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(
            rows.iter().map(|row| row["mode"].as_str().unwrap()).collect::<Vec<_>>(),
            ["serial", "threads", "pipelined"]
        );
        assert!(
            rows.iter()
                .all(|row| row["found"] == 59 && row["dead"] == 1 && row["seconds"].is_f64())
        );
    }
}

#[test]
fn the_scan_says_when_the_limit_on_files_is_too_low() {
    let output =
        Command::new("sh").args(["-c", "ulimit -n 200 && exec \"$0\"", SCAN]).output().unwrap();
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("the hard limit is 200")
    );
}
