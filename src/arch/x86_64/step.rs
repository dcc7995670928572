//! Steps out of a frame that need no unwind rules.
//!
//! Each proposes the caller's program counter, stack pointer and frame pointer. None checks that
//! they make sense: that is left to the walk.

use super::epilogue::Exit;
use super::prologue::Layout;
use super::{FP, Registers, WORD_SIZE};
use crate::arch::Memory;
use crate::arch::common::step::{frame_record, sp_at_entry};
use crate::model::frame::End;

pub use crate::arch::common::step::FRAME_RECORD_SIZE;

/// The caller, given the slot that holds the return address, and the caller's frame pointer.
pub fn returning_from(slot: u64, fp: Option<u64>, memory: &impl Memory) -> Result<Registers, End> {
    let return_address = memory.read(slot)?;
    Ok(Registers::at(return_address, slot.wrapping_add(WORD_SIZE)).with_fp(fp))
}

pub fn by_frame_pointer(registers: &Registers, memory: &impl Memory) -> Result<Registers, End> {
    let (slot, caller_fp) = frame_record(registers.get(FP), memory)?;
    returning_from(slot, Some(caller_fp), memory)
}

/// Steps as if the function had only just been called.
pub fn at_entry(registers: &Registers, memory: &impl Memory) -> Result<Registers, End> {
    returning_from(registers.sp(), registers.get(FP), memory)
}

/// `depth` is what [`super::code::plt_depth`] gives.
pub fn out_of_plt(
    depth: u64,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    let slot = registers.sp().wrapping_add(depth);
    returning_from(slot, registers.get(FP), memory)
}

pub fn by_prologue(
    layout: &Layout,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    let slot = sp_at_entry(layout.sp, layout.fp, registers)?;

    let caller_fp = match layout.saved_fp {
        _ if layout.fp_untouched => registers.get(FP),
        Some(depth) => memory.word(slot.wrapping_sub(depth as u64)),
        None => None,
    };
    returning_from(slot, caller_fp, memory)
}

pub fn by_epilogue(
    exit: &Exit,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    let sp = registers.sp();
    let caller_fp = match exit.saved_fp {
        Some(offset) => memory.word(sp.wrapping_add(offset)),
        None if exit.fp_untouched => registers.get(FP),
        None => None,
    };
    returning_from(sp.wrapping_add(exit.return_address), caller_fp, memory)
}

/// The frame pointer of a frame with this layout and stack pointer, whose unwind rule puts the
/// canonical frame address `cfa_offset` bytes above the frame pointer.
pub fn frame_pointer(layout: &Layout, cfa_offset: i64, sp: u64) -> Option<u64> {
    // The code and the unwind rule each say where rbp points. In a `.cold` part, which is entered
    // with the frame already up, they differ, and the code's account is the wrong one.
    let fp_depth = layout.fp?;
    if fp_depth.checked_add(WORD_SIZE as i64) != Some(cfa_offset) {
        return None;
    }

    sp.checked_add_signed(layout.sp?.checked_sub(fp_depth)?)
}

/// Steps out of a Go function that has `frame_size` bytes between its stack pointer and its return
/// address. One that has a frame keeps its caller's rbp at the top of it.
pub fn out_of_go_frame(
    frame_size: u64,
    is_interrupted: bool,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<Registers, End> {
    let fp = registers.get(FP);
    let slot = registers.sp().wrapping_add(frame_size);
    let fp_slot = slot.wrapping_sub(WORD_SIZE);
    let saved_fp = memory.word(fp_slot);

    // A function that was interrupted in its prologue may have its frame and not yet have saved
    // rbp. Once it has, rbp points to the slot.
    let has_saved = frame_size > 0 && (!is_interrupted || fp.is_none_or(|fp| fp == fp_slot));
    let caller_fp = if has_saved { saved_fp } else { fp };
    returning_from(slot, caller_fp, memory)
}

/// The code that Go's runtime has interrupted to inject a call, given the caller that
/// [`out_of_go_frame`] has found for that call.
pub fn before_injected_go_call(caller: Registers, _: &impl Memory) -> Result<Registers, End> {
    Ok(caller)
}

/// How far above the stack pointer Go's `asmcgocall` may have noted the depth of the stack that it has
/// left, and the goroutine. The likelier place comes first. It depends on the version of Go.
pub fn asmcgocall_note_offsets(frame_size: u64) -> Vec<[u64; 2]> {
    let offsets = if frame_size == 0 { [40, 0] } else { [0, 40] };
    offsets.map(|depth| [depth, depth + WORD_SIZE]).into()
}

/// Steps out of `asmcgocall`, whose stack pointer on the goroutine's stack was `sp`.
pub fn out_of_asmcgocall(sp: u64, frame_size: u64, memory: &impl Memory) -> Result<Registers, End> {
    returning_from(sp.wrapping_add(frame_size), None, memory)
}
