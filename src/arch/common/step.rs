//! The parts of a step out of a frame that are the same on every processor.

use crate::arch::{FP, Memory, Registers};
use crate::model::frame::End;
use framehop::{FrameAddress, Unwinder};

const WORD_SIZE: u64 = size_of::<u64>() as u64;
/// A frame pointer points to the caller's frame pointer, which the return address follows.
pub const FRAME_RECORD_SIZE: u64 = 2 * WORD_SIZE;

/// The slot of the return address and the caller's frame pointer, from the record that `fp` points to.
pub fn frame_record(fp: Option<u64>, memory: &impl Memory) -> Result<(u64, u64), End> {
    let fp = fp.ok_or(End::NeedsRegister)?;
    if fp == 0 || !fp.is_multiple_of(WORD_SIZE) {
        return Err(End::NoUnwindData);
    }
    Ok((fp.wrapping_add(WORD_SIZE), memory.read(fp)?))
}

/// The stack pointer with which a function was entered, from how far below it the stack pointer or the
/// frame pointer is now.
pub fn sp_at_entry(
    sp_depth: Option<i64>,
    fp_depth: Option<i64>,
    registers: &Registers,
) -> Result<u64, End> {
    match (sp_depth, fp_depth) {
        (Some(depth), _) => Ok(registers.sp().wrapping_add_signed(depth)),
        (None, Some(depth)) => {
            let fp = registers.get(FP).ok_or(End::NeedsRegister)?;
            Ok(fp.wrapping_add_signed(depth))
        }
        (None, None) => Err(End::NoUnwindData),
    }
}

/// Has framehop turn `registers` into the caller's, and returns the return address.
pub fn by_framehop<U: Unwinder>(
    unwinder: &U,
    instruction: u64,
    registers: &mut U::UnwindRegs,
    memory: &impl Memory,
    cache: &mut U::Cache,
) -> Option<u64> {
    let address = FrameAddress::from_instruction_pointer(instruction);
    let mut read = |address| memory.word(address).ok_or(());
    let stepped = unwinder.unwind_frame(address, registers, cache, &mut read);
    stepped.ok().flatten()
}
