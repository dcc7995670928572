//! The members of structs, classes and unions, and the variants of Rust's enums.

use super::{constant, type_of};
use crate::symbol::{Die, SourcePosition};
use gimli::{AttributeValue, Operation, constants as dw};

/// A struct, class or union, or a Rust enum.
#[derive(Default)]
pub struct Record {
    pub members: Vec<Member>,
    pub variants: Option<Variants>,
    pub first_type_argument: Option<Die>,
}

pub struct Member {
    pub name: Option<String>,
    pub type_die: Option<Die>,
    /// `None` for a virtual base, whose offset differs from object to object.
    pub bit_offset: Option<u64>,
    /// For a virtual base: how many bytes before the functions of the vtable its offset is.
    pub virtual_slot: Option<u64>,
    /// Only a bit field has this.
    pub bit_size: Option<u64>,
    /// Whether the member is a base class.
    pub is_base: bool,
}

pub struct Variants {
    /// The member that tells the variants apart. An enum with only one variant needs none.
    pub tag: Option<Member>,
    pub cases: Vec<Variant>,
}

pub struct Variant {
    /// The variant without a tag stands for all values that no other has.
    pub tag: Option<u128>,
    pub member: Member,
    entry: Die,
}

impl Variant {
    /// In the state of an `async fn`, this is the `await` that the variant stands for.
    pub fn declared(&self) -> SourcePosition {
        self.entry.declared()
    }
}

impl Record {
    pub(super) fn read(die: &Die) -> Record {
        let mut record = Record::default();
        for child in die.children() {
            match child.tag() {
                // Before DWARF 5, a static member is a member that is only declared.
                dw::DW_TAG_member | dw::DW_TAG_inheritance
                    if !child.flag(dw::DW_AT_declaration) =>
                {
                    record.members.push(Member::read(&child));
                }
                dw::DW_TAG_template_type_parameter if record.first_type_argument.is_none() => {
                    record.first_type_argument = type_of(&child);
                }
                dw::DW_TAG_variant_part => record.variants = Some(Variants::read(&child)),
                _ => {}
            }
        }
        record
    }
}

impl Variants {
    fn read(part: &Die) -> Variants {
        let mut cases = Vec::new();
        for child in part.children() {
            if child.tag() == dw::DW_TAG_variant
                && let Some(member) = child.children().first()
            {
                cases.push(Variant {
                    tag: constant(&child, dw::DW_AT_discr_value),
                    member: Member::read(member),
                    entry: member.clone(),
                });
            }
        }

        let tag = part.follow(dw::DW_AT_discr).map(|die| Member::read(&die));
        Variants { tag, cases }
    }

    /// The variant that is listed for a tag of so many bits.
    pub fn tagged(&self, tag: u128, bits: u64) -> Option<&Variant> {
        let unused = u64::from(u128::BITS).saturating_sub(bits) as u32;
        let is_it = |listed: u128| (listed ^ tag).unbounded_shl(unused) == 0;
        self.cases.iter().find(|case| case.tag.is_some_and(is_it))
    }

    pub fn untagged(&self) -> Option<&Variant> {
        self.cases.iter().find(|case| case.tag.is_none())
    }
}

impl Member {
    fn read(die: &Die) -> Member {
        Member {
            name: die.name(),
            type_die: type_of(die),
            bit_offset: bit_offset(die),
            virtual_slot: virtual_slot(die),
            bit_size: die.number(dw::DW_AT_bit_size),
            is_base: die.tag() == dw::DW_TAG_inheritance,
        }
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.name.as_deref() == Some(name)
    }
}

fn bit_offset(member: &Die) -> Option<u64> {
    let whole_bytes = byte_offset(member)?.wrapping_mul(8);
    Some(whole_bytes.wrapping_add(further_bits(member)?))
}

fn byte_offset(member: &Die) -> Option<u64> {
    match member.attribute(dw::DW_AT_data_member_location) {
        None => Some(0),
        Some(AttributeValue::Exprloc(expression)) => {
            let mut operations = expression.operations(member.unit().encoding());
            match (operations.next(), operations.next()) {
                (Ok(Some(Operation::PlusConstant { value })), Ok(None)) => Some(value),
                _ => None,
            }
        }
        Some(value) => value.udata_value(),
    }
}

/// The location of a virtual base is: dup, deref, the slot, minus, deref, plus.
fn virtual_slot(member: &Die) -> Option<u64> {
    let expression = member.expression(dw::DW_AT_data_member_location, None)?;
    let operations = expression.operations(member.unit().encoding());
    let operations = Vec::from_iter(operations.map_while(Result::ok).take(7));

    match operations[..] {
        [
            Operation::Pick { index: 0 },
            Operation::Deref { .. },
            Operation::UnsignedConstant { value },
            Operation::Minus,
            Operation::Deref { .. },
            Operation::Plus,
        ] => Some(value),
        _ => None,
    }
}

/// How many bits after its byte offset a member starts.
fn further_bits(member: &Die) -> Option<u64> {
    // Before DWARF 5, a bit field is placed from the top of the word that holds it.
    if let Some(from_top) = constant(member, dw::DW_AT_bit_offset)
        && let Some(size) = member.number(dw::DW_AT_bit_size)
    {
        let word_bits = member.number(dw::DW_AT_byte_size)?.wrapping_mul(8);
        return Some(word_bits.wrapping_sub(from_top as u64).wrapping_sub(size));
    }
    Some(member.number(dw::DW_AT_data_bit_offset).unwrap_or(0))
}
