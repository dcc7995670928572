//! One step as DWARF defines it: every register, and every kind of rule.

use super::cfi::Row;
use super::{End, Memory};
use crate::arch::{self, CALLEE_SAVED, PC, Registers, SP};
use gimli::{CfaRule, EvaluationResult, Location, Register, RegisterRule, UnwindExpression, Value};

/// The most operations that one DWARF expression may run.
const MAX_OPERATIONS: u32 = 1000;

/// The caller's registers. One whose value cannot be known comes back unknown, but the step fails
/// without the program counter or the stack pointer.
pub fn step(row: &Row, registers: &Registers, memory: &impl Memory) -> Result<Registers, End> {
    let callee = Callee {
        row,
        registers,
        memory,
    };
    let cfa = callee.cfa()?;

    let pc_rule = row.rule(PC).ok_or(End::NoUnwindData)?;
    let pc = arch::without_signature(callee.restore(PC, pc_rule, cfa)?);
    let mut caller = Registers::at(pc, cfa);
    for register in CALLEE_SAVED {
        caller.set(register, registers.get(register));
    }

    for &(register, ref rule) in &row.rules {
        match register {
            PC => {}
            SP => caller.set(SP, Some(callee.restore(SP, rule, cfa)?)),
            _ => caller.set(register, callee.restore(register, rule, cfa).ok()),
        }
    }
    Ok(caller)
}

/// The frame that is being left.
struct Callee<'a, M> {
    row: &'a Row,
    registers: &'a Registers,
    memory: &'a M,
}

impl<M: Memory> Callee<'_, M> {
    fn register(&self, register: Register) -> Result<u64, End> {
        self.registers.get(register).ok_or(End::NeedsRegister)
    }

    /// The canonical frame address: the stack pointer before the call that made the frame.
    fn cfa(&self) -> Result<u64, End> {
        match self.row.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                Ok(self.register(register)?.wrapping_add_signed(offset))
            }
            CfaRule::Expression(expression) => self.evaluate(expression, None),
        }
    }

    /// The value that `register` has in the caller.
    fn restore(
        &self,
        register: Register,
        rule: &RegisterRule<usize>,
        cfa: u64,
    ) -> Result<u64, End> {
        match *rule {
            RegisterRule::SameValue => self.register(register),
            RegisterRule::Offset(offset) => {
                // After a `pop` the rule still names the slot, which is now below the stack pointer
                // and may not have been copied. The register has the same value by then.
                let slot = cfa.wrapping_add_signed(offset);
                let is_popped = slot < self.registers.sp() && register != PC;
                match self.memory.read(slot) {
                    Err(_) if is_popped => self.register(register),
                    saved => saved,
                }
            }
            RegisterRule::ValOffset(offset) => Ok(cfa.wrapping_add_signed(offset)),
            RegisterRule::Register(other) => self.register(other),
            RegisterRule::Expression(slot) => self.memory.read(self.evaluate(slot, Some(cfa))?),
            RegisterRule::ValExpression(value) => self.evaluate(value, Some(cfa)),
            RegisterRule::Constant(value) => Ok(value),
            _ => Err(End::NoUnwindData),
        }
    }

    fn evaluate(&self, expression: UnwindExpression<usize>, cfa: Option<u64>) -> Result<u64, End> {
        let expression = self.row.expression(expression).ok_or(End::NoUnwindData)?;
        let mut evaluation = expression.evaluation(self.row.encoding);
        evaluation.set_max_iterations(MAX_OPERATIONS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }

        let mut state = evaluation.evaluate();
        loop {
            state = match state {
                Ok(EvaluationResult::Complete) => break,
                Ok(EvaluationResult::RequiresRegister { register, .. }) => {
                    evaluation.resume_with_register(Value::Generic(self.register(register)?))
                }
                Ok(EvaluationResult::RequiresMemory {
                    address,
                    size: size @ 1..=8,
                    ..
                }) => {
                    let mask = u64::MAX >> (u64::BITS - u8::BITS * u32::from(size));
                    let value = self.memory.read(address)? & mask;
                    evaluation.resume_with_memory(Value::Generic(value))
                }
                Ok(_) | Err(_) => return Err(End::NoUnwindData),
            };
        }

        match evaluation.as_result().last().map(|piece| &piece.location) {
            Some(&Location::Address { address }) => Ok(address),
            _ => Err(End::NoUnwindData),
        }
    }
}
