//! Classes and contexts.

use std::ffi::c_uint;
use std::sync::Arc;

use super::{Object, Out, Text, catch, status};
use crate::abi::{InitOptions, Opaque, UserData};
use crate::class::{Class, Context};
use crate::code::{Code, Result};
use crate::config::{EagerBytes, Options};
use crate::message::LONGEST_INLINE;
use crate::{log, progress};

const NA_NO_BLOCK: u8 = 1;

#[unsafe(no_mangle)]
extern "C" fn HG_Init(address: Text, listen: u8) -> Object<Class> {
    HG_Init_opt(address, listen, None)
}

#[unsafe(no_mangle)]
extern "C" fn HG_Init_opt(address: Text, listen: u8, given: Option<&InitOptions>) -> Object<Class> {
    let open = || {
        log::start();
        let mut options = Options { is_listening: listen != 0, ..Options::default() };
        let texts = given.map(|it| [Text(it.network.ip_subnet), Text(it.network.auth_key)]);
        if let Some((given, [ip_subnet, auth_key])) = given.zip(texts.as_ref()) {
            check_supported(given)?;
            [options.ip_subnet, options.auth_key] =
                [ip_subnet, auth_key].map(|text| text.get().ok().filter(|it| !it.is_empty()));
            options.auto_sm = given.auto_sm != 0;
            options.never_sleeps = given.network.progress_mode & NA_NO_BLOCK != 0;
            options.eager = eager_bytes(given);
        }
        address.bytes().ok_or_else(|| Code::INVALID_ARG.because("the address is null"))?;
        Class::open(address.get()?, &options)
    };
    catch(open).map_or(Object::NULL, Object::new)
}

fn check_supported(given: &InitOptions) -> Result {
    let what = match () {
        _ if given.network.request_mem_device != 0 => "device memory (`request_mem_device`)",
        _ if !given.na_class.0.is_null() => "an `na_class` of the program's own",
        _ => return Ok(()),
    };
    Err(Code::OPNOTSUPPORTED.because(format_args!("caloris does not support {what}")))
}

fn eager_bytes(given: &InitOptions) -> EagerBytes {
    let choose = |asked: usize, default: usize| match asked {
        _ if given.no_bulk_eager != 0 => 0,
        0 => default,
        _ => asked.min(LONGEST_INLINE),
    };
    let EagerBytes { request, reply } = EagerBytes::default();
    EagerBytes {
        request: choose(given.network.max_unexpected_size, request),
        reply: choose(given.network.max_expected_size, reply),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Finalize(class: Object<Class>) -> Code {
    status(|| {
        // SAFETY: by the contract.
        if let Some(class) = unsafe { class.take() } {
            // A free function may still call the class.
            for id in class.registry.ids() {
                class.deregister(id).iter().for_each(UserData::free);
            }
            class.close();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn HG_Class_is_listening(class: Object<Class>) -> bool {
    class.get().is_ok_and(|class| class.is_listening)
}

#[unsafe(no_mangle)]
extern "C" fn HG_Class_get_input_eager_size(class: Object<Class>) -> u64 {
    class.pointer().map_or(0, |_| LONGEST_INLINE as u64)
}

#[unsafe(no_mangle)]
extern "C" fn HG_Class_get_output_eager_size(class: Object<Class>) -> u64 {
    HG_Class_get_input_eager_size(class)
}

#[unsafe(no_mangle)]
extern "C" fn HG_Context_create(class: Object<Class>) -> Object<Context> {
    class.get().map_or(Object::NULL, |class| Object::new(Context::new(Arc::clone(&class))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Context_destroy(context: Object<Context>) -> Code {
    status(|| {
        // SAFETY: by the contract.
        unsafe { context.take() }.into_iter().for_each(progress::finish);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn HG_Context_get_class(context: Object<Context>) -> Opaque {
    context.get().map_or(Opaque::NULL, |context| Opaque::of(Arc::as_ptr(&context.class)))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Progress(context: Object<Context>, timeout_ms: c_uint) -> Code {
    let Ok(context) = context.get() else { return Code::INVALID_ARG };
    match catch(|| Ok(progress::progress(&context, timeout_ms))) {
        Ok(true) => Code::SUCCESS,
        _ => Code::TIMEOUT,
    }
}

#[unsafe(no_mangle)]
extern "C" fn HG_Trigger(
    context: Object<Context>,
    timeout_ms: c_uint,
    max: c_uint,
    count: Out<c_uint>,
) -> Code {
    status(|| {
        let ran = progress::trigger(&*context.get()?, timeout_ms, max);
        count.map(|count| count.write(ran));
        if ran > 0 { Ok(()) } else { Err(Code::TIMEOUT) }
    })
}
