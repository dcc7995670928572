//! Reading types from their DWARF entries, each of them once.

use super::{Enumeration, Enumerator, Kind, Length, Record, Type, constant, type_of};
use crate::arch::WORD_SIZE;
use crate::module::ModuleCache;
use crate::symbol::{Die, DieKey};
use gimli::{AttributeValue, constants as dw};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// How many typedefs, qualifiers and array dimensions may lie on top of each other.
const MAX_LAYERS: usize = 64;

/// The types that we can read without their definition, by the start of their name, with their size:
/// the strings of libstdc++, those of its old ABI, and those of libc++.
const SIZES_BY_ABI: [(&str, u64); 3] = [
    ("std::__cxx11::basic_string<", 32),
    ("std::basic_string<", 8),
    ("std::__1::basic_string<", 24),
];

#[derive(Default)]
pub struct Types(ModuleCache<FxHashMap<DieKey, CachedType>>);

struct CachedType {
    ty: Rc<Type>,
    /// This keeps the key from being used again. The type cannot: that of a typedef or an array
    /// does not hold the entry that it is cached under.
    _die: Die,
}

impl Types {
    /// The type that an entry describes. `None` stands for `void`.
    pub fn get(&mut self, die: Option<&Die>) -> Rc<Type> {
        self.get_within(die, MAX_LAYERS)
    }

    pub fn of_variable(&mut self, variable: &Die) -> Rc<Type> {
        self.get(type_of(variable).as_ref())
    }

    /// `layers` is how many more types may be passed on the way, which ends a cycle of typedefs.
    fn get_within(&mut self, die: Option<&Die>, layers: usize) -> Rc<Type> {
        let (Some(die), Some(layers)) = (die, layers.checked_sub(1)) else {
            return Type::opaque();
        };

        let key = die.key();
        if let Some(cached) = self.0.get(die.module()).and_then(|types| types.get(&key)) {
            return Rc::clone(&cached.ty);
        }

        let ty = self.read(die, layers);
        let cached = CachedType {
            ty: Rc::clone(&ty),
            _die: die.clone(),
        };
        let types = self.0.get_or_insert_with(die.module(), FxHashMap::default);
        types.insert(key, cached);
        ty
    }

    /// The type that an alias, an array or an enumeration is made from.
    fn underlying(&mut self, die: &Die, layers: usize) -> Rc<Type> {
        self.get_within(type_of(die).as_ref(), layers)
    }

    fn read(&mut self, die: &Die, layers: usize) -> Rc<Type> {
        let size = die.number(dw::DW_AT_byte_size);

        match die.tag() {
            _ if is_alias(die) => self.underlying(die, layers),
            dw::DW_TAG_array_type if die.flag(dw::DW_AT_GNU_vector) => {
                Type::vector(die, self.read_array(die, layers))
            }
            dw::DW_TAG_array_type => self.read_array(die, layers),
            _ if needs_definition(die) => self.read_declared(die, layers),
            dw::DW_TAG_base_type => Type::described_by(die, base_kind(die), size),
            dw::DW_TAG_enumeration_type => {
                let underlying = self.underlying(die, layers);
                let kind = Kind::Enumeration(read_enumeration(die, &underlying));
                Type::described_by(die, kind, size.or(underlying.size))
            }
            dw::DW_TAG_pointer_type
            | dw::DW_TAG_reference_type
            | dw::DW_TAG_rvalue_reference_type => {
                let kind = Kind::Pointer {
                    target: type_of(die),
                    is_reference: die.tag() != dw::DW_TAG_pointer_type,
                };
                Type::described_by(die, kind, Some(WORD_SIZE))
            }
            dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type => {
                Type::described_by(die, Kind::Record(Record::read(die)), size)
            }
            _ => Type::described_by(die, Kind::Opaque, size),
        }
    }

    /// Looking for a definition may take a search of the whole module, so it is done only for a
    /// type that we cannot read without one.
    fn read_declared(&mut self, die: &Die, layers: usize) -> Rc<Type> {
        let size = die.qualified_name().and_then(|name| size_by_abi(&name));
        if size.is_none()
            && let Some(definition) = die.definition()
        {
            return self.get_within(Some(&definition), layers);
        }
        Type::described_by(die, Kind::Incomplete, size)
    }

    /// An array has a subrange for each dimension, outermost first.
    fn read_array(&mut self, die: &Die, layers: usize) -> Rc<Type> {
        let mut subranges = die.children();
        subranges.retain(|child| child.tag() == dw::DW_TAG_subrange_type);

        let element = self.underlying(die, layers);
        if element.dimensions() + subranges.len() >= MAX_LAYERS {
            return Type::opaque();
        }
        subranges
            .iter()
            .rev()
            .map(length_of)
            .fold(element, Type::array)
    }
}

fn is_alias(die: &Die) -> bool {
    matches!(
        die.tag(),
        dw::DW_TAG_typedef
            | dw::DW_TAG_const_type
            | dw::DW_TAG_volatile_type
            | dw::DW_TAG_restrict_type
            | dw::DW_TAG_atomic_type
    )
}

/// Whether a type is only declared. An enumeration can still be read as a number if it has a size.
fn needs_definition(die: &Die) -> bool {
    let is_declaration = die.flag(dw::DW_AT_declaration) || die.has(dw::DW_AT_signature);
    let is_sized_enumeration =
        die.tag() == dw::DW_TAG_enumeration_type && die.number(dw::DW_AT_byte_size).is_some();
    is_declaration && !is_sized_enumeration
}

fn size_by_abi(qualified_name: &str) -> Option<u64> {
    // Another allocator may have members of its own.
    if !qualified_name.contains(", std::allocator<") && !qualified_name.contains("__1::allocator<")
    {
        return None;
    }
    SIZES_BY_ABI
        .into_iter()
        .find(|(start, _)| qualified_name.starts_with(start))
        .map(|(_, size)| size)
}

/// Whether an entry is a base type such as `char`, or an alias for one. No type is read for this.
pub fn is_base_type(die: &Die) -> bool {
    let mut die = die.clone();
    for _ in 0..MAX_LAYERS {
        if !is_alias(&die) {
            return die.tag() == dw::DW_TAG_base_type;
        }
        match type_of(&die) {
            Some(underlying) => die = underlying,
            None => break,
        }
    }
    false
}

fn length_of(subrange: &Die) -> Length {
    let count = constant(subrange, dw::DW_AT_count);
    let last = constant(subrange, dw::DW_AT_upper_bound);

    // A negative count stands for an unknown one.
    if let Some(count) = count
        && count as i64 >= 0
    {
        return Length::Known(count as u64);
    }
    if let Some(last) = last {
        return Length::Known((last as u64).wrapping_add(1));
    }

    let has_variable_count = count.is_none() && subrange.has(dw::DW_AT_count);
    if has_variable_count || subrange.has(dw::DW_AT_upper_bound) {
        Length::Variable(subrange.clone())
    } else {
        Length::Unknown
    }
}

fn base_kind(die: &Die) -> Kind {
    let Some(AttributeValue::Encoding(encoding)) = die.attribute(dw::DW_AT_encoding) else {
        return Kind::Opaque;
    };
    // DWARF has `wchar_t` as a plain integer.
    if die.string(dw::DW_AT_name).as_deref() == Some(b"wchar_t") {
        return Kind::Character { is_signed: true };
    }

    match encoding {
        dw::DW_ATE_signed => Kind::Integer { is_signed: true },
        dw::DW_ATE_unsigned => Kind::Integer { is_signed: false },
        dw::DW_ATE_signed_char => Kind::Character { is_signed: true },
        dw::DW_ATE_unsigned_char | dw::DW_ATE_UTF => Kind::Character { is_signed: false },
        dw::DW_ATE_boolean => Kind::Boolean,
        dw::DW_ATE_float => Kind::Float,
        dw::DW_ATE_complex_float => Kind::Complex,
        _ => Kind::Opaque,
    }
}

fn read_enumeration(die: &Die, underlying: &Type) -> Enumeration {
    let enumerators: Vec<_> = die.children().iter().filter_map(read_enumerator).collect();

    // Where no underlying type is given, only a negative value tells that there is a sign.
    let is_negative = |enumerator: &Enumerator| (enumerator.value as i128) < 0;
    let is_signed =
        underlying.is_signed() || (type_of(die).is_none() && enumerators.iter().any(is_negative));

    Enumeration {
        is_signed,
        is_scoped: die.flag(dw::DW_AT_enum_class),
        enumerators,
    }
}

fn read_enumerator(die: &Die) -> Option<Enumerator> {
    Some(Enumerator {
        value: constant(die, dw::DW_AT_const_value)?,
        name: die.name()?,
    })
}
