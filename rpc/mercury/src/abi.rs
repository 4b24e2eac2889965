//! The structs and functions that C and Rust share. They match `include/mercury_parts/types.h`.

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use crossbeam::atomic::AtomicCell;

use crate::code::Code;

pub type ProcFn = unsafe extern "C" fn(proc: *mut c_void, value: *mut c_void) -> Code;
pub type HandlerFn = unsafe extern "C" fn(handle: *const c_void) -> Code;
pub type CallbackFn = unsafe extern "C" fn(info: *const CallbackInfo) -> Code;
pub type FreeFn = unsafe extern "C" fn(data: *mut c_void);

/// A pointer that is only handed back to C.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Opaque(pub *mut c_void);

// SAFETY: nothing is reached through it here.
unsafe impl Send for Opaque {}
// SAFETY: as above.
unsafe impl Sync for Opaque {}

impl Opaque {
    pub const NULL: Self = Self(null_mut());

    pub fn of<T>(pointer: *const T) -> Self {
        Self(pointer.cast_mut().cast())
    }
}

/// `struct hg_info`.
#[repr(C)]
pub struct Info {
    pub class: Opaque,
    pub context: Opaque,
    pub address: Opaque,
    pub id: u64,
    pub context_id: u8,
}

/// `hg_cb_type_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum CallbackType {
    Forward = 1,
    Respond,
    Transfer,
}

/// `hg_bulk_op_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum Direction {
    Push,
    Pull,
}

/// `hg_proc_op_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum ProcOp {
    Encode,
    Decode,
    Free,
}

/// The union in `struct hg_cb_info`, as its largest member. The others have only the first field.
#[repr(C)]
pub struct Subject {
    pub handle: Opaque,
    pub local: Opaque,
    pub direction: Direction,
    pub len: u64,
}

/// `struct hg_cb_info`.
#[repr(C)]
pub struct CallbackInfo {
    subject: Subject,
    argument: Opaque,
    kind: CallbackType,
    code: Code,
}

/// What is to be called when an operation ends.
#[derive(Clone, Copy)]
pub struct Callback {
    function: Option<CallbackFn>,
    argument: Opaque,
    kind: CallbackType,
}

impl Callback {
    /// # Safety
    /// `function` must accept the end of such an operation, with `argument`, on any thread.
    pub unsafe fn new(kind: CallbackType, function: Option<CallbackFn>, argument: Opaque) -> Self {
        Self { function, argument, kind }
    }

    pub fn run(self, subject: Subject, code: Code) {
        let Self { function, argument, kind } = self;
        if let Some(function) = function {
            // SAFETY: `new` was promised this.
            unsafe { function(&CallbackInfo { subject, argument, kind, code }) };
        }
    }
}

/// What the user has attached to a handle or an RPC. Dropping it does not free it.
#[derive(Default)]
pub struct UserData {
    pointer: AtomicPtr<c_void>,
    free: AtomicCell<Option<FreeFn>>,
}

impl UserData {
    /// What it replaces is not freed.
    ///
    /// # Safety
    /// `free` must accept `pointer` once, on any thread. No other thread may set it meanwhile.
    pub unsafe fn set(&self, pointer: Opaque, free: Option<FreeFn>) {
        self.free.store(free);
        self.pointer.store(pointer.0, Release);
    }

    pub fn pointer(&self) -> Opaque {
        Opaque(self.pointer.load(Acquire))
    }

    pub fn free(&self) {
        // Most handles have none, and looking first spares those an atomic exchange.
        if let Some(free) = self.free.load().and_then(|_| self.free.take()) {
            // SAFETY: `set` was promised this, and the function has been taken out.
            unsafe { free(self.pointer().0) };
        }
    }
}

/// `struct hg_bulk_attr`.
#[repr(C)]
pub struct BulkAttributes {
    /// Zero is the host's memory.
    pub memory_type: c_int,
    _device: u64,
}

/// `struct na_init_info`.
#[repr(C)]
pub struct NetworkOptions {
    pub ip_subnet: *const c_char,
    pub auth_key: *const c_char,
    pub max_unexpected_size: usize,
    pub max_expected_size: usize,
    pub progress_mode: u8,
    _address_format: c_int,
    _max_contexts: u8,
    _thread_mode: u8,
    pub request_mem_device: u8,
}

/// `struct hg_init_info`.
#[repr(C)]
pub struct InitOptions {
    pub network: NetworkOptions,
    pub na_class: Opaque,
    _request_post: [u32; 2],
    pub auto_sm: u8,
    _sm_info_string: *const c_char,
    _checksum_level: c_int,
    pub no_bulk_eager: u8,
    _other_flags: [u8; 4],
    _traffic_class: c_int,
    _no_overflow: u8,
    _multi_recv: [u32; 2],
}
