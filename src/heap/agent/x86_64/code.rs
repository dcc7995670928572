//! Putting jumps into the code of a built-in allocator, and taking them out.
//!
//! Each jump replaces one instruction by one atomic store, so a thread runs either the old or the new
//! one. rtop has worked out the bytes.

use crate::kernel::{self, PROT_EXEC, PROT_READ, PROT_WRITE};
use crate::patch::LASTING;
use crate::protocol::Function;
use crate::{get, table};

/// The bits of the five bytes of a jump.
const JUMP_MASK: u64 = (1 << 40) - 1;
/// rtop has chosen each site so that its jump lies within so many aligned bytes.
const BLOCK: u64 = 16;

pub fn patch_code(installs: bool) -> Result<(), u64> {
    let (start, size) = (get(&table().code_start), get(&table().code_size));
    let protect = |rights| {
        // SAFETY: the pages are the program's code, and keep every right that they had.
        let result = unsafe { kernel::call(kernel::MPROTECT, [start, size, rights, 0, 0, 0]) };
        result.map(drop).map_err(|error| error | LASTING)
    };
    if size == 0 {
        return Ok(());
    }

    protect(PROT_READ | PROT_EXEC | PROT_WRITE)?;
    let mut are_all_done = true;
    for function in table().functions.iter().filter(|it| get(&it.site) != 0) {
        are_all_done &= swap(function, installs);
    }
    protect(PROT_READ | PROT_EXEC)?;

    if are_all_done {
        Ok(())
    } else {
        Err(kernel::EEXIST | LASTING)
    }
}

/// Returns false if the site has neither the jump nor its own bytes, as under a debugger's breakpoint.
fn swap(function: &Function, installs: bool) -> bool {
    let (own, jump) = (get(&function.site_bytes), get(&function.jump_bytes));
    let (old, new) = if installs { (own, jump) } else { (jump, own) };

    let site = get(&function.site);
    let word = site.min((site | (BLOCK - 1)).wrapping_sub(7));
    let shift = 8 * site.wrapping_sub(word) as u32;

    // SAFETY: the word is in the program's code.
    let before = unsafe { (word as *const u64).read_unaligned() };
    let now = before.wrapping_shr(shift) & JUMP_MASK;
    if now != old {
        return now == new;
    }

    let mut found = before;
    // SAFETY: the code is writable for now. The word lies within one cache line, so the exchange is
    // atomic and takes no bus lock.
    unsafe {
        core::arch::asm!(
            "lock cmpxchg [{word}], {after}",
            word = in(reg) word,
            after = in(reg) before ^ (old ^ new).wrapping_shl(shift),
            inout("rax") found,
            options(nostack),
        );
    }
    found == before
}
