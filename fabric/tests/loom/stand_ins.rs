//! What the included files take from the rest of the crate.

#[derive(Debug)]
pub struct Error(&'static str);

impl Error {
    pub fn protocol(what: &'static str) -> Self {
        Self(what)
    }
}

pub mod error {
    pub enum Fault {
        Revoked,
        OutOfRange,
    }
}

pub mod sys {
    use std::cell::RefCell;
    use std::collections::BTreeMap;
    use std::io;
    use std::os::fd::{BorrowedFd, OwnedFd};
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Relaxed;

    pub use loom::sync::atomic::{AtomicU64, fence};

    pub enum Protection {
        Writable,
    }

    /// Only the lines that the models touch exist, and a copy moves only its first word.
    #[derive(Clone, Debug)]
    pub struct Mapping {
        lines: Arc<BTreeMap<usize, [AtomicU64; 8]>>,
        len: usize,
    }

    thread_local!(static NEWEST: RefCell<Option<Mapping>> = const { RefCell::new(None) });

    pub fn sealed_memfd(_name: &str, len: usize) -> io::Result<OwnedFd> {
        NEWEST.set(Some(Mapping::new(len)));
        std::fs::File::open("/dev/null").map(Into::into)
    }

    impl Mapping {
        pub fn new(len: usize) -> Self {
            let touched =
                (0..1024).step_by(128).chain([4160, 4224]).chain((4096..len).step_by(16 << 10));
            let lines = touched.map(|offset| (offset, std::array::from_fn(|_| AtomicU64::new(0))));
            Self { lines: Arc::new(lines.collect()), len }
        }

        pub fn shared(_file: BorrowedFd<'_>, _: Protection) -> io::Result<Self> {
            Ok(NEWEST.with_borrow(|newest| newest.clone().unwrap()))
        }

        pub fn len(&self) -> usize {
            self.len
        }

        pub fn contains(&self, offset: usize, len: usize) -> bool {
            offset + len <= self.len
        }

        pub fn words(&self, offset: usize) -> &[AtomicU64; 8] {
            &self.lines[&offset]
        }

        pub fn word(&self, offset: usize) -> &AtomicU64 {
            &self.words(offset / 64 * 64)[offset % 64 / 8]
        }
    }

    #[derive(Clone, Debug)]
    pub struct Window<const LEN: usize>(Arc<Mapping>, usize);

    impl<const LEN: usize> Window<LEN> {
        pub fn new(mapping: &Arc<Mapping>, offset: usize) -> Self {
            Self(Arc::clone(mapping), offset)
        }

        pub fn is_same(&self, other: &Self) -> bool {
            Arc::ptr_eq(&self.0, &other.0) && self.1 == other.1
        }

        pub fn word(&self, offset: usize) -> &AtomicU64 {
            self.0.word(self.1 + offset)
        }

        pub fn copy_out(&self, offset: usize, into: &mut [u8]) {
            into[..8].copy_from_slice(&self.word(offset).load(Relaxed).to_ne_bytes());
        }

        /// # Safety
        /// It is safe, and only has the signature of the real one.
        pub unsafe fn copy_in(&self, offset: usize, from: &[u8]) {
            self.word(offset).store(u64::from_ne_bytes(*from.first_chunk().unwrap()), Relaxed);
        }
    }
}
