//! The hooks. A call that is not sampled costs a dozen instructions and a jump, and leaves no frame
//! of ours.
//!
//! The C++ runtime does not know this code, so no exception may pass through a frame of it. A `new`
//! that can throw is therefore always jumped to, and only the form that cannot is called.

use crate::call::{Arguments, Outcome, PASS_ON};
use crate::handlers::Size;
use crate::hookable::traits::IS_CHECKED;
use crate::hookable::{self, Role};
use crate::protocol::{Function, HOOK_SIZE};
use crate::{arch, get, handlers, locks, mappings, strays, table};

/// The address of the hook of the function at this position in the table.
pub fn address(index: usize) -> u64 {
    let first = arch::first_hook();
    (first + index * HOOK_SIZE) as u64
}

/// Calls the handler of the function's role. The handlers are never inlined, because as one
/// function they would all need the stack of the largest.
pub extern "C" fn dispatch(function: &Function, arguments: &Arguments) -> Outcome {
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

/// Assembles a processor's stubs. They get the operands that all processors need, and then their own.
macro_rules! stubs {
    ($($line:literal),*; $($operands:tt)*) => {
        core::arch::global_asm!(
            $($line,)*
            stride = const crate::protocol::HOOK_SIZE,
            count = const crate::hookable::FUNCTIONS.len(),
            words_first_end = const crate::hookable::WORDS_FIRST_END,
            size_first_end = const crate::hookable::SIZE_FIRST_END,
            free_end = const crate::hookable::FREE_END,
            switch = const crate::protocol::SWITCH,
            table = const crate::protocol::TABLE,
            slots = const crate::protocol::SLOTS,
            filter = const crate::protocol::FILTER,
            function_size = const size_of::<crate::protocol::Function>(),
            bounds_offset = const crate::protocol::TABLE
                + core::mem::offset_of!(crate::protocol::Table, bounds_offset),
            stack_reserve = const crate::protocol::STACK_RESERVE,
            allocates = const core::mem::offset_of!(crate::protocol::Function, allocates),
            frees = const core::mem::offset_of!(crate::protocol::Function, frees),
            locks = const core::mem::offset_of!(crate::protocol::Function, locks),
            skipped_locks = const crate::protocol::SWITCH
                + core::mem::offset_of!(crate::protocol::Switch, skipped_locks),
            skipped_allocations = const crate::protocol::SWITCH
                + core::mem::offset_of!(crate::protocol::Switch, skipped_allocations),
            skipped_frees = const crate::protocol::SWITCH
                + core::mem::offset_of!(crate::protocol::Switch, skipped_frees),
            slot_bits = const crate::protocol::SLOT_BITS,
            bucket_bits = const crate::protocol::BUCKET_BITS,
            dispatch = sym crate::hooks::dispatch,
            $($operands)*
        );
    };
}
pub(crate) use stubs;
