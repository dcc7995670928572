//! What a borrowed thread does here, untraced and with its signals blocked, and how it finds its way back.

use crate::kernel::{self, PROT_EXEC, PROT_READ, PROT_WRITE};
use crate::protocol::{CODE_SIZE, PAGE, REGION_SIZE, SHARED, SWITCH, errand, event};
use crate::{control, get, is_heard, patch, region, ring, set, stack, switch, table};
use core::sync::atomic::Ordering::{Acquire, Release, SeqCst};

/// How long the thread waits for rtop to take the memfd.
const OFFER_MS: u64 = 100;
const OFFER_AT_BIRTH_MS: u64 = 5000;
/// How long an exiting process waits for an rtop that shows no sign of life.
const EXIT_MS: u64 = 2000;

// Entered as a signal handler would be: it returns into `rt_sigreturn`, below a frame with the thread's own state.
// That call makes the kernel forget how much of an interrupted sleep is left. So if rdx says that the thread resumes
// with `restart_syscall`, the same frame is restored by hand.
core::arch::global_asm!(
    ".text",
    ".globl rtop_errand",
    ".type rtop_errand, @function",
    "rtop_errand:",
    ".cfi_startproc",
    "   push rdx",
    "   .cfi_adjust_cfa_offset 8",
    "   call {run}",
    "   pop rdx",
    "   .cfi_adjust_cfa_offset -8",
    "   cmp rdx, {restart_syscall}",
    "   je 2f",
    "   ret",
    "2: lea rbx, [rsp + 8]",
    "   mov rcx, [rbx + 224]",
    "   mov eax, 0xe7",
    "   xor edx, edx",
    "   xrstor64 [rcx]",
    "   mov edi, 2",
    "   lea rsi, [rbx + 296]",
    "   mov r10d, 8",
    "   mov eax, {sigprocmask}",
    "   syscall",
    "   mov rax, ss",
    "   mov rcx, cs",
    ".irp source, rax, [rbx+160], [rbx+176], rcx, [rbx+168]",
    "   push \\source",
    "   .cfi_adjust_cfa_offset 8",
    ".endr",
    "   lea rax, [rbx + 40]",
    ".irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx",
    "   mov \\register, [rax]",
    "   add rax, 8",
    ".endr",
    "   mov rcx, [rax + 8]",
    "   mov eax, {restart_syscall}",
    "   iretq",
    ".cfi_endproc",
    ".size rtop_errand, . - rtop_errand",
    run = sym run,
    restart_syscall = const 219,
    sigprocmask = const 14,
);

extern "C" fn run(what: u64, ticket: u64) {
    let is_alone = switch().is_on_errand.swap(1, Acquire) == 0;
    let result = match what {
        _ if !is_alone => Err(kernel::EAGAIN),
        errand::INSTALL => install(ticket, OFFER_MS),
        errand::INSTALL_AT_BIRTH => install(ticket, OFFER_AT_BIRTH_MS).map(|()| ask_to_hear_of_exit()),
        errand::REMOVE => remove(),
        _ => Ok(()),
    };
    if is_alone {
        switch().is_on_errand.store(0, Release);
    }
    table().outcome.store(ticket << 32 | result.err().unwrap_or(0) & 0xffff, Release);
    // A short program would be over before rtop had looked at its libraries.
    if what == errand::INSTALL_AT_BIRTH {
        kernel::wait(OFFER_AT_BIRTH_MS, || !is_heard() || get(&control().heartbeat.0) != 0);
    }
}

fn install(ticket: u64, patience_ms: u64) -> Result<(), u64> {
    const MADV_WIPEONFORK: u64 = 18;
    const MADV_DONTDUMP: u64 = 16;
    const CLOEXEC_AND_SEALING: u64 = 3;
    const SHARED_FIXED: u64 = 0x11;
    const PRIVATE_FIXED: u64 = 0x12;
    const EBUSY: u64 = 16;
    if is_heard() {
        return Err(EBUSY);
    }
    let (base, shared, shared_size) = (region() as u64, SHARED as u64, (REGION_SIZE - SHARED) as u64);
    // SAFETY: these calls concern only our own region and our own descriptor. The code is replaced by the same bytes,
    // so that it has a name in the process's mappings.
    unsafe {
        kernel::call(kernel::MADVISE, [base + SWITCH as u64, PAGE as u64, MADV_WIPEONFORK, 0, 0, 0])?;
        let name = c"rtop-heap".as_ptr() as u64;
        let file = kernel::call(kernel::MEMFD_CREATE, [name, CLOEXEC_AND_SEALING, 0, 0, 0, 0])?;
        table().offer.store(ticket << 32 | file, SeqCst);
        let map = |offset, size, rights, flags| {
            kernel::call(kernel::MMAP, [base + offset, size, rights, flags, file, offset])
        };
        let mapped = match kernel::wait(patience_ms, || table().answer.load(Acquire) == ticket) {
            true => map(0, CODE_SIZE as u64, PROT_READ | PROT_EXEC, PRIVATE_FIXED)
                .and_then(|_| map(shared, shared_size, PROT_READ | PROT_WRITE, SHARED_FIXED)),
            false => Err(kernel::EAGAIN),
        };
        table().offer.store(0, SeqCst);
        let _ = kernel::call(kernel::CLOSE, [file, 0, 0, 0, 0, 0]);
        mapped?;
        let _ = kernel::call(kernel::MADVISE, [base + shared, shared_size, MADV_DONTDUMP, 0, 0, 0]);
        set(&switch().pid, kernel::call(kernel::GETPID, [0; 6])?);
    }
    stack::find_tid();
    patch::all(true).inspect_err(|_| _ = patch::all(false))?;
    set(&table().session, ticket);
    // Only now is every free seen.
    switch().is_on.store(1, SeqCst);
    Ok(())
}

fn remove() -> Result<(), u64> {
    // Another rtop may have come in the meantime.
    if is_heard() { Ok(()) } else { patch::all(false) }
}

/// As the first handler of the process, ours runs last.
fn ask_to_hear_of_exit() {
    type Register = extern "C" fn(extern "C" fn(), u64, u64) -> i32;
    // SAFETY: rtop has put the address of `__cxa_atexit` there.
    unsafe { core::mem::transmute::<u64, Register>(get(&table().at_exit))(at_exit, 0, 0) };
}

extern "C" fn at_exit() {
    let mut is_alive = ring::report(event::EXITING, 0, 0, 0);
    while is_alive && is_heard() {
        let beat = get(&control().heartbeat.0);
        is_alive = kernel::wait(EXIT_MS, || !is_heard() || get(&control().heartbeat.0) != beat);
    }
}
