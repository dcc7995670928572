//! The few ptrace requests that we make. `PTRACE_ATTACH` is absent on purpose: it sends a
//! `SIGSTOP`.
//!
//! The kernel ties a tracee to the *thread* that seized it, so all requests for one stop come from
//! one thread.

use super::{Tid, check};
use std::io;

fn request(request: u32, tid: Tid, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: the requests made through this function take plain numbers and touch none of our
    // memory.
    check(unsafe { libc::ptrace(request as _, tid, address, data) }).map(drop)
}

/// Becomes the thread's tracer, without stopping it.
pub fn seize(tid: Tid) -> io::Result<()> {
    request(libc::PTRACE_SEIZE as _, tid, 0, 0)
}

/// Asks a seized thread to stop. It does so before it runs another instruction of its own.
pub fn interrupt(tid: Tid) -> io::Result<()> {
    request(libc::PTRACE_INTERRUPT as _, tid, 0, 0)
}

/// Lets a stopped thread go, and hands back the signal that it was about to receive (0 for none).
pub fn detach(tid: Tid, signal: i32) -> io::Result<()> {
    request(libc::PTRACE_DETACH as _, tid, 0, signal as usize)
}

/// Writes the register at `offset` in `user_regs_struct`.
pub fn set_register(tid: Tid, offset: usize, value: u64) -> io::Result<()> {
    request(libc::PTRACE_POKEUSER as _, tid, offset, value as usize)
}

pub fn registers(tid: Tid) -> io::Result<libc::user_regs_struct> {
    // SAFETY: all zeros is a valid `user_regs_struct`.
    let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    let mut place = libc::iovec {
        iov_base: (&raw mut registers).cast(),
        iov_len: size_of_val(&registers),
    };
    // SAFETY: the kernel writes at most `iov_len` bytes to `registers`.
    check(unsafe {
        libc::ptrace(
            libc::PTRACE_GETREGSET,
            tid,
            libc::NT_PRSTATUS as usize,
            &raw mut place,
        )
    })?;
    if place.iov_len != size_of_val(&registers) {
        return Err(io::Error::other("the thread runs 32-bit code"));
    }
    Ok(registers)
}

/// Why the thread is stopped. It fails with `ESRCH` unless the calling thread traces it and it is
/// stopped.
fn stop_reason(tid: Tid) -> io::Result<libc::siginfo_t> {
    // SAFETY: all zeros is a valid `siginfo_t`, and the kernel writes only to that.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        check(libc::ptrace(
            libc::PTRACE_GETSIGINFO,
            tid,
            0_usize,
            &raw mut info,
        ))
        .map(|_| info)
    }
}

fn is_event_stop(info: &libc::siginfo_t) -> bool {
    info.si_code == libc::PTRACE_EVENT_STOP << 8 | info.si_signo
}

/// The signal that a stopped thread was about to receive, 0 for none, or [`SYSCALL_STOP`]. `None`
/// if it is not stopped.
pub fn stop_signal(tid: Tid) -> Option<i32> {
    match stop_reason(tid) {
        Ok(info) if is_event_stop(&info) => Some(0),
        Ok(info) if info.si_signo == libc::SIGTRAP && info.si_code == SYSCALL_STOP => {
            Some(SYSCALL_STOP)
        }
        Ok(info) => Some(info.si_signo),
        // A job-control stop of a thread that was not seized has no reason on record.
        Err(error) => (error.raw_os_error() == Some(libc::EINVAL)).then_some(0),
    }
}

/// Whether job control has stopped the thread, as by `SIGSTOP`, so that it would be stopped without
/// us too.
pub fn is_group_stop(tid: Tid) -> bool {
    // Our own interrupt is the same event, but with `SIGTRAP` as its signal.
    stop_reason(tid).is_ok_and(|info| is_event_stop(&info) && info.si_signo != libc::SIGTRAP)
}

/// The thread's floating-point and vector registers, in the standard layout of `XSAVE`.
pub fn extended_state(tid: Tid) -> io::Result<Vec<u8>> {
    const NT_X86_XSTATE: usize = 0x202;
    let mut state = vec![0_u8; 32 << 10];
    let mut place = libc::iovec {
        iov_base: state.as_mut_ptr().cast(),
        iov_len: state.len(),
    };
    // SAFETY: the kernel writes at most `iov_len` bytes to `state`.
    check(unsafe { libc::ptrace(libc::PTRACE_GETREGSET, tid, NT_X86_XSTATE, &raw mut place) })?;
    state.truncate(place.iov_len);
    Ok(state)
}

pub fn set_registers(tid: Tid, registers: &libc::user_regs_struct) -> io::Result<()> {
    // SAFETY: the kernel only reads `registers`.
    check(unsafe { libc::ptrace(libc::PTRACE_SETREGS, tid, 0, std::ptr::from_ref(registers)) })
        .map(drop)
}

/// The signals that the thread blocks. In a call such as `ppoll`, older kernels give the call's
/// temporary mask, and those since 5.1 the one that comes back afterwards.
pub fn signal_mask(tid: Tid) -> io::Result<u64> {
    let mut mask = 0_u64;
    // SAFETY: the kernel writes the 8 bytes that it is told of.
    check(unsafe { libc::ptrace(libc::PTRACE_GETSIGMASK, tid, 8_usize, &raw mut mask) })
        .map(|_| mask)
}

pub fn set_signal_mask(tid: Tid, mask: u64) -> io::Result<()> {
    // SAFETY: the kernel reads the 8 bytes that it is told of.
    check(unsafe { libc::ptrace(libc::PTRACE_SETSIGMASK, tid, 8_usize, &raw const mask) }).map(drop)
}

/// One of the thread's seccomp filters, counted from the oldest. `ENOENT` says that there are no
/// more.
pub fn seccomp_filter(tid: Tid, index: usize) -> io::Result<Vec<libc::sock_filter>> {
    const PTRACE_SECCOMP_GET_FILTER: u32 = 0x420c;
    let mut filter = vec![
        libc::sock_filter {
            code: 0,
            jt: 0,
            jf: 0,
            k: 0
        };
        libc::BPF_MAXINSNS as usize
    ];

    // SAFETY: the kernel writes one filter, and accepts none of more than `BPF_MAXINSNS`
    // instructions.
    let length = check(unsafe {
        libc::ptrace(
            PTRACE_SECCOMP_GET_FILTER as _,
            tid,
            index,
            filter.as_mut_ptr(),
        )
    })?;
    filter.truncate(length as usize);
    Ok(filter)
}

/// Writes a word. Unlike `process_vm_writev`, this makes the main stack grow to the address on
/// every kernel.
pub fn write_word(tid: Tid, address: u64, value: u64) -> io::Result<()> {
    request(
        libc::PTRACE_POKEDATA as _,
        tid,
        address as usize,
        value as usize,
    )
}

/// Where the thread has registered for restartable sequences, if the kernel says.
pub fn rseq_area(tid: Tid) -> Option<u64> {
    const PTRACE_GET_RSEQ_CONFIGURATION: u32 = 0x420f;
    let mut words = [0_u64; 3];
    // SAFETY: the kernel writes at most the size that it is told.
    let size = unsafe {
        libc::ptrace(
            PTRACE_GET_RSEQ_CONFIGURATION as _,
            tid,
            size_of_val(&words),
            &raw mut words,
        )
    };
    Some(words[0]).filter(|&address| size > 0 && address != 0)
}

/// What a stop at the entry or the exit of a system call gives as its signal. It is no real one, so
/// the thread comes to no harm if we die before we resume it.
pub const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// Lets a stopped thread run until it next enters or leaves a system call, with `signal` (0 for
/// none).
pub fn run_to_syscall(tid: Tid, signal: i32) -> io::Result<()> {
    request(
        libc::PTRACE_SETOPTIONS as _,
        tid,
        0,
        libc::PTRACE_O_TRACESYSGOOD as usize,
    )?;
    request(libc::PTRACE_SYSCALL as _, tid, 0, signal as usize)
}

/// Has the command stop before its first instruction, traced by the thread that starts it.
pub fn trace_from_birth(command: &mut std::process::Command) {
    // SAFETY: the closure makes one system call, which is safe between `fork` and `exec`.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(command, || {
            request(libc::PTRACE_TRACEME as _, 0, 0, 0)
        })
    };
}
