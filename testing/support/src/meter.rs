//! Counts the allocations and system calls of one thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicUsize};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// A test program that counts allocations makes this its `#[global_allocator]`.
pub struct Counting;

// SAFETY: it only passes the calls on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Costs {
    pub allocations: usize,
    pub system_calls: usize,
    /// Those that look at descriptors without waiting, which an engine makes by the clock.
    pub looks: usize,
}

/// Runs `body` a thousand times to warm up, then `times` times, on a thread whose system calls
/// the kernel reports to this one.
pub fn costs_of(times: usize, mut body: impl FnMut() + Send) -> Costs {
    let (listener, calls) = (AtomicI32::new(0), [AtomicUsize::new(0), AtomicUsize::new(0)]);
    std::thread::scope(|scope| {
        let watched = scope.spawn(|| {
            listener.store(report_system_calls(), SeqCst);
            (0..1000).for_each(|_| body());
            let before = (ALLOCATIONS.get(), calls.each_ref().map(|count| count.load(SeqCst)));
            (0..times).for_each(|_| body());
            Costs {
                allocations: ALLOCATIONS.get() - before.0,
                system_calls: calls[0].load(SeqCst) - before.1[0],
                looks: calls[1].load(SeqCst) - before.1[1],
            }
        });
        while listener.load(SeqCst) == 0 {
            std::thread::yield_now();
        }
        assert!(
            listener.load(SeqCst) > 0,
            "seccomp cannot report system calls here; that takes Linux 5.8"
        );
        count_until_exit(listener.load(SeqCst), &calls);
        watched.join().unwrap()
    })
}

fn report_system_calls() -> i32 {
    let mut everything = libc::sock_filter {
        code: libc::BPF_RET as u16,
        jt: 0,
        jf: 0,
        k: libc::SECCOMP_RET_USER_NOTIF,
    };
    let program = libc::sock_fprog { len: 1, filter: &mut everything };
    // SAFETY: the program is valid, and both calls affect only this thread.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
            &program,
        ) as i32
    }
}

fn count_until_exit(listener: i32, calls: &[AtomicUsize; 2]) {
    // SAFETY: each request gets the zeroed structure that the kernel expects for it.
    unsafe {
        loop {
            let mut call: libc::seccomp_notif = std::mem::zeroed();
            if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) != 0 {
                continue;
            }
            // Some machines have no fast clock; that is not the library's doing.
            let is_look = [libc::SYS_epoll_pwait, libc::SYS_ppoll].contains(&call.data.nr.into());
            calls[usize::from(is_look)]
                .fetch_add(usize::from(i64::from(call.data.nr) != libc::SYS_clock_gettime), SeqCst);
            let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
            libc::ioctl(
                listener,
                libc::SECCOMP_IOCTL_NOTIF_SEND,
                &libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags },
            );
            if i64::from(call.data.nr) == libc::SYS_exit {
                libc::close(listener);
                return;
            }
        }
    }
}
