//! Installing the library that Cargo has built, and compiling C against that.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

use caloris_testing::backends::skip;

pub const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

/// The folder of the profile, such as `target/debug`.
pub fn target() -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().into()
}

pub static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("mercury");
    let library = target().join("deps/libcaloris_mercury.so");
    run(Command::new(format!("{SOURCE}/install")).args([&prefix, &library]));
    prefix
});

/// Returns what it printed.
pub fn run(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [&stdout, &stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(status.success(), "{command:?}: {status}\n{stdout}\n{stderr}");
    stdout.into()
}

/// Skips the test unless all are there.
pub fn has(programs: &[&str]) -> bool {
    let is_missing = |program: &&&str| Command::new(program).arg("--version").output().is_err();
    programs
        .iter()
        .find(is_missing)
        .inspect(|program| skip(format_args!("it needs {program}")))
        .is_none()
}

/// `compiler` is a program and its standard.
pub fn compile(compiler: [&str; 2], name: &str, sources: &[PathBuf]) -> Option<PathBuf> {
    has(&[compiler[0], "pkg-config"]).then(|| {
        let mut ask = Command::new("pkg-config");
        ask.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig"));
        let flags = run(ask.args(["--cflags", "--libs", "mercury"]));
        let (program, mut compile) = (PREFIX.join(name), Command::new(compiler[0]));
        compile.args([
            compiler[1],
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Werror",
            "-O1",
            "-g",
            "-pthread",
        ]);
        run(compile.args(sources).arg("-o").arg(&program).args(flags.split_whitespace()));
        program
    })
}

pub fn compile_c(name: &str, sources: &[PathBuf]) -> Option<PathBuf> {
    compile(["cc", "-std=c99"], name, sources)
}

pub fn source(path: &str) -> PathBuf {
    Path::new(SOURCE).join(path)
}
