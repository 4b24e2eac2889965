//! Bulk handles and transfers.

use std::ffi::{c_int, c_ulong};
use std::slice;
use std::sync::Arc;

use super::{Object, Out, catch, give, status};
use crate::abi::{BulkAttributes, Callback, CallbackFn, CallbackType, Direction, Opaque};
use crate::address::Address;
use crate::bulk::{Access, Bulk, Local, Position, Transfer, wire};
use crate::class::{Class, Context};
use crate::code::Code;

const HG_OP_ID_IGNORE: usize = 1;

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Bulk_create(
    class: Object<Class>,
    count: u32,
    pointers: *const *mut u8,
    sizes: *const u64,
    flags: u8,
    out: Out<Object<Bulk>>,
) -> Code {
    let create = || {
        let (engine, count) = (&class.get()?.engine, count as usize);
        let access = Access::new(flags).filter(|_| count > 0 && !sizes.is_null());
        let why = "a bulk handle needs at least one size, and flags from 1 to 3";
        let access = access.ok_or_else(|| Code::INVALID_ARG.because(why))?;
        // SAFETY: by the contract.
        let local = unsafe {
            let lens = slice::from_raw_parts(sizes, count);
            match pointers.is_null() {
                true => Local::allocate(engine, lens),
                false => Local::of_user(engine, slice::from_raw_parts(pointers, count), lens),
            }
        };
        Ok(Object::new(Bulk::of_local(local?, access)))
    };
    status(|| give(out, create))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Bulk_create_attr(
    class: Object<Class>,
    count: u32,
    pointers: *const *mut u8,
    sizes: *const u64,
    flags: u8,
    attributes: Option<&BulkAttributes>,
    out: Out<Object<Bulk>>,
) -> Code {
    match attributes.map(|it| it.memory_type) {
        None => Code::INVALID_ARG,
        // SAFETY: by the contract.
        Some(0) => unsafe { HG_Bulk_create(class, count, pointers, sizes, flags, out) },
        Some(_) => Code::OPNOTSUPPORTED
            .because("caloris does not support device memory; copy it to the host first"),
    }
}

#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn HG_Bulk_free(bulk: Object<Bulk>) -> Code {
    status(|| {
        // SAFETY: by the contract.
        unsafe { bulk.take() }.inspect(|bulk| bulk.remove_user());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn HG_Bulk_ref_incr(bulk: Object<Bulk>) -> Code {
    Code::of(bulk.get().map(|bulk| {
        bulk.add_user();
        Object::new(Arc::clone(&bulk));
    }))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Bulk_get_size(bulk: Object<Bulk>) -> u64 {
    bulk.get().map_or(0, |bulk| bulk.len)
}

#[unsafe(no_mangle)]
extern "C" fn HG_Bulk_get_segment_count(bulk: Object<Bulk>) -> u32 {
    bulk.get().map_or(0, |bulk| bulk.segment_count)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Bulk_access(
    bulk: Object<Bulk>,
    offset: u64,
    size: u64,
    _flags: u8,
    max: u32,
    pointers: *mut *mut u8,
    sizes: *mut u64,
    count: Out<u32>,
) -> Code {
    status(|| {
        let (bulk, mut found) = (bulk.get()?, 0);
        if size == 0 || max == 0 {
            return Ok(());
        }
        if offset >= bulk.len {
            let why = format_args!("offset {offset} is past the bulk handle's {} bytes", bulk.len);
            return Err(Code::INVALID_ARG.because(why));
        }
        for part in bulk.local()?.parts(offset..offset.saturating_add(size)).take(max as usize) {
            // SAFETY: by the contract, each array is null or has `max` places.
            unsafe {
                (!pointers.is_null())
                    .then(|| pointers.add(found).write(part.as_ptr().cast().as_ptr()));
                (!sizes.is_null()).then(|| sizes.add(found).write(part.as_ptr().len() as u64));
            }
            found += 1;
        }
        count.map(|count| count.write(found as u32));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn HG_Bulk_get_serialize_size(bulk: Object<Bulk>, _flags: c_ulong) -> u64 {
    catch(|| wire::serialize(&*bulk.get()?)).map_or(0, |bytes| bytes.len() as u64)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Bulk_serialize(
    buffer: *mut u8,
    size: u64,
    _flags: c_ulong,
    bulk: Object<Bulk>,
) -> Code {
    status(|| match wire::serialize(&*bulk.get()?)? {
        _ if buffer.is_null() => Err(Code::INVALID_ARG),
        bytes if bytes.len() as u64 > size => Err(Code::OVERFLOW),
        bytes => {
            // SAFETY: by the contract.
            unsafe { buffer.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
            Ok(())
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Bulk_deserialize(
    class: Object<Class>,
    out: Out<Object<Bulk>>,
    buffer: *const u8,
    size: u64,
) -> Code {
    let deserialize = || {
        if class.0.is_none() || buffer.is_null() || size > isize::MAX as u64 {
            return Err(Code::INVALID_ARG);
        }
        // SAFETY: by the contract.
        let bytes = unsafe { slice::from_raw_parts(buffer, size as usize) };
        Ok(Object::new(wire::decode(bytes, None)?.0))
    };
    status(|| give(out, deserialize))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Bulk_transfer(
    context: Object<Context>,
    callback: Option<CallbackFn>,
    argument: Opaque,
    op: c_int,
    origin_address: Object<Address>,
    origin: Object<Bulk>,
    origin_offset: u64,
    local: Object<Bulk>,
    local_offset: u64,
    size: u64,
    id: *mut *const Transfer,
) -> Code {
    status(|| {
        let direction =
            [Direction::Push, Direction::Pull].into_iter().find(|it| *it as c_int == op);
        let direction = direction.ok_or(Code::INVALID_ARG)?;
        // The handle names its owner, so the address is needed only to be there.
        let (_, origin, local) = (origin_address.pointer()?, origin.get()?, local.get()?);
        let positions = (
            Position { bulk: &origin, offset: origin_offset },
            Position { bulk: &local, offset: local_offset },
        );
        // SAFETY: by the contract.
        let callback = unsafe { Callback::new(CallbackType::Transfer, callback, argument) };
        Transfer::start(&*context.get()?, callback, direction, positions, size, |transfer| {
            if id.addr() > HG_OP_ID_IGNORE {
                // SAFETY: by the contract.
                unsafe { id.write(transfer) };
            }
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn HG_Bulk_cancel(transfer: Object<Transfer>) -> Code {
    // Its callback may end on another thread meanwhile.
    status(|| transfer.get().map(|transfer| Arc::clone(&transfer).cancel()))
}
