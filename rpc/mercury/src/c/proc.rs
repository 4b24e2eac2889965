//! Procs. Those of numbers are in the header.

use std::ffi::c_char;
use std::ptr::null_mut;

use super::bulk::HG_Bulk_free;
use super::{Object, Text, catch, status};
use crate::abi::ProcOp;
use crate::bulk::Bulk;
use crate::code::{Code, Result};
use crate::proc::Proc;

#[unsafe(no_mangle)]
unsafe extern "C" fn hg_proc_bytes_out_of_line(
    proc: Option<&mut Proc>,
    data: *mut u8,
    size: u64,
) -> Code {
    let len = size as usize;
    let Some(proc) = proc.filter(|_| !data.is_null() || len == 0) else { return Code::INVALID_ARG };
    // SAFETY: by the contract. A struct's padding travels as it is.
    status(|| unsafe {
        match proc.op {
            ProcOp::Encode => proc.advance(len).map(|place| place.copy_from(data, len)),
            ProcOp::Decode => proc.advance(len).map(|place| place.copy_to(data, len)),
            ProcOp::Free => Ok(()),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn hg_proc_save_ptr(proc: Option<&mut Proc>, size: u64) -> *mut u8 {
    let (Some(proc), len) = (proc, size as usize) else { return null_mut() };
    // SAFETY: what is lent for writing is zeroed first.
    let lent = catch(|| unsafe {
        match proc.op {
            ProcOp::Encode => proc.advance(len).inspect(|place| place.write_bytes(0, len)),
            ProcOp::Decode => proc.advance(len),
            ProcOp::Free => Ok(null_mut()),
        }
    });
    lent.unwrap_or(null_mut())
}

#[unsafe(no_mangle)]
extern "C" fn hg_proc_restore_ptr(proc: Option<&Proc>, _data: *mut u8, _size: u64) -> Code {
    proc.map_or(Code::INVALID_ARG, |proc| proc.failure.unwrap_or(Code::SUCCESS))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hg_proc_hg_string_t(
    proc: Option<&mut Proc>,
    string: *mut *mut c_char,
) -> Code {
    let Some(proc) = proc.filter(|_| !string.is_null()) else { return Code::INVALID_ARG };
    // SAFETY: by the contract. The struct around it may be packed.
    status(|| unsafe {
        let new = match proc.op {
            ProcOp::Encode => {
                return proc.write_string(Text(string.read_unaligned()).bytes());
            }
            ProcOp::Decode => proc.read_string()?.map_or(Ok(null_mut()), duplicate)?,
            ProcOp::Free => {
                libc::free(string.read_unaligned().cast());
                null_mut()
            }
        };
        string.write_unaligned(new);
        Ok(())
    })
}

fn duplicate(bytes: &[u8]) -> Result<*mut c_char> {
    // SAFETY: it reads no more than the slice.
    let copy = unsafe { libc::strndup(bytes.as_ptr().cast(), bytes.len()) };
    if copy.is_null() { Err(Code::NOMEM) } else { Ok(copy) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hg_proc_hg_const_string_t(
    proc: Option<&mut Proc>,
    string: *mut *mut c_char,
) -> Code {
    // SAFETY: by the contract.
    unsafe { hg_proc_hg_string_t(proc, string) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hg_proc_hg_bulk_t(proc: Option<&mut Proc>, bulk: *mut Object<Bulk>) -> Code {
    let Some(proc) = proc.filter(|_| !bulk.is_null()) else { return Code::INVALID_ARG };
    // SAFETY: by the contract. The struct around it may be packed.
    status(|| unsafe {
        let new = match proc.op {
            ProcOp::Encode => {
                return proc.write_bulk(bulk.read_unaligned().get().ok().as_deref());
            }
            ProcOp::Decode => proc.read_bulk()?.map_or(Object::NULL, Object::new),
            ProcOp::Free => {
                HG_Bulk_free(bulk.read_unaligned()).into_result().map(|()| Object::NULL)?
            }
        };
        bulk.write_unaligned(new);
        Ok(())
    })
}
