//! The hooks. A call that is not sampled costs a dozen instructions and a jump, and leaves no frame
//! of ours.
//!
//! The C++ runtime does not know this code, so no exception may pass through a frame of it. A `new`
//! that can throw is therefore always jumped to, and only the form that cannot is called.

use crate::hookable::{self, FUNCTIONS, Role};
use crate::kernel::{MAP_ANONYMOUS, PROT_READ};
use crate::protocol::{
    self, BUCKET_BITS, Function, HOOK_SIZE, PAGE, SHORT_SPREAD, SLOT_BITS, Switch, Table, event,
};
use crate::sampling::{forget, is_sampled, remember};
use crate::{get, ring, stack, table};
use core::mem::offset_of;

const MADV_GUARD_INSTALL: u32 = 102;
const MAP_FIXED: u64 = 0x10;
const MREMAP_DONTUNMAP: u64 = 4;
const MAP_FAILED: u64 = u64::MAX;

// Each function gets a stub, which is its hook. A stub either jumps to the real function (label 2),
// or puts the address of the function's `Function` in r11 (label 3) and takes the slow path that
// all stubs share (label 4).
core::arch::global_asm!(
    ".text",
    ".balign {stride}",
    ".globl rtop_hooks",
    ".hidden rtop_hooks",
    ".type rtop_hooks, @function",
    "rtop_hooks:",
    ".cfi_startproc",
    ".set .Lindex, 0",
    ".rept {count}",
    "1:",
    // The size is counted down in the thread's slot, as `sampling::counts_down` does.
    "   .if .Lindex < {size_first_end}",
    "       imul r10d, dword ptr fs:[0], {spread}",
    "       shr r10d, 32 - {slot_bits}",
    "       shl r10d, 6",
    "       lea r11, [rip + rtop_region + {slots}]",
    "       .if .Lindex < {words_first_end}",
    "           imul rax, rdi, 8",
    "           neg rax",
    "           add rax, [r11 + r10]",
    "           jle 3f",
    "       .else",
    "           mov rax, [r11 + r10]",
    "           sub rax, rdi",
    "           jbe 3f",
    "       .endif",
    "       dec rax",
    "       mov [r11 + r10], rax",
    // The block to free is looked up in the filter, as `sampling::forget` does.
    "   .elseif .Lindex < {free_end}",
    "       imul r10d, edi, {spread}",
    "       shr r10d, 32 - {bucket_bits}",
    "       lea r11, [rip + rtop_region + {filter}]",
    "       cmp byte ptr [r11 + r10], 0",
    "       jne 3f",
    "   .else",
    "       jmp 3f",
    "   .endif",
    "2: jmp qword ptr [rip + rtop_region + {table} + .Lindex * {function_size}]",
    "   .org 1b + {exit_end}, 0xcc",
    "3: lea r11, [rip + rtop_region + {table} + .Lindex * {function_size}]",
    "   jmp 4f",
    "   .org 1b + {stride}, 0xcc",
    "   .set .Lindex, .Lindex + 1",
    ".endr",
    "4: cmp byte ptr [rip + rtop_region + {switch}], 0",
    "   je 5f",
    // The room on the thread's own stack is the stack pointer less the stack's base and the size of
    // its guard. That gives a huge number, and so the check passes, on any other stack, on the main
    // thread, for which glibc records no base, and while `bounds_offset` is not known.
    "   mov r10, [rip + rtop_region + {bounds_offset}]",
    "   mov rax, rsp",
    "   sub rax, qword ptr fs:[r10]",
    "   sub rax, qword ptr fs:[r10 + 16]",
    "   cmp rax, {stack_reserve}",
    "   jb 6f",
    // The pushed registers are the `Arguments`, and the `Outcome` comes back in rax and rdx.
    ".irp register, r11, r9, r8, rcx, rdx, rsi, rdi",
    "   push \\register",
    "   .cfi_adjust_cfa_offset 8",
    ".endr",
    "   mov rdi, r11",
    "   mov rsi, rsp",
    "   call {dispatch}",
    "   test rdx, rdx",
    ".irp register, rdi, rsi, rdx, rcx, r8, r9, r11",
    "   pop \\register",
    "   .cfi_adjust_cfa_offset -8",
    ".endr",
    "   jz 5f",
    "   ret",
    // The stack is nearly full, so the call is only counted.
    "6: mov rax, [r11 + {allocates}]",
    "   lock add [rip + rtop_region + {skipped_allocations}], rax",
    "   mov rax, [r11 + {frees}]",
    "   lock add [rip + rtop_region + {skipped_frees}], rax",
    "5: jmp qword ptr [r11]",
    ".cfi_endproc",
    ".size rtop_hooks, . - rtop_hooks",
    stride = const HOOK_SIZE,
    exit_end = const protocol::HOOK_EXIT_END,
    count = const FUNCTIONS.len(),
    words_first_end = const hookable::WORDS_FIRST_END,
    size_first_end = const hookable::SIZE_FIRST_END,
    free_end = const hookable::FREE_END,
    switch = const protocol::SWITCH,
    table = const protocol::TABLE,
    slots = const protocol::SLOTS,
    filter = const protocol::FILTER,
    function_size = const size_of::<Function>(),
    bounds_offset = const protocol::TABLE + offset_of!(Table, bounds_offset),
    stack_reserve = const protocol::STACK_RESERVE,
    allocates = const offset_of!(Function, allocates),
    frees = const offset_of!(Function, frees),
    skipped_allocations = const protocol::SWITCH + offset_of!(Switch, skipped_allocations),
    skipped_frees = const protocol::SWITCH + offset_of!(Switch, skipped_frees),
    spread = const SHORT_SPREAD as i32,
    slot_bits = const SLOT_BITS,
    bucket_bits = const BUCKET_BITS,
    dispatch = sym dispatch,
);

// `rtop_wrapper` calls the function in r11, and so leaves a frame while that runs. rtop writes the code
// of detours over `rtop_detours`. Its unwind rule holds wherever that code has pushed nothing.
core::arch::global_asm!(
    ".text",
    ".balign 16",
    ".globl rtop_wrapper, rtop_detours",
    ".hidden rtop_wrapper, rtop_detours",
    ".type rtop_wrapper, @function",
    ".type rtop_detours, @function",
    "rtop_wrapper:",
    ".cfi_startproc",
    "   push rax",
    "   .cfi_adjust_cfa_offset 8",
    "   call r11",
    "   pop rcx",
    "   .cfi_adjust_cfa_offset -8",
    "   ret",
    ".size rtop_wrapper, . - rtop_wrapper",
    ".balign 64",
    "rtop_detours:",
    "   .fill {size}, 1, 0xcc",
    ".size rtop_detours, . - rtop_detours",
    ".cfi_endproc",
    size = const protocol::DETOURS_SIZE,
);

/// The address of the hook of the function at this position in the table.
pub fn address(index: usize) -> u64 {
    let first: usize;
    // SAFETY: it only computes an address.
    unsafe {
        core::arch::asm!(
            "lea {}, [rip + rtop_hooks]",
            out(reg) first,
            options(pure, nomem, nostack),
        )
    };
    (first + index * HOOK_SIZE) as u64
}

/// What a handler has made of a call. Unless the call is done, the hook goes on to jump to the real
/// function.
#[repr(C)]
struct Outcome {
    result: u64,
    is_done: u64,
}

const PASS_ON: Outcome = Outcome {
    result: 0,
    is_done: 0,
};

fn done(result: u64) -> Outcome {
    Outcome { result, is_done: 1 }
}

type Arguments = [u64; 6];

/// Calls the handler of the function's role. The handlers are never inlined, because as one
/// function they would all need the stack of the largest.
extern "C" fn dispatch(function: &Function, arguments: &Arguments) -> Outcome {
    let number = get(&function.role);
    if number > Role::LAST as u64 {
        return PASS_ON;
    }
    // SAFETY: `Role` is a `u64` whose values run from 0 to `LAST` without a gap.
    let role = unsafe { core::mem::transmute::<u64, Role>(number) };

    match role {
        Role::SizeFirst => allocate(function, arguments, arguments[0]),
        Role::SizeSecond => allocate(function, arguments, arguments[1]),
        Role::Product => match arguments[0].checked_mul(arguments[1]) {
            Some(size) => allocate(function, arguments, size),
            None => PASS_ON,
        },
        Role::WordsFirst => allocate(function, arguments, arguments[0].wrapping_mul(8)),
        Role::Text => copy_text(function, arguments),
        Role::PosixMemalign => posix_memalign(function, arguments),
        Role::Realloc => resize(function, arguments[0], arguments[1], arguments[2]),
        // The real `reallocarray` may or may not reach `realloc` through a hook. Calling the real
        // `realloc` ourselves counts the block exactly once.
        Role::ReallocArray => match arguments[1].checked_mul(arguments[2]) {
            Some(size) => resize(&table().functions[hookable::REALLOC], arguments[0], size, 0),
            None => PASS_ON,
        },
        Role::Free => free(function, arguments[0]),
        Role::Intent => intend(function, arguments[0]),
        Role::Mmap => map(function, arguments),
        Role::Munmap => unmap(function, arguments),
        Role::Mremap => remap(function, arguments),
        Role::Mprotect => protect(arguments),
        Role::Madvise => advise(arguments),
        Role::Unload => unload(),
    }
}

#[inline(always)]
fn call(function: &Function, &[a, b, c, d, e, f]: &Arguments) -> u64 {
    type Any = extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64;
    // SAFETY: it is the address of a function that takes at most six integers.
    unsafe { core::mem::transmute::<u64, Any>(get(&function.callee))(a, b, c, d, e, f) }
}

#[inline(always)]
fn index_of(function: &Function) -> usize {
    (core::ptr::from_ref(function).addr() - table().functions.as_ptr().addr())
        / size_of::<Function>()
}

#[inline(always)]
fn report(event: u8, function: &Function, address: u64, size: u64) -> bool {
    ring::report(event, index_of(function), address, size)
}

/// Reports and remembers a new block, before the program can hand it to a thread that frees it.
#[inline(always)]
fn report_block(function: &Function, address: u64, size: u64) {
    if address != 0 && report(event::ALLOCATED, function, address, size) {
        remember(address);
    }
}

#[inline(never)]
extern "C" fn allocate(function: &Function, arguments: &Arguments, size: u64) -> Outcome {
    if !is_sampled(size) {
        return PASS_ON;
    }

    let address = call(function, arguments);
    report_block(function, address, size);

    // A `new` that throws has failed in the form that does not. The real one gets to throw.
    if address == 0 && get(&function.callee) != get(&function.real) {
        PASS_ON
    } else {
        done(address)
    }
}

#[inline(never)]
extern "C" fn posix_memalign(function: &Function, arguments: &Arguments) -> Outcome {
    if !is_sampled(arguments[2]) {
        return PASS_ON;
    }

    let error = call(function, arguments);
    if error as i32 == 0 {
        // SAFETY: the function has just written the block's address there.
        let address = unsafe { (arguments[0] as *const u64).read_unaligned() };
        report_block(function, address, arguments[2]);
    }
    done(error)
}

#[inline(never)]
extern "C" fn copy_text(function: &Function, arguments: &Arguments) -> Outcome {
    let address = call(function, arguments);
    if address != 0 {
        let mut size = 1;
        // SAFETY: the function has just written a string there. The reads are volatile, or the
        // compiler would call `strlen`.
        while unsafe { ((address + size - 1) as *const u8).read_volatile() } != 0 {
            size += 1;
        }
        if is_sampled(size) {
            report_block(function, address, size);
        }
    }
    done(address)
}

/// Only some functions have `flags`, or an alignment in their place.
#[inline(never)]
extern "C" fn resize(function: &Function, old: u64, size: u64, flags: u64) -> Outcome {
    let was_tracked = forget(old) && report(event::RESIZING, function, old, 0);
    let address = call(function, &[old, size, flags, 0, 0, 0]);

    if address == 0 && size != 0 && was_tracked {
        report(event::KEPT, function, old, 0);
        remember(old);
    } else if is_sampled(size) {
        report_block(function, address, size);
    }
    done(address)
}

#[inline(never)]
extern "C" fn free(function: &Function, address: u64) -> Outcome {
    if forget(address) {
        report(event::FREED, function, address, 0);
    }
    PASS_ON
}

#[inline(never)]
extern "C" fn intend(function: &Function, first_argument: u64) -> Outcome {
    // A `new` of 0 bytes still allocates, but a `delete` of null frees nothing.
    if first_argument != 0 || index_of(function) < hookable::SIZE_FIRST_END {
        report(event::INTENT, function, first_argument, 0);
    }
    PASS_ON
}

#[inline(never)]
extern "C" fn map(function: &Function, arguments: &Arguments) -> Outcome {
    let &[wanted, size, rights, flags, ..] = arguments;
    if flags & (MAP_ANONYMOUS | MAP_FIXED) == 0 {
        return PASS_ON;
    }
    if flags & MAP_FIXED != 0 && rights & PROT_READ == 0 {
        stack::note_guard(wanted);
    }

    let address = call(function, arguments);
    if address != MAP_FAILED {
        // A file that is mapped at a fixed address replaces whatever was there.
        let event = if flags & MAP_ANONYMOUS != 0 {
            event::MAPPED
        } else {
            event::UNMAPPED
        };
        report(event, function, address, size);
    }
    done(address)
}

#[inline(never)]
extern "C" fn unmap(function: &Function, arguments: &Arguments) -> Outcome {
    let &[address, size, ..] = arguments;
    report(event::UNMAPPED, function, address, size);

    let error = call(function, arguments);
    if error as i32 != 0 {
        report(event::STILL_MAPPED, function, address, size);
    }
    done(error)
}

#[inline(never)]
extern "C" fn remap(function: &Function, arguments: &Arguments) -> Outcome {
    let &[old, old_size, new_size, flags, ..] = arguments;
    report(event::UNMAPPED, function, old, old_size);

    let address = call(function, arguments);
    if address == MAP_FAILED {
        report(event::STILL_MAPPED, function, old, old_size);
        return done(address);
    }
    if flags & MREMAP_DONTUNMAP != 0 {
        report(event::REMAPPED, function, old, old_size);
    }
    report(event::REMAPPED, function, address, new_size);
    done(address)
}

#[inline(never)]
extern "C" fn protect(&[start, size, rights, ..]: &Arguments) -> Outcome {
    // If the start of a guard is made readable, the rest of it is a guard that starts at `end`.
    let end = start.wrapping_add(size).wrapping_add(PAGE as u64 - 1);
    stack::note_guard(if rights & PROT_READ == 0 { start } else { end });
    PASS_ON
}

#[inline(never)]
extern "C" fn advise(&[start, _, advice, ..]: &Arguments) -> Outcome {
    if advice as u32 == MADV_GUARD_INSTALL {
        stack::note_guard(start);
    }
    PASS_ON
}

#[inline(never)]
extern "C" fn unload() -> Outcome {
    ring::await_all_read();
    PASS_ON
}
