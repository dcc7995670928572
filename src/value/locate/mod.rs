//! From DWARF's location expressions to where a variable is stored, in one frame or in none.

mod call_site;
mod context;
mod evaluation;
mod operations;
mod registers;
mod tail_calls;

pub use context::Context;
pub use tail_calls::TailCalls;

use super::data::{Bit, Storage, Value, bits_of};
use super::error::Missing;
use super::scope::Function;
use super::{ValueReader, WORD_SIZE};
use crate::symbol::Die;
use crate::symbol::types::{self, Kind, Length, Type};
use gimli::{AttributeValue, DwAt, Location, Operation, constants as dw};
use operations::{Borrowed, Slice, unusable};
use std::rc::Rc;

/// How many expressions one variable may need: its pieces, its frame's base, and the callers' for
/// entry values.
const MAX_EXPRESSIONS: u32 = 512;
/// The largest value that is put together from pieces or constants.
const MAX_BYTES: usize = 4096;
const MAX_BITS: u64 = 8 * MAX_BYTES as u64;

/// Works out the expressions that one variable needs, within a budget.
struct Locator<'l, 'a> {
    reader: &'l mut ValueReader<'a>,
    expressions_left: u32,
}

impl ValueReader<'_> {
    /// The type and the storage of the variable that an entry describes.
    pub(super) fn variable(&mut self, die: &Die, context: Context) -> Value {
        let ty = self.cache.types.of_variable(die);
        let mut locator = Locator {
            reader: self,
            expressions_left: MAX_EXPRESSIONS,
        };

        let storage = locator.storage_of(die, context);
        Value {
            ty: locator.with_lengths(ty, context),
            storage: storage.unwrap_or_else(Storage::Nowhere),
        }
    }

    /// The function that the context's frame belongs to.
    pub(super) fn function(&mut self, context: Context) -> Option<Rc<Function>> {
        let address = context.frames.first()?.svma()?;
        let module = &context.placed.module;
        self.cache.functions.at(self.symbols, module, address)
    }
}

impl Locator<'_, '_> {
    fn storage_of(&mut self, variable: &Die, context: Context) -> Result<Storage, Missing> {
        for die in variable.with_origins() {
            if die.has(dw::DW_AT_location) {
                return self.locate(&die, context);
            }
            if die.has(dw::DW_AT_const_value) {
                return constant_storage(&die).ok_or(Missing::OptimizedOut);
            }
        }
        Err(Missing::OptimizedOut)
    }

    /// Gives an array of variable length the length that it has in this frame.
    fn with_lengths(&mut self, ty: Rc<Type>, context: Context) -> Rc<Type> {
        let Kind::Array { element, length } = &ty.kind else {
            return ty;
        };

        let length = match length {
            Length::Variable(subrange) => self.length_of(subrange, context),
            fixed => fixed.clone(),
        };
        Type::array(self.with_lengths(Rc::clone(element), context), length)
    }

    fn length_of(&mut self, subrange: &Die, context: Context) -> Length {
        if let Some(count) = self.bound(subrange, dw::DW_AT_count, context) {
            Length::Known(count)
        } else if let Some(last) = self.bound(subrange, dw::DW_AT_upper_bound, context) {
            Length::Known(last.wrapping_add(1))
        } else {
            Length::Unknown
        }
    }

    /// A bound is an expression, or a variable that the compiler made up.
    fn bound(&mut self, subrange: &Die, name: DwAt, context: Context) -> Option<u64> {
        let Some(variable) = subrange.follow(name) else {
            return self.compute(subrange, name, context).ok();
        };

        let value = Value {
            ty: self.reader.cache.types.of_variable(&variable),
            storage: self.storage_of(&variable, context).ok()?,
        };
        Some(self.reader.number(&value).ok()? as u64)
    }

    /// Works out an entry's `DW_AT_location`.
    fn locate(&mut self, die: &Die, context: Context) -> Result<Storage, Missing> {
        let location_at = |address| die.expression(dw::DW_AT_location, address);
        let location = location_at(context.instruction()).ok_or(Missing::OptimizedOut)?;

        let after_call = match context.frames.first() {
            Some(frame) if frame.is_return_address => {
                location_at(Some(context.placed.svma(frame.address).0))
            }
            _ => None,
        };
        let context = Context {
            after_call: after_call.as_ref().map(|later| Borrowed::new(later, die)),
            ..context
        };

        self.locate_pieces(die, Borrowed::new(&location, die), context)
    }

    /// Each piece is worked out by itself, so that one which is lost does not cost the others.
    fn locate_pieces(
        &mut self,
        die: &Die,
        expression: Borrowed,
        context: Context,
    ) -> Result<Storage, Missing> {
        let mut bits: Vec<Bit> = Vec::new();
        // The operations since the last `DW_OP_piece`, as a range of the expression's bytes.
        let mut pending = 0..0;

        let mut parser = expression.parser();
        while let Some(operation) = parser.next().map_err(unusable)? {
            let next = parser.offset_from(&expression.expression());
            let Operation::Piece {
                size_in_bits,
                bit_offset,
            } = operation
            else {
                pending.end = next;
                continue;
            };

            let piece = self
                .locate_whole(die, expression.part(pending), context)
                .unwrap_or_else(Storage::Nowhere);
            let first = bit_offset.unwrap_or(0).min(MAX_BITS);
            let count = size_in_bits.min(MAX_BITS - bits.len() as u64);
            for index in first..first + count {
                let bit = self.reader.bits(&piece.plus(index / 8), index % 8, 1);
                bits.push(bit.map(|bit| bit == 1));
            }
            pending = next..next;
        }

        let has_pieces = pending.start > 0;
        if has_pieces {
            Ok(Storage::of_bits(bits.into()))
        } else {
            self.locate_whole(die, expression, context)
        }
    }

    /// Works out an expression that has no pieces.
    fn locate_whole(
        &mut self,
        die: &Die,
        expression: Borrowed,
        context: Context,
    ) -> Result<Storage, Missing> {
        if expression.narrows_stack_address() {
            return Err(Missing::OptimizedOut);
        }
        let location = self.evaluate(die, expression, context)?;
        self.storage_at(location, context)
    }

    /// Works out an attribute whose expression stands for a number, and not for a location.
    fn compute(&mut self, die: &Die, name: DwAt, context: Context) -> Result<u64, Missing> {
        const WORD_BITS: usize = 8 * WORD_SIZE;

        let expression = die
            .expression(name, context.instruction())
            .ok_or(Missing::OptimizedOut)?;
        let expression = Borrowed::new(&expression, die);

        // gimli takes what is left on the stack for an address, and refuses a float, unless it is
        // told that this is a value.
        let mut bytes = expression.bytes.to_vec();
        if !expression.gives_value() {
            bytes.push(dw::DW_OP_stack_value.0);
        }

        let location = self.evaluate(die, Borrowed::of_bytes(&bytes, die), context)?;
        let storage = self.storage_at(location, context)?;
        let width = match &storage {
            Storage::Bits { bits, .. } => bits.len().min(WORD_BITS),
            _ => WORD_BITS,
        };
        Ok(self.reader.bits(&storage, 0, width as u64)? as u64)
    }

    fn storage_at(
        &mut self,
        location: Location<Slice>,
        context: Context,
    ) -> Result<Storage, Missing> {
        match location {
            Location::Address { address } => Ok(Storage::Memory(address)),
            Location::Register { .. } if context.is_frame_gone() => Err(Missing::OptimizedOut),
            Location::Register { register } => {
                let bytes = self.register(register, context)?.to_le_bytes();
                Ok(Storage::of_bytes(
                    &bytes[..registers::size(register, context)],
                ))
            }
            Location::Value { value } => computed_storage(value),
            Location::Bytes { value } => {
                let bits = bits_of(&value).take(MAX_BITS as usize);
                Ok(Storage::of_bits(bits.collect()))
            }
            Location::Empty | Location::ImplicitPointer { .. } => Err(Missing::OptimizedOut),
        }
    }
}

/// The bytes of an entry's `DW_AT_const_value`, which is a block, a number or a string.
fn constant_storage(die: &Die) -> Option<Storage> {
    if let AttributeValue::Block(block) = die.attribute(dw::DW_AT_const_value)? {
        let bytes = block.bytes();
        return Some(Storage::of_bytes(&bytes[..bytes.len().min(MAX_BYTES)]));
    }
    if let Some(number) = types::constant(die, dw::DW_AT_const_value) {
        return Some(Storage::of_bytes(&number.to_le_bytes()));
    }

    let text = die.string(dw::DW_AT_const_value)?;
    Some(Storage::of_bytes(&[text.bytes(), b"\0"].concat()))
}

fn computed_storage(value: gimli::Value) -> Result<Storage, Missing> {
    match value {
        gimli::Value::F32(float) => Ok(Storage::of_bytes(&float.to_le_bytes())),
        gimli::Value::F64(float) => Ok(Storage::of_bytes(&float.to_le_bytes())),
        integer => {
            let bits = integer.to_u64(u64::MAX).map_err(unusable)?;
            Ok(Storage::of_bytes(&bits.to_le_bytes()))
        }
    }
}
