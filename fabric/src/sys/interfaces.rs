//! This host's network interfaces.

use std::ffi::CStr;
use std::net::{SocketAddr, SocketAddrV6};

/// One address of a running interface.
pub(crate) struct Interface {
    pub name: String,
    /// Its port is 0. A link-local one has the interface's index as its scope.
    pub address: SocketAddr,
}

/// None if they cannot be listed.
pub(crate) fn interfaces() -> Vec<Interface> {
    let mut first = std::ptr::null_mut();
    // SAFETY: `first` is a writable pointer.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Vec::new();
    }
    let (mut found, mut next) = (Vec::new(), first);
    // SAFETY: `getifaddrs` made a null-terminated list, which lives until `freeifaddrs`. Each
    // name is a C string, and each address is null or of the type that its family says.
    unsafe {
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            let address = entry.ifa_addr;
            if address.is_null() || entry.ifa_flags & libc::IFF_RUNNING as u32 == 0 {
                continue;
            }
            let address = match i32::from((*address).sa_family) {
                libc::AF_INET => {
                    ((*address.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes(), 0).into()
                }
                libc::AF_INET6 => {
                    let address = *address.cast::<libc::sockaddr_in6>();
                    SocketAddrV6::new(address.sin6_addr.s6_addr.into(), 0, 0, address.sin6_scope_id)
                        .into()
                }
                _ => continue,
            };
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into_owned();
            found.push(Interface { name, address });
        }
        libc::freeifaddrs(first);
    }
    found
}
