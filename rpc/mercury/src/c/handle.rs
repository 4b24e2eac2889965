//! Handles and calls.

use std::ptr::null;
use std::sync::Arc;

use super::{Object, Out, give, status};
use crate::abi::{Callback, CallbackFn, CallbackType, FreeFn, Info, Opaque};
use crate::address::Address;
use crate::class::Context;
use crate::code::{Code, Result};
use crate::handle::{Handle, Side};

#[unsafe(no_mangle)]
extern "C" fn HG_Create(
    context: Object<Context>,
    address: Object<Address>,
    id: u64,
    out: Out<*const Handle>,
) -> Code {
    let address = address.get().ok().map(|address| Arc::clone(&address));
    status(|| give(out, || Handle::create(&*context.get()?, address, id)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Destroy(handle: Object<Handle>) -> Code {
    status(|| {
        // SAFETY: by the contract.
        handle.pointer().into_iter().for_each(|handle| unsafe { Handle::release(handle) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Reset(handle: Object<Handle>, address: Object<Address>, id: u64) -> Code {
    // SAFETY: by the contract.
    status(|| unsafe { handle.get()?.reset(address.get().ok().as_deref(), id) })
}

#[unsafe(no_mangle)]
extern "C" fn HG_Ref_incr(handle: Object<Handle>) -> Code {
    Code::of(handle.get().map(|handle| handle.retain()))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Ref_get(handle: Object<Handle>) -> i32 {
    handle.get().map_or(-1, |handle| handle.references())
}

#[unsafe(no_mangle)]
extern "C" fn HG_Get_info(handle: Object<Handle>) -> *const Info {
    handle.get().map_or(null(), |handle| handle.info())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Set_data(
    handle: Object<Handle>,
    data: Opaque,
    free: Option<FreeFn>,
) -> Code {
    // SAFETY: by the contract.
    Code::of(handle.get().map(|handle| unsafe { handle.data.set(data, free) }))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Get_data(handle: Object<Handle>) -> Opaque {
    handle.get().map_or(Opaque::NULL, |handle| handle.data.pointer())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Forward(
    handle: Object<Handle>,
    callback: Option<CallbackFn>,
    argument: Opaque,
    input: Opaque,
) -> Code {
    // SAFETY: by the contract.
    status(|| unsafe {
        handle.get()?.send(
            Side::Input,
            Callback::new(CallbackType::Forward, callback, argument),
            input,
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Respond(
    handle: Object<Handle>,
    callback: Option<CallbackFn>,
    argument: Opaque,
    output: Opaque,
) -> Code {
    // SAFETY: by the contract.
    status(|| unsafe {
        handle.get()?.send(
            Side::Output,
            Callback::new(CallbackType::Respond, callback, argument),
            output,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn HG_Cancel(handle: Object<Handle>) -> Code {
    status(|| handle.get().map(|handle| handle.cancel()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Get_input(handle: Object<Handle>, input: Opaque) -> Code {
    // SAFETY: by the contract.
    status(|| unsafe { handle.get()?.decode(Side::Input, non_null(input)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Get_output(handle: Object<Handle>, output: Opaque) -> Code {
    // SAFETY: by the contract.
    status(|| unsafe { handle.get()?.decode(Side::Output, non_null(output)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Free_input(handle: Object<Handle>, input: Opaque) -> Code {
    // SAFETY: by the contract.
    status(|| unsafe { Handle::free_value(handle.pointer()?, Side::Input, non_null(input)?) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Free_output(handle: Object<Handle>, output: Opaque) -> Code {
    // SAFETY: by the contract.
    status(|| unsafe { Handle::free_value(handle.pointer()?, Side::Output, non_null(output)?) })
}

fn non_null(value: Opaque) -> Result<Opaque> {
    if value.0.is_null() { Err(Code::INVALID_ARG) } else { Ok(value) }
}
