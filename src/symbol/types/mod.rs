//! Types, as far as reading a value needs them. Each is read on first use; typedefs and qualifiers
//! are seen through.

mod alignment;
pub mod containers;
mod read;
mod record;

pub use read::{Types, is_base_type};
pub use record::{Member, Record, Variant, Variants};

use crate::arch::WORD_SIZE;
use crate::symbol::Die;
use gimli::{AttributeValue, DwAt, constants as dw};
use std::cell::OnceCell;
use std::rc::Rc;

pub struct Type {
    /// The name without its namespace. It is empty if the type has none.
    pub name: String,
    /// In bytes.
    pub size: Option<u64>,
    pub kind: Kind,
    die: Option<Die>,
    qualified_name: OnceCell<String>,
}

pub enum Kind {
    /// `void`, a function, or something that we cannot read.
    Opaque,
    /// The type is declared, and defined nowhere in the module.
    Incomplete,
    Integer {
        is_signed: bool,
    },
    /// C's `char`s, and the wider characters.
    Character {
        is_signed: bool,
    },
    Boolean,
    Float,
    Complex,
    Enumeration(Enumeration),
    Pointer {
        /// This is not read until it is needed, since types refer to each other in cycles. `None`
        /// stands for `void`.
        target: Option<Die>,
        is_reference: bool,
    },
    Array {
        element: Rc<Type>,
        length: Length,
    },
    Record(Record),
}

pub struct Enumeration {
    is_signed: bool,
    /// Whether it is an `enum class`.
    pub is_scoped: bool,
    pub enumerators: Vec<Enumerator>,
}

pub struct Enumerator {
    pub name: String,
    pub value: u128,
}

/// How many elements an array has.
#[derive(Clone)]
pub enum Length {
    Known(u64),
    /// The bound of this subrange has to be worked out in a frame.
    Variable(Die),
    Unknown,
}

impl Type {
    fn unnamed(kind: Kind, size: Option<u64>) -> Rc<Type> {
        Rc::new(Type {
            name: String::new(),
            size,
            kind,
            die: None,
            qualified_name: OnceCell::new(),
        })
    }

    fn opaque() -> Rc<Type> {
        Type::unnamed(Kind::Opaque, None)
    }

    fn described_by(die: &Die, kind: Kind, size: Option<u64>) -> Rc<Type> {
        Rc::new(Type {
            name: die.name().unwrap_or_default(),
            size,
            kind,
            die: Some(die.clone()),
            qualified_name: OnceCell::new(),
        })
    }

    pub fn array(element: Rc<Type>, length: Length) -> Rc<Type> {
        let size = match length {
            Length::Known(count) => element.size.and_then(|size| size.checked_mul(count)),
            _ => None,
        };
        Type::unnamed(Kind::Array { element, length }, size)
    }

    /// A SIMD vector is an array that keeps its entry, since it is aligned as a whole.
    fn vector(die: &Die, array: Rc<Type>) -> Rc<Type> {
        let Kind::Array { element, length } = &array.kind else {
            return array;
        };
        let (element, length) = (Rc::clone(element), length.clone());
        Type::described_by(die, Kind::Array { element, length }, array.size)
    }

    /// `usize`, for a number that is in no variable.
    pub fn count() -> Rc<Type> {
        Type::unnamed(Kind::Integer { is_signed: false }, Some(WORD_SIZE))
    }

    pub fn boolean() -> Rc<Type> {
        Type::unnamed(Kind::Boolean, Some(1))
    }

    pub fn pointer_to(target: Die) -> Rc<Type> {
        let kind = Kind::Pointer {
            target: Some(target),
            is_reference: false,
        };
        Type::unnamed(kind, Some(WORD_SIZE))
    }

    /// The minor version of the rustc that has described it.
    pub fn rust_version(&self) -> Option<u32> {
        let die = self.die.as_ref()?;
        let producer = die
            .at(die.unit().header.root_offset())?
            .string(dw::DW_AT_producer)?;
        let (_, version) = str::from_utf8(&producer)
            .ok()?
            .split_once("rustc version 1.")?;
        version.split('.').next()?.parse().ok()
    }

    pub fn qualified_name(&self) -> &str {
        let read = || self.die.as_ref()?.qualified_name();
        self.qualified_name
            .get_or_init(|| read().unwrap_or_default())
    }

    /// The name without its type arguments.
    pub fn bare_name(&self) -> &str {
        self.name.split('<').next().unwrap_or_default()
    }

    /// The entry for one of a template's type arguments.
    pub fn type_argument(&self, index: usize) -> Option<Die> {
        let mut children = self.die.as_ref()?.children();
        children.retain(|child| child.tag() == dw::DW_TAG_template_type_parameter);
        type_of(children.get(index)?)
    }

    pub fn is_signed(&self) -> bool {
        match &self.kind {
            Kind::Integer { is_signed } | Kind::Character { is_signed } => *is_signed,
            Kind::Enumeration(enumeration) => enumeration.is_signed,
            _ => false,
        }
    }

    /// Whether the type is a pointer or a reference.
    pub fn is_pointer(&self) -> bool {
        matches!(self.kind, Kind::Pointer { .. })
    }

    pub fn is_union(&self) -> bool {
        let die = self.die.as_ref();
        die.is_some_and(|die| die.tag() == dw::DW_TAG_union_type)
    }

    pub fn is_zero_sized(&self) -> bool {
        self.size == Some(0)
    }

    /// Whether a run of values of this type is text.
    pub fn is_byte_character(&self) -> bool {
        matches!(self.kind, Kind::Character { .. }) && self.size == Some(1)
    }

    pub fn is_wide_character(&self) -> bool {
        matches!(self.kind, Kind::Character { .. }) && matches!(self.size, Some(2 | 4))
    }

    pub fn record(&self) -> Option<&Record> {
        match &self.kind {
            Kind::Record(record) => Some(record),
            _ => None,
        }
    }

    /// How many arrays are nested in each other here.
    fn dimensions(&self) -> usize {
        match &self.kind {
            Kind::Array { element, .. } => 1 + element.dimensions(),
            _ => 0,
        }
    }
}

/// The entry for the type of a variable or member, or for the type that another is made from.
pub fn type_of(die: &Die) -> Option<Die> {
    die.holder_of(dw::DW_AT_type)?.follow(dw::DW_AT_type)
}

/// An attribute that is a number, in two's complement.
pub fn constant(die: &Die, name: DwAt) -> Option<u128> {
    match die.attribute(name)? {
        AttributeValue::Sdata(signed) => Some(signed as u128),
        AttributeValue::Data16(wide) => Some(wide),
        AttributeValue::Block(bytes) if bytes.len() <= size_of::<u128>() => {
            Some(little_endian(&bytes))
        }
        other => other.udata_value().map(u128::from),
    }
}

/// The number in up to 16 bytes. Any further bytes are ignored.
pub fn little_endian(bytes: &[u8]) -> u128 {
    bytes
        .iter()
        .take(size_of::<u128>())
        .rfold(0, |number, &byte| number << 8 | u128::from(byte))
}
