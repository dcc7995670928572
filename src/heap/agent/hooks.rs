//! The hooks. A call that is not sampled costs a dozen instructions and a jump, and leaves no frame
//! of ours.
//!
//! The C++ runtime does not know this code, so no exception may pass through a frame of it. A `new`
//! that can throw is therefore always jumped to, and only the form that cannot is called.

use crate::call::{Arguments, Outcome, PASS_ON};
use crate::handlers::Size;
use crate::hookable::traits::IS_CHECKED;
use crate::hookable::{self, FUNCTIONS, Role};
use crate::protocol::{
    self, BUCKET_BITS, Function, HOOK_SIZE, SHORT_SPREAD, SLOT_BITS, Switch, Table,
};
use crate::{get, handlers, locks, mappings, strays, table};
use core::mem::offset_of;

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
    "   mov rax, [r11 + {locks}]",
    "   lock add [rip + rtop_region + {skipped_locks}], rax",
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
    locks = const offset_of!(Function, locks),
    skipped_locks = const protocol::SWITCH + offset_of!(Switch, skipped_locks),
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

/// Calls the handler of the function's role. The handlers are never inlined, because as one
/// function they would all need the stack of the largest.
extern "C" fn dispatch(function: &Function, arguments: &Arguments) -> Outcome {
    let number = get(&function.role);
    if number > Role::LAST as u64 {
        return PASS_ON;
    }
    // SAFETY: `Role` is a `u64` whose values run from 0 to `LAST` without a gap.
    let role = unsafe { core::mem::transmute::<u64, Role>(number) };

    let &[first, second, third, ..] = arguments;
    match role {
        Role::SizeFirst => handlers::allocate(function, arguments, first, Size::First),
        Role::SizeSecond => handlers::allocate(function, arguments, second, Size::Second),
        Role::Product => match first.checked_mul(second) {
            Some(size) => handlers::allocate(function, arguments, size, Size::Product),
            None => PASS_ON,
        },
        Role::WordsFirst => {
            handlers::allocate(function, arguments, first.wrapping_mul(8), Size::First)
        }
        Role::Text => handlers::copy_text(function, arguments),
        Role::PosixMemalign => handlers::posix_memalign(function, arguments),
        Role::Realloc => handlers::resize(function, first, second, third),
        // The real `reallocarray` may or may not reach `realloc` through a hook. Calling the real
        // `realloc` ourselves counts the block exactly once.
        Role::ReallocArray => match second.checked_mul(third) {
            Some(size) => handlers::resize(&table().functions[hookable::REALLOC], first, size, 0),
            None => PASS_ON,
        },
        Role::Free if function.has(IS_CHECKED) => strays::free(function, first),
        Role::Free => handlers::free(function, first),
        Role::Intent => handlers::intend(function, first),
        Role::Measure => strays::measure(first),
        Role::Mmap => mappings::map(function, arguments),
        Role::Munmap => mappings::unmap(function, arguments),
        Role::Mremap => mappings::remap(function, arguments),
        Role::Mprotect => mappings::protect(arguments),
        Role::Madvise => mappings::advise(arguments),
        Role::Unload => mappings::unload(),
        Role::Take => locks::take(function, arguments),
        Role::Release => locks::release(function, first),
        Role::Lend => locks::lend(function, second),
        Role::Prctl => locks::prctl(first, second),
    }
}
