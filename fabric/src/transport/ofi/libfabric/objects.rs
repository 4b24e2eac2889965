//! The objects that make up one libfabric endpoint: opening them, and closing them in order.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr::{self, null_mut};

use super::abi::*;
use super::negotiate::Info;
use super::quirks::Quirks;
use crate::{Error, ErrorKind};

/// libfabric's number for an error, which is positive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub c_int);

/// A peer's entry in the address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerIndex(pub u64);

/// Each pointer is null or open.
pub struct Objects {
    pub info: Info,
    pub fabric: *mut fid_fabric,
    pub domain: *mut fid_domain,
    pub av: *mut fid_av,
    pub cq: *mut fid_cq,
    /// If it is open, receives complete here, where that costs no signal.
    pub quiet_cq: *mut fid_cq,
    pub ep: *mut fid_ep,
    pub wait_fd: Option<RawFd>,
}

// SAFETY: libfabric's objects belong to no thread. `ProviderDomain` serialises the calls on them.
unsafe impl Send for Objects {}
// SAFETY: as above.
unsafe impl Sync for Objects {}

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

impl Objects {
    pub fn open(info: Info, quirks: Quirks) -> Result<Self, Error> {
        let (library, entry) = (info.library, info.as_ptr());
        let (fabric, domain, av, cq, ep) =
            (null_mut(), null_mut(), null_mut(), null_mut(), null_mut());
        let mut all =
            Self { info, fabric, domain, av, cq, quiet_cq: null_mut(), ep, wait_fd: None };
        let failed = |call: &'static str| {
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
        };
        // SAFETY: this is the manual's sequence. Each call gets objects that the ones before have
        // opened, and attributes for which zero is the default.
        unsafe {
            all.fabric = made(|out| (library.fabric)((*entry).fabric_attr, out, null_mut()))
                .map_err(failed("fi_fabric"))?;
            all.domain =
                made(|out| ((*(*all.fabric).ops).domain)(all.fabric, entry, out, null_mut()))
                    .map_err(failed("fi_domain"))?;
            let ops = &*(*all.domain).ops;
            let mut av_attr = fi_av_attr { r#type: FI_AV_TABLE, ..std::mem::zeroed() };
            all.av = made(|out| (ops.av_open)(all.domain, &mut av_attr, out, null_mut()))
                .map_err(failed("fi_av_open"))?;
            let open_cq = |wait_obj| {
                let mut attr =
                    fi_cq_attr { format: FI_CQ_FORMAT_MSG, wait_obj, ..std::mem::zeroed() };
                made(|out| (ops.cq_open)(all.domain, &mut attr, out, null_mut()))
            };
            if let Ok(cq) = open_cq(FI_WAIT_FD) {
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
            all.ep = made(|out| (ops.endpoint)(all.domain, entry, out, null_mut()))
                .map_err(failed("fi_endpoint"))?;
            bind(all.ep, all.av, 0)
                .and_then(|()| match all.quiet_cq.is_null() {
                    true => bind(all.ep, all.cq, FI_SEND | FI_RECV),
                    false => bind(all.ep, all.cq, FI_SEND)
                        .and_then(|()| bind(all.ep, all.quiet_cq, FI_RECV)),
                })
                .map_err(failed("fi_ep_bind"))?;
            enable(all.ep).map_err(failed("fi_enable"))?;
        }
        Ok(all)
    }

    /// After this the provider touches no buffer and no context.
    pub fn close_endpoint(&mut self) {
        // SAFETY: the pointer is null or open, and is not kept.
        unsafe { close(std::mem::replace(&mut self.ep, null_mut())) };
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        self.close_endpoint();
        // SAFETY: each is null or open, and goes before the object that it was opened from.
        unsafe {
            close(self.quiet_cq);
            close(self.cq);
            close(self.av);
            close(self.domain);
            close(self.fabric);
        }
    }
}
