//! Telling when a thread's stack is about to overflow.

use std::cell::Cell;
use std::mem::MaybeUninit;

/// The last eighth of a stack is left for the frames between two checks, and for giving up.
const RESERVE_FRACTION: usize = 8;
const LONGEST_STACK: usize = 64 << 30;
/// It covers every address, so that a thread's first check looks the real one up.
const NOT_LOOKED_UP: (usize, usize) = (0, usize::MAX);

thread_local! {
    /// The lowest address of this thread's stack, and the length of the reserve that starts there.
    static RESERVE: Cell<(usize, usize)> = const { Cell::new(NOT_LOOKED_UP) };
}

/// Whether the caller is in the last eighth of its thread's stack.
///
/// It is false on a stack that is not the thread's own, such as a coroutine's.
#[inline(always)]
pub fn is_stack_low() -> bool {
    let local = MaybeUninit::<u8>::uninit();
    let here = local.as_ptr().addr();
    is_in_reserve(here) && confirm(here)
}

#[inline(always)]
fn is_in_reserve(address: usize) -> bool {
    let (lowest, len) = RESERVE.get();
    address.wrapping_sub(lowest) < len
}

#[cold]
#[inline(never)]
fn confirm(address: usize) -> bool {
    if RESERVE.get() == NOT_LOOKED_UP {
        let (lowest, len) = bounds().unwrap_or_default();
        RESERVE.set((lowest, len / RESERVE_FRACTION));
    }
    is_in_reserve(address)
}

/// The lowest address and the length of this thread's stack.
fn bounds() -> Option<(usize, usize)> {
    // For the main thread, musl reports only as much as has been used so far.
    if cfg!(target_env = "musl") && rustix::thread::gettid() == rustix::process::getpid() {
        return None;
    }
    let mut attributes = MaybeUninit::uninit();
    // SAFETY: the thread is this one, so it exists, and `attributes` is writable.
    if unsafe { libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) } != 0 {
        return None;
    }
    let (mut lowest, mut len) = (std::ptr::null_mut(), 0);
    // SAFETY: the call above initialised `attributes`, and nothing uses it once it is destroyed.
    unsafe {
        libc::pthread_attr_getstack(attributes.as_ptr(), &mut lowest, &mut len);
        libc::pthread_attr_destroy(attributes.as_mut_ptr());
    }
    // With no limit, the main thread's is said to reach down to the heap, which grows into it.
    let kept = len.min(LONGEST_STACK);
    Some((lowest.addr() + len - kept, kept))
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::is_stack_low;

    /// How many KiB of frames fit before the stack is low.
    fn room() -> usize {
        let frame = [0u8; 1024];
        black_box(&frame);
        if is_stack_low() { 0 } else { black_box(room()) + 1 }
    }

    #[test]
    fn a_stack_is_low_once_most_of_it_is_used() {
        for kib in [256, 4096] {
            let thread = std::thread::Builder::new().stack_size(kib << 10).spawn(room);
            let room = thread.unwrap().join().unwrap();
            // The C library may hand out a cached stack of up to four times the size.
            assert!((kib / 3..kib * 4).contains(&room), "{room} of {kib} KiB");
        }
    }
}
