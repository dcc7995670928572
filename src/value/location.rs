//! From DWARF's location expressions to places, in one frame or in none.

use super::data::{Bit, Place, Value, bits_of};
use super::little_endian;
use super::types::{self, Kind, Length, Type};
use super::{Missing, ValueReader};
use crate::arch::{self, OtherRegisters};
use crate::elf::{Reader, Svma};
use crate::module::Placed;
use crate::symbol::Die;
use crate::unwind::{Frame, Recovered};
use gimli::{
    AttributeValue, DwAt, EvaluationResult, Expression, Location, Operation, Reader as _, Register,
    UnitOffset, ValueType, constants as dw,
};
use std::rc::Rc;

type Slice<'e> = gimli::EndianSlice<'e, gimli::LittleEndian>;

const MAX_OPERATIONS: u32 = 1000;
/// How many expressions one variable may need: its pieces, its frame's base, and the callers' for
/// entry values.
const MAX_EXPRESSIONS: u32 = 512;
/// How deeply those may nest.
const MAX_NESTING: u32 = 32;
/// The largest value that is put together from pieces.
const MAX_BITS: u64 = 8 * 4096;

/// How far into a function its code is read for a register's copy.
const MAX_SEARCHED_CODE: usize = 16 << 10;

/// Where an expression is worked out.
#[derive(Clone, Copy)]
pub struct Context<'c> {
    pub placed: &'c Placed,
    /// The frames from this one outwards. Empty for a global.
    pub frames: &'c [Frame],
    pub recovered: &'c [Recovered],
    /// The frame inside this one.
    pub callee: Option<&'c Frame>,
    /// Above 0, the function meant is not the frame's, but the one so many tail calls earlier,
    /// whose frame is gone.
    pub tail_calls_back: usize,
    /// Where the variable will be once the frame's call has returned.
    after_call: Option<(Expression<Slice<'c>>, gimli::Encoding)>,
    nesting: u32,
}

impl<'c> Context<'c> {
    pub fn global(placed: &'c Placed) -> Context<'c> {
        Context {
            placed,
            frames: &[],
            recovered: &[],
            callee: None,
            tail_calls_back: 0,
            after_call: None,
            nesting: 0,
        }
    }

    pub fn of_frame(
        frames: &'c [Frame],
        recovered: &'c [Recovered],
        index: usize,
    ) -> Option<Context<'c>> {
        let (placed, callee) = (
            frames.get(index)?.placed.as_ref()?,
            index.checked_sub(1).map(|inner| &frames[inner]),
        );
        Some(Context {
            frames: &frames[index..],
            recovered: &recovered[index..],
            callee,
            ..Context::global(placed)
        })
    }

    pub fn caller(&self) -> Option<Context<'c>> {
        Some(Context {
            nesting: self.nesting,
            ..Context::of_frame(self.frames, self.recovered, 1)?
        })
    }

    pub fn before_tail_call(&self) -> Context<'c> {
        Context {
            tail_calls_back: self.tail_calls_back + 1,
            after_call: None,
            ..*self
        }
    }

    /// The address that location lists are asked for.
    pub fn instruction(&self) -> Option<u64> {
        Some(self.frames.first()?.svma()?.0)
    }
}

/// Works out the expressions that one variable needs, within a budget.
pub struct Locator<'l, 'a> {
    pub inspector: &'l mut ValueReader<'a>,
    left: u32,
}

impl<'a> ValueReader<'a> {
    pub(super) fn variable(&mut self, die: &Die, context: Context) -> Value {
        let of = self.known.types.of(die);
        let mut locator = Locator {
            inspector: self,
            left: MAX_EXPRESSIONS,
        };
        Value {
            place: locator.place_of(die, context).into(),
            of: locator.with_lengths(of, context),
        }
    }
}

impl Locator<'_, '_> {
    fn place_of(&mut self, die: &Die, context: Context) -> Result<Place, Missing> {
        for die in die.lineage() {
            if die.attribute(dw::DW_AT_location).is_some() {
                return self.attribute(&die, dw::DW_AT_location, context);
            }
            match die.attribute(dw::DW_AT_const_value) {
                Some(AttributeValue::Block(bytes)) => {
                    return Ok(Place::of_bytes(
                        &bytes.bytes()[..bytes.len().min(MAX_BITS as usize / 8)],
                    ));
                }
                Some(value) => {
                    let number =
                        types::constant(&value).map(|number| number.to_le_bytes().to_vec());
                    let text = || Some([die.string(dw::DW_AT_const_value)?.bytes(), &[0]].concat());
                    return number
                        .or_else(text)
                        .map(|bytes| Place::of_bytes(&bytes))
                        .ok_or(Missing::OptimizedOut);
                }
                None => {}
            }
        }
        Err(Missing::OptimizedOut)
    }

    /// Gives an array of variable length the length that it has in this frame.
    fn with_lengths(&mut self, of: Rc<Type>, context: Context) -> Rc<Type> {
        let Kind::Array { element, length } = &of.kind else {
            return of;
        };
        let length = match length {
            Length::Variable(range) => {
                let count = self.bound(range, dw::DW_AT_count, context);
                count
                    .or_else(|| {
                        Some(
                            self.bound(range, dw::DW_AT_upper_bound, context)?
                                .wrapping_add(1),
                        )
                    })
                    .map_or(Length::Unknown, Length::Known)
            }
            other => other.clone(),
        };
        Type::array(self.with_lengths(Rc::clone(element), context), length)
    }

    /// A bound is an expression, or a variable that the compiler made up.
    fn bound(&mut self, range: &Die, name: DwAt, context: Context) -> Option<u64> {
        let Some(holder) = range.follow(name) else {
            return self.computed(range, name, context).ok();
        };
        let value = Value {
            of: self.inspector.known.types.of(&holder),
            place: self.place_of(&holder, context).ok()?,
        };
        self.inspector.number(&value).ok().map(|bound| bound as u64)
    }

    fn attribute(&mut self, die: &Die, name: DwAt, context: Context) -> Result<Place, Missing> {
        let returns_to = context
            .frames
            .first()
            .filter(|frame| frame.is_return_address)
            .map(|frame| frame.address);
        let after_call = returns_to
            .and_then(|address| die.expression(name, Some(context.placed.svma(address).0)));
        let context = Context {
            after_call: after_call
                .as_ref()
                .map(|place| (borrowed(place), die.unit().encoding())),
            ..context
        };
        let expression = die
            .expression(name, context.instruction())
            .ok_or(Missing::OptimizedOut)?;
        self.locate(die, borrowed(&expression), context)
    }

    /// An attribute whose expression stands for a number, and not for a place.
    pub fn computed(&mut self, die: &Die, name: DwAt, context: Context) -> Result<u64, Missing> {
        let expression = die
            .expression(name, context.instruction())
            .ok_or(Missing::OptimizedOut)?;
        let expression = borrowed(&expression);
        let mut operations = expression.operations(die.unit().encoding());
        let last = std::iter::from_fn(|| operations.next().ok()?).last();
        // gimli takes what is left on the stack for an address, and refuses a float, unless told
        // that it is a value.
        let is_told = matches!(
            last,
            Some(
                Operation::Register { .. }
                    | Operation::StackValue
                    | Operation::ImplicitValue { .. }
            )
        );
        let code = [
            expression.0.slice(),
            if is_told {
                &[]
            } else {
                &[dw::DW_OP_stack_value.0]
            },
        ]
        .concat();
        let location = self.evaluate(
            die,
            Expression(Slice::new(&code, gimli::LittleEndian)),
            context,
        )?;
        let place = self.place_at(location, context)?;
        let width = if let Place::Bits(bits, _) = &place {
            bits.len().min(64)
        } else {
            64
        };
        Ok(self.inspector.bits(&place, 0, width as u64)? as u64)
    }

    /// Each piece is worked out by itself, so that one which is lost does not cost the others.
    fn locate(
        &mut self,
        die: &Die,
        expression: Expression<Slice>,
        context: Context,
    ) -> Result<Place, Missing> {
        let mut operations = expression.operations(die.unit().encoding());
        let (mut bits, mut start, mut end) = (Vec::<Bit>::new(), 0, 0);
        while let Some(operation) = operations.next().map_err(|_| Missing::OptimizedOut)? {
            let next = operations.offset_from(&expression);
            if let Operation::Piece {
                size_in_bits,
                bit_offset,
            } = operation
            {
                let (skip, count) = (
                    bit_offset.unwrap_or(0).min(MAX_BITS),
                    size_in_bits.min(MAX_BITS - bits.len() as u64),
                );
                let piece = self
                    .whole(die, Expression(expression.0.range(start..end)), context)
                    .into();
                bits.extend((skip..skip + count).map(|bit| {
                    Ok(self
                        .inspector
                        .bits(&Place::plus(&piece, bit / 8), bit % 8, 1)?
                        == 1)
                }));
                start = next;
            }
            end = next;
        }
        if start == 0 {
            self.whole(die, expression, context)
        } else {
            Ok(Place::Bits(bits.into(), 0))
        }
    }

    fn whole(
        &mut self,
        die: &Die,
        expression: Expression<Slice>,
        context: Context,
    ) -> Result<Place, Missing> {
        if narrows_stack_address(die, expression) {
            return Err(Missing::OptimizedOut);
        }
        let location = self.evaluate(die, expression, context)?;
        self.place_at(location, context)
    }

    fn place_at(&mut self, location: Location<Slice>, context: Context) -> Result<Place, Missing> {
        match location {
            Location::Address { address } => Ok(Place::Memory(address)),
            Location::Register { .. } if context.tail_calls_back > 0 => Err(Missing::OptimizedOut),
            Location::Register { register } => {
                let size = if usize::from(register.0) < arch::REGISTER_COUNT {
                    8
                } else {
                    16
                };
                Ok(Place::of_bytes(
                    &self.register(register, context)?.to_le_bytes()[..size],
                ))
            }
            Location::Value { value } => Ok(place_of_value(value)),
            Location::Bytes { value } => Ok(Place::Bits(
                bits_of(&value).take(MAX_BITS as usize).collect(),
                0,
            )),
            Location::Empty | Location::ImplicitPointer { .. } => Err(Missing::OptimizedOut),
        }
    }

    fn register(&mut self, register: Register, context: Context) -> Result<u128, Missing> {
        let general = context
            .recovered
            .first()
            .and_then(|recovered| recovered.registers.get(register));
        let general = general.or_else(|| self.copy_of(register, context));
        general
            .map(u128::from)
            .or_else(|| self.other_registers(context)?.vector(register))
            .ok_or(Missing::Unavailable)
    }

    /// LLVM leaves a variable in a register that a call destroys until the call returns, and only
    /// then names the copy that it made. That could also be the variable's next value, so the code
    /// has to show the copy being made.
    fn copy_of(&mut self, lost: Register, context: Context) -> Option<u64> {
        let ((after_call, encoding), instruction) = (context.after_call?, context.instruction()?);
        let ranges = self.inspector.function(context)?.die.ranges()?;
        let start = ranges
            .iter()
            .find(|range| range.contains(&instruction))?
            .start;
        let code = context
            .placed
            .module
            .elf
            .bytes_at(Svma(start))
            .get(..=(instruction - start) as usize)?;
        let mut operations = after_call.operations(encoding);
        std::iter::from_fn(|| operations.next().ok()?).take(MAX_NESTING as usize).find_map(|operation| {
            let (Operation::Register { register } | Operation::RegisterOffset { register, .. }) = operation else {
                return None;
            };
            let value = context.recovered.first()?.registers.get(register)?;
            (code.len() <= MAX_SEARCHED_CODE && arch::holds_copy_at_call(code, register, lost)).then_some(value)
        })
    }

    /// No call preserves these, so they are known only in the innermost frame and under a signal
    /// handler.
    fn other_registers(&mut self, context: Context) -> Option<OtherRegisters> {
        let Some(callee) = context.callee else {
            return self
                .inspector
                .snapshot()?
                .other_registers
                .as_deref()
                .copied();
        };
        let memory = &mut self.inspector.memory;
        let state = memory
            .word(
                callee
                    .is_signal
                    .then(|| callee.sp.wrapping_add(arch::SIGNAL_FRAME_VECTOR_STATE))?,
            )
            .ok()?;
        let mut registers = OtherRegisters::default();
        registers.set_vectors(&memory.read(state, arch::VECTOR_STATE_SIZE).ok()?);
        Some(registers)
    }

    /// The location that an expression without pieces gives.
    fn evaluate<'e>(
        &mut self,
        die: &Die,
        expression: Expression<Slice<'e>>,
        context: Context,
    ) -> Result<Location<Slice<'e>>, Missing> {
        use EvaluationResult::*;
        self.left = self
            .left
            .checked_sub(1)
            .filter(|_| context.nesting < MAX_NESTING)
            .ok_or(Missing::OptimizedOut)?;
        let context = Context {
            nesting: context.nesting + 1,
            ..context
        };
        let relocated = |address: u64| context.placed.address(Svma(address));
        // The linker leaves what it has dropped at address 0, or at the highest.
        let is_kept = |address: u64| address != 0 && address != u64::MAX;
        let mut evaluation = expression.evaluation(die.unit().encoding());
        evaluation.set_max_iterations(MAX_OPERATIONS);
        let mut state = evaluation.evaluate();
        loop {
            state = match state.map_err(|_| Missing::OptimizedOut)? {
                Complete => break,
                RequiresRegister { .. } | RequiresFrameBase | RequiresCallFrameCfa
                    if context.tail_calls_back > 0 =>
                {
                    return Err(Missing::OptimizedOut);
                }
                RequiresMemory {
                    address,
                    size,
                    base_type,
                    space: None,
                } => {
                    let bits = little_endian(&self.inspector.memory.read(address, size.into())?);
                    evaluation.resume_with_memory(typed(die, base_type, bits)?)
                }
                RequiresRegister {
                    register,
                    base_type,
                } => evaluation.resume_with_register(typed(
                    die,
                    base_type,
                    self.register(register, context)?,
                )?),
                RequiresFrameBase => evaluation.resume_with_frame_base(self.frame_base(context)?),
                RequiresCallFrameCfa => {
                    let cfa = context
                        .recovered
                        .first()
                        .and_then(|recovered| recovered.cfa);
                    evaluation.resume_with_call_frame_cfa(cfa.ok_or(Missing::Unavailable)?)
                }
                RequiresRelocatedAddress(address) if !is_kept(address) => {
                    return Err(Missing::OptimizedOut);
                }
                RequiresRelocatedAddress(address) => {
                    evaluation.resume_with_relocated_address(relocated(address))
                }
                RequiresIndexedAddress { index, relocate } => match die.unit().address(index) {
                    Ok(constant) if !relocate => evaluation.resume_with_indexed_address(constant),
                    Ok(address) if is_kept(address) => {
                        evaluation.resume_with_indexed_address(relocated(address))
                    }
                    _ => return Err(Missing::OptimizedOut),
                },
                RequiresBaseType(offset) => {
                    evaluation.resume_with_base_type(value_type(die, offset)?)
                }
                RequiresEntryValue(inner) => {
                    let (register, base_type) =
                        only_register(die, inner).ok_or(Missing::OptimizedOut)?;
                    evaluation.resume_with_entry_value(typed(
                        die,
                        base_type,
                        self.passed_in(register, context)?.into(),
                    )?)
                }
                RequiresParameterRef(parameter) => {
                    let parameter = die.at(parameter).ok_or(Missing::OptimizedOut)?;
                    evaluation.resume_with_parameter_ref(self.passed_for(&parameter, context)?)
                }
                RequiresTls(_) => return Err(Missing::Unavailable),
                RequiresMemory { .. } | RequiresAtLocation(_) => return Err(Missing::OptimizedOut),
            };
        }
        match evaluation.as_result() {
            [only] => Ok(only.location),
            _ => Err(Missing::OptimizedOut),
        }
    }

    fn frame_base(&mut self, context: Context) -> Result<u64, Missing> {
        let function = self
            .inspector
            .function(context)
            .ok_or(Missing::OptimizedOut)?;
        let base = function
            .die
            .expression(dw::DW_AT_frame_base, context.instruction())
            .ok_or(Missing::OptimizedOut)?;
        // LLVM names a register for the whole function, though in the prologue and the epilogue it
        // points elsewhere.
        if only_register(&function.die, borrowed(&base)).is_some()
            && let Some(frame) = context
                .frames
                .first()
                .filter(|frame| !frame.is_return_address)
        {
            let body = function
                .die
                .prologue_end()
                .map(|end| context.placed.address(Svma(end)));
            if !body.is_some_and(|body| self.inspector.known.unwinder.has_layout_of(frame, body)) {
                return Err(Missing::Unavailable);
            }
        }
        self.computed(&function.die, dw::DW_AT_frame_base, context)
    }
}

/// The register that an expression consists of, and the type that it is read as.
pub fn only_register(die: &Die, expression: Expression<Slice>) -> Option<(Register, UnitOffset)> {
    let mut operations = expression.operations(die.unit().encoding());
    match (operations.next().ok()??, operations.next().ok()?) {
        (Operation::Register { register }, None) => Some((register, UnitOffset(0))),
        (
            Operation::RegisterOffset {
                register,
                offset: 0,
                base_type,
            },
            None,
        ) => Some((register, base_type)),
        _ => None,
    }
}

/// When clang 14 spills a `bool`, it forgets to say that the slot must be read, and describes a bit
/// of its address.
fn narrows_stack_address(die: &Die, expression: Expression<Slice>) -> bool {
    let mut operations = expression.operations(die.unit().encoding());
    let [first, second, third] = [(); 3].map(|()| operations.next().ok().flatten());
    matches!(
        first,
        Some(
            Operation::RegisterOffset {
                register: arch::SP,
                ..
            } | Operation::FrameOffset { .. }
        )
    ) && matches!(
        (second, third),
        (Some(Operation::Convert { .. }), _) | (_, Some(Operation::And))
    )
}

fn value_type(die: &Die, offset: UnitOffset) -> Result<ValueType, Missing> {
    let described = || ValueType::from_entry(&die.unit().entry(offset).ok()?).ok()?;
    if offset.0 == 0 {
        Ok(ValueType::Generic)
    } else {
        described().ok_or(Missing::OptimizedOut)
    }
}

fn typed(die: &Die, base_type: UnitOffset, bits: u128) -> Result<gimli::Value, Missing> {
    match value_type(die, base_type)? {
        ValueType::Generic => Ok(gimli::Value::Generic(bits as u64)),
        other => gimli::Value::parse(other, Slice::new(&bits.to_le_bytes(), gimli::LittleEndian))
            .map_err(|_| Missing::OptimizedOut),
    }
}

fn place_of_value(value: gimli::Value) -> Place {
    match value {
        gimli::Value::F32(float) => Place::of_bytes(&float.to_le_bytes()),
        gimli::Value::F64(float) => Place::of_bytes(&float.to_le_bytes()),
        integer => integer
            .to_u64(u64::MAX)
            .map(|bits| Place::of_bytes(&bits.to_le_bytes()))
            .map_err(|_| Missing::OptimizedOut)
            .into(),
    }
}

/// The same expression, in a form that can be copied and cut without counting references.
pub fn borrowed(expression: &Expression<Reader>) -> Expression<Slice<'_>> {
    Expression(Slice::new(&expression.0, gimli::LittleEndian))
}
