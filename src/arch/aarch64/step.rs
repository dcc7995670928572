//! Steps out of a frame that need no unwind rules.
//!
//! Each proposes the caller's program counter, stack pointer and frame pointer. None checks that
//! they make sense: that is left to the walk.

use super::epilogue::Exit;
use super::prologue::{Kept, Layout};
use super::{FP, LR, Registers, SP, WORD_SIZE, without_signature};
use crate::arch::Memory;
use crate::arch::common::step::{frame_record, sp_at_entry};
use crate::model::frame::End;

pub use crate::arch::common::step::FRAME_RECORD_SIZE;

/// What Go's signal handler pushes before it injects a call.
const GO_INJECTION_SIZE: u64 = 16;

fn caller(return_address: u64, sp: u64, fp: Option<u64>) -> Registers {
    Registers::at(without_signature(return_address), sp).with_fp(fp)
}

/// The caller, given the slot that holds the return address, and the caller's frame pointer. If that
/// is not known, the slot is taken to be part of a frame record.
///
/// The slot can be anywhere in its frame, so the stack pointer is only a lower bound. See
/// [`stack_pointer`].
pub fn returning_from(slot: u64, fp: Option<u64>, memory: &impl Memory) -> Result<Registers, End> {
    let return_address = memory.read(slot)?;
    let fp = fp.or_else(|| memory.word(slot.wrapping_sub(WORD_SIZE)));
    Ok(caller(return_address, slot.wrapping_add(WORD_SIZE), fp))
}

pub fn by_frame_pointer(registers: &Registers, memory: &impl Memory) -> Result<Registers, End> {
    let (slot, caller_fp) = frame_record(registers.get(FP), memory)?;
    returning_from(slot, Some(caller_fp), memory)
}

/// Steps as if the function had only just been called.
pub fn at_entry(registers: &Registers, memory: &impl Memory) -> Result<Registers, End> {
    out_of_plt(0, registers, memory)
}

/// `depth` is what [`super::code::plt_depth`] gives.
pub fn out_of_plt(depth: u64, registers: &Registers, _: &impl Memory) -> Result<Registers, End> {
    let link = registers.get(LR).ok_or(End::NeedsRegister)?;
    Ok(caller(
        link,
        registers.sp().wrapping_add(depth),
        registers.get(FP),
    ))
}

pub fn by_prologue(
    layout: &Layout,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    let caller_sp = sp_at_entry(layout.sp, layout.fp, registers)?;

    let restore = |kept: Kept, register| match kept.slot {
        Some(depth) => memory.read(caller_sp.wrapping_sub(depth as u64)),
        None if kept.in_register => registers.get(register).ok_or(End::NeedsRegister),
        None => Err(End::NoUnwindData),
    };
    let return_address = restore(layout.return_address, LR)?;
    Ok(caller(
        return_address,
        caller_sp,
        restore(layout.caller_fp, FP).ok(),
    ))
}

pub fn by_epilogue(
    exit: &Exit,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    by_prologue(&exit.0, registers, memory)
}

/// The frame pointer of a frame with this layout and stack pointer, whose unwind rule puts the
/// canonical frame address `cfa_offset` bytes above the frame pointer.
pub fn frame_pointer(layout: &Layout, cfa_offset: i64, sp: u64) -> Option<u64> {
    // The code and the unwind rule each say where x29 points. In a `.cold` part, which is entered
    // with the frame already up, they differ, and the code's account is the wrong one.
    let fp_depth = layout.fp.filter(|&depth| depth == cfa_offset)?;
    sp.checked_add_signed(layout.sp?.checked_sub(fp_depth)?)
}

/// The stack pointer of a frame with this layout and frame pointer.
pub fn stack_pointer(layout: &Layout, fp: u64) -> Option<u64> {
    fp.checked_add_signed(layout.fp?.checked_sub(layout.sp?)?)
}

/// Steps out of a Go function whose frame has `frame_size` bytes. One that has a frame keeps its
/// return address at its stack pointer, and its caller's x29 just below that.
pub fn out_of_go_frame(
    frame_size: u64,
    _is_interrupted: bool,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    if frame_size == 0 {
        return at_entry(registers, memory);
    }

    // A function that was interrupted in its prologue may have its frame and not yet have saved x29.
    // Once it has, x29 points to the slot.
    let (sp, fp) = (registers.sp(), registers.get(FP));
    let fp_slot = sp.wrapping_sub(WORD_SIZE);
    let caller_fp = match fp {
        Some(fp) if fp != fp_slot => Some(fp),
        _ => memory.word(fp_slot),
    };
    Ok(caller(
        memory.read(sp)?,
        sp.wrapping_add(frame_size),
        caller_fp,
    ))
}

/// The code that Go's runtime has interrupted to inject a call, given the caller that
/// [`out_of_go_frame`] has found for that call. The runtime has pushed that code's link register.
pub fn before_injected_go_call(
    mut caller: Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    let sp = caller.sp();
    caller.set(LR, Some(memory.read(sp)?));
    caller.set(FP, memory.word(sp.wrapping_sub(WORD_SIZE)));
    caller.set(SP, Some(sp.wrapping_add(GO_INJECTION_SIZE)));
    Ok(caller)
}

/// How far above the stack pointer Go's `asmcgocall` has noted the depth of the stack that it has left,
/// and the goroutine.
pub fn asmcgocall_note_offsets(_frame_size: u64) -> Vec<[u64; 2]> {
    vec![[WORD_SIZE, 0]]
}

/// Steps out of `asmcgocall`, whose stack pointer on the goroutine's stack was `sp`.
pub fn out_of_asmcgocall(sp: u64, frame_size: u64, memory: &impl Memory) -> Result<Registers, End> {
    out_of_go_frame(frame_size, false, &Registers::at(0, sp), memory)
}
