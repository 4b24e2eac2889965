//! Addresses.

use std::sync::Arc;

use super::{Object, Out, Text, catch, give, status};
use crate::address::Address;
use crate::class::Class;
use crate::code::Code;

#[unsafe(no_mangle)]
extern "C" fn HG_Addr_lookup2(class: Object<Class>, text: Text, out: Out<Object<Address>>) -> Code {
    status(|| give(out, || Ok(Object::new(class.get()?.addresses.look_up(text.get()?)?))))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Addr_self(class: Object<Class>, out: Out<Object<Address>>) -> Code {
    status(|| give(out, || Ok(Object::new(Arc::clone(&class.get()?.addresses.own)))))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Addr_dup(
    class: Object<Class>,
    address: Object<Address>,
    out: Out<Object<Address>>,
) -> Code {
    status(|| class.pointer().and_then(|_| give(out, || Ok(Object::new(address.get()?.clone())))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Addr_free(class: Object<Class>, address: Object<Address>) -> Code {
    // SAFETY: by the contract.
    status(|| class.pointer().map(|_| drop(unsafe { address.take() })))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Addr_set_remove(class: Object<Class>, address: Object<Address>) -> Code {
    status(|| class.pointer().and(address.pointer()).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn HG_Addr_cmp(class: Object<Class>, a: Object<Address>, b: Object<Address>) -> u8 {
    let is_same = || class.pointer().and(Ok(a.0 == b.0 || a.get()?.is_same(&*b.get()?)));
    catch(is_same).unwrap_or(false).into()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn HG_Addr_to_string(
    class: Object<Class>,
    buffer: *mut u8,
    size: *mut u64,
    address: Object<Address>,
) -> Code {
    status(|| {
        let (_, address) = (class.pointer()?, address.get()?);
        let text = [address.text.as_bytes(), b"\0"].concat();
        if size.is_null() {
            return Err(Code::INVALID_ARG);
        }
        // SAFETY: by the contract; `size` is initialised if there is a buffer, and is its length.
        unsafe {
            if !buffer.is_null() {
                if *size < text.len() as u64 {
                    return Err(Code::OVERFLOW);
                }
                buffer.copy_from_nonoverlapping(text.as_ptr(), text.len());
            }
            size.write(text.len() as u64);
        }
        Ok(())
    })
}
