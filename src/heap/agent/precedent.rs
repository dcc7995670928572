//! Recognising a stack that rtop has unwound before, which spares both sides the copy.

use crate::get;
use crate::protocol::{
    IS_RELATIVE, PRECEDENT_WAYS, Precedent, precedent_key, precedents_of, relative_to_stack,
};
use crate::shared::Shared;
use core::sync::atomic::Ordering::Acquire;
use core::sync::atomic::fence;

const VALUE_BITS: u64 = (1 << 48) - 1;

/// One more than the number of the stack that has `depth` readable bytes above `sp`, or 0.
#[inline(always)]
pub fn find(shared: &Shared, function: u64, sp: u64, depth: u64) -> u64 {
    let key = precedent_key(function, depth);
    let ways: &[Precedent; PRECEDENT_WAYS] = shared.at(precedents_of(key));

    for precedent in ways {
        let stack = precedent.stack.load(Acquire);
        if precedent.key.load(Acquire) != key {
            continue;
        }

        let mut reads = precedent.reads.iter().take((stack >> 32) as u8 as usize);
        let is_same = reads.all(|read| is_there(get(read), sp, depth));

        // rtop may have begun to write another precedent here.
        fence(Acquire);
        if is_same && precedent.key.load(Acquire) == key && get(&precedent.stack) == stack {
            return u64::from(stack as u32) + 1;
        }
    }
    0
}

#[inline(always)]
fn is_there(read: u64, sp: u64, depth: u64) -> bool {
    let offset = 8 * ((read & !IS_RELATIVE) >> 48);
    if offset + 8 > depth {
        return false;
    }

    // SAFETY: the stack is readable that far.
    let word = unsafe { ((sp + offset) as *const u64).read_volatile() };
    if read & IS_RELATIVE == 0 {
        crate::arch::without_signature(word) == read & VALUE_BITS
    } else {
        relative_to_stack(word, sp, depth) | (IS_RELATIVE & VALUE_BITS) == read & VALUE_BITS
    }
}
