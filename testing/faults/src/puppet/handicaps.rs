//! Taking rights and resources away from this process.

use std::os::fd::AsRawFd;

use caloris_faults::Handicap;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub fn before_starting(handicap: &Handicap) {
    match *handicap {
        Handicap::AnotherUser => become_nobody(),
        Handicap::NoProcessReads => forbid(libc::SYS_process_vm_readv, libc::EPERM),
        Handicap::NoPrctl => forbid(libc::SYS_prctl, libc::EINVAL),
        Handicap::OpenFiles(count) => limit(Resource::Nofile, Some(count)),
        Handicap::FileSize(bytes) => limit(Resource::Fsize, Some(bytes)),
        _ => {}
    }
}

pub fn after_starting(handicap: &Handicap) {
    match *handicap {
        Handicap::SpareDescriptors(spare) => {
            let free: Vec<_> =
                (0..=spare).map(|_| std::fs::File::open("/dev/null").unwrap()).collect();
            limit(Resource::Nofile, free.last().map(|file| file.as_raw_fd() as u64));
        }
        Handicap::SpareAddressSpace(spare) => {
            limit(Resource::As, Some(address_space() + spare));
        }
        _ => {}
    }
}

/// The bytes that this process has mapped.
pub fn address_space() -> u64 {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    sizes.split(' ').next().unwrap().parse::<u64>().unwrap() * rustix::param::page_size() as u64
}

/// `None` lifts the limit as far as it goes.
pub fn limit(resource: Resource, to: Option<u64>) {
    let maximum = getrlimit(resource).maximum;
    setrlimit(resource, Rlimit { current: to.or(maximum), maximum }).unwrap();
}

pub fn become_nobody() {
    // SAFETY: it takes no pointer.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
}

fn forbid(call: libc::c_long, errno: libc::c_int) {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the program is valid while the kernel copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}
