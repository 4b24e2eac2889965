//! Large stretches of memory that buffers are cut from.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use rustix::mm::Advice;

use crate::sys::{Mapping, Protection, check_file_size, sealed_memfd};
use crate::{Error, ErrorKind};

/// Zeroed, page-aligned memory that costs nothing until it is touched.
#[derive(Debug)]
pub struct Arena {
    pub(super) mapping: Mapping,
    backing: Backing,
}

#[derive(Debug)]
enum Backing {
    Anonymous,
    /// With a read-only descriptor for peers, unless `/proc` is missing.
    Memfd(Option<OwnedFd>),
}

impl Arena {
    /// Memory that peers on `sm` can map, read-only. A forked child does not inherit it.
    ///
    /// Beyond the limit on the size of files (`ulimit -f`) it is anonymous memory instead.
    pub fn shared(len: usize) -> Result<Self, Error> {
        if check_file_size(len).is_err() {
            tracing::info!(len, "`ulimit -f` forbids a shared arena, so peers read it more slowly");
            return Self::anonymous(len);
        }
        let failed = |cause| cannot_map(len, cause);
        let file = sealed_memfd("caloris-arena", len).map_err(failed)?;
        let mapping = Mapping::shared(file.as_fd(), Protection::Writable).map_err(failed)?;
        let read_only = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()));
        Ok(Self { mapping, backing: Backing::Memfd(read_only.ok().map(OwnedFd::from)) })
    }

    /// Memory on transparent huge pages, if the host grants them.
    ///
    /// It is shared if the host has huge pages for memfds, and otherwise anonymous.
    pub fn huge(len: usize) -> Result<Self, Error> {
        let policy = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
        let arena = if policy.is_ok_and(|p| !p.contains("[never]") && !p.contains("[deny]")) {
            Self::shared(len)?
        } else {
            Self::anonymous(len)?
        };
        // A kernel without huge pages refuses, and ordinary pages serve.
        let _ = arena.mapping.advise(Advice::LinuxHugepage);
        Ok(arena)
    }

    /// Private memory that a forked child lacks.
    pub(super) fn unforked(len: usize) -> Result<Self, Error> {
        let mapping = Mapping::unforked(len).map_err(|cause| cannot_map(len, cause))?;
        Ok(Self { mapping, backing: Backing::Anonymous })
    }

    fn anonymous(len: usize) -> Result<Self, Error> {
        let mapping = Mapping::private(len).map_err(|cause| cannot_map(len, cause))?;
        Ok(Self { mapping, backing: Backing::Anonymous })
    }

    /// The memory. Whoever holds the arena decides who may use which part.
    pub fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.mapping.start(), self.mapping.len())
    }

    /// Gives the pages of `range` back to the system; they read as zero afterwards.
    ///
    /// # Safety
    /// The range must be whole pages of the arena, to which no reference exists.
    pub unsafe fn discard(&self, range: Range<usize>) {
        if self.mapping.is_absent() {
            return;
        }
        // It goes through libc, where a provider's own registration cache watches for it.
        let advice = match self.backing {
            Backing::Anonymous => libc::MADV_DONTNEED,
            Backing::Memfd(_) => libc::MADV_REMOVE,
        };
        // SAFETY: the caller vouches for the range.
        unsafe {
            let start = self.mapping.start().add(range.start);
            // Pages that the user has locked cannot be given back.
            if libc::madvise(start.as_ptr().cast(), range.len(), advice) != 0 {
                start.write_bytes(0, range.len());
            }
        }
    }

    pub(crate) fn file(&self) -> Option<BorrowedFd<'_>> {
        match &self.backing {
            Backing::Memfd(Some(file)) => Some(file.as_fd()),
            _ => None,
        }
    }

    pub(crate) fn address(&self) -> usize {
        self.mapping.start().addr().get()
    }
}

fn cannot_map(len: usize, cause: std::io::Error) -> Error {
    Error::os(ErrorKind::Exhausted, format_args!("cannot map {len} bytes"), cause)
}
