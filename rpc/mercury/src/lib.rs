//! Mercury's C API on caloris. `include/mercury.h` documents it.
//!
//! C code (a callback, a proc, a free function) may yield its user-level thread, and go on in another
//! thread of the system. So it is called with no lock held and outside any call of the engine's. And a
//! function that calls it leaves all use of the engine to others that are `#[inline(never)]`, or the
//! compiler could keep the address of a thread-local variable across the call.

// Each imports only from those before it in this order: code, abi, log, config, address, registry,
// message, queue, class, bulk, proc, handle, progress, c.
mod abi;
mod address;
mod bulk;
mod c;
mod class;
mod code;
mod config;
mod handle;
mod log;
mod message;
mod proc;
mod progress;
mod queue;
mod registry;
