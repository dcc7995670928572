//! The handlers of the functions that map memory, protect it or unload it.

use crate::call::{Arguments, Outcome, PASS_ON, call, done, report};
use crate::kernel::{MAP_ANONYMOUS, PROT_READ};
use crate::protocol::{Function, event};
use crate::{arch, ring, stack};

const MADV_GUARD_INSTALL: u32 = 102;
const MAP_FIXED: u64 = 0x10;
const MREMAP_DONTUNMAP: u64 = 4;
const MAP_FAILED: u64 = u64::MAX;

#[inline(never)]
pub extern "C" fn map(function: &Function, arguments: &Arguments) -> Outcome {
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
pub extern "C" fn unmap(function: &Function, arguments: &Arguments) -> Outcome {
    let &[address, size, ..] = arguments;
    report(event::UNMAPPED, function, address, size);

    let error = call(function, arguments);
    if error as i32 != 0 {
        report(event::STILL_MAPPED, function, address, size);
    }
    done(error)
}

#[inline(never)]
pub extern "C" fn remap(function: &Function, arguments: &Arguments) -> Outcome {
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
pub extern "C" fn protect(&[start, size, rights, ..]: &Arguments) -> Outcome {
    // If the start of a guard is made readable, the rest of it is a guard that starts at `end`.
    let last_byte = arch::page_size().wrapping_sub(1);
    let end = start.wrapping_add(size).wrapping_add(last_byte) & !last_byte;
    stack::note_guard(if rights & PROT_READ == 0 { start } else { end });
    PASS_ON
}

#[inline(never)]
pub extern "C" fn advise(&[start, _, advice, ..]: &Arguments) -> Outcome {
    if advice as u32 == MADV_GUARD_INSTALL {
        stack::note_guard(start);
    }
    PASS_ON
}

#[inline(never)]
pub extern "C" fn unload() -> Outcome {
    ring::await_all_read();
    PASS_ON
}
