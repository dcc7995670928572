//! Working out what a thread's next instructions would do, without running them.
//!
//! The instructions that move pointers and test flags are followed exactly. Any other makes all that
//! it writes unknown.

mod arithmetic;
mod memory;
mod state;

pub use crate::arch::common::flow::{Step, Target, Update};
pub use crate::arch::common::overlay::Load;
pub use state::Machine;

use super::instruction::{Flow, Instruction, SP, X30, constant, decode, general, size_of_register};
use crate::arch::common::overlay::{WORD, Word, mask};
use yaxpeax_arm::armv8::a64::{Opcode, Operand, ShiftStyle, SizeCode};

/// `yield` and `wfe`. Rust and others wait with an `isb`, since those do nothing on most processors.
const WAITING_HINTS: [u32; 2] = [0xd503_203f, 0xd503_205f];

/// An instruction, or bytes that are none. Decoding takes longer than following, so it is worth
/// keeping.
#[derive(Clone, Copy)]
pub struct Decoded(Option<Instruction>);

impl Decoded {
    /// The one at the start of `code`, which is at `address`.
    pub fn new(code: &[u8], address: u64) -> Decoded {
        Decoded(decode(code, address))
    }
}

/// One instruction on its way through a machine.
struct Execution<'a> {
    machine: &'a mut Machine,
    instruction: Instruction,
    load: Load<'a>,
}

impl Machine {
    /// Follows the instruction that is at [`Machine::pc`].
    pub fn step(&mut self, Decoded(instruction): Decoded, load: Load) -> Step {
        let Some(instruction) = instruction else {
            return Step::Trap;
        };
        self.pc = instruction.next();

        let mut execution = Execution {
            machine: self,
            instruction,
            load,
        };
        execution.run()
    }
}

impl Execution<'_> {
    fn run(&mut self) -> Step {
        let target_in = |register| {
            let address = self.machine.register(register).number(WORD);
            address.map_or(Target::Unknown, Target::Address)
        };

        let step = match self.instruction.flow() {
            Flow::Next => return self.run_straight(),
            Flow::Branch(target) => Step::Branch {
                target,
                is_taken: self.is_taken(),
            },
            Flow::Jump(target) => Step::Jump(Target::Address(target)),
            Flow::JumpBy(register) => Step::Jump(target_in(register)),
            Flow::Call(target) => Step::Call(Target::Address(target)),
            Flow::CallBy(register) => Step::Call(target_in(register)),
            Flow::Return => Step::Return,
            Flow::Trap => Step::Trap,
        };

        if let (Step::Branch { .. }, Some(exclusive)) = (step, &mut self.machine.exclusive) {
            exclusive.has_branched = true;
        }
        if let Step::Call(_) = step {
            let return_address = Word::of(Some(self.machine.pc));
            self.machine.set_register(X30, return_address);
        }
        step
    }

    fn run_straight(&mut self) -> Step {
        let instruction = self.instruction;
        if instruction.opcode == Opcode::ISB || WAITING_HINTS.contains(&instruction.bits) {
            return Step::Pause;
        }
        if instruction.accesses_memory() {
            return self.access_memory();
        }

        if !instruction.is_hint() {
            self.follow_loaded_value();
            self.calculate();
        }
        Step::Plain
    }

    fn is_taken(&self) -> Option<bool> {
        let is_bit_set = || {
            let bit = constant(self.instruction.operands[1])? as usize % 64;
            Some(self.get(0).number(bit / 8 + 1)? >> bit & 1 == 1)
        };
        match self.instruction.opcode {
            Opcode::Bcc(condition) | Opcode::BCcc(condition) => self.holds(condition),
            Opcode::CBZ => Some(self.number(0)? == 0),
            Opcode::CBNZ => Some(self.number(0)? != 0),
            Opcode::TBZ => is_bit_set().map(|is_set| !is_set),
            _ => is_bit_set(),
        }
    }

    /// Whether the condition with this code holds. An odd code is the opposite of the one before it.
    fn holds(&self, condition: u8) -> Option<bool> {
        let flags = self.machine.flags?;
        let holds = match condition / 2 {
            0 => flags.zero,
            1 => flags.carry,
            2 => flags.sign,
            3 => flags.overflow,
            4 => flags.carry && !flags.zero,
            5 => flags.sign == flags.overflow,
            6 => flags.sign == flags.overflow && !flags.zero,
            _ => return Some(true),
        };
        Some(holds != (condition % 2 == 1))
    }

    /// The size in bytes of the first operand, which is that of the operation.
    fn size(&self) -> usize {
        size_of_register(self.instruction.operands[0]).unwrap_or(WORD)
    }

    fn get(&self, index: usize) -> Word {
        match self.instruction.operands[index] {
            Operand::Register(_, number) | Operand::RegShift(ShiftStyle::LSL, 0, _, number) => {
                self.machine.register_or_zero(number)
            }
            Operand::RegisterOrSP(_, number) => self.machine.register(number),
            Operand::RegShift(style, amount, size, number) => {
                Word::of(self.shifted(number, size, style, amount))
            }
            operand => Word::of(constant(operand)),
        }
    }

    fn number(&self, index: usize) -> Option<u64> {
        self.get(index).number(self.size())
    }

    /// A register that is shifted, or that is extended and then shifted left.
    fn shifted(&self, number: u16, size: SizeCode, style: ShiftStyle, amount: u8) -> Option<u64> {
        use ShiftStyle::*;

        let size = match (style, size) {
            (UXTB | SXTB, _) => 1,
            (UXTH | SXTH, _) => 2,
            (UXTW | SXTW, _) | (_, SizeCode::W) => 4,
            _ => WORD,
        };
        let value = self.machine.register_or_zero(number).number(size)?;
        match style {
            LSL | UXTB | UXTH | UXTW | UXTX => value.checked_shl(amount.into()),
            SXTB | SXTH | SXTW | SXTX => (signed(value, size) as u64).checked_shl(amount.into()),
            LSR => value.checked_shr(amount.into()),
            ASR => Some(signed(value, size).checked_shr(amount.into())? as u64),
            ROR => None,
        }
    }

    /// Writing the lower half of a register clears the upper one.
    fn set(&mut self, index: usize, value: Word) {
        let operand = self.instruction.operands[index];
        if let Some(number) = general(operand) {
            let size = size_of_register(operand).unwrap_or(WORD);
            self.machine.set_register(number, value.zero_extended(size));
        }
    }

    fn forget_results(&mut self) {
        let written = self.instruction.written();
        for number in (0..=SP).filter(|number| written >> number & 1 == 1) {
            self.machine.set_register(number, Word::default());
        }

        // Only the instructions of the vector unit, and its loads, have this bit.
        const IS_VECTOR: u32 = 1 << 26;
        if self.instruction.bits & IS_VECTOR != 0 && self.instruction.bits & 1 << 27 != 0 {
            self.machine.vectors = Default::default();
        }
    }
}

/// The number in the lowest `size` bytes, with its sign.
fn signed(value: u64, size: usize) -> i64 {
    let unused = mask(size).leading_zeros();
    (value << unused) as i64 >> unused
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::Registers;
    use crate::arch::aarch64::instruction::assemble;

    const LOCK: u64 = 0x5000;

    /// Runs straight through the code, with the lock's address in x1.
    fn run(words: &[u32]) -> (Machine, Step) {
        let mut registers = Registers::at(0, 0x9000);
        registers.set(gimli::AArch64::X1, Some(LOCK));
        let mut machine = Machine::new(&registers);

        let mut last = Step::Plain;
        for word in assemble(words).chunks(4) {
            last = machine.step(Decoded::new(word, machine.pc), &mut |_| None);
        }
        (machine, last)
    }

    #[test]
    fn atomic_updates_are_the_same_with_and_without_exclusive_loads() {
        const LOAD: u32 = 0x885f_7c20; // ldxr w0, [x1]
        const STORE: u32 = 0x8811_fc22; // stlxr w17, w2, [x1]
        const ONE: u32 = 0x5280_0022; // mov w2, #1
        const MINUS_ONE: u32 = 0x1280_0002; // mov w2, #-1

        for (code, update) in [
            (&[0xb87f_8020][..], Update::Swap(Some(0))), // swpl wzr, w0, [x1]
            (&[ONE, LOAD, STORE], Update::Swap(Some(1))),
            (&[ONE, 0x88e0_7c22], Update::CompareAndSwap(Some(1))), // casa w0, w2, [x1]
            (
                &[ONE, LOAD, 0x3500_0060, STORE],
                Update::CompareAndSwap(Some(1)),
            ), // cbnz w0
            (&[MINUS_ONE, 0xb862_0020], Update::Add(Some(-1))),     // ldaddl w2, w0, [x1]
            (&[LOAD, 0x5100_0402, STORE], Update::Add(Some(-1))),   // sub w2, w0, #1
            (&[LOAD, 0x3200_0002, STORE], Update::Other),           // orr w2, w0, #1
        ] {
            let address = Some(LOCK);
            assert_eq!(run(code).1, Step::Atomic { address, update }, "{code:x?}");
        }
    }

    #[test]
    fn a_pointer_is_followed_through_the_stack_and_a_comparison() {
        // stp xzr, x1, [sp, #-16]!; ldr x0, [sp, #8]; add x0, x0, #4; cmp x0, x1; b.hi .+8
        let (machine, last) = run(&[
            0xa9bf_07ff,
            0xf940_07e0,
            0x9100_1000,
            0xeb01_001f,
            0x5400_0048,
        ]);

        assert_eq!(
            (machine.sp(), machine.arguments()[0]),
            (Some(0x8ff0), Some(LOCK + 4))
        );
        assert!(matches!(
            last,
            Step::Branch {
                target: 24,
                is_taken: Some(true)
            }
        ));
    }
}
