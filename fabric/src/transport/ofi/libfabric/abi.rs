//! The part of libfabric's C interface that is used, in the layout of version 1.17.
//!
//! Structures that the library allocates are declared only as far as they are read. A test
//! compiles every name here against the installed headers.
#![allow(non_camel_case_types, reason = "these are C's names")]

use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($name:ident: $kind:ty = $value:expr;)*) => {
        $(pub const $name: $kind = $value;)*
        #[cfg(test)]
        const CONSTANTS: &[(&str, u64)] = &[$((stringify!($name), $name as u64)),*];
    };
}

/// A structure is `whole` if this side allocates it, and a `prefix` otherwise.
macro_rules! structures {
    ($($extent:ident $name:ident { $($field:ident: $kind:ty),* $(,)? })*) => {
        $(#[repr(C)] pub struct $name { $(pub $field: $kind),* })*
        #[cfg(test)]
        fn layouts() -> Vec<(String, u64)> {
            let mut facts = Vec::new();
            $(
                let name = concat!("struct ", stringify!($name));
                facts.extend((stringify!($extent) == "whole").then(|| (format!("sizeof({name})"), size_of::<$name>() as u64)));
                $(
                    let field = stringify!($field).trim_start_matches("r#");
                    facts.push((format!("offsetof({name}, {field})"), std::mem::offset_of!($name, $field) as u64));
                    facts.push((format!("sizeof((({name} *)0)->{field})"), size_of::<$kind>() as u64));
                )*
            )*
            facts
        }
    };
}

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_MULTI_RECV: u64 = 1 << 16;
    FI_SOURCE: u64 = 1 << 57;
    FI_CONTEXT: u64 = 1 << 59;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_ASYNC_IOV: u64 = 1 << 57;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_SAFE: c_int = 1;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_PROGRESS_MANUAL: c_int = 2;
    FI_AV_MAP: c_int = 1;
    FI_AV_TABLE: c_int = 2;
    FI_CQ_FORMAT_DATA: c_int = 3;
    FI_OPT_ENDPOINT: c_int = 0;
    FI_OPT_MIN_MULTI_RECV: c_int = 0;
    FI_BUS_PCI: c_int = 1;
    FI_RM_ENABLED: c_int = 2;
    FI_WAIT_NONE: c_int = 0;
    FI_WAIT_FD: c_int = 3;
    FI_GETWAIT: c_int = 5;
    FI_ENABLE: c_int = 6;
    FI_SOCKADDR_IN: u32 = 2;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_EAGAIN: isize = 11;
    FI_EAVAIL: isize = 259;
}

// From `fi_cxi_ext.h`, which only a build with that provider installs.
pub const FI_OPT_CXI_SET_OPTIMIZED_MRS: c_int = -(0xccc << 16) + 5;
pub const FI_OPT_CXI_SET_PROV_KEY_CACHE: c_int = -(0xccc << 16) + 7;

type Pointer = *mut c_void;
/// A slot of a table of operations that is never called.
type Unused = usize;

structures! {
    whole fi_info {
        next: *mut fi_info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize, dest_addrlen: usize,
        src_addr: Pointer, dest_addr: Pointer, handle: Pointer, tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr, domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr, nic: *const fid_nic,
    }
    prefix fid_nic { fid: fid, device_attr: *const fi_device_attr, bus_attr: *const fi_bus_attr }
    prefix fi_device_attr { name: *mut c_char }
    prefix fi_bus_attr { bus_type: c_int, attr: fi_pci_attr }
    whole fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8 }
    prefix fi_tx_attr { caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, inject_size: usize }
    prefix fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64, total_buffered_recv: usize, size: usize,
    }
    prefix fi_ep_attr { r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize }
    prefix fi_domain_attr {
        domain: Pointer, name: *mut c_char, threading: c_int, control_progress: c_int, data_progress: c_int,
        resource_mgmt: c_int, av_type: c_int, mr_mode: c_int, mr_key_size: usize, cq_data_size: usize, cq_cnt: usize,
        ep_cnt: usize, tx_ctx_cnt: usize, rx_ctx_cnt: usize, max_ep_tx_ctx: usize, max_ep_rx_ctx: usize,
        max_ep_stx_ctx: usize, max_ep_srx_ctx: usize, cntr_cnt: usize, mr_iov_limit: usize, caps: u64, mode: u64,
        auth_key: Pointer, auth_key_size: usize,
    }
    prefix fi_fabric_attr { fabric: Pointer, name: *mut c_char, prov_name: *mut c_char }
    whole fi_cq_attr {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int, wait_cond: c_int,
        wait_set: Pointer,
    }
    whole fi_av_attr {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: *const c_char, map_addr: Pointer,
        flags: u64,
    }
    whole fi_cq_data_entry { op_context: Pointer, flags: u64, len: usize, buf: Pointer, data: u64 }
    whole fi_msg {
        msg_iov: *const libc::iovec, desc: *mut Pointer, iov_count: usize, addr: u64, context: Pointer, data: u64,
    }
    // It grew in 1.20, but only for callers that ask for that version.
    prefix fi_cq_err_entry {
        op_context: Pointer, flags: u64, len: usize, buf: Pointer, data: u64, tag: u64, olen: usize, err: c_int,
        prov_errno: c_int, err_data: Pointer, err_data_size: usize,
    }
    whole fi_context2 { internal: [usize; 8] }

    whole fid { fclass: usize, context: Pointer, ops: *const fi_ops }
    prefix fid_fabric { fid: fid, ops: *const fi_ops_fabric }
    prefix fid_domain { fid: fid, ops: *const fi_ops_domain, mr: *const fi_ops_mr }
    prefix fid_av { fid: fid, ops: *const fi_ops_av }
    prefix fid_cq { fid: fid, ops: *const fi_ops_cq }
    prefix fid_ep { fid: fid, ops: *const fi_ops_ep, cm: *const fi_ops_cm, msg: *const fi_ops_msg, rma: *const fi_ops_rma }
    prefix fid_mr { fid: fid, mem_desc: Pointer, key: u64 }

    prefix fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, Pointer) -> c_int,
    }
    prefix fi_ops_fabric {
        size: usize,
        domain: unsafe extern "C" fn(*mut fid_fabric, *mut fi_info, *mut *mut fid_domain, Pointer) -> c_int,
        passive_ep: Unused, eq_open: Unused, wait_open: Unused,
        trywait: unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int,
    }
    prefix fi_ops_domain {
        size: usize,
        av_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_av_attr, *mut *mut fid_av, Pointer) -> c_int,
        cq_open: unsafe extern "C" fn(*mut fid_domain, *mut fi_cq_attr, *mut *mut fid_cq, Pointer) -> c_int,
        endpoint: unsafe extern "C" fn(*mut fid_domain, *mut fi_info, *mut *mut fid_ep, Pointer) -> c_int,
    }
    prefix fi_ops_mr {
        size: usize,
        reg: unsafe extern "C" fn(*mut fid, Pointer, usize, u64, u64, u64, u64, *mut *mut fid_mr, Pointer) -> c_int,
    }
    prefix fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(*mut fid_av, *const c_void, usize, *mut u64, u64, Pointer) -> c_int,
        insertsvc: Unused, insertsym: Unused,
        remove: unsafe extern "C" fn(*mut fid_av, *mut u64, usize, u64) -> c_int,
    }
    prefix fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_data_entry, usize) -> isize,
        readfrom: Unused,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }
    prefix fi_ops_ep {
        size: usize, cancel: Unused, getopt: Unused,
        setopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *const c_void, usize) -> c_int,
    }
    prefix fi_ops_cm { size: usize, setname: Unused, getname: unsafe extern "C" fn(*mut fid, Pointer, *mut usize) -> c_int }
    prefix fi_ops_msg {
        size: usize,
        recv: unsafe extern "C" fn(*mut fid_ep, Pointer, usize, Pointer, u64, Pointer) -> isize,
        recvv: Unused,
        recvmsg: unsafe extern "C" fn(*mut fid_ep, *const fi_msg, u64) -> isize,
        send: unsafe extern "C" fn(*mut fid_ep, Pointer, usize, Pointer, u64, Pointer) -> isize,
        sendv: Unused, sendmsg: Unused,
        inject: unsafe extern "C" fn(*mut fid_ep, *const c_void, usize, u64) -> isize,
    }
    prefix fi_ops_rma {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_ep, Pointer, usize, Pointer, u64, u64, u64, Pointer) -> isize,
    }
}

#[test]
fn every_size_offset_and_constant_matches_the_installed_headers() {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let compiles = |body: &str| {
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut compiler = compiler.spawn().map_err(|error| error.to_string())?;
        let headers = ["fabric", "fi_cm", "fi_domain", "fi_endpoint", "fi_errno", "fi_rma"];
        let source = headers.map(|header| format!("#include <rdma/{header}.h>\n")).concat() + body;
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        output
            .status
            .success()
            .then_some(())
            .ok_or(String::from_utf8_lossy(&output.stderr).into_owned())
    };
    if compiles("").is_err() {
        assert!(std::env::var_os("CALORIS_NO_SKIPS").is_none(), "this test may not be skipped");
        return std::io::stderr()
            .write_all(b"skipped: no C compiler, or no libfabric headers\n")
            .unwrap();
    }
    let facts = layouts()
        .into_iter()
        .chain(CONSTANTS.iter().map(|(name, value)| (name.to_string(), *value)));
    let checks: String = facts
        .map(|(fact, value)| format!("_Static_assert({fact} == {value}ull, \"\");\n"))
        .collect();
    assert!(compiles("_Static_assert(FI_MSG == 0, \"\");").is_err());
    compiles(&checks).unwrap_or_else(|complaints| panic!("{complaints}"));
}
