//! What the kernel knows of a TCP connection.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

/// How many bytes the socket has taken that its peer is not known to have.
pub(crate) fn unacknowledged_bytes(socket: BorrowedFd<'_>) -> usize {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one int, or fails and leaves it alone.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    bytes as usize
}

/// The time since the last acknowledgement, if one is overdue; otherwise zero.
pub(crate) fn unanswered_for(socket: BorrowedFd<'_>) -> Duration {
    // SAFETY: zeros are a valid `tcp_info`, and the kernel writes at most `len` bytes of it.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let (mut len, into) = (size_of_val(&info) as libc::socklen_t, (&raw mut info).cast());
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len);
        info
    };
    // One probe of a full window may be on its way.
    let is_overdue = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    Duration::from_millis(if is_overdue { info.tcpi_last_ack_recv.into() } else { 0 })
}
