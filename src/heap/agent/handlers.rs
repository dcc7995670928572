//! The handlers of the allocator's functions.

use crate::call::{Arguments, Outcome, PASS_ON, call, done, index_of, report};
use crate::check_tables::TAIL_LENGTH;
use crate::hookable::traits::{FILLS, IS_CHECKED, WIDENS};
use crate::protocol::{Function, event};
use crate::sampling::{forget, is_sampled, remember};
use crate::{get, hookable, strays};

/// Where an allocating function has the size among its arguments.
#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Size {
    First,
    Second,
    Product,
}

/// Reports and remembers a new block, before the program can hand it to a thread that frees it. Its
/// first `kept` bytes are those of an older block.
#[inline(always)]
fn report_block(function: &Function, address: u64, size: u64, kept: u64) {
    if address == 0 {
        return;
    }
    if function.has(IS_CHECKED) {
        strays::prepare(function, address, size, kept);
    }
    if report(event::ALLOCATED, function, address, size) {
        remember(address);
    }
}

#[inline(always)]
fn widened(function: &Function, size: u64) -> u64 {
    if function.has(WIDENS) {
        size.saturating_add(TAIL_LENGTH)
    } else {
        size
    }
}

#[inline(never)]
pub extern "C" fn allocate(
    function: &Function,
    arguments: &Arguments,
    size: u64,
    place: Size,
) -> Outcome {
    if !is_sampled(size) {
        return PASS_ON;
    }

    let mut arguments = *arguments;
    if function.has(WIDENS) {
        let wide = widened(function, size);
        match place {
            Size::First => arguments[0] = wide,
            Size::Second => arguments[1] = wide,
            Size::Product => (arguments[0], arguments[1]) = (1, wide),
        }
    }
    let address = call(function, &arguments);
    report_block(function, address, size, 0);

    // A `new` that throws has failed in the form that does not. The real one gets to throw.
    if address == 0 && get(&function.callee) != get(&function.real) {
        PASS_ON
    } else {
        done(address)
    }
}

#[inline(never)]
pub extern "C" fn posix_memalign(function: &Function, arguments: &Arguments) -> Outcome {
    let &[place, alignment, size, ..] = arguments;
    if !is_sampled(size) {
        return PASS_ON;
    }

    let error = call(
        function,
        &[place, alignment, widened(function, size), 0, 0, 0],
    );
    if error as i32 == 0 {
        // SAFETY: the function has just written the block's address there.
        let address = unsafe { (place as *const u64).read_unaligned() };
        report_block(function, address, size, 0);
    }
    done(error)
}

#[inline(never)]
pub extern "C" fn copy_text(function: &Function, arguments: &Arguments) -> Outcome {
    let address = call(function, arguments);
    if address != 0 {
        let mut size = 1;
        // SAFETY: the function has just written a string there. The reads are volatile, or the
        // compiler would call `strlen`.
        while unsafe { ((address + size - 1) as *const u8).read_volatile() } != 0 {
            size += 1;
        }
        if is_sampled(size) {
            report_block(function, address, size, size);
        }
    }
    done(address)
}

/// Only some functions have `flags`, or an alignment in their place.
#[inline(never)]
pub extern "C" fn resize(function: &Function, old: u64, size: u64, flags: u64) -> Outcome {
    if function.has(IS_CHECKED) && old != 0 {
        strays::end_life(function, old);
    }
    let was_tracked = forget(old) && report(event::RESIZING, function, old, 0);

    // A block that has room for the new size is not widened, since the program may count on it to
    // stay where it is. Nor is one of size 0, which is freed.
    let kept = if function.has(FILLS) && old != 0 {
        strays::usable_size(old)
    } else {
        0
    };
    let asked = if size > kept {
        widened(function, size)
    } else {
        size
    };
    let address = call(function, &[old, asked, flags, 0, 0, 0]);

    if address == 0 && size != 0 && was_tracked {
        report(event::KEPT, function, old, 0);
        remember(old);
    } else if is_sampled(size) {
        report_block(function, address, size, kept);
    }
    done(address)
}

#[inline(never)]
pub extern "C" fn free(function: &Function, address: u64) -> Outcome {
    if forget(address) {
        report(event::FREED, function, address, 0);
    }
    PASS_ON
}

#[inline(never)]
pub extern "C" fn intend(function: &Function, first_argument: u64) -> Outcome {
    // A `new` of 0 bytes still allocates, but a `delete` of null frees nothing.
    if first_argument != 0 || index_of(function) < hookable::SIZE_FIRST_END {
        report(event::INTENT, function, first_argument, 0);
    }
    PASS_ON
}
