//! The README's main job, as real processes.

use std::process::{Command, Output};

fn quickstart(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_quickstart")).args(arguments).output().unwrap()
}

#[test]
fn it_runs_on_each_transport() {
    for (arguments, scheme) in
        [(&[][..], "at sm://"), (&["tcp://127.0.0.1"], "at tcp://127.0.0.1:")]
    {
        let output = quickstart(arguments);
        let said = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{output:?}");
        assert!(
            [scheme, "sum(2, 3) = 5", "all 8388608 bytes are right"]
                .iter()
                .all(|part| said.contains(part)),
            "{said}"
        );
    }
}

#[test]
fn a_bad_address_is_explained() {
    let output = quickstart(&["udp://127.0.0.1"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("\"udp\" is not a transport"));
}
