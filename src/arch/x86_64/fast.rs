//! framehop for this processor, and the unwind rules that it follows exactly.
//!
//! framehop tracks only rip, rsp and rbp, and turns a rule that it cannot follow into a silent
//! frame-pointer guess. So it is asked only for the rules that [`Rule::of`] accepts.

use super::step::FRAME_RECORD_SIZE;
use super::{FP, PC, Registers, SP, WORD_SIZE};
use crate::arch::Memory;
use crate::arch::common::step::by_framehop;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use gimli::{CfaRule, Register, RegisterRule};

const WORD: i64 = WORD_SIZE as i64;
const FRAME_RECORD: i64 = FRAME_RECORD_SIZE as i64;
/// framehop keeps offsets in 16 bits, counted in words.
const MAX_FRAME: i64 = WORD * i16::MAX as i64;

pub type Unwinder = UnwinderX86_64<bytes::Bytes>;
pub type Cache = CacheX86_64;

/// The shapes of frame that framehop leaves exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// The frame has a fixed size, and rbp still has the caller's value.
    FixedSize,
    /// The frame has a fixed size, and the caller's rbp is saved in it.
    FixedSizeSavingFp,
    /// rbp points to the caller's rbp, and the return address follows that.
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
        let returns_from_top = rule_of(PC) == Some(&RegisterRule::Offset(-WORD));
        if !returns_from_top || rule_of(SP).is_some() || offset % WORD != 0 {
            return None;
        }

        let is_in_frame = |slot: i64| (-offset..0).contains(&slot) && slot % WORD == 0;
        match (register, offset, rule_of(FP)) {
            (SP, WORD..=MAX_FRAME, None) => Some(Rule::FixedSize),
            (SP, WORD..=MAX_FRAME, Some(&RegisterRule::Offset(slot))) if is_in_frame(slot) => {
                Some(Rule::FixedSizeSavingFp)
            }
            (FP, FRAME_RECORD, Some(&RegisterRule::Offset(slot))) if slot == -FRAME_RECORD => {
                Some(Rule::FramePointer)
            }
            _ => None,
        }
    }

    /// The caller's rip, rsp and rbp. `instruction` is an address as `unwinder` knows it.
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

        let mut unwound = UnwindRegsX86_64::new(registers.pc(), registers.sp(), fp.unwrap_or(0));
        let return_address = by_framehop(unwinder, instruction, &mut unwound, memory, cache)?;

        let caller_fp = match self {
            Rule::FixedSize => fp,
            Rule::FixedSizeSavingFp | Rule::FramePointer => Some(unwound.bp()),
        };
        Some(Registers::at(return_address, unwound.sp()).with_fp(caller_fp))
    }
}
