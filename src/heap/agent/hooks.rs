//! The hooks. A call that is not sampled costs a dozen instructions and a jump, and leaves no frame of ours.
//!
//! The C++ runtime does not know this code, so no exception may pass through a frame of it. A `new` that can throw is
//! therefore always jumped to, and only the form that cannot is called.

use crate::protocol::{self, BUCKET_BITS, Function, REPORT_ALL, SLOT_BITS, event, role};
use crate::{SPREAD, at, control, get, is_heard, ring, set, slot, table};
use core::sync::atomic::Ordering::{Acquire, Release};
use core::sync::atomic::{AtomicU8, AtomicU64};

const STRIDE: usize = 128;
const PLACES: u32 = 7;
const MAP_ANONYMOUS: u64 = 0x20;
const MAP_FIXED: u64 = 0x10;
const MAP_FAILED: u64 = u64::MAX;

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
    "   cmp byte ptr [rip + rtop_region + {switch}], 0",
    "   je 2f",
    "   .if .Lindex < {first_free}",
    "       movabs r10, {spread}",
    "       imul r10, qword ptr fs:[0]",
    "       shr r10, 64 - {slot_bits}",
    "       shl r10, 6",
    "       lea r11, [rip + rtop_region + {slots}]",
    "       mov rax, [r11 + r10]",
    "       sub rax, rdi",
    "       jbe 3f",
    "       dec rax",
    "       mov [r11 + r10], rax",
    "   .elseif .Lindex < {first_other}",
    "       movabs r10, {spread}",
    "       imul r10, rdi",
    "       shr r10, 64 - {bucket_bits}",
    "       lea r11, [rip + rtop_region + {filter}]",
    "       cmp byte ptr [r11 + r10], 0",
    "       jne 3f",
    "   .else",
    "       jmp 3f",
    "   .endif",
    "2: jmp qword ptr [rip + rtop_region + {table} + .Lindex * {function_size}]",
    "3: lea r11, [rip + rtop_region + {table} + .Lindex * {function_size}]",
    "   jmp 4f",
    "   .balign {stride}",
    "   .set .Lindex, .Lindex + 1",
    ".endr",
    "4:",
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
    "5: jmp qword ptr [r11]",
    ".cfi_endproc",
    ".size rtop_hooks, . - rtop_hooks",
    stride = const STRIDE,
    count = const protocol::FUNCTION_COUNT,
    first_free = const protocol::FIRST_FREE,
    first_other = const protocol::FIRST_OTHER,
    switch = const protocol::SWITCH,
    table = const protocol::TABLE,
    slots = const protocol::SLOTS,
    filter = const protocol::FILTER,
    function_size = const size_of::<Function>(),
    spread = const SPREAD,
    slot_bits = const SLOT_BITS,
    bucket_bits = const BUCKET_BITS,
    dispatch = sym dispatch,
);

pub fn address(index: usize) -> u64 {
    let first: usize;
    // SAFETY: it only computes an address.
    unsafe { core::arch::asm!("lea {}, [rip + rtop_hooks]", out(reg) first, options(pure, nomem, nostack)) };
    (first + index * STRIDE) as u64
}

/// Unless the call is done, the hook goes on to jump to the real function.
#[repr(C)]
struct Outcome {
    result: u64,
    is_done: u64,
}

extern "C" fn dispatch(function: &Function, arguments: &[u64; 6]) -> Outcome {
    let result = if is_heard() { handle(function, arguments) } else { None };
    Outcome { result: result.unwrap_or(0), is_done: result.is_some().into() }
}

#[inline(always)]
fn call(function: &Function, &[a, b, c, d, e, f]: &[u64; 6]) -> u64 {
    type Any = extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64;
    // SAFETY: it is the address of a function that takes at most six integers.
    unsafe { core::mem::transmute::<u64, Any>(get(&function.callee))(a, b, c, d, e, f) }
}

#[inline(always)]
fn handle(function: &Function, arguments: &[u64; 6]) -> Option<u64> {
    let index = (core::ptr::from_ref(function).addr() - table().functions.as_ptr().addr()) / size_of::<Function>();
    let report = |event, address, size| ring::report(event, index, address, size);
    let allocated = |address, size| {
        // The block is noted before the program can hand it to a thread that frees it.
        if address != 0 && report(event::ALLOCATED, address, size) {
            remember(address);
        }
    };
    let allocate = |size| {
        let address = is_sampled(size).then(|| call(function, arguments))?;
        allocated(address, size);
        // What must throw gets its chance to.
        (address != 0 || get(&function.callee) == get(&function.real)).then_some(address)
    };
    let resize = |function, arguments: &[u64; 6]| {
        let &[old, size, ..] = arguments;
        let (was_sampled, is_sampled) = (forget(old) && report(event::RESIZING, old, 0), is_sampled(size));
        let address = call(function, arguments);
        if address == 0 && size != 0 && was_sampled {
            report(event::KEPT, old, 0);
            remember(old);
        } else if is_sampled {
            allocated(address, size);
        }
        Some(address)
    };
    let &[first, second, third, flags, ..] = arguments;
    match get(&function.role) {
        role::SIZE_FIRST => allocate(first),
        role::SIZE_SECOND => allocate(second),
        role::PRODUCT => allocate(first.checked_mul(second)?),
        role::POSIX_MEMALIGN => {
            let error = is_sampled(third).then(|| call(function, arguments))?;
            if error as i32 == 0 {
                // SAFETY: the function has just written the block's address there.
                allocated(unsafe { (first as *const u64).read_unaligned() }, third);
            }
            Some(error)
        }
        role::REALLOC => resize(function, arguments),
        // The real one may go on to `realloc` through a hook, or may not.
        role::REALLOCARRAY => {
            resize(&table().functions[protocol::FIRST_OTHER], &[first, second.checked_mul(third)?, 0, 0, 0, 0])
        }
        role::FREE => {
            if forget(first) {
                report(event::FREED, first, 0);
            }
            None
        }
        role::INTENT => {
            if first != 0 || index < protocol::FIRST_FREE {
                report(event::INTENT, first, 0);
            }
            None
        }
        role::MMAP if flags & (MAP_ANONYMOUS | MAP_FIXED) != 0 => {
            let address = call(function, arguments);
            if address != MAP_FAILED {
                report(if flags & MAP_ANONYMOUS != 0 { event::MAPPED } else { event::UNMAPPED }, address, second);
            }
            Some(address)
        }
        role::MUNMAP => {
            report(event::UNMAPPED, first, second);
            None
        }
        role::MREMAP => {
            report(event::UNMAPPED, first, second);
            let address = call(function, arguments);
            let (place, size) = if address == MAP_FAILED { (first, second) } else { (address, third) };
            report(event::REMAPPED, place, size);
            Some(address)
        }
        _ => None,
    }
}

/// A block counts one byte more than its size, so that an empty one can be sampled too. The stubs do the same.
fn is_sampled(size: u64) -> bool {
    let slot = slot();
    let left = get(&slot.countdown);
    if left > size {
        set(&slot.countdown, left - size - 1);
        return false;
    }
    let random = get(&slot.random).wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    set(&slot.random, random);
    if get(&control().is_exact) == 0 {
        set(&slot.countdown, get(at(protocol::DRAWS + 8 * ((random >> 40) as usize % protocol::DRAW_COUNT))));
    }
    true
}

fn bucket(address: u64) -> (&'static AtomicU8, impl Fn(u32) -> &'static AtomicU64) {
    let index = (address.wrapping_mul(SPREAD) >> (64 - BUCKET_BITS)) as usize;
    (at(protocol::FILTER + index), move |place| at(protocol::BUCKETS + 64 * index + 8 * place as usize))
}

fn remember(address: u64) {
    let (taken, place) = bucket(address);
    if taken.load(Acquire) & REPORT_ALL != 0 || (0..PLACES).any(|index| get(place(index)) == address) {
        return;
    }
    match (0..PLACES).find(|index| taken.fetch_or(1 << index, Acquire) >> index & 1 == 0) {
        Some(index) => set(place(index), address),
        None => _ = taken.fetch_or(REPORT_ALL, Release),
    }
}

/// Returns whether rtop may know the block.
fn forget(address: u64) -> bool {
    let (taken, place) = bucket(address);
    let bits = taken.load(Acquire);
    if address == 0 || bits == 0 || bits & REPORT_ALL != 0 {
        return address != 0 && bits != 0;
    }
    let Some(index) = (0..PLACES).find(|&index| get(place(index)) == address) else { return false };
    set(place(index), 0);
    taken.fetch_and(!(1 << index), Release);
    true
}
