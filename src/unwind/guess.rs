//! Ways to step out of a frame that has no unwind rules. Each proposes a caller, which the walk
//! then checks.

use super::{End, Memory};
use crate::arch::epilogue::Exit;
use crate::arch::prologue::Layout;
use crate::arch::{FP, Registers};

/// The caller, given the slot that holds the return address.
pub fn returning_from(slot: u64, fp: Option<u64>, memory: &impl Memory) -> Result<Registers, End> {
    Ok(Registers::at(memory.read(slot)?, slot.wrapping_add(8)).with_fp(fp))
}

pub fn by_frame_pointer(registers: &Registers, memory: &impl Memory) -> Result<Registers, End> {
    let fp = registers.get(FP).ok_or(End::NeedsRegister)?;
    if fp == 0 || fp % 8 != 0 {
        return Err(End::NoUnwindData);
    }
    returning_from(fp.wrapping_add(8), Some(memory.read(fp)?), memory)
}

/// As if the function had only just been called.
pub fn at_entry(registers: &Registers, memory: &impl Memory) -> Result<Registers, End> {
    returning_from(registers.sp(), registers.get(FP), memory)
}

pub fn by_prologue(
    layout: &Layout,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    let slot = match (layout.sp, layout.fp) {
        (Some(depth), _) => registers.sp().wrapping_add_signed(depth),
        (_, Some(depth)) => registers
            .get(FP)
            .ok_or(End::NeedsRegister)?
            .wrapping_add_signed(depth),
        _ => return Err(End::NoUnwindData),
    };
    let fp = match layout.saved_fp {
        _ if layout.fp_untouched => registers.get(FP),
        Some(depth) => memory.word(slot.wrapping_sub(depth as u64)),
        None => None,
    };
    returning_from(slot, fp, memory)
}

pub fn by_epilogue(
    exit: &Exit,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    let fp = match exit.saved_fp {
        Some(offset) => memory.word(registers.sp().wrapping_add(offset)),
        None => registers.get(FP).filter(|_| exit.fp_untouched),
    };
    returning_from(registers.sp().wrapping_add(exit.return_address), fp, memory)
}

/// Out of Go's `asmcgocall`. It keeps the goroutine, and below that its depth, where the Go version
/// likes.
pub fn to_goroutine(
    frame_size: u64,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    /// Where a goroutine's record has the top of its stack.
    const STACK_TOP: u64 = 8;
    let noted = |offset: u64| {
        let (depth, goroutine) = (
            memory.word(registers.sp().wrapping_add(offset))?,
            memory.word(registers.sp().wrapping_add(offset + 8))?,
        );
        ((8..1 << 30).contains(&depth) && depth % 8 == 0 && (1 << 32..1 << 47).contains(&goroutine))
            .then_some((depth, goroutine))
    };
    let (depth, goroutine) = if frame_size == 0 { [40, 0] } else { [0, 40] }
        .into_iter()
        .find_map(noted)
        .ok_or(End::NoUnwindData)?;
    returning_from(
        memory
            .read(goroutine + STACK_TOP)?
            .wrapping_sub(depth)
            .wrapping_add(frame_size),
        None,
        memory,
    )
}
