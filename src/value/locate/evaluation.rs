//! Running one DWARF expression. gimli does the arithmetic, and pauses whenever it needs a
//! register, memory or an address from us.

use super::Locator;
use super::context::Context;
use super::operations::{Borrowed, GENERIC_TYPE, Slice, unusable};
use crate::elf::Svma;
use crate::symbol::Die;
use crate::value::error::Missing;
use crate::value::little_endian;
use crate::value::thread_local;
use gimli::constants as dw;
use gimli::{Evaluation, EvaluationResult, LittleEndian, Location, UnitOffset, ValueType};

const MAX_OPERATIONS: u32 = 1000;
/// How deeply the expressions that one variable needs may nest.
const MAX_NESTING: u32 = 32;

impl Locator<'_, '_> {
    /// The location that an expression without pieces gives.
    pub(super) fn evaluate<'e>(
        &mut self,
        die: &Die,
        expression: Borrowed<'e>,
        mut context: Context,
    ) -> Result<Location<Slice<'e>>, Missing> {
        if self.expressions_left == 0 || context.nesting >= MAX_NESTING {
            log::trace!("a variable needs too many DWARF expressions");
            return Err(Missing::OptimizedOut);
        }
        self.expressions_left -= 1;
        context.nesting += 1;

        let mut evaluation = expression.expression().evaluation(expression.encoding);
        evaluation.set_max_iterations(MAX_OPERATIONS);

        let mut request = evaluation.evaluate().map_err(unusable)?;
        while !matches!(request, EvaluationResult::Complete) {
            request = self.answer(&mut evaluation, request, die, context)?;
        }

        match evaluation.as_result() {
            [only] => Ok(only.location),
            _ => Err(Missing::OptimizedOut),
        }
    }

    /// Gives a paused evaluation what it asks for, and returns its next request.
    fn answer<'e>(
        &mut self,
        evaluation: &mut Evaluation<Slice<'e>>,
        request: EvaluationResult<Slice<'e>>,
        die: &Die,
        context: Context,
    ) -> Result<EvaluationResult<Slice<'e>>, Missing> {
        use EvaluationResult::*;

        let next = match request {
            Complete => Ok(Complete),
            RequiresRegister { .. } | RequiresFrameBase | RequiresCallFrameCfa
                if context.is_frame_gone() =>
            {
                return Err(Missing::OptimizedOut);
            }
            RequiresMemory {
                address,
                size,
                base_type,
                space: None,
            } => {
                let bytes = self.reader.memory.read(address, size.into())?;
                evaluation.resume_with_memory(typed(die, base_type, little_endian(&bytes))?)
            }
            RequiresRegister {
                register,
                base_type,
            } => {
                let bits = self.register(register, context)?;
                evaluation.resume_with_register(typed(die, base_type, bits)?)
            }
            RequiresFrameBase => evaluation.resume_with_frame_base(self.frame_base(context)?),
            RequiresCallFrameCfa => {
                evaluation.resume_with_call_frame_cfa(context.cfa().ok_or(Missing::Unavailable)?)
            }
            RequiresRelocatedAddress(address) => {
                evaluation.resume_with_relocated_address(relocated(address, context)?)
            }
            RequiresIndexedAddress { index, relocate } => {
                let mut address = die.unit().address(index).map_err(unusable)?;
                if relocate {
                    address = relocated(address, context)?;
                }
                evaluation.resume_with_indexed_address(address)
            }
            RequiresBaseType(offset) => evaluation.resume_with_base_type(value_type(die, offset)?),
            RequiresEntryValue(inner) => {
                let inner = Borrowed::of_bytes(inner.0.slice(), die);
                evaluation.resume_with_entry_value(self.entry_value(die, inner, context)?)
            }
            RequiresParameterRef(offset) => {
                let parameter = die.at(offset).ok_or(Missing::OptimizedOut)?;
                evaluation.resume_with_parameter_ref(self.passed_for(&parameter, context)?)
            }
            RequiresTls(offset) => {
                let start = self.reader.thread_locals(context.placed)?;
                let offset = thread_local::corrected(&context.placed.module, die, offset);
                evaluation.resume_with_tls(start.wrapping_add(offset.ok_or(Missing::OptimizedOut)?))
            }
            RequiresMemory { .. } | RequiresAtLocation(_) => return Err(Missing::OptimizedOut),
        };
        next.map_err(unusable)
    }

    /// The value that an expression had when the function was entered. We know that only of a
    /// register.
    fn entry_value(
        &mut self,
        die: &Die,
        expression: Borrowed,
        context: Context,
    ) -> Result<gimli::Value, Missing> {
        let source = expression.only_register().ok_or(Missing::OptimizedOut)?;
        let bits = self.passed_in(source.register, context)?;
        typed(die, source.base_type, bits.into())
    }

    fn frame_base(&mut self, context: Context) -> Result<u64, Missing> {
        let function = self.reader.function(context).ok_or(Missing::OptimizedOut)?;
        let die = &function.die;
        let base = die
            .expression(dw::DW_AT_frame_base, context.instruction())
            .ok_or(Missing::OptimizedOut)?;

        // LLVM names a register for the whole function, though in the prologue and the epilogue it
        // points elsewhere.
        let is_register = Borrowed::new(&base, die).only_register().is_some();
        if is_register && !self.is_frame_set_up(die, context) {
            return Err(Missing::Unavailable);
        }
        self.compute(die, dw::DW_AT_frame_base, context)
    }

    /// Whether the frame is known to be laid out as it is in the function's body.
    fn is_frame_set_up(&mut self, function: &Die, context: Context) -> bool {
        let frame = match context.frames.first() {
            Some(frame) if !frame.is_return_address => frame,
            _ => return true,
        };
        let Some(body) = function.prologue_end() else {
            return false;
        };

        let body = context.placed.address(Svma(body));
        self.reader.cache.unwinder.has_layout_of(frame, body)
    }
}

/// An address of the module's file as an address in the process.
fn relocated(address: u64, context: Context) -> Result<u64, Missing> {
    // The linker leaves what it has dropped at address 0, or at the highest.
    if address == 0 || address == u64::MAX {
        return Err(Missing::OptimizedOut);
    }
    Ok(context.placed.address(Svma(address)))
}

fn value_type(die: &Die, base_type: UnitOffset) -> Result<ValueType, Missing> {
    if base_type == GENERIC_TYPE {
        return Ok(ValueType::Generic);
    }

    let entry = die.unit().entry(base_type).map_err(unusable)?;
    let value_type = ValueType::from_entry(&entry).map_err(unusable)?;
    value_type.ok_or(Missing::OptimizedOut)
}

/// Takes bits for a value of one of the unit's base types.
fn typed(die: &Die, base_type: UnitOffset, bits: u128) -> Result<gimli::Value, Missing> {
    let value_type = value_type(die, base_type)?;
    if value_type == ValueType::Generic {
        return Ok(gimli::Value::Generic(bits as u64));
    }

    let bytes = bits.to_le_bytes();
    gimli::Value::parse(value_type, Slice::new(&bytes, LittleEndian)).map_err(unusable)
}
