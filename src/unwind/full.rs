//! One step by the book: every register, and every kind of DWARF rule.

use super::cfi::Row;
use super::{End, Memory};
use crate::arch::{CALLEE_SAVED, PC, Registers, SP};
use gimli::{CfaRule, EvaluationResult, Location, Register, RegisterRule, UnwindExpression, Value};

/// The most operations that one DWARF expression may run.
const MAX_OPERATIONS: u32 = 1000;

/// The caller's registers. One whose value cannot be known comes back unknown.
pub fn step(row: &Row, registers: &Registers, memory: &impl Memory) -> Result<Registers, End> {
    let get = |register| registers.get(register).ok_or(End::NeedsRegister);
    let cfa = match row.cfa {
        CfaRule::RegisterAndOffset { register, offset } => {
            get(register)?.wrapping_add_signed(offset)
        }
        CfaRule::Expression(expression) => evaluate(row, expression, None, registers, memory)?,
    };
    let restore = |register: Register, rule: &RegisterRule<usize>| match *rule {
        RegisterRule::SameValue => get(register),
        // After a `pop` the rule still names the slot, which is now below the stack pointer.
        RegisterRule::Offset(offset) => match cfa.wrapping_add_signed(offset) {
            slot if slot < registers.sp() && register != PC => {
                memory.read(slot).or_else(|_| get(register))
            }
            slot => memory.read(slot),
        },
        RegisterRule::ValOffset(offset) => Ok(cfa.wrapping_add_signed(offset)),
        RegisterRule::Register(other) => get(other),
        RegisterRule::Expression(place) => {
            memory.read(evaluate(row, place, Some(cfa), registers, memory)?)
        }
        RegisterRule::ValExpression(value) => evaluate(row, value, Some(cfa), registers, memory),
        RegisterRule::Constant(value) => Ok(value),
        _ => Err(End::NoUnwindData),
    };
    let mut caller = Registers::at(restore(PC, row.rule(PC).ok_or(End::NoUnwindData)?)?, cfa);
    for register in CALLEE_SAVED {
        caller.set(register, registers.get(register));
    }
    for (register, rule) in row.rules.iter().filter(|(register, _)| *register != PC) {
        let value = restore(*register, rule);
        caller.set(
            *register,
            if *register == SP {
                Some(value?)
            } else {
                value.ok()
            },
        );
    }
    Ok(caller)
}

fn evaluate(
    row: &Row,
    expression: UnwindExpression<usize>,
    cfa: Option<u64>,
    registers: &Registers,
    memory: &impl Memory,
) -> Result<u64, End> {
    let mut evaluation = row
        .expression(expression)
        .ok_or(End::NoUnwindData)?
        .evaluation(row.encoding);
    evaluation.set_max_iterations(MAX_OPERATIONS);
    if let Some(cfa) = cfa {
        evaluation.set_initial_value(cfa);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.map_err(|_| End::NoUnwindData)? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => evaluation.resume_with_register(
                Value::Generic(registers.get(register).ok_or(End::NeedsRegister)?),
            ),
            EvaluationResult::RequiresMemory {
                address,
                size: size @ 1..=8,
                ..
            } => evaluation.resume_with_memory(Value::Generic(
                memory.read(address)? & u64::MAX >> (64 - 8 * size),
            )),
            _ => return Err(End::NoUnwindData),
        };
    }
    match evaluation.as_result().last().map(|piece| &piece.location) {
        Some(&Location::Address { address }) => Ok(address),
        _ => Err(End::NoUnwindData),
    }
}
