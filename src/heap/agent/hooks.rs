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
