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
extern "C" fn hg_proc_get_op(proc: Option<&Proc>) -> ProcOp {
    proc.map_or(ProcOp::Free, Proc::op)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hg_proc_bytes(proc: Option<&mut Proc>, data: *mut u8, size: u64) -> Code {
    let len = size as usize;
    status(|| match proc.ok_or(Code::INVALID_ARG)? {
        Proc::Free => Ok(()),
        _ if len == 0 => Ok(()),
        _ if data.is_null() => Err(Code::INVALID_ARG),
        // SAFETY: by the contract.
        Proc::Encode(encoder) => unsafe { encoder.write_from(data, len) },
        Proc::Decode(decoder) => {
            // SAFETY: by the contract.
            decoder.read(len).map(|bytes| unsafe { data.copy_from(bytes.as_ptr(), len) })
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn hg_proc_save_ptr(proc: Option<&mut Proc>, size: u64) -> *mut u8 {
    let lend = || match proc.ok_or(Code::INVALID_ARG)? {
        Proc::Encode(encoder) => encoder.lend(size as usize),
        Proc::Decode(decoder) => decoder.lend(size as usize).map(|bytes| bytes.as_ptr()),
        Proc::Free => Ok(null_mut()),
    };
    catch(lend).unwrap_or(null_mut())
}

#[unsafe(no_mangle)]
extern "C" fn hg_proc_restore_ptr(proc: Option<&Proc>, _data: *mut u8, _size: u64) -> Code {
    proc.map_or(Code::INVALID_ARG, |proc| proc.failure().unwrap_or(Code::SUCCESS))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn hg_proc_hg_string_t(
    proc: Option<&mut Proc>,
    string: *mut *mut c_char,
) -> Code {
    let Some(proc) = proc.filter(|_| !string.is_null()) else { return Code::INVALID_ARG };
    // SAFETY: by the contract. The struct around it may be packed.
    status(|| unsafe {
        let new = match proc {
            Proc::Encode(encoder) => {
                return encoder.write_string(Text(string.read_unaligned()).bytes());
            }
            Proc::Decode(decoder) => decoder.read_string()?.map_or(Ok(null_mut()), duplicate)?,
            Proc::Free => {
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
        let new = match proc {
            Proc::Encode(encoder) => {
                return encoder.write_bulk(bulk.read_unaligned().get().ok().as_deref());
            }
            Proc::Decode(decoder) => decoder.read_bulk()?.map_or(Object::NULL, Object::new),
            Proc::Free => {
                HG_Bulk_free(bulk.read_unaligned()).into_result().map(|()| Object::NULL)?
            }
        };
        bulk.write_unaligned(new);
        Ok(())
    })
}
