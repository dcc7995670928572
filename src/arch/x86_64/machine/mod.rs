//! Working out what a thread's next instructions would do, without running them.
//!
//! The instructions that move pointers and test flags are followed exactly. Any other makes all that
//! it writes unknown.

mod state;

pub use crate::arch::common::flow::{Step, Target, Update};
pub use crate::arch::common::overlay::Load;
pub use state::Machine;

use super::WORD_SIZE;
use super::code::{decode, is_write};
use crate::arch::common::overlay::{Flags, WORD, Word, mask};
use iced_x86::{
    ConditionCode, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register,
};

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
        self.pc = instruction.next_ip();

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
        let instruction = self.instruction;
        match instruction.flow_control() {
            FlowControl::Next => self.run_straight(),
            FlowControl::ConditionalBranch => Step::Branch {
                target: instruction.near_branch_target(),
                is_taken: self.condition(),
            },
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
                Step::Jump(self.target())
            }
            FlowControl::Call if instruction.mnemonic() == Mnemonic::Syscall => {
                for register in [Register::RAX, Register::RCX, Register::R11] {
                    self.machine.set_register(register, Word::default());
                }
                Step::Plain
            }
            FlowControl::Call | FlowControl::IndirectCall => Step::Call(self.target()),
            FlowControl::Return => {
                self.machine.move_sp(WORD_SIZE);
                Step::Return
            }
            _ => Step::Trap,
        }
    }

    fn run_straight(&mut self) -> Step {
        use Mnemonic::*;

        if let Some(update) = self.atomic_update() {
            let address = self.address();
            self.forget_results();
            return Step::Atomic { address, update };
        }

        match self.instruction.mnemonic() {
            Pause => return Step::Pause,
            Nop | Endbr64 => {}
            Mov => self.copy(|value| value),
            Movzx => {
                let size = self.size(1);
                self.copy(|value| value.zero_extended(size));
            }
            Movsx | Movsxd => {
                let value = self.signed(1).map(|value| value as u64);
                self.set(0, Word::of(value));
            }
            Lea => self.set(0, Word::of(self.address())),
            Movups | Movaps | Movdqu | Movdqa | Movupd | Movapd => self.copy_vector(),
            Push => self.push(),
            Pop => self.pop(),
            Add | Sub | Cmp | And | Test | Or | Xor => self.calculate(),
            Inc => self.count(Add),
            Dec => self.count(Sub),
            Neg | Not | Shl | Shr => self.change_in_place(),
            _ if self.instruction.condition_code() != ConditionCode::None => self.choose(),
            _ => self.forget_results(),
        }
        Step::Plain
    }

    fn atomic_update(&mut self) -> Option<Update> {
        let mnemonic = self.instruction.mnemonic();
        let is_atomic = self.instruction.has_lock_prefix() || mnemonic == Mnemonic::Xchg;
        if !is_atomic || self.instruction.op0_kind() != OpKind::Memory {
            return None;
        }

        Some(match mnemonic {
            Mnemonic::Xchg => Update::Swap(self.number(1)),
            Mnemonic::Cmpxchg => Update::CompareAndSwap(self.number(1)),
            Mnemonic::Xadd => Update::Add(self.signed(1)),
            _ => Update::Other,
        })
    }

    fn target(&mut self) -> Target {
        if self.instruction.op0_kind() == OpKind::NearBranch64 {
            Target::Address(self.instruction.near_branch_target())
        } else if self.instruction.is_ip_rel_memory_operand() {
            Target::Slot(self.instruction.ip_rel_memory_address())
        } else {
            self.number(0).map_or(Target::Unknown, Target::Address)
        }
    }

    /// The address of the operand that is in memory. That of a thread's own variable is not known.
    fn address(&self) -> Option<u64> {
        let instruction = &self.instruction;
        let is_in_memory = |&operand: &u32| instruction.op_kind(operand) == OpKind::Memory;
        let operand = (0..instruction.op_count()).find(is_in_memory)?;
        instruction.virtual_address(operand, 0, |register, _, _| self.addend(register))
    }

    fn addend(&self, register: Register) -> Option<u64> {
        match register {
            Register::CS | Register::DS | Register::ES | Register::SS => Some(0),
            _ => self.machine.register(register).number(register.size()),
        }
    }

    /// In bytes.
    fn size(&self, operand: u32) -> usize {
        match self.instruction.op_kind(operand) {
            OpKind::Register => self.instruction.op_register(operand).size(),
            OpKind::Memory => self.instruction.memory_size().size(),
            _ => WORD,
        }
    }

    fn get(&mut self, operand: u32) -> Word {
        match self.instruction.op_kind(operand) {
            OpKind::Register => self.machine.register(self.instruction.op_register(operand)),
            OpKind::Memory => match self.address() {
                Some(address) => self.machine.memory.read(address, self.load),
                None => Word::default(),
            },
            _ => Word::of(self.instruction.try_immediate(operand).ok()),
        }
    }

    fn number(&mut self, operand: u32) -> Option<u64> {
        self.get(operand).number(self.size(operand))
    }

    fn signed(&mut self, operand: u32) -> Option<i64> {
        let unused = mask(self.size(operand)).leading_zeros();
        Some((self.number(operand)? << unused) as i64 >> unused)
    }

    /// A write to an address that is not known is taken to miss all that is known.
    fn set(&mut self, operand: u32, value: Word) {
        if self.instruction.op_kind(operand) == OpKind::Register {
            let register = self.instruction.op_register(operand);
            self.machine.set_register(register, value);
        } else if let Some(address) = self.address() {
            let size = self.size(operand);
            self.machine.memory.write(address, size, value, self.load);
        }
    }

    fn copy(&mut self, convert: impl FnOnce(Word) -> Word) {
        let value = convert(self.get(1));
        self.set(0, value);
    }

    fn copy_vector(&mut self) {
        let [to, from] = [0, 1].map(|operand| {
            let is_register = self.instruction.op_kind(operand) == OpKind::Register;
            is_register.then(|| self.instruction.op_register(operand).number())
        });
        let address = self.address();

        for (half, offset) in [0, WORD_SIZE].into_iter().enumerate() {
            let address = address.map(|start| start.wrapping_add(offset));
            let value = match from {
                Some(number) => self.machine.vectors.get(number).map(|vector| vector[half]),
                None => address.map(|address| self.machine.memory.read(address, self.load)),
            };
            let value = value.unwrap_or_default();

            if let Some(vector) = to.and_then(|number| self.machine.vectors.get_mut(number)) {
                vector[half] = value;
            } else if let Some(address) = address.filter(|_| to.is_none()) {
                self.machine.memory.write(address, WORD, value, self.load);
            }
        }
    }

    fn push(&mut self) {
        let value = self.get(0);
        if let Some(sp) = self.machine.move_sp(WORD_SIZE.wrapping_neg()) {
            self.machine.memory.write(sp, WORD, value, self.load);
        }
    }

    fn pop(&mut self) {
        let value = self
            .machine
            .sp()
            .map(|sp| self.machine.memory.read(sp, self.load));
        self.machine.move_sp(WORD_SIZE);
        self.set(0, value.unwrap_or_default());
    }

    /// Arithmetic and logic on two operands.
    fn calculate(&mut self) {
        use Mnemonic::*;

        let mnemonic = self.instruction.mnemonic();
        let size = self.size(0);
        let is_clearing = matches!(mnemonic, Xor | Sub)
            && self.instruction.op1_kind() == OpKind::Register
            && self.instruction.op0_register() == self.instruction.op1_register();
        let operands = if is_clearing {
            Some((0, 0))
        } else {
            self.get(0).number(size).zip(self.get(1).number(size))
        };

        let outcome = operands.map(|(left, right)| calculate(mnemonic, left, right, size));
        self.machine.flags = outcome.map(|(_, flags)| flags);
        if !matches!(mnemonic, Cmp | Test) {
            self.set(0, Word::of(outcome.map(|(result, _)| result)));
        }
    }

    /// `inc` and `dec`. They leave the carry as it was, and compilers do not test it after them.
    fn count(&mut self, operation: Mnemonic) {
        let size = self.size(0);
        let outcome = self
            .number(0)
            .map(|operand| calculate(operation, operand, 1, size));
        self.machine.flags = outcome.map(|(_, flags)| flags);
        self.set(0, Word::of(outcome.map(|(result, _)| result)));
    }

    /// Compilers seldom test the flags of these, so they count as unknown.
    fn change_in_place(&mut self) {
        let operand = self.number(0);
        let result = operand.and_then(|operand| match self.instruction.mnemonic() {
            Mnemonic::Neg => Some(operand.wrapping_neg()),
            Mnemonic::Not => Some(!operand),
            Mnemonic::Shl => operand.checked_shl(self.number(1)? as u32),
            _ => operand.checked_shr(self.number(1)? as u32),
        });
        self.machine.flags = None;
        self.set(0, Word::of(result));
    }

    /// `setcc`, which has one operand, and `cmovcc`.
    fn choose(&mut self) {
        let value = match (self.condition(), self.instruction.op_count()) {
            (None, _) => Word::default(),
            (Some(holds), 1) => Word::of(Some(holds.into())),
            (Some(holds), _) => self.get(holds.into()),
        };
        self.set(0, value);
    }

    fn condition(&self) -> Option<bool> {
        use ConditionCode as Code;

        let flags = self.machine.flags?;
        let is_less = flags.sign != flags.overflow;
        Some(match self.instruction.condition_code() {
            Code::e => flags.zero,
            Code::ne => !flags.zero,
            Code::b => flags.carry,
            Code::ae => !flags.carry,
            Code::be => flags.carry || flags.zero,
            Code::a => !flags.carry && !flags.zero,
            Code::s => flags.sign,
            Code::ns => !flags.sign,
            Code::o => flags.overflow,
            Code::no => !flags.overflow,
            Code::l => is_less,
            Code::ge => !is_less,
            Code::le => is_less || flags.zero,
            Code::g => !is_less && !flags.zero,
            Code::p | Code::np | Code::None => return None,
        })
    }

    fn forget_results(&mut self) {
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(&self.instruction);

        for memory in info.used_memory() {
            if is_write(memory.access())
                && let Some(address) = memory.virtual_address(0, |from, _, _| self.addend(from))
            {
                let size = memory.memory_size().size();
                self.machine.forget_memory(address, size as u64);
            }
        }
        for used in info.used_registers() {
            if is_write(used.access()) {
                self.machine.set_register(used.register(), Word::default());
            }
        }
        if self.instruction.rflags_modified() != 0 {
            self.machine.flags = None;
        }
    }
}

/// The result and the flags, for operands of `size` bytes.
fn calculate(mnemonic: Mnemonic, left: u64, right: u64, size: usize) -> (u64, Flags) {
    use Mnemonic::*;

    // At the top of a word, a smaller number carries and overflows as it does by itself.
    let unused = mask(size).leading_zeros();
    let (left, right) = (left << unused, right << unused);
    let (signed_left, signed_right) = (left as i64, right as i64);

    let ((result, carry), overflow) = match mnemonic {
        Add => (
            left.overflowing_add(right),
            signed_left.overflowing_add(signed_right).1,
        ),
        Sub | Cmp => (
            left.overflowing_sub(right),
            signed_left.overflowing_sub(signed_right).1,
        ),
        And | Test => ((left & right, false), false),
        Or => ((left | right, false), false),
        _ => ((left ^ right, false), false),
    };
    let flags = Flags {
        zero: result == 0,
        sign: (result as i64) < 0,
        carry,
        overflow,
    };
    (result >> unused, flags)
}
