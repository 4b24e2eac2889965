//! The small examples, as real processes.

use std::process::Command;

fn output_of(program: &str) -> String {
    let output = Command::new(program).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn an_engine_runs_inside_tokio() {
    assert_eq!(output_of(env!("CARGO_BIN_EXE_in_tokio")), "doubled ten times: 1024\n");
}
