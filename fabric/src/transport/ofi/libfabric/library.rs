//! Loading libfabric, and keeping it from taking the host program's signals.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use parking_lot::Mutex;

use super::abi::{fi_fabric_attr, fi_info, fid_fabric};
use crate::{Error, ErrorKind};

/// From 1.20 on, the library writes longer structures than those declared here.
const NEWEST_API: u32 = 1 << 16 | 18;

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

/// The library's entry points. It is never unloaded.
#[derive(Clone, Copy, Debug)]
pub struct Library {
    pub version: u32,
    pub getinfo: GetInfo,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

/// Runs `open` with the library, and then puts back the signal handlers that it has replaced.
///
/// Loading Debian's build takes six signals, and so does opening some providers.
pub fn with_library<T>(
    path: &Path,
    open: impl FnOnce(Library) -> Result<T, Error>,
) -> Result<T, Error> {
    static LOADED: Mutex<BTreeMap<CString, Library>> = Mutex::new(BTreeMap::new());
    let path =
        CString::new(path.as_os_str().as_bytes()).map_err(|cause| missing(&cause.to_string()))?;
    let mut loaded = LOADED.lock();
    let before: Vec<_> =
        (1..=libc::SIGRTMAX()).filter_map(|signal| Some((signal, action(signal)?))).collect();
    let library = loaded.get(&path).copied().map_or_else(|| Library::load(&path), Ok);
    let result = library.and_then(|library| open(*loaded.entry(path).or_insert(library)));
    for (signal, was) in before {
        if action(signal).is_some_and(|now| now.sa_sigaction != was.sa_sigaction) {
            // SAFETY: this is the action that the process had a moment ago.
            unsafe { libc::sigaction(signal, &was, std::ptr::null_mut()) };
        }
    }
    result
}

fn action(signal: c_int) -> Option<libc::sigaction> {
    let mut action = MaybeUninit::zeroed();
    // SAFETY: it only reads the action, and all zeros are a valid one.
    unsafe {
        (libc::sigaction(signal, std::ptr::null(), action.as_mut_ptr()) == 0)
            .then(|| action.assume_init())
    }
}

fn missing(cause: &str) -> Error {
    let remedy = "install it (`libfabric1` on Debian, `libfabric` on RHEL and conda-forge), or add its folder to LD_LIBRARY_PATH";
    Error::new(
        ErrorKind::Unsupported,
        format_args!("`ofi+` addresses need libfabric, which cannot be loaded ({cause}): {remedy}"),
    )
}

impl Library {
    fn load(path: &CStr) -> Result<Self, Error> {
        // SAFETY: the user asked for libfabric at this path. Each symbol version fixes the
        // signature and the layouts that it is given here.
        unsafe {
            let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if handle.is_null() {
                return Err(missing(&text(libc::dlerror())));
            }
            let version: unsafe extern "C" fn() -> u32 =
                symbol(handle, c"fi_version", c"FABRIC_1.0")?;
            Ok(Self {
                version: version(),
                getinfo: symbol(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
                strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
            })
        }
    }

    pub fn api_version(self) -> u32 {
        self.version.min(NEWEST_API)
    }

    /// The text of a code, of either sign.
    pub fn describe(self, code: c_int) -> String {
        // SAFETY: it returns a static string for any positive code.
        unsafe { text((self.strerror)(code.saturating_abs())) }
    }
}

/// # Safety
/// `handle` must be from `dlopen`, and `F` the type of a pointer to that function.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, Error> {
    #[cfg(target_env = "gnu")]
    // SAFETY: passed on to the caller.
    let address = unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) };
    #[cfg(not(target_env = "gnu"))]
    let address = (handle, version, std::ptr::null_mut::<c_void>()).2;
    if address.is_null() {
        return Err(missing(&format!("it lacks {name:?} of {version:?}")));
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

/// # Safety
/// `pointer` must be null or a C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        String::new()
    } else {
        // SAFETY: passed on to the caller.
        unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
    }
}
