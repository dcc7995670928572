//! The few ptrace requests that we make. `PTRACE_ATTACH` is absent on purpose: it sends a
//! `SIGSTOP`.
//!
//! The kernel ties a tracee to the *thread* that seized it, so all requests for one stop come from
//! one thread.
//!
//! rustix has no `ptrace`. The calls must be to libc's function and not raw, since a test replaces
//! that function to answer as other kernels do.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;

use super::{Tid, check};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// What a stop at the entry or the exit of a system call gives as its signal. It is no real one, so
/// the thread comes to no harm if we die before we resume it.
pub const SYSCALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// The size of the kernel's `sigset_t`, which is smaller than libc's.
const SIGSET_BYTES: usize = size_of::<u64>();

fn request(request: u32, tid: Tid, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: the requests made through this function take plain numbers and touch none of our
    // memory.
    check(unsafe { libc::ptrace(request as _, tid, address, data) }).map(drop)
}

/// Becomes the thread's tracer, without stopping it.
pub fn seize(tid: Tid) -> io::Result<()> {
    request(libc::PTRACE_SEIZE as _, tid, 0, 0)
}

/// As [`seize`], and also of the threads that it starts from now on.
pub fn seize_with_offspring(tid: Tid) -> io::Result<()> {
    let options = libc::PTRACE_O_TRACECLONE as usize;
    request(libc::PTRACE_SEIZE as _, tid, 0, options)
}

/// Lets a stopped thread go on with `signal` (0 for none), and stays its tracer.
pub fn resume(tid: Tid, signal: i32) -> io::Result<()> {
    request(libc::PTRACE_CONT as _, tid, 0, signal as usize)
}

/// Leaves a thread to the job control that has stopped it, and stays its tracer.
pub fn listen(tid: Tid) -> io::Result<()> {
    request(libc::PTRACE_LISTEN as _, tid, 0, 0)
}

/// Asks a seized thread to stop. It does so before it runs another instruction of its own.
pub fn interrupt(tid: Tid) -> io::Result<()> {
    request(libc::PTRACE_INTERRUPT as _, tid, 0, 0)
}

/// Lets a stopped thread go, and hands back the signal that it was about to receive (0 for none).
pub fn detach(tid: Tid, signal: i32) -> io::Result<()> {
    request(libc::PTRACE_DETACH as _, tid, 0, signal as usize)
}

/// The general registers of a stopped thread.
pub fn registers(tid: Tid) -> io::Result<libc::user_regs_struct> {
    // SAFETY: all zeros is a valid `user_regs_struct`.
    let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
    let mut buffer = libc::iovec {
        iov_base: (&raw mut registers).cast(),
        iov_len: size_of_val(&registers),
    };

    // SAFETY: the kernel writes at most `iov_len` bytes to `registers`.
    check(unsafe {
        libc::ptrace(
            libc::PTRACE_GETREGSET,
            tid,
            libc::NT_PRSTATUS as usize,
            &raw mut buffer,
        )
    })?;

    if buffer.iov_len != size_of_val(&registers) {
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
        ))?;
        Ok(info)
    }
}

/// Whether the stop comes from our interrupt or from job control, and so delivers no signal.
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

/// Why a thread that was [seized with its offspring](seize_with_offspring) is stopped.
#[derive(Clone, Copy, Debug)]
pub enum Cause {
    /// It is about to receive a signal. `word` is the first of those that `code` gives a meaning.
    Signal {
        number: i32,
        code: i32,
        word: u64,
    },
    JobControl,
    /// It has started a thread.
    Clone,
    /// It is new, has been continued, or has been interrupted by us.
    Trap,
}

/// `None` if the thread is not stopped.
pub fn stop_cause(tid: Tid) -> Option<Cause> {
    let info = stop_reason(tid).ok()?;
    let is_clone = info.si_code == libc::PTRACE_EVENT_CLONE << 8 | libc::SIGTRAP;

    Some(match info.si_signo {
        libc::SIGTRAP if is_clone => Cause::Clone,
        libc::SIGTRAP if is_event_stop(&info) => Cause::Trap,
        _ if is_event_stop(&info) => Cause::JobControl,
        number => Cause::Signal {
            number,
            code: info.si_code,
            // SAFETY: the whole union is initialised, and any bits are a valid address.
            word: unsafe { info.si_addr() }.addr() as u64,
        },
    })
}

/// Whether job control has stopped the thread, as by `SIGSTOP`, so that it would be stopped without
/// us too.
pub fn is_group_stop(tid: Tid) -> bool {
    // Our own interrupt is the same event, but with `SIGTRAP` as its signal.
    stop_reason(tid).is_ok_and(|info| is_event_stop(&info) && info.si_signo != libc::SIGTRAP)
}

/// Reads one of the thread's sets of registers, or as much of it as `most` bytes hold.
fn register_set(tid: Tid, kind: usize, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0_u8; most];
    let mut buffer = libc::iovec {
        iov_base: bytes.as_mut_ptr().cast(),
        iov_len: bytes.len(),
    };

    // SAFETY: the kernel writes at most `iov_len` bytes to `bytes`.
    check(unsafe { libc::ptrace(libc::PTRACE_GETREGSET, tid, kind, &raw mut buffer) })?;
    bytes.truncate(buffer.iov_len);
    Ok(bytes)
}

/// The signals that the thread blocks. In a call such as `ppoll`, older kernels give the call's
/// temporary mask, and those since 5.1 the one that comes back afterwards.
pub fn signal_mask(tid: Tid) -> io::Result<u64> {
    let mut mask = 0_u64;
    // SAFETY: the kernel writes the 8 bytes that it is told of.
    check(unsafe { libc::ptrace(libc::PTRACE_GETSIGMASK, tid, SIGSET_BYTES, &raw mut mask) })?;
    Ok(mask)
}

pub fn set_signal_mask(tid: Tid, mask: u64) -> io::Result<()> {
    // SAFETY: the kernel reads the 8 bytes that it is told of.
    check(unsafe { libc::ptrace(libc::PTRACE_SETSIGMASK, tid, SIGSET_BYTES, &raw const mask) })
        .map(drop)
}

/// One of the thread's seccomp filters, counted from the oldest. `ENOENT` says that there are no
/// more.
pub fn seccomp_filter(tid: Tid, index: usize) -> io::Result<Vec<libc::sock_filter>> {
    const PTRACE_SECCOMP_GET_FILTER: u32 = 0x420c;
    const BLANK: libc::sock_filter = libc::sock_filter {
        code: 0,
        jt: 0,
        jf: 0,
        k: 0,
    };

    let mut filter = vec![BLANK; libc::BPF_MAXINSNS as usize];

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

    // This is a `struct ptrace_rseq_configuration`, which starts with the address.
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

    let address = words[0];
    (size > 0 && address != 0).then_some(address)
}

/// Lets a stopped thread run until it next enters or leaves a system call, with `signal` (0 for
/// none).
pub fn run_to_syscall(tid: Tid, signal: i32) -> io::Result<()> {
    let options = libc::PTRACE_O_TRACESYSGOOD as usize;
    request(libc::PTRACE_SETOPTIONS as _, tid, 0, options)?;
    request(libc::PTRACE_SYSCALL as _, tid, 0, signal as usize)
}

/// Makes the command stop before its first instruction, traced by the thread that starts it.
pub fn trace_from_birth(command: &mut Command) {
    let trace_me = || request(libc::PTRACE_TRACEME as _, 0, 0, 0);
    // SAFETY: the closure makes one system call, which is safe between `fork` and `exec`.
    unsafe { command.pre_exec(trace_me) };
}
