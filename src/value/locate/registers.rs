//! The value that a register has in a frame.

use super::Locator;
use super::context::Context;
use crate::arch::{self, OtherRegisters};
use crate::elf::Svma;
use crate::unwind::VectorPlace;
use crate::value::WORD_SIZE;
use crate::value::error::Missing;
use gimli::{Operation, Register};

const VECTOR_REGISTER_SIZE: usize = size_of::<u128>();

/// How far into a function its code is read for a register's copy.
const MAX_SEARCHED_CODE: usize = 16 << 10;
/// How many operations of a location are searched for the register that has the copy.
const MAX_SEARCHED_OPERATIONS: usize = 32;

/// How many bytes of a register are known in a frame. A call preserves a word at most.
pub fn size(register: Register, context: Context) -> usize {
    let is_in_call = context.callee.is_some_and(|callee| !callee.is_signal);
    if is_in_call || usize::from(register.0) < arch::REGISTER_COUNT {
        WORD_SIZE
    } else {
        VECTOR_REGISTER_SIZE
    }
}

impl Locator<'_, '_> {
    pub(super) fn register(
        &mut self,
        register: Register,
        context: Context,
    ) -> Result<u128, Missing> {
        let general = context.register(register);
        if let Some(value) = general.or_else(|| self.copy_of(register, context)) {
            return Ok(value.into());
        }

        self.vector(register, context).ok_or(Missing::Unavailable)
    }

    /// LLVM leaves a variable in a register that a call destroys until the call returns, and only
    /// then names the copy that it made. That could also be the variable's next value, so the code
    /// has to show the copy being made.
    fn copy_of(&mut self, lost: Register, context: Context) -> Option<u64> {
        let after_call = context.after_call?;
        let code = self.code_through_call(context)?;

        for operation in after_call.operations().take(MAX_SEARCHED_OPERATIONS) {
            if let Operation::Register { register } | Operation::RegisterOffset { register, .. } =
                operation
                && let Some(value) = context.register(register)
                && arch::holds_copy_at_call(code, register, lost)
            {
                return Some(value);
            }
        }
        None
    }

    /// The function's code up to the end of the frame's call, unless that is too much to search.
    fn code_through_call<'c>(&mut self, context: Context<'c>) -> Option<&'c [u8]> {
        let last_byte = context.instruction()?;
        let ranges = self.reader.function(context)?.die.ranges()?;
        let start = ranges
            .iter()
            .find(|range| range.contains(&last_byte))?
            .start;

        let from_start = context.placed.module.elf.bytes_at(Svma(start));
        let code = from_start.get(..=(last_byte - start) as usize)?;
        (code.len() <= MAX_SEARCHED_CODE).then_some(code)
    }

    /// All of them are known in the innermost frame and under a signal handler. In other frames only
    /// those are that calls preserve.
    fn vector(&mut self, register: Register, context: Context) -> Option<u128> {
        let place = match context.callee {
            None => VectorPlace::InRegister,
            Some(callee) if callee.is_signal => VectorPlace::InSignalFrame(callee.sp),
            Some(_) => context.recovered.first()?.preserved_vector(register)?,
        };

        let memory = &mut self.reader.memory;
        match place {
            VectorPlace::InRegister => memory.snapshot?.other_registers.as_ref()?.vector(register),
            VectorPlace::OnStack(address) => memory.word(address).ok().map(u128::from),
            VectorPlace::InSignalFrame(sp) => {
                let address = arch::signal_frame_vector_state(sp, |at| memory.word(at).ok())?;
                let mut registers = OtherRegisters::default();
                registers.set_vectors(&memory.read(address, arch::VECTOR_STATE_SIZE).ok()?);
                registers.vector(register)
            }
        }
    }
}
