//! Looking at the operations of a DWARF expression without running them.

use crate::arch;
use crate::elf::Reader;
use crate::symbol::Die;
use crate::value::error::Missing;
use gimli::{Encoding, Expression, LittleEndian, Operation, OperationIter, Register, UnitOffset};
use std::ops::Range;

pub type Slice<'e> = gimli::EndianSlice<'e, LittleEndian>;

/// In the place of a base type, this offset stands for an untyped word.
pub const GENERIC_TYPE: UnitOffset = UnitOffset(0);

/// An expression in a form that can be copied and cut without counting references.
#[derive(Clone, Copy)]
pub struct Borrowed<'e> {
    pub bytes: &'e [u8],
    pub encoding: Encoding,
}

/// A register, and the type that it is read as.
pub struct TypedRegister {
    pub register: Register,
    pub base_type: UnitOffset,
}

impl<'e> Borrowed<'e> {
    /// `die` is the entry that has the expression.
    pub fn new(expression: &'e Expression<Reader>, die: &Die) -> Borrowed<'e> {
        Borrowed::of_bytes(&expression.0, die)
    }

    pub fn of_bytes(bytes: &'e [u8], die: &Die) -> Borrowed<'e> {
        let encoding = die.unit().encoding();
        Borrowed { bytes, encoding }
    }

    pub fn part(self, range: Range<usize>) -> Borrowed<'e> {
        Borrowed {
            bytes: &self.bytes[range],
            ..self
        }
    }

    pub fn expression(self) -> Expression<Slice<'e>> {
        Expression(Slice::new(self.bytes, LittleEndian))
    }

    pub fn parser(self) -> OperationIter<Slice<'e>> {
        self.expression().operations(self.encoding)
    }

    /// The operations up to the first that is corrupt.
    pub fn operations(self) -> impl Iterator<Item = Operation<Slice<'e>>> {
        self.parser().map_while(Result::ok).fuse()
    }

    /// The register that the expression consists of, if that is all there is to it.
    pub fn only_register(self) -> Option<TypedRegister> {
        let mut parser = self.parser();
        let first = parser.next().ok()??;
        if parser.next().ok()?.is_some() {
            return None;
        }

        match first {
            Operation::Register { register } => Some(TypedRegister {
                register,
                base_type: GENERIC_TYPE,
            }),
            Operation::RegisterOffset {
                register,
                offset: 0,
                base_type,
            } => Some(TypedRegister {
                register,
                base_type,
            }),
            _ => None,
        }
    }

    /// Whether the result is marked as the value itself. Otherwise it counts as the value's
    /// address.
    pub fn gives_value(self) -> bool {
        matches!(
            self.operations().last(),
            Some(
                Operation::Register { .. }
                    | Operation::StackValue
                    | Operation::ImplicitValue { .. }
            )
        )
    }

    /// When clang 14 spills a `bool`, it forgets to say that the slot must be read, and describes a
    /// bit of its address.
    pub fn narrows_stack_address(self) -> bool {
        let mut operations = self.operations();
        let starts_with_stack_address = match operations.next() {
            Some(Operation::RegisterOffset { register, .. }) => register == arch::SP,
            Some(Operation::FrameOffset { .. }) => true,
            _ => false,
        };

        let converts = matches!(operations.next(), Some(Operation::Convert { .. }));
        let masks = matches!(operations.next(), Some(Operation::And));
        starts_with_stack_address && (converts || masks)
    }
}

/// To the user, an expression that cannot be worked out looks like none at all.
pub fn unusable(error: gimli::Error) -> Missing {
    log::trace!("a DWARF expression cannot be worked out: {error}");
    Missing::OptimizedOut
}
