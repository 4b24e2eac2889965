//! The library as C, C++ and Rust programs meet it, between real processes.

mod beside_rust;
mod build;

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use build::{PREFIX, compile, compile_c, has, run, source};
use caloris_testing::backends::Backend;

/// The tests in `tests/c`, as one program.
static C_TESTS: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let files = std::fs::read_dir(source("tests/c")).unwrap().map(|entry| entry.unwrap().path());
    compile_c("tests", &Vec::from_iter(files.filter(|path| path.extension().unwrap() == "c")))
});

const FILES: [&str; 7] =
    ["addresses.c", "bulk.c", "classes.c", "handles.c", "limits.c", "procs.c", "progress.c"];

fn run_c_tests(address: &str, file: &str) {
    if let Some(tests) = &*C_TESTS {
        run(Command::new(tests).args([address, file]));
    }
}

fn the_c_tests_pass(backend: Backend) {
    // Most of their time on libfabric is a pause while that loads.
    std::thread::scope(|scope| {
        for file in FILES {
            let address = &backend.address;
            scope.spawn(move || run_c_tests(address, file));
        }
    });
}

fn a_cpp_program_works(backend: Backend) {
    static PROGRAM: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| compile(["c++", "-std=c++11"], "cpp", &[source("tests/c/cpp.cpp")]));
    PROGRAM.iter().for_each(|program| _ = run(Command::new(program).arg(&backend.address)));
}

caloris_testing::on_backend!(sm, real("na+sm"), the_c_tests_pass a_cpp_program_works);
caloris_testing::on_backend!(tcp, real("tcp://127.0.0.1"), the_c_tests_pass a_cpp_program_works);
caloris_testing::on_backend!(ofi_tcp, libfabric("ofi+tcp://127.0.0.1"), the_c_tests_pass);

#[test]
fn a_client_may_compute_for_long_on_every_transport() {
    let ofi = Backend::libfabric("ofi+tcp://127.0.0.1").map(|backend| backend.address);
    std::thread::scope(|scope| {
        for address in ["na+sm", "tcp://127.0.0.1"].into_iter().chain(ofi.as_deref()) {
            scope.spawn(move || run_c_tests(address, "pauses.c"));
        }
    });
}

#[test]
fn valgrind_finds_no_fault_and_no_leak() {
    let Some(tests) = C_TESTS.as_ref().filter(|_| has(&["valgrind"])) else { return };
    for file in FILES {
        let mut valgrind = Command::new("valgrind");
        valgrind.args(["-q", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]);
        valgrind.args(["--errors-for-leak-kinds=definite", "--show-leak-kinds=definite"]);
        valgrind.arg(format!("--suppressions={}", source("tests/mercury/rustix.supp").display()));
        // That file tests what a process's first class does.
        valgrind.envs((file != "classes.c").then_some(("WARM_UP", "1")));
        run(valgrind.arg(tests).args(["na+sm", file]));
    }
}

#[test]
fn each_header_compiles_by_itself() {
    let paths = std::fs::read_dir(PREFIX.join("include")).unwrap().map(|it| it.unwrap().path());
    let headers = Vec::from_iter(paths.filter(|path| path.is_file()));
    assert_eq!(headers.len(), 11);
    for header in headers {
        let folder = tempfile::tempdir().unwrap();
        let text = format!(
            "#include {header:?}\nMERCURY_GEN_PROC(one_t, ((hg_bulk_t)(bulk)))\n\
             int main(void) {{ return (int)strlen(HG_Error_to_string(HG_SUCCESS)); }}\n"
        );
        for (compiler, file) in [(["cc", "-std=c99"], "one.c"), (["c++", "-std=c++11"], "one.cpp")]
        {
            std::fs::write(folder.path().join(file), &text).unwrap();
            compile(compiler, "one", &[folder.path().join(file)]);
        }
    }
}

#[test]
fn cmake_finds_the_package_even_twice() {
    if !has(&["cmake", "make", "c++"]) {
        return;
    }
    let (folder, program) = (tempfile::tempdir().unwrap(), source("tests/c/cpp.cpp"));
    let project = format!(
        "cmake_minimum_required(VERSION 3.12)\nproject(user CXX)\n\
         find_package(mercury REQUIRED)\nfind_package(mercury 2.2 REQUIRED)\n\
         add_executable(user {program:?})\ntarget_link_libraries(user mercury)\n"
    );
    std::fs::write(folder.path().join("CMakeLists.txt"), project).unwrap();
    run(Command::new("cmake").current_dir(&folder).arg(".").env("CMAKE_PREFIX_PATH", &*PREFIX));
    run(Command::new("cmake").current_dir(&folder).args(["--build", "."]));
    run(Command::new(folder.path().join("user")).arg("na+sm"));
}

#[test]
fn installing_over_mercury_is_refused() {
    let prefix = tempfile::tempdir().unwrap();
    let theirs = prefix.path().join("lib/libmercury.so");
    std::fs::create_dir(theirs.parent().unwrap()).unwrap();
    std::fs::write(&theirs, "theirs").unwrap();
    let output = Command::new(source("install")).arg(prefix.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("choose another prefix"));
    assert!(!output.status.success() && std::fs::read(theirs).unwrap() == b"theirs");
}
