//! The exported functions. Each checks its arguments, and leaves the work to the modules above.
//!
//! # Safety
//! All have one contract, Mercury's. A pointer is null or valid for the use that `include/mercury.h`
//! gives it, and an object is one that this library has handed out and that has not been freed.
//! Those are pointers from [`Arc::into_raw`].
#![allow(non_snake_case, reason = "the names are Mercury's")]

mod address;
mod bulk;
mod class;
mod general;
mod handle;
mod proc;
mod registry;

use std::ffi::{CStr, c_char};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;

use crate::code::{Code, Result};

/// An object that C lends for one call, or null.
#[repr(transparent)]
struct Object<T>(Option<NonNull<T>>);

/// Where C wants a result, or null.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// A string that C lends for one call, or null.
#[repr(transparent)]
struct Text(*const c_char);

impl<T> Object<T> {
    const NULL: Self = Self(None);

    /// Gives C the reference.
    fn new(object: Arc<T>) -> Self {
        Self(NonNull::new(Arc::into_raw(object).cast_mut()))
    }

    fn pointer(&self) -> Result<*const T> {
        self.0.map(|it| it.as_ptr().cast_const()).ok_or(Code::INVALID_ARG)
    }

    fn get(&self) -> Result<impl Deref<Target = Arc<T>>> {
        // SAFETY: by the contract it is alive, and the `Arc` is not dropped.
        Ok(ManuallyDrop::new(unsafe { Arc::from_raw(self.pointer()?) }))
    }

    /// # Safety
    /// C must be giving up a reference that it got from [`Object::new`].
    unsafe fn take(self) -> Option<Arc<T>> {
        // SAFETY: promised by the caller.
        self.0.map(|it| unsafe { Arc::from_raw(it.as_ptr()) })
    }
}

impl Text {
    fn bytes(&self) -> Option<&CStr> {
        // SAFETY: by the contract it ends with a NUL.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }

    fn get(&self) -> Result<&str> {
        let text = self.bytes().ok_or(Code::INVALID_ARG)?;
        text.to_str().map_err(|_| Code::INVALID_ARG.because(format_args!("{text:?} is not UTF-8")))
    }
}

/// Makes a result, if there is a place for it.
fn give<T>(out: Out<'_, T>, make: impl FnOnce() -> Result<T>) -> Result {
    out.ok_or(Code::INVALID_ARG)?.write(make()?);
    Ok(())
}

/// Keeps a panic from reaching C. Its message has been printed by then.
#[inline(always)]
fn catch<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Code::OTHER_ERROR))
}

#[inline(always)]
fn status(body: impl FnOnce() -> Result) -> Code {
    Code::of(catch(body))
}
