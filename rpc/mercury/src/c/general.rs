//! Versions, names of codes, and the log.

use std::ffi::{c_char, c_uint};

use super::{Out, Text};
use crate::code::Code;
use crate::log;

#[unsafe(no_mangle)]
extern "C" fn HG_Version_get(major: Out<c_uint>, minor: Out<c_uint>, patch: Out<c_uint>) -> Code {
    for (out, number) in [(major, 2), (minor, 4), (patch, 1)] {
        out.map(|out| out.write(number));
    }
    Code::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn HG_Error_to_string(code: Code) -> *const c_char {
    code.name().as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn HG_Set_log_level(level: Text) {
    log::set_level(level.get().unwrap_or_default());
}

#[unsafe(no_mangle)]
extern "C" fn HG_Set_log_subsys(_subsystems: Text) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn hg_log_set_stream_error(file: *mut libc::FILE) {
    // SAFETY: by the contract.
    unsafe { log::ERRORS.set(file) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hg_log_set_stream_warning(file: *mut libc::FILE) {
    // SAFETY: by the contract.
    unsafe { log::WARNINGS.set(file) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hg_log_set_stream_debug(file: *mut libc::FILE) {
    // SAFETY: by the contract.
    unsafe { log::DETAILS.set(file) }
}
