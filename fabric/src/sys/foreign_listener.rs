//! A listening socket that a C library has opened in this process, and does not hand out.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{self, Shutdown};

/// Keeps child processes from holding the port: programs do not inherit the socket, and dropping
/// this frees the port whatever copies are left.
pub(crate) struct ForeignListener(OwnedFd);

impl ForeignListener {
    /// The socket that listens at `sockaddr`, if there is one and `/proc` is mounted.
    ///
    /// # Safety
    ///
    /// Its owner does not close it during the call.
    pub unsafe fn find(sockaddr: &[u8]) -> Option<Self> {
        let entries = std::fs::read_dir("/proc/self/fd").ok()?.flatten();
        let mut descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let found = descriptors.find(|&descriptor| listens_at(descriptor, sockaddr))?;
        // SAFETY: it is open, and the caller keeps it so.
        let socket = unsafe { BorrowedFd::borrow_raw(found) };
        fcntl_setfd(socket, FdFlags::CLOEXEC).ok()?;
        socket.try_clone_to_owned().ok().map(Self)
    }
}

impl Drop for ForeignListener {
    fn drop(&mut self) {
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

fn listens_at(descriptor: RawFd, sockaddr: &[u8]) -> bool {
    let mut name = [0u8; size_of::<libc::sockaddr_storage>()];
    let mut name_len = name.len() as libc::socklen_t;
    let mut listens: libc::c_int = 0;
    let (into, mut len) = ((&raw mut listens).cast(), size_of_val(&listens) as libc::socklen_t);
    // SAFETY: each call writes at most the length given. They only look, so it does not matter whose
    // the descriptor is, or whether it is still open.
    unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, into, &mut len);
        listens != 0
            && libc::getsockname(descriptor, name.as_mut_ptr().cast(), &mut name_len) == 0
            && name.get(..name_len as usize) == Some(sockaddr)
    }
}
