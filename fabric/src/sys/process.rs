//! Telling processes apart, and reading another one's memory.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::mm::Advice;
use smallvec::SmallVec;

use super::{Mapping, page_size};

/// Remembers the process that made it, so that a forked child can leave its parent's things alone.
#[derive(Debug)]
pub(crate) struct Process {
    id: u32,
    /// A page that `fork` zeroes, which spares a system call. Linux has them since 4.14.
    page: Option<Mapping>,
    /// The first word of that page, or else a word that is always zero.
    mark: &'static AtomicU64,
}

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        static ZERO: AtomicU64 = AtomicU64::new(0);
        let page = Mapping::private(page_size()).ok().filter(|page| {
            page.word(0).store(1, Relaxed);
            page.advise(Advice::LinuxWipeOnFork).is_ok()
        });
        // SAFETY: the page is aligned, and mapped while `self` lives, which `mark` never leaves.
        let mark = page.as_ref().map_or(&ZERO, |page| unsafe { page.start().cast().as_ref() });
        Self { id: std::process::id(), page, mark }
    }

    /// Whether the caller is a forked child of that process.
    #[inline]
    pub fn has_forked(&self) -> bool {
        self.mark.load(Relaxed) == 0 && self.confirm_fork()
    }

    #[cold]
    fn confirm_fork(&self) -> bool {
        self.page.is_some() || std::process::id() != self.id
    }
}

/// The process and user behind a local peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Credentials {
    /// The process id, or 0 if the process is in another pid namespace.
    pub pid: u32,
    /// The effective user id.
    pub uid: u32,
    /// The effective group id.
    pub gid: u32,
}

impl Credentials {
    pub(crate) fn is_own_user(self) -> bool {
        is_own_user(self.uid)
    }

    /// Why a link to this peer may not be, if so.
    pub(crate) fn refusal_reason(self, allow_other_users: bool) -> Option<String> {
        (!allow_other_users && !self.is_own_user()).then(|| {
            let own = rustix::process::geteuid().as_raw();
            format!("sm joins users {own} and {} only if both set `allow_other_users`", self.uid)
        })
    }
}

/// Who holds the other end of a Unix socket. The pid is 0 across pid namespaces.
pub(crate) fn credentials(socket: BorrowedFd<'_>) -> io::Result<Credentials> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, into) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `into` points to `len` writable bytes.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
        0 => Ok(Credentials { pid: peer.pid as u32, uid: peer.uid, gid: peer.gid }),
        _ => Err(io::Error::last_os_error()),
    }
}

/// In a user namespace, all the users that it does not map look like one, which is nobody's own.
fn is_own_user(uid: u32) -> bool {
    const UNMAPPED: u32 = 65534;
    let maps_everyone = || {
        std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"))
    };
    uid == rustix::process::geteuid().as_raw() && (uid != UNMAPPED || maps_everyone())
}

/// Fills `into` from the `parts` of process `pid`, each an address and a length, and returns that
/// process's word at `witness`.
///
/// Both come from one system call, so the word shows whether the pid still meant the process
/// that the caller had in mind.
pub(crate) fn read_process(
    pid: u32,
    parts: &[(u64, usize)],
    into: &mut [u8],
    witness: u64,
) -> io::Result<u64> {
    let mut word = [0; 8];
    let iovec = |base: *mut u8, iov_len| libc::iovec { iov_base: base.cast(), iov_len };
    let local = [iovec(into.as_mut_ptr(), into.len()), iovec(word.as_mut_ptr(), 8)];
    let remote = parts.iter().copied().chain([(witness, 8)]);
    let remote: SmallVec<[_; 2]> = remote.map(|(at, len)| iovec(at as *mut u8, len)).collect();
    let (pid, count) = (pid as i32, remote.len() as _);
    // SAFETY: the local vectors cover two exclusive borrows; the kernel checks the remote ones.
    match unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), count, 0) } {
        -1 => Err(io::Error::last_os_error()),
        read if read as usize == into.len() + 8 => Ok(u64::from_ne_bytes(word)),
        _ => Err(io::Error::from_raw_os_error(libc::EFAULT)),
    }
}
