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

/// The kernel's record of a TCP socket, which is longer than libc's structure, and its length in words.
fn record(socket: BorrowedFd<'_>) -> Option<([u32; 128], usize)> {
    let mut words = [0u32; 128];
    let (mut len, into) = (size_of_val(&words) as libc::socklen_t, words.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, into, &mut len)
    };
    (status == 0).then_some((words, len as usize / size_of::<u32>()))
}

/// How many bytes its peer has acknowledged in all, or zero if the kernel does not tell.
pub(crate) fn acknowledged_bytes(socket: BorrowedFd<'_>) -> u64 {
    /// Of `tcpi_bytes_acked`, which Linux has since 4.1.
    const ACKNOWLEDGED: usize = 120 / size_of::<u32>();
    // SAFETY: the two words lie within the array, and any bytes are a valid number.
    record(socket).map_or(0, |(words, _)| unsafe {
        words.as_ptr().add(ACKNOWLEDGED).cast::<u64>().read_unaligned()
    })
}

/// libc's part of the record, and whether the socket has ever sent data.
pub(super) fn info(socket: BorrowedFd<'_>) -> Option<(libc::tcp_info, bool)> {
    /// Of `tcpi_data_segs_out`, which Linux has since 4.6.
    const SEGMENTS_SENT: usize = 156 / size_of::<u32>();
    const { assert!(size_of::<libc::tcp_info>() <= size_of::<[u32; 128]>()) };
    let (words, len) = record(socket)?;
    // SAFETY: it lies within the array, and any bytes are a valid `tcp_info`.
    let info = unsafe { words.as_ptr().cast::<libc::tcp_info>().read_unaligned() };
    Some((info, len <= SEGMENTS_SENT || words[SEGMENTS_SENT] > 0))
}

/// The time since the last acknowledgement, if one is overdue; otherwise zero.
pub(crate) fn unanswered_for(socket: BorrowedFd<'_>) -> Duration {
    // One probe of a full window may be on its way.
    let overdue = info(socket).filter(|(it, _)| it.tcpi_retransmits > 0 || it.tcpi_probes > 1);
    Duration::from_millis(overdue.map_or(0, |(info, _)| info.tcpi_last_ack_recv.into()))
}
