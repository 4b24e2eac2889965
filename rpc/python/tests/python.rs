//! Builds the wheel, installs it outside the checkout, and runs the Python tests on it.

use std::path::Path;
use std::process::Command;

use caloris_testing::backends::skip;

fn succeeds(command: &mut Command) -> bool {
    command.status().is_ok_and(|status| status.success())
}

#[test]
fn the_python_tests_pass_on_the_installed_wheel() {
    let (package, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let is_recent = "import sys; sys.exit(sys.version_info < (3, 11))";
    if !succeeds(Command::new("python3").args(["-c", is_recent]))
        || !succeeds(Command::new("python3").args(["-m", "venv"]).arg(folder.path()))
    {
        return skip("there is no Python 3.11 or later with its `venv` module");
    }
    let run = |program: &str, arguments: &[&str]| {
        let mut command = Command::new(folder.path().join("bin").join(program));
        command.args(arguments).current_dir(folder.path()).env("PYTHONDONTWRITEBYTECODE", "1");
        command
    };
    if !succeeds(&mut run("pip", &["install", "-q", "--retries=1", "maturin", "numpy", "pytest"])) {
        return skip("pip cannot get maturin, NumPy and pytest");
    }
    let mut build = run("maturin", &["build", "-q", "--locked", "--interpreter=python3", "--out"]);
    assert!(succeeds(build.arg(folder.path().join("wheels")).current_dir(package)));
    assert!(succeeds(&mut run("pip", &["install", "-q", "--no-index", "-f", "wheels", "caloris"])));
    let mut pytest = run("pytest", &["-q", "-p", "no:cacheprovider"]);
    pytest
        .arg(package.join("tests"))
        .env("CALORIS_TEST_PEER", env!("CARGO_BIN_EXE_python-test-peer"));
    assert!(succeeds(&mut pytest));
}
