//! Which instruction has made a write that a debug register reports, and of what kind it is.

use super::Registers;
use super::code::{decode, decoder, is_write};
use crate::model::probe::Store;
use gimli::X86_64;
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic};

/// Whether two states of a thread are steps of one `rep` instruction. After the last, it has moved on.
pub fn is_same_string_store(earlier: &Registers, now: &Registers) -> bool {
    const LONGEST: u64 = 4;
    let change = |register| Some(now.get(register)?.wrapping_sub(earlier.get(register)?) as i64);
    let Some((count, place)) = change(X86_64::RCX).zip(change(X86_64::RDI)) else {
        return false;
    };

    let has_kept_step = [1, 2, 4, 8]
        .iter()
        .any(|&size| count.wrapping_mul(size).unsigned_abs() == place.unsigned_abs());
    count < 0 && has_kept_step && now.pc().wrapping_sub(earlier.pc()) <= LONGEST
}

/// Whether a thread with these registers is amid a `rep` instruction that writes. `code` is at its pc.
pub fn is_amid_string_store(code: &[u8], registers: &Registers) -> bool {
    decode(code, 0).is_some_and(|it| {
        it.has_rep_prefix() && writes_memory(&it) && registers.get(X86_64::RCX) != Some(0)
    })
}

/// How the last instruction of `code` writes. `None` if it does not, or ends elsewhere.
pub fn last_store(code: &[u8]) -> Option<Store> {
    let last = decoder(code, 0).into_iter().last()?;
    if last.is_invalid() || !writes_memory(&last) {
        return None;
    }
    match last.has_lock_prefix() || last.mnemonic() == Mnemonic::Xchg {
        true => Some(Store::Atomic),
        false => Some(Store::Plain),
    }
}

fn writes_memory(instruction: &Instruction) -> bool {
    let mut factory = InstructionInfoFactory::new();
    let accesses = factory.info(instruction).used_memory();
    accesses.iter().any(|it| is_write(it.access()))
}
