//! Building `strict_provider.c`, and its controls.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::process::Command;

use crate::backends::Backend;

pub(crate) fn build() -> Option<PathBuf> {
    // It goes next to the test program, in Cargo's target directory.
    let (program, process) = (std::env::current_exe().unwrap(), std::process::id());
    let folder = program.parent().unwrap();
    let [source, versions, built] =
        ["c", "map", "so"].map(|kind| folder.join(format!("strict-{process}.{kind}")));
    std::fs::write(&source, include_str!("strict_provider.c")).unwrap();
    let symbols = "FABRIC_1.0 { fi_version; fi_strerror; strict_*; }; FABRIC_1.1 { fi_fabric; }; FABRIC_1.3 { fi_*info; };";
    std::fs::write(&versions, symbols).unwrap();
    let mut compiler = Command::new("cc");
    compiler
        .args(["-shared", "-fPIC", "-Xlinker", "--version-script", "-Xlinker"])
        .args([&versions, &source]);
    let output = compiler.arg("-o").arg(&built).output();
    [source, versions].iter().for_each(|file| std::fs::remove_file(file).unwrap());
    let output = output
        .ok()
        .filter(|output| !String::from_utf8_lossy(&output.stderr).contains("rdma/fabric.h"))?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // Other test processes may be loading the last one.
    std::fs::rename(built, folder.join("strict.so")).unwrap();
    Some(folder.join("strict.so"))
}

fn function(backend: &Backend, name: &CStr) -> *mut c_void {
    let library = CString::new(backend.libfabric.as_ref().unwrap().to_str().unwrap()).unwrap();
    // SAFETY: both are C strings, and loading the strict provider runs no code.
    let found =
        unsafe { libc::dlsym(libc::dlopen(library.as_ptr(), libc::RTLD_NOW), name.as_ptr()) };
    assert!(!found.is_null());
    found
}

/// See `strict_fail` in the provider.
pub fn fail(backend: &Backend, call: &CStr, spared: c_int, count: c_int) -> c_int {
    type Fail = unsafe extern "C" fn(*const c_char, c_int, c_int) -> c_int;
    let found = function(backend, c"strict_fail");
    // SAFETY: the function has this type.
    unsafe { std::mem::transmute::<*mut c_void, Fail>(found)(call.as_ptr(), spared, count) }
}

/// See `strict_count` in the provider.
pub fn count(backend: &Backend, call: &CStr) -> c_int {
    type Count = unsafe extern "C" fn(*const c_char) -> c_int;
    let found = function(backend, c"strict_count");
    // SAFETY: the function has this type.
    unsafe { std::mem::transmute::<*mut c_void, Count>(found)(call.as_ptr()) }
}
