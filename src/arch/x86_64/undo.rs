//! Undoing the first instructions of a function, for a [detour](super::detour).
//!
//! It follows where the values are that the registers had at the entry. Those are put back, and the
//! stack pointer with them. What else the instructions have done is done again when they run anew.

use super::code::is_write;
use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};
use std::collections::BTreeMap;

const ARGUMENTS: [Register; 6] = [
    Register::RDI,
    Register::RSI,
    Register::RDX,
    Register::RCX,
    Register::R8,
    Register::R9,
];
const CALLEE_SAVED: [Register; 6] = [
    Register::RBX,
    Register::RBP,
    Register::R12,
    Register::R13,
    Register::R14,
    Register::R15,
];
const WORD: i64 = 8;

const BRANCHES: &str = "it branches before any instruction that has room for a jump";
const HAS_EFFECTS: &str = "its first instructions cannot be undone";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Value {
    /// What a register had at the entry.
    Entry(Register),
    /// The lower half of that, as of an `int`.
    Half(Register),
    /// An address on the stack, by its distance from the stack pointer at the entry.
    Frame(i64),
    Other,
}

pub struct Undo {
    /// The general registers that have been written, apart from the stack pointer.
    registers: BTreeMap<Register, Value>,
    /// The stack pointer and the words on the stack, as in [`Value::Frame`].
    top: i64,
    slots: BTreeMap<i64, Value>,
    /// The values from the entry that matter.
    needed: Vec<Value>,
}

impl Undo {
    /// So many arguments are needed, whether or not the first instructions use them.
    pub fn new(arguments: usize) -> Undo {
        Undo {
            registers: BTreeMap::new(),
            top: 0,
            slots: BTreeMap::new(),
            needed: ARGUMENTS[..arguments]
                .iter()
                .chain(&CALLEE_SAVED)
                .map(|&it| Value::Entry(it))
                .collect(),
        }
    }

    fn value(&self, register: Register) -> Value {
        match self.registers.get(&register) {
            _ if register == Register::RSP => Value::Frame(self.top),
            _ if !register.is_gpr64() => Value::Other,
            Some(&value) => value,
            None => Value::Entry(register),
        }
    }

    /// Whether the instruction, which was the last to be passed, compares the first argument with null.
    pub fn is_test_of_first(&self, instruction: &Instruction) -> bool {
        let operands = [instruction.op0_register(), instruction.op1_register()];
        let is_first = |register| self.value(register) == Value::Entry(ARGUMENTS[0]);
        instruction.mnemonic() == Mnemonic::Test && operands.into_iter().all(is_first)
    }

    /// Takes in the next instruction.
    pub fn pass(&mut self, instruction: &Instruction) -> Result<(), &'static str> {
        if instruction.flow_control() != FlowControl::Next {
            return Err(BRANCHES);
        }
        let is_register = |operand| instruction.op_kind(operand) == OpKind::Register;
        let (target, source) = (instruction.op0_register(), instruction.op1_register());

        match instruction.mnemonic() {
            Mnemonic::Mov if target.is_gpr64() && target != Register::RSP && source.is_gpr64() => {
                self.registers.insert(target, self.value(source));
            }
            Mnemonic::Mov if target.is_gpr32() && target != Register::ESP && source.is_gpr32() => {
                let half = match self.value(source.full_register()) {
                    Value::Entry(register) | Value::Half(register) => Value::Half(register),
                    _ => Value::Other,
                };
                self.need(half);
                self.registers.insert(target.full_register(), half);
            }
            Mnemonic::Push if target.is_gpr64() => {
                let value = self.value(target);
                self.need(value);
                self.top -= WORD;
                self.slots.insert(self.top, value);
            }
            Mnemonic::Sub | Mnemonic::Add if target == Register::RSP && !is_register(1) => {
                let amount = instruction.try_immediate(1).map_err(|_| HAS_EFFECTS)? as i64;
                let growth = if instruction.mnemonic() == Mnemonic::Sub {
                    amount
                } else {
                    -amount
                };
                if growth < 0 {
                    return Err(HAS_EFFECTS);
                }
                self.top -= growth;
            }
            _ => self.pass_other(instruction)?,
        }
        Ok(())
    }

    /// It may compute what it likes, but write only to registers and to its own frame.
    fn pass_other(&mut self, instruction: &Instruction) -> Result<(), &'static str> {
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(instruction);
        let is_move = instruction.mnemonic() == Mnemonic::Mov;

        let mut loaded = Value::Other;
        for used in info.used_memory() {
            let slot = match self.value(used.base()) {
                Value::Frame(base)
                    if used.index() == Register::None
                        && instruction.segment_prefix() == Register::None =>
                {
                    Some(base.wrapping_add(used.displacement() as i64))
                }
                _ => None,
            };
            if !is_write(used.access()) {
                loaded = slot
                    .and_then(|it| self.slots.get(&it).copied())
                    .filter(|_| is_move)
                    .unwrap_or(Value::Other);
                continue;
            }

            let size = used.memory_size().size() as i64;
            let slot = slot
                .filter(|&it| size > 0 && it >= self.top && it + size <= 0)
                .ok_or(HAS_EFFECTS)?;
            self.slots
                .retain(|&other, _| other + WORD <= slot || other >= slot + size);
            if is_move {
                self.slots
                    .insert(slot, self.value(instruction.op1_register()));
            }
        }

        let general = || {
            info.used_registers()
                .iter()
                .filter(|it| it.register().is_gpr())
        };
        for used in general().filter(|it| it.access() != OpAccess::Write) {
            self.need(self.value(used.register().full_register()));
        }
        for used in general().filter(|it| is_write(it.access())) {
            let register = used.register().full_register();
            if register == Register::RSP {
                return Err(HAS_EFFECTS);
            }
            let is_whole = register == instruction.op0_register();
            self.registers
                .insert(register, if is_whole { loaded } else { Value::Other });
        }
        Ok(())
    }

    fn need(&mut self, value: Value) {
        if let Value::Entry(register) | Value::Half(register) = value
            && ARGUMENTS.contains(&register)
        {
            self.needed.push(value);
        }
    }

    /// The code that undoes all that has been passed. `None` if a value that matters is lost.
    ///
    /// The values go by way of the stack, since one may be in the register that another belongs in.
    pub fn code(&self) -> Option<Vec<u8>> {
        let mut code = Vec::new();
        let mut pushed = Vec::new();

        for register in ARGUMENTS.into_iter().chain(CALLEE_SAVED) {
            let (whole, half) = (Value::Entry(register), Value::Half(register));
            if self.value(register) == whole {
                continue;
            }

            match self.push_of(whole, pushed.len()) {
                Some(push) => code.extend(push),
                None if self.needed.contains(&whole) => return None,
                None if self.needed.contains(&half) => {
                    code.extend(self.push_of(half, pushed.len())?)
                }
                None => continue,
            }
            pushed.push(register);
        }

        code.extend(
            pushed
                .into_iter()
                .rev()
                .flat_map(|it| with_register(POP, it)),
        );
        if self.top != 0 {
            code.extend(
                ADD_TO_RSP
                    .into_iter()
                    .chain(i32::try_from(-self.top).ok()?.to_le_bytes()),
            );
        }
        Some(code)
    }

    /// An instruction that pushes a value, after so many others have been pushed.
    fn push_of(&self, value: Value, pushed: usize) -> Option<Vec<u8>> {
        if let Some((&holder, _)) = self.registers.iter().find(|(_, it)| **it == value) {
            return Some(with_register(PUSH, holder).collect());
        }
        let (slot, _) = self.slots.iter().find(|(_, it)| **it == value)?;
        let distance = i32::try_from(slot - self.top + WORD * pushed as i64).ok()?;
        Some([&PUSH_FROM_STACK[..], &distance.to_le_bytes()].concat())
    }
}

const PUSH: u8 = 0x50;
const POP: u8 = 0x58;
/// Four bytes follow each: the distance from the stack pointer, and the amount.
const PUSH_FROM_STACK: [u8; 3] = [0xff, 0xb4, 0x24];
const ADD_TO_RSP: [u8; 3] = [0x48, 0x81, 0xc4];

/// An instruction that has its register in the opcode's low bits, and the fourth of those in a prefix.
fn with_register(opcode: u8, register: Register) -> impl Iterator<Item = u8> {
    let number = register.number() as u8;
    let prefix = (number >= 8).then_some(0x41);
    prefix.into_iter().chain([opcode | number & 7])
}
