//! The registry.

use std::mem::MaybeUninit;

use super::{Object, Out, Text, catch, give, status};
use crate::abi::{FreeFn, HandlerFn, Opaque, ProcFn, UserData};
use crate::class::Class;
use crate::code::Code;
use crate::registry::Functions;

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Register(
    class: Object<Class>,
    id: u64,
    input: Option<ProcFn>,
    output: Option<ProcFn>,
    handler: Option<HandlerFn>,
) -> Code {
    status(|| class.get()?.register(id, Functions { input, output, handler }, name_of(handler)))
}

/// Margo passes on only a hash of an RPC's name, but a handler in a shared library has a name too.
fn name_of(handler: Option<HandlerFn>) -> String {
    let Some(handler) = handler else { return "no handler".into() };
    let mut found = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address, and zeroes are a valid `Dl_info`.
    let found = unsafe {
        libc::dladdr(handler as _, found.as_mut_ptr());
        found.assume_init()
    };
    Text(found.dli_sname).get().unwrap_or("a C handler").into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Register_name(
    class: Object<Class>,
    name: Text,
    input: Option<ProcFn>,
    output: Option<ProcFn>,
    handler: Option<HandlerFn>,
) -> u64 {
    let register = || {
        let name = name.bytes().ok_or(Code::INVALID_ARG)?;
        let djb2 = |hash: u32, byte: &u8| hash.wrapping_mul(33).wrapping_add((*byte).into());
        let id = name.to_bytes().iter().fold(5381, djb2).into();
        let functions = Functions { input, output, handler };
        class.get()?.register(id, functions, name.to_string_lossy().into()).map(|()| id)
    };
    catch(register).unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn HG_Deregister(class: Object<Class>, id: u64) -> Code {
    status(|| class.get()?.deregister(id).map(|data| data.free()))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Registered(class: Object<Class>, id: u64, is_registered: Out<u8>) -> Code {
    status(|| give(is_registered, || Ok(class.get()?.registry.contains(id).into())))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Register_data(
    class: Object<Class>,
    id: u64,
    data: Opaque,
    free: Option<FreeFn>,
) -> Code {
    // SAFETY: by the contract.
    status(|| class.get()?.registry.with_data(id, |it| unsafe { it.set(data, free) }))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Registered_data(class: Object<Class>, id: u64) -> Opaque {
    catch(|| class.get()?.registry.with_data(id, UserData::pointer)).unwrap_or(Opaque::NULL)
}

#[unsafe(no_mangle)]
extern "C" fn HG_Registered_disable_response(
    class: Object<Class>,
    id: u64,
    is_one_way: u8,
) -> Code {
    status(|| class.get()?.registry.get(id).map(|it| it.set_one_way(is_one_way != 0)))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Registered_disabled_response(
    class: Object<Class>,
    id: u64,
    is_one_way: Out<u8>,
) -> Code {
    status(|| give(is_one_way, || Ok(class.get()?.registry.get(id)?.is_one_way().into())))
}
