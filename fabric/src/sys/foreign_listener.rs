//! A listening socket that a C library has opened in this process, and does not hand out.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{self, Shutdown};
use rustix::process::{Resource, getrlimit};

use super::tcp::info;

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
        let found =
            descriptors.find(|&descriptor| listens(descriptor) && is_at(descriptor, sockaddr))?;
        // SAFETY: it is open, and the caller keeps it so.
        let socket = unsafe { BorrowedFd::borrow_raw(found) };
        fcntl_setfd(socket, FdFlags::CLOEXEC).ok()?;
        socket.try_clone_to_owned().ok().map(Self)
    }

    /// Resets the connections to its `sockaddr` that the library has accepted and has not answered
    /// for `age`. That makes it close them. It takes a system call for each possible descriptor, and
    /// needs no free one.
    ///
    /// # Safety
    ///
    /// The library closes none of them during the call.
    pub unsafe fn reset_unanswered(&self, sockaddr: &[u8], age: Duration) {
        let limit = getrlimit(Resource::Nofile).current.map_or(0, |it| it.min(1 << 20) as RawFd);
        for descriptor in (0..limit).filter(|it| is_at(*it, sockaddr) && !listens(*it)) {
            // SAFETY: with that address it is the library's, which the caller keeps open.
            let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
            // Until something is sent, the time of the last send is that of the connection.
            let is_unanswered = info(socket).is_some_and(|(info, has_sent)| {
                !has_sent && Duration::from_millis(info.tcpi_last_data_sent.into()) >= age
            });
            if is_unanswered {
                // After a mere shutdown, libfabric 1.17 may take the end for "try again".
                let _ = net::connect_unspec(socket);
            }
        }
    }
}

impl Drop for ForeignListener {
    fn drop(&mut self) {
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

// These two only look, so it does not matter whose the descriptor is, or whether it is still open.

fn listens(descriptor: RawFd) -> bool {
    let mut listens: libc::c_int = 0;
    let (into, mut len) = ((&raw mut listens).cast(), size_of_val(&listens) as libc::socklen_t);
    // SAFETY: it writes at most the length given.
    unsafe { libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_ACCEPTCONN, into, &mut len) };
    listens != 0
}

fn is_at(descriptor: RawFd, sockaddr: &[u8]) -> bool {
    let mut name = [0u8; size_of::<libc::sockaddr_storage>()];
    let mut len = name.len() as libc::socklen_t;
    // SAFETY: it writes at most the length given.
    let status = unsafe { libc::getsockname(descriptor, name.as_mut_ptr().cast(), &mut len) };
    status == 0 && name.get(..len as usize) == Some(sockaddr)
}
