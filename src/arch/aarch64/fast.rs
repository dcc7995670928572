//! framehop for this processor, and the unwind rules that it follows exactly.
//!
//! framehop tracks only the link register, sp and x29, and turns a rule that it cannot follow into a
//! silent frame-pointer guess. So it is asked only for the rules that [`Rule::of`] accepts.

use super::{FP, PC, Registers, SP, WORD_SIZE, without_signature};
use crate::arch::Memory;
use crate::arch::common::step::by_framehop;
use framehop::aarch64::{CacheAarch64, UnwindRegsAarch64, UnwinderAarch64};
use gimli::{CfaRule, Register, RegisterRule};

const WORD: i64 = WORD_SIZE as i64;
const STACK_ALIGNMENT: i64 = 16;
/// framehop keeps offsets in 16 bits, counted in words.
const MAX_FRAME: i64 = WORD * i16::MAX as i64;

pub type Unwinder = UnwinderAarch64<bytes::Bytes>;
pub type Cache = CacheAarch64;

/// The shapes of frame that framehop leaves exactly. Both have the return address and the caller's x29
/// saved in them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    FixedSize,
    /// The frame ends at a fixed distance from x29.
    FramePointer,
}

impl Rule {
    /// `rule_of` gives the DWARF rule for a register, if there is one.
    pub fn of<'a>(
        cfa: &CfaRule<usize>,
        rule_of: impl Fn(Register) -> Option<&'a RegisterRule<usize>>,
    ) -> Option<Rule> {
        let &CfaRule::RegisterAndOffset { register, offset } = cfa else {
            return None;
        };
        if !(1..=MAX_FRAME).contains(&offset) || offset % STACK_ALIGNMENT != 0 {
            return None;
        }

        let is_in_frame = |saved| match rule_of(saved) {
            Some(&RegisterRule::Offset(slot)) => (-offset..0).contains(&slot) && slot % WORD == 0,
            _ => false,
        };
        match register {
            _ if !is_in_frame(PC) || !is_in_frame(FP) || rule_of(SP).is_some() => None,
            SP => Some(Rule::FixedSize),
            FP => Some(Rule::FramePointer),
            _ => None,
        }
    }

    /// The caller's pc, sp and x29. `instruction` is an address as `unwinder` knows it.
    pub fn step(
        self,
        unwinder: &Unwinder,
        instruction: u64,
        registers: &Registers,
        memory: &impl Memory,
        cache: &mut Cache,
    ) -> Option<Registers> {
        let fp = registers.get(FP);
        if self == Rule::FramePointer && fp.is_none() {
            return None;
        }

        let mut unwound = UnwindRegsAarch64::new(0, registers.sp(), fp.unwrap_or(0));
        let return_address = by_framehop(unwinder, instruction, &mut unwound, memory, cache)?;

        let caller = Registers::at(without_signature(return_address), unwound.sp());
        Some(caller.with_fp(Some(unwound.fp())))
    }
}
