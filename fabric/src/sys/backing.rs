//! Asking whether memory can be touched without SIGBUS: it can, unless it maps a file that has been
//! truncated. A file loses its end, so the last page of a range decides.

use std::ptr::NonNull;

use smallvec::SmallVec;

use super::page_size;

/// The most that one system call takes.
const IOV_MAX: usize = 1024;

/// Linux tells since 5.14.
fn is_backed(page: usize) -> bool {
    // SAFETY: populating changes no byte, and the kernel checks the range.
    let status =
        unsafe { libc::madvise((page * page_size()) as *mut _, 1, libc::MADV_POPULATE_READ) };
    status == 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}

/// How many of the bytes can be touched.
pub fn backed_len(bytes: NonNull<[u8]>) -> usize {
    let (start, page) = (bytes.addr().get(), page_size());
    let (mut low, mut high) = (start / page, (start + bytes.len()).saturating_sub(1) / page);
    if bytes.is_empty() || is_backed(high) {
        return bytes.len();
    }
    while low < high {
        let middle = low.midpoint(high);
        if is_backed(middle) { low = middle + 1 } else { high = middle }
    }
    (low * page).saturating_sub(start)
}

/// Whether all of the pieces can be touched. Many take one system call between them.
pub fn are_backed(pieces: impl IntoIterator<Item = NonNull<[u8]>>) -> bool {
    let (mut ends, shift) = (SmallVec::<[usize; 8]>::new(), page_size().ilog2());
    for piece in pieces.into_iter().filter(|piece| !piece.is_empty()) {
        let last = piece.addr().get() + piece.len() - 1;
        if ends.last().is_none_or(|end| end >> shift != last >> shift) {
            ends.push(last);
        }
    }
    ends.spilled() && ends.chunks(IOV_MAX).all(can_read)
        || ends.into_iter().all(|end| is_backed(end >> shift))
}

/// Has the kernel copy the byte at each address. False may only mean that the host forbids the call.
///
/// Sanitizers check these reads, so the bytes have to be the caller's, and not just on its pages.
fn can_read(addresses: &[usize]) -> bool {
    let mut scratch = [0u8; IOV_MAX];
    let byte_at = |address: &usize| libc::iovec { iov_base: *address as *mut _, iov_len: 1 };
    let from: Vec<_> = addresses.iter().map(byte_at).collect();
    let to = libc::iovec { iov_base: scratch.as_mut_ptr().cast(), iov_len: scratch.len() };
    // SAFETY: it writes only to `scratch`, and the kernel checks what it reads.
    let copied = unsafe {
        libc::process_vm_writev(libc::getpid(), from.as_ptr(), from.len() as _, &to, 1, 0)
    };
    copied == addresses.len() as isize
}
