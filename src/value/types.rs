//! Types, as far as reading a value needs them. Each is read on first use; typedefs and qualifiers
//! are seen through.

use crate::symbol::Die;
use gimli::{AttributeValue, Operation, constants as dw};
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::rc::Rc;

/// How many typedefs, qualifiers and array dimensions may lie on top of each other.
const MAX_LAYERS: usize = 64;

pub struct Type {
    /// Without its namespace. Empty if it has none.
    pub name: String,
    pub size: Option<u64>,
    pub kind: Kind,
    die: Option<Die>,
    qualified_name: OnceCell<String>,
}

pub enum Kind {
    /// `void`, a function, or something that we cannot read.
    Opaque,
    /// It is declared, and defined nowhere in the module.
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
    Enumeration {
        is_signed: bool,
        is_scoped: bool,
        names: Vec<(u128, String)>,
    },
    Pointer {
        target: Option<Die>,
        is_reference: bool,
    },
    Array {
        element: Rc<Type>,
        length: Length,
    },
    Record(Record),
}

#[derive(Clone)]
pub enum Length {
    Known(u64),
    /// The subrange whose bound is worked out in a frame.
    Variable(Die),
    Unknown,
}

/// A struct, class or union, or a Rust enum.
#[derive(Default)]
pub struct Record {
    pub members: Vec<Member>,
    pub variants: Option<Variants>,
    pub first_type_argument: Option<Die>,
}

pub struct Member {
    pub name: Option<String>,
    pub of: Option<Die>,
    /// `None` for a virtual base.
    pub bit_offset: Option<u64>,
    pub bit_size: Option<u64>,
    pub is_base: bool,
}

pub struct Variants {
    pub tag: Option<Member>,
    /// The one without a value stands for all other values.
    pub cases: Vec<(Option<u128>, Member)>,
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

    pub fn array(element: Rc<Type>, length: Length) -> Rc<Type> {
        let size = if let Length::Known(length) = length {
            element.size.and_then(|size| size.checked_mul(length))
        } else {
            None
        };
        Type::unnamed(Kind::Array { element, length }, size)
    }

    pub fn qualified_name(&self) -> &str {
        self.qualified_name.get_or_init(|| {
            self.die
                .as_ref()
                .and_then(Die::qualified_name)
                .unwrap_or_default()
        })
    }

    pub fn is_signed(&self) -> bool {
        matches!(
            self.kind,
            Kind::Integer { is_signed: true }
                | Kind::Character { is_signed: true }
                | Kind::Enumeration {
                    is_signed: true,
                    ..
                }
        )
    }

    /// Whether a run of these is text.
    pub fn is_byte_character(&self) -> bool {
        matches!(self.kind, Kind::Character { .. }) && self.size == Some(1)
    }

    pub fn record(&self) -> Option<&Record> {
        if let Kind::Record(record) = &self.kind {
            Some(record)
        } else {
            None
        }
    }
}

#[derive(Default)]
pub struct Types(FxHashMap<(usize, usize), Rc<Type>>);

impl Types {
    /// `None` stands for `void`.
    pub fn get(&mut self, die: Option<&Die>) -> Rc<Type> {
        self.within(die, MAX_LAYERS)
    }

    /// The type of a variable.
    pub fn of(&mut self, variable: &Die) -> Rc<Type> {
        self.get(type_of(variable).as_ref())
    }

    fn within(&mut self, die: Option<&Die>, layers: usize) -> Rc<Type> {
        let Some(die) = die.filter(|_| layers > 0) else {
            return Type::unnamed(Kind::Opaque, None);
        };
        if let Some(known) = self.0.get(&die.key()) {
            return Rc::clone(known);
        }
        let read = self.read(die, layers - 1);
        self.0.insert(die.key(), Rc::clone(&read));
        read
    }

    fn read(&mut self, die: &Die, layers: usize) -> Rc<Type> {
        let mut size = die.number(dw::DW_AT_byte_size);
        let is_declaration =
            die.flag(dw::DW_AT_declaration) || die.attribute(dw::DW_AT_signature).is_some();
        let kind = match die.tag() {
            _ if is_alias(die) => return self.within(type_of(die).as_ref(), layers),
            dw::DW_TAG_array_type => return self.array(die, layers),
            _ if is_declaration && (size.is_none() || die.tag() != dw::DW_TAG_enumeration_type) => {
                size = die.qualified_name().and_then(|name| size_by_abi(&name));
                if let Some(definition) = size.is_none().then(|| die.definition()).flatten() {
                    return self.within(Some(&definition), layers);
                }
                Kind::Incomplete
            }
            dw::DW_TAG_base_type => base_kind(die),
            dw::DW_TAG_enumeration_type => {
                let underlying = self.within(type_of(die).as_ref(), layers);
                size = size.or(underlying.size);
                enumeration(die, underlying.is_signed())
            }
            tag @ (dw::DW_TAG_pointer_type
            | dw::DW_TAG_reference_type
            | dw::DW_TAG_rvalue_reference_type) => {
                size = Some(8);
                Kind::Pointer {
                    target: type_of(die),
                    is_reference: tag != dw::DW_TAG_pointer_type,
                }
            }
            dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type => {
                Kind::Record(record(die))
            }
            _ => Kind::Opaque,
        };
        let name = die.name().unwrap_or_default();
        Rc::new(Type {
            name,
            size,
            kind,
            die: Some(die.clone()),
            qualified_name: OnceCell::new(),
        })
    }

    fn array(&mut self, die: &Die, layers: usize) -> Rc<Type> {
        let length = |range: &Die| {
            let bound = |name| {
                range
                    .attribute(name)
                    .map(|value| constant(&value).map(|bound| bound as u64))
            };
            match (bound(dw::DW_AT_count), bound(dw::DW_AT_upper_bound)) {
                (Some(Some(count)), _) if count as i64 >= 0 => Length::Known(count),
                (_, Some(Some(last))) => Length::Known(last.wrapping_add(1)),
                (Some(None), _) | (_, Some(None)) => Length::Variable(range.clone()),
                _ => Length::Unknown,
            }
        };
        let mut ranges = die.children();
        ranges.retain(|child| child.tag() == dw::DW_TAG_subrange_type);
        let element = self.within(type_of(die).as_ref(), layers);
        let inner = std::iter::successors(Some(&element), |of| {
            if let Kind::Array { element, .. } = &of.kind {
                Some(element)
            } else {
                None
            }
        });
        if inner.count() + ranges.len() > MAX_LAYERS {
            return Type::unnamed(Kind::Opaque, None);
        }
        ranges.iter().rev().map(length).fold(element, Type::array)
    }
}

fn is_alias(die: &Die) -> bool {
    [
        dw::DW_TAG_typedef,
        dw::DW_TAG_const_type,
        dw::DW_TAG_volatile_type,
        dw::DW_TAG_restrict_type,
        dw::DW_TAG_atomic_type,
    ]
    .contains(&die.tag())
}

pub fn is_base_type(die: &Die) -> bool {
    let mut layers = std::iter::successors(Some(die.clone()), |die| {
        is_alias(die).then(|| type_of(die))?
    })
    .take(MAX_LAYERS);
    layers.any(|die| die.tag() == dw::DW_TAG_base_type)
}

fn type_of(die: &Die) -> Option<Die> {
    die.holder_of(dw::DW_AT_type)?.follow(dw::DW_AT_type)
}

/// An attribute that is a number, in two's complement.
pub fn constant(value: &AttributeValue<crate::elf::Reader>) -> Option<u128> {
    match *value {
        AttributeValue::Sdata(signed) => Some(signed as u128),
        AttributeValue::Data16(wide) => Some(wide),
        AttributeValue::Block(ref bytes) if bytes.len() <= 16 => Some(super::little_endian(bytes)),
        _ => value.udata_value().map(u128::from),
    }
}

fn base_kind(die: &Die) -> Kind {
    let Some(AttributeValue::Encoding(encoding)) = die.attribute(dw::DW_AT_encoding) else {
        return Kind::Opaque;
    };
    match encoding {
        _ if die.string(dw::DW_AT_name).as_deref() == Some(b"wchar_t") => {
            Kind::Character { is_signed: true }
        }
        dw::DW_ATE_signed | dw::DW_ATE_unsigned => Kind::Integer {
            is_signed: encoding == dw::DW_ATE_signed,
        },
        dw::DW_ATE_signed_char => Kind::Character { is_signed: true },
        dw::DW_ATE_unsigned_char | dw::DW_ATE_UTF => Kind::Character { is_signed: false },
        dw::DW_ATE_boolean => Kind::Boolean,
        dw::DW_ATE_float => Kind::Float,
        dw::DW_ATE_complex_float => Kind::Complex,
        _ => Kind::Opaque,
    }
}

fn enumeration(die: &Die, is_signed: bool) -> Kind {
    let named = |child: &Die| {
        Some((
            constant(&child.attribute(dw::DW_AT_const_value)?)?,
            child.name()?,
        ))
    };
    let names: Vec<(u128, String)> = die.children().iter().filter_map(named).collect();
    let is_signed = is_signed
        || (type_of(die).is_none() && names.iter().any(|&(value, _)| (value as i128) < 0));
    Kind::Enumeration {
        is_signed,
        is_scoped: die.flag(dw::DW_AT_enum_class),
        names,
    }
}

fn record(die: &Die) -> Record {
    let mut record = Record::default();
    for child in die.children() {
        match child.tag() {
            // Before DWARF 5, a static member is a member that is only declared.
            dw::DW_TAG_member | dw::DW_TAG_inheritance if !child.flag(dw::DW_AT_declaration) => {
                record.members.push(member(&child));
            }
            dw::DW_TAG_template_type_parameter if record.first_type_argument.is_none() => {
                record.first_type_argument = type_of(&child);
            }
            dw::DW_TAG_variant_part => {
                let case = |variant: &Die| {
                    let value = variant
                        .attribute(dw::DW_AT_discr_value)
                        .and_then(|value| constant(&value));
                    Some((value, member(variant.children().first()?)))
                };
                let cases = child
                    .children()
                    .iter()
                    .filter(|case| case.tag() == dw::DW_TAG_variant)
                    .filter_map(case)
                    .collect();
                record.variants = Some(Variants {
                    tag: child.follow(dw::DW_AT_discr).as_ref().map(member),
                    cases,
                });
            }
            _ => {}
        }
    }
    record
}

fn member(die: &Die) -> Member {
    let bit_size = die.number(dw::DW_AT_bit_size);
    let byte_offset = match die.attribute(dw::DW_AT_data_member_location) {
        None => Some(0),
        Some(AttributeValue::Exprloc(expression)) => {
            let mut operations = expression.operations(die.unit().encoding());
            match (operations.next(), operations.next()) {
                (Ok(Some(Operation::PlusConstant { value })), Ok(None)) => Some(value),
                _ => None,
            }
        }
        Some(value) => value.udata_value(),
    };
    // Before DWARF 5, a bit field is placed from the top of the word that holds it.
    let in_word = match (
        die.attribute(dw::DW_AT_bit_offset)
            .and_then(|value| constant(&value)),
        bit_size,
    ) {
        (Some(from_top), Some(size)) => die.number(dw::DW_AT_byte_size).map(|word| {
            word.wrapping_mul(8)
                .wrapping_sub(from_top as u64)
                .wrapping_sub(size)
        }),
        _ => Some(die.number(dw::DW_AT_data_bit_offset).unwrap_or(0)),
    };
    Member {
        name: die.name(),
        of: type_of(die),
        bit_offset: byte_offset
            .zip(in_word)
            .map(|(bytes, bits)| bytes.wrapping_mul(8).wrapping_add(bits)),
        bit_size,
        is_base: die.tag() == dw::DW_TAG_inheritance,
    }
}

/// The size of a type that we can read without its definition.
fn size_by_abi(qualified_name: &str) -> Option<u64> {
    let sizes = [
        ("std::__cxx11::basic_string<char,", 32),
        ("std::__1::basic_string<char,", 24),
    ];
    sizes
        .into_iter()
        .find(|(start, _)| qualified_name.starts_with(start))
        .map(|(_, size)| size)
}
