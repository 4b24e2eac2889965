//! The objects that make up a libfabric domain and its endpoints: opening them, and closing them in order.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr::{self, null_mut};

use super::abi::*;
use super::library::Library;
use super::negotiate::{Attributes, Info, LEAST_ROOM};
use super::quirks::{MultiReceive, Quirks};
use super::slingshot::NO_VNI;
use crate::{Error, ErrorKind};

/// libfabric's number for an error, which is positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub c_int);

/// A peer's entry in the address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerIndex(pub u64);

/// Each pointer is null or open.
pub struct DomainObjects {
    pub info: Info,
    pub fabric: *mut fid_fabric,
    pub domain: *mut fid_domain,
    /// Those that are open on it. It does not own them.
    pub endpoints: Vec<*mut fid_ep>,
}

/// Each pointer is null or open. It has to be closed before its domain.
pub struct EndpointObjects {
    /// The domain's.
    pub fabric: *mut fid_fabric,
    pub av: *mut fid_av,
    pub cq: *mut fid_cq,
    /// If it is open, receives complete here, where that costs no signal.
    pub quiet_cq: *mut fid_cq,
    pub ep: *mut fid_ep,
    pub wait_fd: Option<RawFd>,
}

// SAFETY: libfabric's objects belong to no thread. `ProviderDomain` serialises calls where needed.
unsafe impl Send for DomainObjects {}
// SAFETY: as above.
unsafe impl Sync for DomainObjects {}

pub fn check(status: c_int) -> Result<(), Code> {
    if status == 0 { Ok(()) } else { Err(Code(status.saturating_abs())) }
}

/// # Safety
/// `object` must be null or an open libfabric object, which is not used again.
pub unsafe fn close<T>(object: *mut T) {
    let fid = object.cast::<fid>();
    if !fid.is_null() {
        // SAFETY: every object starts with its `fid`.
        unsafe { ((*(*fid).ops).close)(fid) };
    }
}

/// # Safety
/// Both must be open libfabric objects.
pub unsafe fn bind<T, U>(object: *mut T, to: *mut U, flags: u64) -> Result<(), Code> {
    let fid = object.cast::<fid>();
    // SAFETY: every object starts with its `fid`.
    check(unsafe { ((*(*fid).ops).bind)(fid, to.cast(), flags) })
}

/// # Safety
/// `object` must be an open libfabric object.
pub unsafe fn enable<T>(object: *mut T) -> Result<(), Code> {
    let fid = object.cast::<fid>();
    // SAFETY: every object starts with its `fid`.
    check(unsafe { ((*(*fid).ops).control)(fid, FI_ENABLE, null_mut()) })
}

/// Keeps what a call writes only if it succeeds: some leave a freed pointer behind.
fn made<T>(call: impl FnOnce(&mut *mut T) -> c_int) -> Result<*mut T, Code> {
    let mut object = null_mut();
    check(call(&mut object)).map(|()| object)
}

fn failure(library: Library, call: &'static str) -> impl Fn(Code) -> Error {
    move |Code(code)| {
        let (kind, hint) = match code {
            libc::EADDRINUSE | libc::EBUSY | libc::EEXIST => (ErrorKind::AddressInUse, ""),
            libc::EINVAL if call == "fi_enable" => {
                (ErrorKind::Io, "; a small adapter may need a lower FI_UNIVERSE_SIZE")
            }
            libc::EMFILE | libc::ENFILE => {
                (ErrorKind::Exhausted, "; raise the limit on open files (`ulimit -n`)")
            }
            libc::ENOMEM => {
                (ErrorKind::Exhausted, "; check the limit on locked memory (`ulimit -l`)")
            }
            _ => (ErrorKind::Io, ""),
        };
        Error::new(kind, format_args!("{call}: {}{hint}", library.describe(code)))
    }
}

impl DomainObjects {
    pub fn open(info: Info, quirks: Quirks) -> Result<Self, Error> {
        let (library, entry) = (info.library, info.as_ptr());
        let mut all = Self { info, fabric: null_mut(), domain: null_mut(), endpoints: Vec::new() };
        // SAFETY: this is the manual's sequence, on an entry from `fi_getinfo`.
        unsafe {
            all.fabric = made(|out| (library.fabric)((*entry).fabric_attr, out, null_mut()))
                .map_err(failure(library, "fi_fabric"))?;
            all.domain =
                made(|out| ((*(*all.fabric).ops).domain)(all.fabric, entry, out, null_mut()))
                    .map_err(|code| match code {
                        Code(libc::ENOSYS) if quirks.is_slingshot => {
                            Error::new(ErrorKind::Unsupported, NO_VNI)
                        }
                        _ => failure(library, "fi_domain")(code),
                    })?;
            // With these on, one key opens all cached memory, and closing it revokes nothing. They
            // cannot be set, and do not apply, where this side chooses the keys.
            if quirks.is_slingshot && (*(*entry).domain_attr).mr_mode & FI_MR_PROV_KEY != 0 {
                for option in [FI_OPT_CXI_SET_PROV_KEY_CACHE, FI_OPT_CXI_SET_OPTIMIZED_MRS] {
                    let (control, mut is_on) = ((*(*all.domain).fid.ops).control, false);
                    if control(all.domain.cast(), option, (&raw mut is_on).cast()) != 0 {
                        tracing::warn!(
                            option,
                            "`cxi` refuses an option, so keys may outlast their memory"
                        );
                    }
                }
            }
        }
        Ok(all)
    }
}

impl Drop for DomainObjects {
    fn drop(&mut self) {
        // SAFETY: each is null or open, and goes before the object that it was opened from.
        unsafe {
            close(self.domain);
            close(self.fabric);
        }
    }
}

impl EndpointObjects {
    pub fn open(on: &DomainObjects, attrs: &Attributes) -> Result<Self, Error> {
        let (domain, entry, quirks) = (on.domain, on.info.as_ptr(), attrs.quirks);
        let (av, cq, quiet_cq, ep) = (null_mut(), null_mut(), null_mut(), null_mut());
        let mut all = Self { fabric: on.fabric, av, cq, quiet_cq, ep, wait_fd: None };
        let failed = |call| failure(on.info.library, call);
        // SAFETY: this is the manual's sequence. Each call gets objects that the ones before have
        // opened, and attributes for which zero is the default.
        unsafe {
            let ops = &*(*domain).ops;
            let r#type = if quirks.wants_address_map { FI_AV_MAP } else { FI_AV_TABLE };
            let mut av_attr = fi_av_attr { r#type, ..std::mem::zeroed() };
            all.av = made(|out| (ops.av_open)(domain, &mut av_attr, out, null_mut()))
                .map_err(failed("fi_av_open"))?;
            let open_cq = |wait_obj| {
                let mut attr =
                    fi_cq_attr { format: FI_CQ_FORMAT_DATA, wait_obj, ..std::mem::zeroed() };
                made(|out| (ops.cq_open)(domain, &mut attr, out, null_mut()))
            };
            if !quirks.never_signals
                && let Ok(cq) = open_cq(FI_WAIT_FD)
            {
                let mut fd: RawFd = -1;
                match check(((*(*cq).fid.ops).control)(
                    cq.cast(),
                    FI_GETWAIT,
                    ptr::from_mut(&mut fd).cast(),
                )) {
                    Ok(()) if fd >= 0 => (all.cq, all.wait_fd) = (cq, Some(fd)),
                    _ => close(cq),
                }
            }
            if all.cq.is_null() {
                all.cq = open_cq(FI_WAIT_NONE).map_err(failed("fi_cq_open"))?;
            }
            if all.wait_fd.is_some() && quirks.signals_each_completion {
                all.quiet_cq = open_cq(FI_WAIT_NONE).map_err(failed("fi_cq_open"))?;
            }
            all.ep = made(|out| (ops.endpoint)(domain, entry, out, null_mut()))
                .map_err(failed("fi_endpoint"))?;
            bind(all.ep, all.av, 0)
                .and_then(|()| match all.quiet_cq.is_null() {
                    true => bind(all.ep, all.cq, FI_SEND | FI_RECV),
                    false => bind(all.ep, all.cq, FI_SEND)
                        .and_then(|()| bind(all.ep, all.quiet_cq, FI_RECV)),
                })
                .map_err(failed("fi_ep_bind"))?;
            if attrs.has_multi_receive && quirks.multi_receive != MultiReceive::Rxm {
                let (set, room) = ((*(*all.ep).ops).setopt, ptr::from_ref(&LEAST_ROOM).cast());
                let (level, name) = (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV);
                let status = set(all.ep.cast(), level, name, room, size_of::<usize>());
                check(status).map_err(failed("fi_setopt"))?;
            }
            enable(all.ep).map_err(failed("fi_enable"))?;
        }
        Ok(all)
    }

    /// Closes the `fid_ep` alone. After this the provider touches no buffer and no context.
    pub fn close_ep(&mut self) {
        // SAFETY: the pointer is null or open, and is not kept.
        unsafe { close(std::mem::take(&mut self.ep)) };
    }

    pub fn close(&mut self) {
        self.close_ep();
        // SAFETY: each is null or open, and is not kept. The endpoint that used them is closed.
        unsafe {
            close(std::mem::take(&mut self.quiet_cq));
            close(std::mem::take(&mut self.cq));
            close(std::mem::take(&mut self.av));
        }
    }
}

impl Drop for EndpointObjects {
    fn drop(&mut self) {
        self.close();
    }
}
