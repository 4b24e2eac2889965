//! Finds the cache lines on which a thread does atomic read-modify-writes. Every lock and every
//! reference count is among them.
//!
//! The processor's trap flag raises a signal before each instruction, whose operand is worked out.

use std::cell::Cell;
use std::collections::BTreeSet;

const TRAP_FLAG: u64 = 0x100;
const MOST: usize = 256;

thread_local! {
    static LINES: [Cell<u64>; MOST] = const { [const { Cell::new(0) }; MOST] };
}

pub fn start_recording() {
    // SAFETY: the handler touches only its arguments and a thread-local without a destructor. The
    // flag affects only this thread.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_trap as *const () as usize, libc::SA_SIGINFO);
        assert_eq!(libc::sigaction(libc::SIGTRAP, &action, std::ptr::null_mut()), 0);
        std::arch::asm!("pushfq", "or qword ptr [rsp], {}", "popfq", const TRAP_FLAG);
    }
}

pub fn stop_recording() -> BTreeSet<u64> {
    // SAFETY: it only clears the flag.
    unsafe {
        std::arch::asm!("pushfq", "and qword ptr [rsp], {}", "popfq", const !TRAP_FLAG as i64)
    };
    let lines = LINES.with(|lines| BTreeSet::from_iter(lines.iter().map(Cell::take)));
    assert!(lines.contains(&0), "there were too many to record");
    lines.into_iter().skip(1).collect()
}

extern "C" fn on_trap(_: i32, _: *mut libc::siginfo_t, context: *mut libc::ucontext_t) {
    // SAFETY: the kernel passes the thread's registers.
    let registers = unsafe { &(*context).uc_mcontext.gregs };
    if let Some(line) = atomic_operand(registers).map(|address| address / 64) {
        LINES.with(|lines| {
            lines.iter().find(|known| [0, line].contains(&known.get())).inspect(|it| it.set(line));
        });
    }
}

/// The address that the next instruction changes, if it has a `lock` prefix or is an `xchg`.
fn atomic_operand(registers: &[i64; 23]) -> Option<u64> {
    use libc::*;
    const BY_NUMBER: [i32; 16] = [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ];
    let register = |number: u8| registers[BY_NUMBER[usize::from(number)] as usize];
    let at = Cell::new(registers[REG_RIP as usize]);
    // SAFETY: it reads only within the instruction that is about to run.
    let next = || unsafe { *(at.replace(at.get() + 1) as *const u8) };
    let (mut is_locked, mut rex, mut byte) = (false, 0, next());
    while matches!(byte, 0xf0 | 0x66 | 0x40..=0x4f) {
        is_locked |= byte == 0xf0;
        rex = if byte >> 4 == 4 { byte } else { 0 };
        byte = next();
    }
    if !is_locked && !matches!(byte, 0x86 | 0x87) {
        return None;
    }
    let modrm = if byte == 0x0f { (next(), next()).1 } else { next() };
    let (mode, mut base, mut index) = (modrm >> 6, modrm & 7, 0);
    if mode == 3 {
        return None;
    }
    let is_relative = mode == 0 && base == 5;
    if base == 4 {
        let sib = next();
        let number = sib >> 3 & 7 | (rex & 2) << 2;
        (base, index) = (sib & 7, if number == 4 { 0 } else { register(number) << (sib >> 6) });
    }
    let has_no_base = mode == 0 && base == 5;
    let displacement = match mode {
        1 => i64::from(next() as i8),
        _ if mode == 2 || has_no_base => i32::from_le_bytes([(); 4].map(|()| next())).into(),
        _ => 0,
    };
    // An immediate may follow, which puts a static out by a few bytes, but always by the same.
    let base = match (is_relative, has_no_base) {
        (true, _) => at.get(),
        (_, true) => 0,
        _ => register(base | (rex & 1) << 3),
    };
    Some(base.wrapping_add(index).wrapping_add(displacement) as u64)
}
