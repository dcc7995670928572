//! The instructions that work on registers alone.

use super::{Execution, signed};
use crate::arch::aarch64::instruction::constant;
use crate::arch::common::overlay::{Flags, Word, mask};
use yaxpeax_arm::armv8::a64::{Opcode, Operand};

impl Execution<'_> {
    pub(super) fn calculate(&mut self) {
        use Opcode::*;

        let opcode = self.instruction.opcode;
        let result = match opcode {
            _ if self.instruction.copy().is_some() => self.get(2),
            ADR | ADRP => Word::of(self.instruction.target()),
            MOVZ => self.get(1),
            MOVN => Word::of(self.number(1).map(|value| !value)),
            MOVK => Word::of(self.insert()),
            UBFM | SBFM => Word::of(self.bit_field()),
            CSEL | CSINC | CSINV | CSNEG => self.choose().unwrap_or_default(),
            CCMP | CCMN => return self.machine.flags = self.compare_if(),
            ADD | ADDS | SUB | SUBS | AND | ANDS | BIC | BICS | ORR | ORN | EOR => {
                let outcome = self.operate(opcode, 1);
                if matches!(opcode, ADDS | SUBS | ANDS | BICS) {
                    self.machine.flags = outcome.map(|(_, flags)| flags);
                }
                Word::of(outcome.map(|(result, _)| result))
            }
            MADD | MSUB | UDIV | SDIV | LSLV | LSRV | BFM | DMB(_) | MOVI | MRS => {
                return self.forget_results();
            }
            _ => {
                self.machine.flags = None;
                return self.forget_results();
            }
        };
        self.set(0, result);
    }

    /// The result and the flags of an operation on the operand at `first` and the next one.
    fn operate(&self, opcode: Opcode, first: usize) -> Option<(u64, Flags)> {
        use Opcode::*;

        // A mask of the lowest byte gives a known result from a register that is known only that far.
        let right = self.number(first + 1)?;
        let left = match opcode {
            AND | ANDS if right <= 0xff => self.get(first).number(1)?,
            _ => self.number(first)?,
        };

        // At the top of a word, a smaller number carries and overflows as it does by itself.
        let unused = mask(self.size()).leading_zeros();
        let (left, right) = (left << unused, right << unused);
        let (signed_left, signed_right) = (left as i64, right as i64);

        let (result, carry, overflow) = match opcode {
            ADD | ADDS | CCMN => {
                let (sum, carry) = left.overflowing_add(right);
                (sum, carry, signed_left.overflowing_add(signed_right).1)
            }
            SUB | SUBS | CCMP => {
                let overflow = signed_left.overflowing_sub(signed_right).1;
                (left.wrapping_sub(right), left >= right, overflow)
            }
            AND | ANDS => (left & right, false, false),
            BIC | BICS => (left & !right, false, false),
            ORR => (left | right, false, false),
            ORN => (left | !right, false, false),
            _ => (left ^ right, false, false),
        };
        let flags = Flags {
            zero: result == 0,
            sign: (result as i64) < 0,
            carry,
            overflow,
        };
        Some((result >> unused, flags))
    }

    /// `movk`, which replaces 16 bits.
    fn insert(&self) -> Option<u64> {
        let Operand::ImmShift(_, shift) = self.instruction.operands[1] else {
            return None;
        };
        Some(self.number(0)? & !0xffff_u64.checked_shl(shift.into())? | self.number(1)?)
    }

    /// `ubfm` and `sbfm`, which all shifts by a constant and all extensions are forms of.
    fn bit_field(&self) -> Option<u64> {
        let bits = 8 * self.size() as u32;
        let [_, _, rotation, top] = self
            .instruction
            .operands
            .map(|it| constant(it).map(|it| it as u32 % bits));
        let (rotation, top) = (rotation?, top?);

        let at_top = self.get(1).number(top as usize / 8 + 1)? << (u64::BITS - 1 - top);
        let field = match self.instruction.opcode {
            Opcode::SBFM => signed(at_top, 8) >> (u64::BITS - 1 - top),
            _ => (at_top >> (u64::BITS - 1 - top)) as i64,
        };
        Some(match self.instruction.opcode {
            _ if top < rotation => (field << (bits - rotation)) as u64,
            Opcode::SBFM => (field >> rotation) as u64,
            _ => field as u64 >> rotation,
        })
    }

    /// The condition that is the last operand.
    fn condition(&self) -> Option<bool> {
        match self.instruction.operands[3] {
            Operand::ConditionCode(condition) => self.holds(condition),
            _ => None,
        }
    }

    /// `csel` and its kin, which change the second value before they take it.
    fn choose(&self) -> Option<Word> {
        if self.condition()? {
            return Some(self.get(1));
        }

        let change = match self.instruction.opcode {
            Opcode::CSINC => |value: u64| value.wrapping_add(1),
            Opcode::CSINV => |value: u64| !value,
            Opcode::CSNEG => u64::wrapping_neg,
            _ => return Some(self.get(2)),
        };
        Some(Word::of(self.number(2).map(change)))
    }

    /// `ccmp` and `ccmn`, which give constant flags unless their condition holds.
    fn compare_if(&self) -> Option<Flags> {
        if self.condition()? {
            return Some(self.operate(self.instruction.opcode, 0)?.1);
        }

        let bits = constant(self.instruction.operands[2])?;
        Some(Flags {
            sign: bits & 8 != 0,
            zero: bits & 4 != 0,
            carry: bits & 2 != 0,
            overflow: bits & 1 != 0,
        })
    }
}
