//! Mapped memory that another process may change at any time.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use super::page_size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protection {
    ReadOnly,
    Writable,
}

/// A mapping. It never hands out a slice: its bytes are copied, or accessed as atomic words.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    protection: Protection,
    /// Set if a forked child lacks the mapping, and so must not unmap whatever is there.
    only_in: Option<u32>,
}

// SAFETY: a mapping belongs to no thread, and every method allows for concurrent change.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

/// Fails if a file of that length, even one in memory, would have SIGXFSZ kill the process.
pub(crate) fn check_file_size(len: usize) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len as u64 > limit => Err(rustix::io::Errno::FBIG.into()),
        _ => Ok(()),
    }
}

/// A memfd that keeps its size, so that a peer cannot make an access to it raise SIGBUS.
pub(crate) fn sealed_memfd(name: &str, len: usize) -> io::Result<OwnedFd> {
    check_file_size(len)?;
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// The length of a sealed memfd. Any other file is refused.
fn sealed_len(file: BorrowedFd<'_>) -> io::Result<usize> {
    // The seals come first, since `fstatfs` can block on other kinds of file.
    let is_sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
    // A hole in a file of huge pages raises SIGBUS when the host has none left.
    if !is_sealed || fs::fstatfs(file)?.f_type as u64 != libc::TMPFS_MAGIC as u64 {
        return Err(io::Error::other("the file is not a sealed memfd"));
    }
    Ok(fs::fstat(file)?.st_size as usize)
}

impl Mapping {
    /// Fresh zeroed memory of this process alone.
    pub fn private(len: usize) -> io::Result<Self> {
        let flags = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, flags, MapFlags::PRIVATE)? };
        Self::new(start.cast(), len, Protection::Writable, None)
    }

    /// Likewise, but a forked child lacks it: copy-on-write would part it from an adapter's pages.
    pub fn unforked(len: usize) -> io::Result<Self> {
        let mut mapping = Self::private(len)?;
        mapping.only_in = Some(std::process::id());
        mapping.advise(Advice::LinuxDontFork)?;
        Ok(mapping)
    }

    /// The whole of a sealed memfd, which may have come from a peer. `fork` does not inherit it.
    pub fn shared(file: BorrowedFd<'_>, protection: Protection) -> io::Result<Self> {
        Self::start_of(file, sealed_len(file)?, protection)
    }

    /// `len` is at most the file's [`sealed_len`].
    fn start_of(file: BorrowedFd<'_>, len: usize, protection: Protection) -> io::Result<Self> {
        let flags = match protection {
            Protection::ReadOnly => ProtFlags::READ,
            Protection::Writable => ProtFlags::READ | ProtFlags::WRITE,
        };
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, flags, MapFlags::SHARED, file, 0)? };
        let mapping = Self::new(start.cast(), len, protection, Some(std::process::id()))?;
        mapping.advise(Advice::LinuxDontFork)?;
        Ok(mapping)
    }

    fn new(
        start: *mut u8,
        len: usize,
        protection: Protection,
        only_in: Option<u32>,
    ) -> io::Result<Self> {
        let start = NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, len, protection, only_in })
    }

    /// Gives advice that leaves this process's view of the bytes as it is.
    pub fn advise(&self, advice: Advice) -> io::Result<()> {
        use Advice::{LinuxDontFork, LinuxHugepage, LinuxWipeOnFork};
        assert!(matches!(advice, LinuxDontFork | LinuxHugepage | LinuxWipeOnFork));
        // SAFETY: the range is this mapping, and none of that advice changes it.
        Ok(unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, advice) }?)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_writable(&self) -> bool {
        self.protection == Protection::Writable
    }

    /// Whether the caller is a forked child that lacks the mapping.
    pub fn is_absent(&self) -> bool {
        self.only_in.is_some_and(|process| process != std::process::id())
    }

    #[inline]
    pub fn contains(&self, offset: usize, len: usize) -> bool {
        offset <= self.len && len <= self.len - offset
    }

    /// The word at `offset`. In a read-only mapping, only relaxed loads are allowed.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.words::<1>(offset)[0]
    }

    pub fn words<const N: usize>(&self, offset: usize) -> &[AtomicU64; N] {
        assert!(offset.is_multiple_of(8) && self.contains(offset, 8 * N));
        // SAFETY: the words are aligned and mapped while `self` lives; atomics allow change.
        unsafe { self.start.add(offset).cast().as_ref() }
    }

    /// Reads a peer's bytes. They may be torn; the caller checks afterwards.
    #[inline]
    pub fn copy_out(&self, offset: usize, into: &mut [u8]) {
        assert!(self.contains(offset, into.len()));
        // SAFETY: the source is mapped, every byte value is valid, and no reference to it is
        // formed. `into` is an exclusive borrow, so it is not the source.
        unsafe {
            self.start.add(offset).as_ptr().copy_to_nonoverlapping(into.as_mut_ptr(), into.len())
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if !self.is_absent() {
            // Through libc, where a provider's own registration cache watches for it.
            // SAFETY: the range is this mapping, and every reference into it borrowed `self`.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

/// A peer's sealed memfd, mapped only as far as it has been read. It holds no descriptor.
#[derive(Debug)]
pub(crate) struct LazyMapping {
    mapping: Arc<Mapping>,
    file_len: usize,
}

impl LazyMapping {
    pub fn new(file: BorrowedFd<'_>) -> io::Result<Self> {
        let file_len = sealed_len(file)?;
        let mapping = Mapping::start_of(file, file_len.min(page_size()), Protection::ReadOnly)?;
        Ok(Self { mapping: Arc::new(mapping), file_len })
    }

    /// A mapping that contains the range, unless the file does not or the address space is full.
    ///
    /// It stays where it is for as long as it is held, however far `self` grows meanwhile.
    #[inline]
    pub fn covering(&mut self, offset: usize, len: usize) -> Option<Arc<Mapping>> {
        if !self.mapping.contains(offset, len) {
            self.grow(offset.checked_add(len).filter(|end| *end <= self.file_len)?)?;
        }
        Some(Arc::clone(&self.mapping))
    }

    #[cold]
    fn grow(&mut self, end: usize) -> Option<()> {
        let len = end.next_power_of_two().min(self.file_len);
        let remap = |start: NonNull<u8>, old_len| {
            // SAFETY: `start` is a shared mapping of the file, which the seal keeps from becoming
            // shorter than `len`, and the kernel picks the new address. An `old_len` of zero leaves
            // the old mapping as it is; any other is passed only while nothing refers to that.
            let new =
                unsafe { mm::mremap(start.as_ptr().cast(), old_len, len, MremapFlags::MAYMOVE) };
            NonNull::new(new.ok()?.cast())
        };
        // Moving keeps the pages that are faulted in. One that is being read is mapped again instead.
        match Arc::get_mut(&mut self.mapping) {
            Some(old) => (old.start, old.len) = (remap(old.start, old.len)?, len),
            None => {
                let start = remap(self.mapping.start, 0)?;
                self.mapping = Arc::new(Mapping { start, len, ..*self.mapping });
            }
        }
        Some(())
    }
}

#[test]
fn a_mapping_that_is_held_stays_valid_when_a_longer_one_replaces_it() {
    use std::os::fd::AsFd;
    use std::sync::atomic::Ordering::Relaxed;

    let (file, last) = (sealed_memfd("test", 1 << 24).unwrap(), (1 << 24) - 8);
    let owner = Mapping::shared(file.as_fd(), Protection::Writable).unwrap();
    let mut lazy = LazyMapping::new(file.as_fd()).unwrap();
    let short = lazy.covering(0, 8).unwrap();
    let long = lazy.covering(last, 8).unwrap();
    [0, last].into_iter().for_each(|offset| owner.word(offset).store(7, Relaxed));
    assert_eq!([short.word(0), long.word(0), long.word(last)].map(|it| it.load(Relaxed)), [7; 3]);
    assert!(short.len() < long.len() && lazy.covering(last, 9).is_none());
}
