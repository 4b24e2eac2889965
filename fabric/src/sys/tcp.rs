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

/// The kernel's record of a TCP socket, and whether the socket has ever sent data.
pub(super) fn info(socket: BorrowedFd<'_>) -> Option<(libc::tcp_info, bool)> {
    /// Of `tcpi_data_segs_out`, which Linux has since 4.6 and libc's structure lacks.
    const SEGMENTS_SENT: usize = 156 / size_of::<u32>();
    const { assert!(size_of::<libc::tcp_info>() <= size_of::<[u32; 128]>()) };
    let mut words = [0u32; 128];
    let (mut len, into) = (size_of_val(&words) as libc::socklen_t, words.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes, and any bytes are a valid `tcp_info`.
    let (status, info) = unsafe {
        let (socket, name) = (socket.as_raw_fd(), libc::TCP_INFO);
        let status = libc::getsockopt(socket, libc::IPPROTO_TCP, name, into, &mut len);
        (status, into.cast::<libc::tcp_info>().read_unaligned())
    };
    let is_known = len as usize > SEGMENTS_SENT * size_of::<u32>();
    (status == 0).then_some((info, !is_known || words[SEGMENTS_SENT] > 0))
}

/// The time since the last acknowledgement, if one is overdue; otherwise zero.
pub(crate) fn unanswered_for(socket: BorrowedFd<'_>) -> Duration {
    // One probe of a full window may be on its way.
    let overdue = info(socket).filter(|(it, _)| it.tcpi_retransmits > 0 || it.tcpi_probes > 1);
    Duration::from_millis(overdue.map_or(0, |(info, _)| info.tcpi_last_ack_recv.into()))
}
