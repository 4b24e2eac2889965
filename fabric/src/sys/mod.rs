//! The calls to Linux that need `unsafe`, behind safe functions.

mod backing;
mod foreign_listener;
mod interfaces;
mod mapping;
mod poller;
mod process;
mod stack;
mod tcp;
mod window;

// Code that shares memory with peers takes these from here, so that loom can stand in for them.
pub(crate) use std::sync::atomic::{AtomicU64, fence};

pub use backing::{are_backed, backed_len};
pub(crate) use foreign_listener::ForeignListener;
pub(crate) use interfaces::interfaces;
pub(crate) use mapping::{LazyMapping, Mapping, Protection, check_file_size, sealed_memfd};
pub use poller::Bell;
pub(crate) use poller::{Interest, Token, has_hung_up};
pub use process::Credentials;
pub(crate) use process::{Process, credentials, read_process};
pub use stack::is_stack_low;
pub(crate) use tcp::{acknowledged_bytes, unacknowledged_bytes, unanswered_for};
pub(crate) use window::Window;

/// The size of a page of memory.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// How often this thread has left its CPU to another while it could have run, as by yielding.
pub fn preemptions() -> u64 {
    // SAFETY: `rusage` has only numbers, so zeros are valid.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: `usage` is a writable rusage, and every Linux has `RUSAGE_THREAD`.
    unsafe { libc::getrusage(libc::RUSAGE_THREAD, &mut usage) };
    usage.ru_nivcsw as u64
}

#[inline]
pub(crate) fn monotonic_nanos() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a writable timespec, and every Linux has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The processor's own counter, where reading it is much cheaper than reading the clock.
#[inline]
pub(crate) fn ticks() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(not(target_arch = "x86_64"))]
    None
}

/// A word from the kernel's random source.
pub(crate) fn random() -> std::io::Result<u64> {
    random_bytes().map(u64::from_ne_bytes)
}

/// The kernel never cuts a request of up to 256 bytes short.
pub(crate) fn random_bytes<const N: usize>() -> std::io::Result<[u8; N]> {
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags))?;
    Ok(bytes)
}

/// Faults pages in ahead of their registration, as far as the kernel can (since Linux 5.14).
pub(crate) fn fault_in(address: usize, len: usize) {
    let start = address / page_size() * page_size();
    // SAFETY: populating changes no byte, and the kernel checks the range.
    let populate =
        |advice| unsafe { libc::madvise(start as *mut _, address + len - start, advice) } == 0;
    let _ = populate(libc::MADV_POPULATE_WRITE) || populate(libc::MADV_POPULATE_READ);
}
